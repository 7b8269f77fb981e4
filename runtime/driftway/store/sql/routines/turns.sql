-- Loading runs into a worker, and committing their turns.

-- The failover fence: whether a stored turn or inbox entry is the one that a worker saw under that
-- number. Every such comparison calls this, so that `scripts/faults --without` can take it out.
CREATE FUNCTION driftway.is_same_write(_stored bigint, _seen bigint) RETURNS boolean
LANGUAGE sql IMMUTABLE AS $$
    SELECT _stored IS NOT DISTINCT FROM _seen
$$;

-- Return what a worker does not yet have of each run, from one snapshot. History and inbox come in
-- pages of about _bytes. History is sent only if the run has something to do or is _forced.
-- A page always has at least one entry, so the reply can exceed _budget. It then stops after that
-- run, which is flagged as `cut`.
-- If the turn that the worker knows is not in the run's history, the page starts at the beginning.
-- Turns and entries from before schema 11 have the id 0.
CREATE FUNCTION driftway.load_runs(
    _ids uuid[], _known integer[], _known_turns bigint[], _forced boolean[], _entries integer[],
    _bytes bigint, _budget bigint, _worker uuid
) RETURNS TABLE (
    id text, workflow_id text, type text, queue text, marker text, status text, generation integer,
    seq integer, base_seq integer, read bigint, sent bigint, fingerprint text, parent_id text,
    start text, block text, refused text[], times float8[], turns text[], inbox text[], now float8,
    crashes integer, weight bigint, cut boolean, continues boolean, last_turn bigint,
    turn_ids bigint[], entry_ids bigint[], sticky_worker text, plain_keys boolean,
    other_service boolean, priority smallint, limit_key text
) LANGUAGE plpgsql STABLE AS $$
DECLARE
    _now timestamptz := driftway.now();
    _id uuid;
    _after integer;
    _seen bigint;
    _is_forced boolean;
BEGIN
    now := driftway.epoch_seconds(_now);
    plain_keys := EXISTS (SELECT FROM driftway.workers k WHERE k.plain_keys);
    FOR id, workflow_id, type, queue, marker, status, generation, seq, base_seq, read, sent,
        fingerprint, parent_id, start, block, refused, inbox, entry_ids, crashes, last_turn,
        sticky_worker, _id, _after, _seen, _is_forced, other_service, priority, limit_key IN
    SELECT r.id::text, r.workflow_id, r.type, r.queue, r.marker,
           -- A delayed run gets no turn before its start time, whatever woke the worker. Nor does one
           -- that waits under a limit on open runs.
           CASE WHEN r.start IS NOT NULL AND r.status = 'running' AND (r.started_at > _now
                     OR driftway.awaits_admission(r.queue, r.limit_key, true, r.generation, r.admitted))
                THEN 'delayed' ELSE r.status END,
           r.generation, r.seq, r.base_seq, r.read, r.sent, r.fingerprint, r.parent_workflow_id,
           r.start, r.block, r.refused, unread.bodies, unread.entry_ids, r.crashes, latest.turn_id,
           CASE WHEN latest.sticky AND latest.worker <> _worker AND NOT w.forced AND r.block IS NULL
                THEN latest.worker::text END,
           r.id, w.seq, w.turn_id, w.forced, r.other_service IS TRUE, r.priority, r.limit_key
    FROM unnest(_ids, _known, _known_turns, _forced, _entries) w (id, seq, turn_id, forced, entries)
    JOIN driftway.runs r ON r.id = ANY (_ids) AND r.id = w.id
    LEFT JOIN LATERAL (
        SELECT coalesce(h.turn_id, 0) AS turn_id, h.sticky, h.worker
        FROM driftway.history h WHERE r.seq > 0 AND h.run_id = r.id AND h.seq = r.seq OFFSET 0
    ) latest ON true
    CROSS JOIN LATERAL (
        SELECT array_agg(e.body ORDER BY e.n) AS bodies,
               array_agg(coalesce(e.entry_id, 0) ORDER BY e.n) AS entry_ids
        FROM (
            SELECT i.n, i.entry_id,
                   CASE WHEN i.generation IS DISTINCT FROM r.generation
                         AND i.generation IS NOT NULL THEN NULL ELSE i.body END AS body,
                   sum(octet_length(i.body)) OVER (ORDER BY i.n) - octet_length(i.body) AS before
            FROM driftway.inbox i
            WHERE r.sent > r.read AND i.run_id = r.id AND i.n > r.read
              AND i.n <= r.read + coalesce(w.entries, r.sent)
        ) e WHERE e.before < CASE WHEN w.entries IS NULL THEN {{WHOLE_INBOX_BYTES}} ELSE _bytes END
    ) unread
    LOOP
        -- Most loads need none of these statements, and one query would pay to set them all up.
        IF _after <= base_seq THEN
            continues := false;
        ELSIF _after = seq THEN
            continues := driftway.is_same_write(last_turn, _seen);
        ELSE
            continues := driftway.is_same_write((SELECT coalesce(h.turn_id, 0) FROM driftway.history h
                                                 WHERE h.run_id = _id AND h.seq = _after), _seen);
        END IF;
        IF NOT continues THEN
            _after := base_seq;
        END IF;
        IF sticky_worker IS NOT NULL THEN
            SELECT k.id::text INTO sticky_worker FROM driftway.workers k
            WHERE k.id = sticky_worker::uuid AND k.expires_at > clock_timestamp() AND NOT k.draining;
        END IF;
        IF seq > _after AND sticky_worker IS NULL
           AND (_is_forced OR sent > read OR block IS NOT NULL) THEN
            SELECT array_agg(driftway.epoch_seconds(t.at) ORDER BY t.seq),
                   array_agg(t.events ORDER BY t.seq),
                   array_agg(coalesce(t.turn_id, 0) ORDER BY t.seq)
            INTO times, turns, turn_ids
            FROM (
                SELECT h.seq, h.at, h.events, h.turn_id,
                       sum(octet_length(h.events)) OVER (ORDER BY h.seq)
                       - octet_length(h.events) AS before
                FROM driftway.history h
                WHERE h.run_id = _id AND h.seq > _after AND h.seq <= _after + {{LOAD_TURNS}}
            ) t WHERE t.before < _bytes;
        ELSE
            times := NULL;
            turns := NULL;
            turn_ids := NULL;
        END IF;
        weight := coalesce(octet_length(start), 0) + coalesce(pg_column_size(turns), 0)
                  + coalesce(pg_column_size(inbox), 0);
        _budget := _budget - weight;
        cut := (_budget <= 0) IS TRUE;
        RETURN NEXT;
        EXIT WHEN cut;
    END LOOP;
END $$;

-- Commit one turn for each of many runs. A turn is applied completely or not at all, and only if
-- its run has not changed since the worker loaded it (the fence on `seq` and `read`), and still has
-- the very turn and inbox entry that the worker saw under those numbers.
CREATE FUNCTION driftway.commit_turns(
    _worker uuid,
    -- The worker's compatibility marker, if one of the turns gives it to a run that had none.
    _adopted text,
    -- The turns. One with no events only consumes inbox entries and sets the due time.
    _ids uuid[], _seqs integer[], _reads_from bigint[], _reads_to bigint[], _times float8[],
    _events text[], _wake_times float8[], _markers text[], _fingerprints text[],
    _statuses text[], _outcomes text[],
    -- The ids of each turn, of the turn before it, and of the last inbox entry that it consumed.
    _turn_ids bigint[], _last_turns bigint[], _last_entries bigint[],
    -- The runs that are costly to replay, and whose wake-ups should come to this worker.
    _sticky uuid[],
    -- This worker's tasks whose outcomes are in those turns.
    _done_runs uuid[], _done_keys text[],
    -- New tasks.
    _task_runs uuid[], _task_keys text[], _task_generations integer[], _task_steps integer[],
    _task_queues text[], _task_markers text[], _task_names text[], _task_calls text[],
    _task_deadlines float8[], _task_leases boolean[], _task_are_new boolean[],
    -- NULL if no task has a priority or its run's limit key.
    _task_priorities integer[], _task_run_keys text[],
    _extras json
) RETURNS SETOF driftway.notice LANGUAGE plpgsql AS $$
DECLARE
    _now timestamptz := driftway.now();
    _soon timestamptz := _now + driftway.delivery_grace();
    _served_markers text[];
    _limited text[];
    _committed uuid[];
    _conflicted uuid[] := '{}';
    _more uuid[];
    _closed uuid[];
    _consumed integer[];
    _ordinal integer;
    _senders uuid[];
    _targets uuid[];
    _gated_senders uuid[] := '{}';
BEGIN
    -- Ending this worker's lease deletes this row first, and so has to wait for this commit.
    SELECT markers INTO _served_markers FROM driftway.workers WHERE id = _worker FOR KEY SHARE;
    IF NOT FOUND THEN
        RETURN NEXT driftway.make_notice('dead', NULL);
        RETURN;
    END IF;

    IF _task_keys <> '{}' THEN
        _limited := driftway.hold_limits();
    END IF;
    IF _adopted IS NOT NULL AND driftway.hold_markers(ARRAY[_adopted]) <> '{}' THEN
        RETURN NEXT driftway.make_notice('retired', NULL);
        _adopted := NULL;
    END IF;

    IF _extras IS NOT NULL THEN
        IF _extras -> 'sends' IS NOT NULL THEN
            SELECT * INTO _senders, _targets FROM driftway.send_targets(_extras -> 'sends');
        END IF;
        PERFORM driftway.lock_with_related(_ids || _targets,
            ARRAY(SELECT (json_array_elements(_extras -> 'child_cancels') ->> 'target')::uuid)
            || driftway.related_runs(ARRAY(
                SELECT json_array_elements_text(_extras -> 'needs_finalize')::uuid)));
        IF _senders IS NOT NULL THEN
            _gated_senders := driftway.gated_senders(_senders, _targets);
        END IF;
    -- A single run needs no lock order, and the UPDATE locks it. But an UPDATE has no NOWAIT.
    ELSIF cardinality(_ids) > 1 OR current_setting('{{NOWAIT_SETTING}}', true) = 'on' THEN
        PERFORM driftway.lock_runs(_ids);
    END IF;

    WITH applied AS (
        UPDATE driftway.runs r
        SET seq = r.seq + (t.events IS NOT NULL)::integer,
            read = t.read_to,
            marker = t.marker,
            fingerprint = coalesce(r.fingerprint, t.fingerprint),
            status = coalesce(t.status, 'running'),
            outcome = t.outcome,
            closed_at = CASE WHEN t.status IS NOT NULL THEN _now END,
            due_at = least(driftway.not_before(to_timestamp(t.wake_at), _now),
                           CASE WHEN r.sent > t.read_to THEN _soon END),
            start = NULL, block = NULL, refused = NULL, gated_until = NULL,
            crashes = 0, struck = false
        FROM unnest(_ids, _seqs, _reads_from, _reads_to, _times, _events, _wake_times, _markers,
                    _fingerprints, _statuses, _outcomes, _turn_ids, _last_turns, _last_entries)
             WITH ORDINALITY t (id, seq, read_from, read_to, at, events, wake_at, marker,
                                fingerprint, status, outcome, turn_id, last_turn, last_entry, ordinal)
        WHERE r.id = ANY (_ids) AND r.id = t.id AND r.seq = t.seq AND r.read = t.read_from
          AND (t.seq = 0 OR driftway.is_same_write(
              (SELECT coalesce(h.turn_id, 0) FROM driftway.history h
               WHERE h.run_id = t.id AND h.seq = t.seq), t.last_turn))
          AND (t.read_to = t.read_from OR driftway.is_same_write(
              (SELECT coalesce(i.entry_id, 0) FROM driftway.inbox i
               WHERE i.run_id = t.id AND i.n = t.read_to), t.last_entry))
          AND driftway.serves_marker(_served_markers, r.marker)
          AND (r.marker = t.marker OR (r.marker = '' AND t.marker = _adopted))
          AND (t.status IS NULL OR r.sent = t.read_to) AND r.id <> ALL (_gated_senders)
        RETURNING r.id, r.seq, t.at, t.events, t.turn_id, t.ordinal, r.sent > r.read AS more,
                  t.status IS NOT NULL AS closed, t.read_to > t.read_from AS consumed
    ), recorded AS (
        INSERT INTO driftway.history (run_id, seq, worker, at, events, turn_id, sticky)
        SELECT id, seq, _worker, to_timestamp(at), driftway.unstage(events, id::text), turn_id,
               id = ANY (_sticky)
        FROM applied WHERE events IS NOT NULL
    )
    SELECT coalesce(array_agg(id), '{}'), array_agg(id) FILTER (WHERE more),
           array_agg(id) FILTER (WHERE closed), array_agg(ordinal) FILTER (WHERE consumed)
    INTO _committed, _more, _closed, _consumed FROM applied;

    IF cardinality(_committed) < cardinality(_ids) THEN
        _conflicted := ARRAY(SELECT unnest(_ids) EXCEPT SELECT unnest(_committed));
        FOR _ordinal IN 1 .. cardinality(_ids) LOOP
            CONTINUE WHEN _ids[_ordinal] <> ALL (_conflicted);
            IF (SELECT h.turn_id = _turn_ids[_ordinal] FROM driftway.history h
                WHERE h.run_id = _ids[_ordinal] AND h.seq = _seqs[_ordinal] + 1) THEN
                -- The commit was resent after a lost reply, and this turn is already committed.
                _more := _more || _ids[_ordinal];
                _closed := _closed || _ids[_ordinal];
                CONTINUE;
            END IF;
            -- Constant messages could keep a run from closing, so hold them until its next turn.
            UPDATE driftway.runs
            SET gated_until = clock_timestamp() + interval '{{CLOSE_GATE_SECONDS}} seconds'
            WHERE id = _ids[_ordinal] AND seq = _seqs[_ordinal] AND read = _reads_from[_ordinal]
              AND _statuses[_ordinal] IS NOT NULL AND sent > _reads_to[_ordinal];
            RETURN NEXT driftway.make_notice(
                CASE WHEN FOUND THEN 'unread' WHEN _ids[_ordinal] = ANY (_gated_senders) THEN 'gated'
                     ELSE 'lost' END, _ids[_ordinal]);
        END LOOP;
    END IF;

    FOREACH _ordinal IN ARRAY coalesce(_consumed, '{}') LOOP
        DELETE FROM driftway.inbox
        WHERE run_id = _ids[_ordinal] AND n > _reads_from[_ordinal] AND n <= _reads_to[_ordinal];
    END LOOP;

    IF _done_keys <> '{}' THEN
        IF _conflicted <> '{}' THEN
            _done_keys := ARRAY(SELECT d.key FROM unnest(_done_runs, _done_keys) d (id, key)
                                WHERE d.id <> ALL (_conflicted));
        END IF;
        DELETE FROM driftway.tasks WHERE key = ANY (_done_keys);
    END IF;

    IF _task_keys <> '{}' THEN
        INSERT INTO driftway.tasks
            (run_id, key, generation, step, queue, marker, name, call, deadline, worker, due_at,
             is_new, priority, run_key, limit_key)
        SELECT t.id, t.key, t.generation, t.step, t.queue, t.marker, t.name,
               driftway.unstage(t.call, t.key), driftway.not_before(to_timestamp(t.deadline), _now),
               -- A task that names a limit key never asks for a lease here.
               CASE WHEN t.leased AND NOT driftway.needs_permit(t.queue, k.limit_key, _limited)
                    THEN _worker END,
               CASE WHEN driftway.needs_permit(t.queue, k.limit_key, _limited) THEN _now
                    WHEN t.leased THEN NULL
                    WHEN driftway.is_ranked(t.priority, t.run_key) THEN _now ELSE _soon END,
               t.is_new, coalesce(t.priority, 0), coalesce(t.run_key, ''), k.limit_key
        FROM unnest(_task_runs, _task_keys, _task_generations, _task_steps, _task_queues,
                    _task_markers, _task_names, _task_calls, _task_deadlines, _task_leases,
                    _task_are_new, _task_priorities, _task_run_keys)
             t (id, key, generation, step, queue, marker, name, call, deadline, leased, is_new,
                priority, run_key),
        LATERAL (SELECT CASE WHEN t.run_key <> '' THEN driftway.inherited_limit_key(t.queue, t.run_key)
                             ELSE '' END) k (limit_key)
        WHERE t.id <> ALL (_conflicted);
        -- Read the leases from the rows: the limits may have changed before a commit was resent.
        IF _limited && _task_queues OR _conflicted <> '{}' OR '' <> ANY (_task_run_keys) THEN
            RETURN QUERY SELECT 'withheld', NULL, t.key, NULL, NULL
            FROM unnest(_task_keys, _task_leases) t (key, leased)
            WHERE t.leased
              AND (SELECT x.worker FROM driftway.tasks x WHERE x.key = t.key)
                  IS DISTINCT FROM _worker;
        END IF;
    END IF;

    IF _more IS NOT NULL THEN
        RETURN QUERY SELECT 'more', unnest(_more)::text, NULL, NULL, NULL;
    END IF;
    IF _closed IS NOT NULL THEN
        RETURN QUERY SELECT 'tell', r.id::text, NULL, unnest(r.watchers), NULL
        FROM driftway.runs r WHERE r.id = ANY (_closed);
    END IF;
    IF _extras IS NOT NULL THEN
        RETURN QUERY SELECT * FROM driftway.commit_extras(_committed, _extras, _now);
    END IF;
END $$;
