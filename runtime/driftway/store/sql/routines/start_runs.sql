-- Starting runs, and enforcing the reuse policy of workflow ids.

-- Return 'taken' for each start whose workflow id belongs to another run. That is an open run, or
-- the last one to close unless the reuse policy frees its id.
CREATE FUNCTION driftway.id_holders(_ids uuid[], _workflow_ids text[], _reuses text[])
RETURNS SETOF driftway.notice LANGUAGE sql STABLE AS $$
    SELECT 'taken', s.id::text, r.id::text, r.status, r.type
    FROM unnest(_ids, _workflow_ids, _reuses) s (id, workflow_id, reuse),
    LATERAL (SELECT id, status, type, closed_at FROM driftway.runs
             WHERE workflow_id = s.workflow_id AND chain IS NULL AND id <> s.id
             ORDER BY closed_at DESC LIMIT 1) r
    WHERE r.closed_at IS NULL OR s.reuse = 'never'
       OR (s.reuse = 'if_failed' AND r.status = 'completed')
$$;

-- When a sweep may claim a new run. It need not wait for a stream that does not carry the run.
CREATE FUNCTION driftway.first_due(_priority integer, _limit_key text, _now timestamptz)
RETURNS timestamptz LANGUAGE sql STABLE AS $$
    SELECT CASE WHEN driftway.is_ranked(_priority, _limit_key) THEN _now
                ELSE _now + driftway.delivery_grace() END
$$;

-- The `item` of a new run's 'wake' row.
CREATE FUNCTION driftway.start_kind(_priority integer, _limit_key text) RETURNS text
LANGUAGE sql IMMUTABLE AS $$
    SELECT CASE WHEN driftway.is_ranked(_priority, _limit_key) THEN 'ranked' ELSE 'new' END
$$;

-- Create a batch of runs. The result for each start is one of:
-- 'wake': the run now exists under the id that the caller generated.
-- 'retired': the caller chose a compatibility marker that no new run may get.
-- 'taken': another run has the workflow id.
-- No row: the conflicting run has gone, so the caller must send the start again. If the start
-- carries a message, an earlier run may instead have received that message already.
CREATE FUNCTION driftway.create_runs(
    _ids uuid[], _workflow_ids text[], _types text[], _queues text[], _markers text[],
    _starts text[], _timeouts float8[], _message_ids text[], _chosen boolean[], _reuses text[],
    _handlers text[], _watcher text, _extras json,
    -- NULL if no run has a priority or a limit key.
    _priorities integer[], _limit_keys text[]
) RETURNS SETOF driftway.notice LANGUAGE plpgsql AS $$
DECLARE
    _now timestamptz := driftway.now();
    _watchers text[] := array_remove(ARRAY[_watcher], NULL);
    _declared jsonb;
    _retired text[];
    _created uuid[];
    _rejected uuid[];
    _lock_timeout text := set_config('lock_timeout', driftway.insert_lock_timeout(), true);
BEGIN
    IF array_position(_queues, NULL) IS NOT NULL THEN
        -- Look each type up once, however many of the batch's runs have it.
        SELECT jsonb_object_agg(t.type, driftway.declared_queue(t.type)) INTO _declared
        FROM (SELECT DISTINCT unnest(_types) AS type) t;
        _queues := ARRAY(
            SELECT coalesce(s.queue, _declared ->> s.type)
            FROM unnest(_queues, _types) s (queue, type));
    END IF;
    IF EXISTS (SELECT FROM driftway.rollouts WHERE queue = ANY (_queues)) THEN
        _markers := ARRAY(
            SELECT coalesce(
                CASE WHEN NOT s.chosen THEN driftway.policy_marker(s.queue, s.workflow_id) END, s.marker)
            FROM unnest(_queues, _markers, _chosen, _workflow_ids)
                 s (queue, marker, chosen, workflow_id));
    END IF;
    _retired := driftway.hold_markers(_markers);
    IF _retired <> '{}' THEN
        RETURN QUERY SELECT 'retired', s.id::text, NULL, NULL, NULL
        FROM unnest(_ids, _markers, _chosen) s (id, marker, chosen)
        WHERE s.chosen AND s.marker = ANY (_retired);
    END IF;

    WITH created AS (
        INSERT INTO driftway.runs
            (id, workflow_id, type, queue, marker, start, started_at, due_at, deadline, watchers,
             priority, limit_key)
        SELECT s.id, s.workflow_id, s.type, s.queue,
               CASE WHEN s.marker = ANY (_retired) THEN '' ELSE s.marker END,
               s.start, _now, driftway.first_due(s.priority, s.limit_key, _now),
               _now + make_interval(secs => s.timeout), _watchers,
               coalesce(s.priority, 0), coalesce(s.limit_key, '')
        FROM unnest(_ids, _workflow_ids, _types, _queues, _markers, _starts, _timeouts, _chosen,
                    _priorities, _limit_keys)
             WITH ORDINALITY s (id, workflow_id, type, queue, marker, start, timeout, chosen,
                                priority, limit_key, ordinal)
        WHERE NOT (s.chosen AND s.marker = ANY (_retired))
        ORDER BY s.workflow_id COLLATE "C", s.ordinal  -- A fixed order prevents deadlocks.
        ON CONFLICT DO NOTHING
        RETURNING id
    )
    SELECT coalesce(array_agg(id), '{}') INTO _created FROM created;

    -- Check closed runs after the insert: before it, another run could start and close unseen.
    -- Now the new row is the id's only open run, so every other run with that id has committed.
    IF 'always' <> ANY (_reuses) THEN
        SELECT array_agg(h.run::uuid) INTO _rejected
        FROM driftway.id_holders(_ids, _workflow_ids, _reuses) h
        WHERE h.run::uuid = ANY (_created);
    END IF;
    IF array_remove(_handlers, NULL) <> '{}' THEN
        WITH with_message AS (
            SELECT m.id, m.workflow_id, m.message_id
            FROM unnest(_ids, _workflow_ids, _message_ids, _handlers)
                 m (id, workflow_id, message_id, handler)
            WHERE m.handler IS NOT NULL AND m.id = ANY (_created)
        ), first_seen AS (
            INSERT INTO driftway.start_receipts (run_id, workflow_id, message_id)
            SELECT * FROM with_message ON CONFLICT DO NOTHING RETURNING run_id
        )
        SELECT _rejected || array_agg(r.id) INTO _rejected
        FROM (SELECT id FROM with_message EXCEPT SELECT run_id FROM first_seen) r;
    END IF;
    IF _rejected IS NOT NULL THEN
        DELETE FROM driftway.runs WHERE id = ANY (_rejected);
        _created := ARRAY(SELECT unnest(_created) EXCEPT SELECT unnest(_rejected));
    END IF;

    IF driftway.may_have_blobs(_starts) THEN
        PERFORM driftway.hold_blobs(_ids, _starts);
    END IF;
    IF _extras IS NOT NULL THEN
        PERFORM driftway.apply_start_options(_created, _extras, _now);
    END IF;

    IF array_remove(_message_ids, NULL) <> '{}' THEN
        INSERT INTO driftway.receipts (run_id, message_id, handler)
        SELECT * FROM unnest(_ids, _message_ids, _handlers) m (id, message_id, handler)
        WHERE m.message_id IS NOT NULL AND m.id = ANY (_created);
    END IF;

    -- Look the runs up by id, so that a resent batch finds those that it created the first time.
    RETURN QUERY SELECT 'wake', r.id::text, driftway.start_kind(r.priority, r.limit_key), r.queue, r.marker
    FROM driftway.runs r WHERE r.id = ANY (_ids);
    IF cardinality(_created) < cardinality(_ids) THEN
        PERFORM driftway.await_standbys();
        RETURN QUERY SELECT * FROM driftway.id_holders(_ids, _workflow_ids, _reuses) h
        WHERE (SELECT true FROM driftway.runs r WHERE r.id = h.run::uuid) IS NULL;
    END IF;
END $$;
