-- Resetting a run to one of its earlier turns.

-- Archive a locked run, and reuse its row for a new run that has a copy of its first _turns turns.
-- As with continue-as-new, the id stays the same, so senders, the parent and unread messages need
-- no redirecting.
CREATE FUNCTION driftway.reset_run(
    _id uuid, _archived uuid, _turns integer, _ending text, _reset text, _start text, _versions jsonb,
    _messages text[], _children uuid[], _cancelled integer[], _settled text[],
    _keys text[], _steps integer[], _queues text[], _names text[], _calls text[], _timeouts float8[],
    _priorities integer[]
) RETURNS SETOF driftway.notice LANGUAGE plpgsql AS $$
DECLARE
    _now timestamptz := driftway.now();
    _old driftway.runs;
    _outcomes text[];
    _count integer := cardinality(_messages);
BEGIN
    SELECT * INTO _old FROM driftway.runs WHERE id = _id;
    -- Children that were open at that turn move to the new run, so finalizing does not close them.
    UPDATE driftway.runs SET parent_generation = _old.generation + 1
    WHERE id = ANY (_children) AND status IN ('running', 'blocked');
    IF _old.closed_at IS NULL THEN
        RETURN QUERY SELECT * FROM driftway.finalize_runs(ARRAY[_id]);
        _old.seq := _old.seq + 1;
        INSERT INTO driftway.history (run_id, seq, at, events)
        VALUES (_id, _old.seq, _now, format('{{TURN_OF_ONE_EVENT}}', _ending));
    END IF;

    UPDATE driftway.runs
    SET generation = generation + 1, base_seq = _old.seq, seq = _old.seq + _turns + least(_turns, 1),
        status = 'running', closed_at = NULL, outcome = NULL, block = NULL, refused = NULL,
        gated_until = NULL, start = _start, versions = _versions, read = read - _count,
        started_at = _now, due_at = _now,
        deadline = CASE WHEN closed_at IS NULL THEN deadline
                        ELSE _now + driftway.elapsed(deadline - started_at) END
    WHERE id = _id;
    INSERT INTO driftway.runs (
        id, chain, generation, workflow_id, type, queue, marker, status, fingerprint, versions,
        seq, base_seq, started_at, closed_at, outcome, parent_workflow_id, priority, limit_key)
    VALUES (
        _archived, _id, _old.generation, _old.workflow_id, _old.type, _old.queue, _old.marker,
        CASE WHEN _old.closed_at IS NULL THEN 'terminated' ELSE _old.status END, _old.fingerprint,
        _old.versions, _old.seq, _old.base_seq, _old.started_at, coalesce(_old.closed_at, _now),
        coalesce(_old.outcome, _ending), _old.parent_workflow_id, _old.priority, _old.limit_key);

    UPDATE driftway.blob_references SET generation = _old.generation + 1
    WHERE holder = _id AND generation = _old.generation;
    PERFORM driftway.refer_from_text(_id, _old.generation + 1, body)
    FROM unnest(_messages || _calls || _start || _reset) body;

    IF _turns > 0 THEN
        INSERT INTO driftway.history (run_id, seq, at, events)
        SELECT _id, seq - _old.base_seq + _old.seq, at, events FROM driftway.history
        WHERE run_id = _id AND seq > _old.base_seq AND seq <= _old.base_seq + _turns
        UNION ALL SELECT _id, _old.seq + _turns + 1, _now, format('{{TURN_OF_ONE_EVENT}}', _reset);
    END IF;
    -- Redelivered messages go ahead of the unread ones, because they were sent earlier.
    INSERT INTO driftway.inbox (run_id, n, body)
    SELECT _id, _old.read - _count + m.n, m.body FROM unnest(_messages) WITH ORDINALITY m (body, n);

    _outcomes := _settled || ARRAY(
        SELECT format('{{CHILD_CLOSED}}', parent_step, outcome)
        FROM driftway.runs WHERE id = ANY (_children) AND outcome IS NOT NULL
        UNION ALL SELECT format('{{ACTIVITY_CANCELLED}}', unnest(_cancelled)));
    PERFORM driftway.append_to_inbox(array_fill(_id, ARRAY[cardinality(_outcomes)]),
                          array_fill(_old.generation + 1, ARRAY[cardinality(_outcomes)]), _outcomes);

    INSERT INTO driftway.tasks
        (run_id, key, generation, step, queue, marker, name, call, deadline, due_at, priority, run_key,
         limit_key)
    SELECT _id, t.key, _old.generation + 1, t.step, t.queue, _old.marker, t.name, t.call,
           _now + make_interval(secs => t.timeout), _now, coalesce(t.priority, _old.priority),
           _old.limit_key, driftway.inherited_limit_key(driftway.own_queue(t.queue), _old.limit_key)
    FROM unnest(_keys, _steps, _queues, _names, _calls, _timeouts, _priorities)
         t (key, step, queue, name, call, timeout, priority);
    RETURN QUERY SELECT 'offer', t.name, t.key, t.queue, _old.marker
    FROM unnest(_names, _keys, _queues) t (name, key, queue);
    RETURN NEXT driftway.make_notice('wake', _id, NULL, _old.queue, _old.marker);
END $$;
