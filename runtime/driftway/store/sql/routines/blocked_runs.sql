-- Runs that a build cannot replay or advance: handing them to other builds, blocking and retrying
-- them.
-- `runs.refused` lists the source digests of the builds that have failed on the run.

-- A random live worker that can serve the run, and whose build has not failed on it.
CREATE FUNCTION driftway.find_other_worker(_run driftway.runs) RETURNS uuid LANGUAGE plpgsql AS $$
BEGIN
    RETURN (SELECT w.id FROM driftway.workers w
            WHERE w.expires_at > clock_timestamp() AND NOT w.draining
              AND _run.queue = ANY (w.queues) AND _run.type = ANY (w.workflows || w.activities)
              AND driftway.serves_marker(w.markers, _run.marker) AND w.code <> ALL (_run.refused)
            ORDER BY random() LIMIT 1);
END $$;

-- Hand each run to a worker of another build, or block it if there is no such worker.
CREATE FUNCTION driftway.hand_off_or_block(_ids uuid[]) RETURNS SETOF driftway.notice
LANGUAGE plpgsql AS $$
DECLARE
    _run driftway.runs;
    _other_worker uuid;
BEGIN
    PERFORM driftway.lock_runs(_ids);
    FOR _run IN SELECT * FROM driftway.runs WHERE id = ANY (_ids) LOOP
        CONTINUE WHEN _run.status <> 'running' OR coalesce(_run.refused, '{}') = '{}';
        _other_worker := driftway.find_other_worker(_run);
        IF _other_worker IS NOT NULL THEN
            UPDATE driftway.runs SET due_at = driftway.now() + driftway.delivery_grace()
            WHERE id = _run.id;
            RETURN NEXT driftway.make_notice('hand', _run.id, NULL, _other_worker::text);
        ELSE
            UPDATE driftway.runs SET status = 'blocked', due_at = NULL, gated_until = NULL
            WHERE id = _run.id;
            RETURN NEXT driftway.make_notice('blocked', _run.id);
            RETURN QUERY SELECT 'tell', _run.id::text, NULL, unnest(_run.watchers), NULL;
        END IF;
    END LOOP;
END $$;

-- Record that the build with the source digest _code failed on these runs. History is unchanged.
-- Returns 'lost' for a run that has changed since the worker loaded it.
CREATE FUNCTION driftway.refuse_runs(
    _code text, _ids uuid[], _seqs integer[], _last_turns bigint[], _seen bigint[], _blocks text[],
    _are_limits boolean[]
) RETURNS SETOF driftway.notice LANGUAGE plpgsql AS $$
DECLARE
    _refused uuid[];
BEGIN
    PERFORM driftway.lock_runs(_ids);
    WITH refused AS (
        UPDATE driftway.runs r
        SET block = b.block, refused = array_remove(r.refused, _code) || _code,
            non_limit_block = CASE WHEN NOT b.is_limit THEN hashtextextended(b.block, 0) END,
            crashes = 0, struck = false
        FROM unnest(_ids, _seqs, _last_turns, _seen, _blocks, _are_limits)
             b (id, seq, last_turn, seen, block, is_limit)
        WHERE r.id = ANY (_ids) AND r.id = b.id AND r.seq = b.seq
          AND driftway.is_same_write((SELECT coalesce(h.turn_id, 0) FROM driftway.history h
                                      WHERE h.run_id = b.id AND h.seq = b.seq), b.last_turn)
          -- A cancel that arrived after the load may let the run move. Code of schema 9 does not
          -- set `is_cancel`, so at a limit any message from it counts as one.
          AND (SELECT true FROM driftway.inbox i WHERE i.run_id = b.id AND i.n > b.seen
               AND coalesce(i.is_cancel, b.is_limit AND i.generation IS NULL) LIMIT 1) IS NULL
        RETURNING r.id
    )
    SELECT array_agg(id) INTO _refused FROM refused;
    RETURN QUERY SELECT 'lost', l.id::text, NULL, NULL, NULL
    FROM (SELECT unnest(_ids) EXCEPT SELECT unnest(_refused)) l (id);
    RETURN QUERY SELECT * FROM driftway.hand_off_or_block(_refused);
END $$;

-- Let the build with the source digest _code try these runs again. With NULL, as in a repair, let
-- every build try, and also release the runs' quarantined tasks.
CREATE FUNCTION driftway.retry_runs(_ids uuid[], _code text)
RETURNS SETOF driftway.notice LANGUAGE plpgsql AS $$
DECLARE
    _soon timestamptz := driftway.now() + driftway.delivery_grace();
    _id uuid;
BEGIN
    PERFORM driftway.lock_runs(_ids);
    FOREACH _id IN ARRAY CASE WHEN _code IS NULL THEN _ids ELSE '{}' END LOOP
        RETURN QUERY UPDATE driftway.tasks SET fatal = NULL, failure = NULL
        WHERE key > _id::text AND key < _id::text || '~' AND fatal IS NOT NULL
        RETURNING 'accepted', run_id::text, NULL, NULL, NULL;
    END LOOP;
    RETURN QUERY
    WITH retried AS (
        UPDATE driftway.runs
        SET status = 'running', due_at = _soon,
            refused = CASE WHEN _code IS NOT NULL THEN array_remove(refused, _code) END
        WHERE id = ANY (_ids) AND octet_length(block) > 0
          -- A restart is no reason to retry a run that has crashed workers of the same build.
          AND (struck AND _code = ANY (refused)) IS NOT TRUE
        RETURNING id, queue, marker
    )
    SELECT (driftway.make_notice('wake', id, NULL, queue, marker)).* FROM retried;
END $$;
