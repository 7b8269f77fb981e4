-- The parts of a commit that most turns do not have. They arrive as one JSON object of lists, in
-- which each entry names its run, so a turn without them pays nothing for them.

-- Create child runs. If a child's workflow id is in use, its parent gets the `if_taken` outcome.
CREATE FUNCTION driftway.start_children(_committed uuid[], _children json, _routes json, _now timestamptz)
RETURNS SETOF driftway.notice LANGUAGE plpgsql AS $$
DECLARE
    _parents uuid[];
    _generations integer[];
    _bodies text[];
    _created uuid[];
    _lock_timeout text := set_config('lock_timeout', driftway.insert_lock_timeout(), true);
BEGIN
    WITH child AS (
        SELECT * FROM json_to_recordset(_children) c (
            run uuid, generation integer, step integer, parent_workflow_id text, id uuid,
            workflow_id text, type text, queue text, marker text, start text, timeout float8,
            on_parent_close text, if_taken text, priority integer, limit_key text)
        WHERE c.run = ANY (_committed)
    ), created AS (
        INSERT INTO driftway.runs (
            id, workflow_id, type, queue, marker, start, started_at, due_at, deadline,
            parent, parent_generation, parent_step, parent_workflow_id, on_parent_close,
            priority, limit_key, admitted)
        SELECT id, workflow_id, type, queue, marker, driftway.unstage(start, run || '/' || step),
               _now, driftway.first_due(priority, limit_key, _now), _now + make_interval(secs => timeout),
               run, generation, step, parent_workflow_id, on_parent_close,
               -- No limit holds a child back, because its parent may be what fills the limit.
               priority, limit_key, limit_key <> ''
        FROM child ORDER BY workflow_id COLLATE "C", step
        ON CONFLICT DO NOTHING
        RETURNING id
    )
    SELECT array_agg(m.id) FILTER (WHERE m.id IS NOT NULL),
           array_agg(c.run) FILTER (WHERE m.id IS NULL),
           array_agg(c.generation) FILTER (WHERE m.id IS NULL),
           array_agg(c.if_taken) FILTER (WHERE m.id IS NULL)
    INTO _created, _parents, _generations, _bodies FROM child c LEFT JOIN created m USING (id);

    IF _routes IS NOT NULL THEN
        PERFORM driftway.route_children(_committed, _routes);
    END IF;

    RETURN QUERY SELECT 'wake', r.id::text, driftway.start_kind(r.priority, r.limit_key), r.queue, r.marker
    FROM driftway.runs r WHERE r.id = ANY (_created);
    RETURN QUERY SELECT * FROM driftway.append_to_inbox(_parents, _generations, _bodies);
END $$;

-- Cancel tasks. One that is not leased ends here. One that is running is flagged, and its worker is
-- notified.
CREATE FUNCTION driftway.cancel_tasks(_keys text[]) RETURNS SETOF driftway.notice
LANGUAGE plpgsql AS $$
BEGIN
    RETURN QUERY
    WITH flagged AS (
        UPDATE driftway.tasks SET cancelled = true WHERE key = ANY (_keys) RETURNING worker
    )
    SELECT DISTINCT 'poke', NULL, NULL, worker::text, NULL FROM flagged WHERE worker IS NOT NULL;
    RETURN QUERY SELECT * FROM driftway.finish_cancelled_tasks(_keys);
END $$;

-- Continue as new: copy the ended run to an archived row, and reuse its row for the next run.
CREATE FUNCTION driftway.continue_run(
    _id uuid, _archived uuid, _outcome text, _start text, _now timestamptz
) RETURNS SETOF driftway.notice LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO driftway.runs (
        id, chain, generation, workflow_id, type, queue, marker, status, fingerprint, versions,
        seq, base_seq, started_at, closed_at, outcome, parent_workflow_id, priority, limit_key)
    SELECT _archived, id, generation, workflow_id, type, queue, marker, 'continued', fingerprint,
           versions, seq, base_seq, started_at, _now, _outcome, parent_workflow_id, priority, limit_key
    FROM driftway.runs WHERE id = _id;
    INSERT INTO driftway.attributes (run_id, key, value)
    SELECT _archived, key, value FROM driftway.attributes WHERE run_id = _id;
    UPDATE driftway.runs
    SET generation = generation + 1, base_seq = seq, start = _start, started_at = _now,
        fingerprint = NULL, versions = NULL, due_at = _now + driftway.delivery_grace()
    WHERE id = _id;
    IF driftway.may_have_blobs(ARRAY[_start]) THEN
        PERFORM driftway.hold_blobs(ARRAY[_id], ARRAY[_start]);
    END IF;
    RETURN NEXT driftway.make_notice('more', _id);
END $$;

-- Apply the extras of the runs whose turns were committed.
CREATE FUNCTION driftway.commit_extras(_committed uuid[], _extras json, _now timestamptz)
RETURNS SETOF driftway.notice LANGUAGE plpgsql AS $$
DECLARE
    _each record;
    _ids uuid[];
    _task_keys text[];
BEGIN
    FOR _each IN SELECT * FROM json_to_recordset(_extras -> 'versions') v (run uuid, versions jsonb)
                 WHERE v.run = ANY (_committed) LOOP
        UPDATE driftway.runs SET versions = coalesce(versions, '{}') || _each.versions
        WHERE id = _each.run;
    END LOOP;

    FOR _each IN SELECT * FROM json_to_recordset(_extras -> 'attributes') a (run uuid, changes jsonb)
                 WHERE a.run = ANY (_committed) LOOP
        PERFORM driftway.set_attributes(_each.run, _each.changes);
    END LOOP;

    FOR _each IN SELECT * FROM json_to_recordset(_extras -> 'replies')
                     r (run uuid, id text, body text)
                 WHERE r.run = ANY (_committed) LOOP
        RETURN QUERY
        UPDATE driftway.receipts
        SET reply = coalesce(_each.body, reply), handler_started = handler_started OR _each.body IS NULL
        WHERE run_id = _each.run AND message_id = _each.id AND watcher IS NOT NULL
        RETURNING 'tell', run_id::text, _each.id, watcher, NULL;
    END LOOP;

    IF _extras -> 'emitted' IS NOT NULL THEN
        FOR _each IN SELECT * FROM json_to_recordset(_extras -> 'emitted')
                         e (run uuid, generation integer, count integer, items text)
                     WHERE e.run = ANY (_committed) LOOP
            RETURN QUERY SELECT * FROM
                driftway.append_to_stream(_each.run, _each.generation, _each.count, _each.items);
        END LOOP;
    END IF;

    IF _extras -> 'outcomes' IS NOT NULL THEN
        SELECT array_agg(o.run) AS runs, array_agg(o.generation) AS generations, array_agg(o.body) AS bodies
        INTO _each FROM json_to_recordset(_extras -> 'outcomes') o (run uuid, generation integer, body text)
        WHERE o.run = ANY (_committed);
        RETURN QUERY SELECT * FROM driftway.append_to_inbox(_each.runs, _each.generations, _each.bodies);
    END IF;

    IF _extras -> 'children' IS NOT NULL THEN
        RETURN QUERY SELECT * FROM driftway.start_children(
            _committed, _extras -> 'children', _extras -> 'child_routes', _now);
    END IF;

    FOR _each IN SELECT * FROM json_to_recordset(_extras -> 'blobs') b (run uuid, children uuid[])
                 WHERE b.run = ANY (_committed) LOOP
        PERFORM driftway.hold_turn_blobs(_each.run, _each.children);
    END LOOP;

    -- After the children, which may be their targets, and before anything that stops those.
    IF _extras -> 'sends' IS NOT NULL THEN
        RETURN QUERY SELECT * FROM driftway.send_from_runs(_committed, _extras -> 'sends');
    END IF;

    SELECT array_agg(c.target::uuid) INTO _ids
    FROM json_to_recordset(_extras -> 'child_cancels') c (run uuid, target text)
    WHERE c.run = ANY (_committed);
    IF _ids IS NOT NULL THEN
        RETURN QUERY SELECT * FROM driftway.cancel_children(_ids, '{{CANCELLED_BY_PARENT}}');
    END IF;

    IF _extras -> 'task_routes' IS NOT NULL THEN
        RETURN QUERY SELECT * FROM driftway.route_tasks(_committed, _extras -> 'task_routes');
    END IF;

    IF _extras -> 'limit_keys' IS NOT NULL THEN
        PERFORM driftway.set_limit_keys(array_agg(k.task), array_agg(k.key))
        FROM json_to_recordset(_extras -> 'limit_keys') k (run uuid, task text, key text)
        WHERE k.run = ANY (_committed);
    END IF;

    -- A task's key cannot be worked out from history, so look for its step among the run's tasks.
    SELECT array_agg(t.key) INTO _task_keys
    FROM (SELECT c.run, array_agg(c.step) AS steps
          FROM json_to_recordset(_extras -> 'task_cancels') c (run uuid, step integer)
          WHERE c.run = ANY (_committed) GROUP BY c.run) c,
    LATERAL (SELECT key FROM driftway.tasks
             WHERE key > c.run::text AND key < c.run::text || '~' AND step = ANY (c.steps)
             OFFSET 0) t;
    IF _task_keys IS NOT NULL THEN
        RETURN QUERY SELECT * FROM driftway.cancel_tasks(_task_keys);
    END IF;

    SELECT array_agg(u.id::uuid) INTO _ids
    FROM json_array_elements_text(_extras -> 'needs_finalize') u (id)
    WHERE u.id::uuid = ANY (_committed);
    IF _ids IS NOT NULL THEN
        RETURN QUERY SELECT * FROM driftway.finalize_runs(_ids);
    END IF;

    FOR _each IN SELECT * FROM json_to_recordset(_extras -> 'continuations')
                     c (run uuid, archived uuid, outcome text, start text)
                 WHERE c.run = ANY (_committed) LOOP
        RETURN QUERY SELECT * FROM
            driftway.continue_run(_each.run, _each.archived, _each.outcome, _each.start, _now);
    END LOOP;
END $$;
