-- A task after it is leased: loading it, ending its attempt, and giving it back. admission.sql
-- takes the leases.
--
-- These routines find tasks by key. They say `worker IS NOT DISTINCT FROM` and `due_at IS NOT NULL`
-- because `=` and `worker IS NULL` would let a plan made on an empty table scan a partial index.

-- Record the cancellation of those of these tasks that are cancelled and that no worker holds.
-- The caller has locked their runs.
CREATE FUNCTION driftway.finish_cancelled_tasks(_keys text[]) RETURNS SETOF driftway.notice
LANGUAGE plpgsql AS $$
DECLARE
    _runs uuid[];
    _generations integer[];
    _bodies text[];
BEGIN
    WITH deleted AS (
        DELETE FROM driftway.tasks WHERE key = ANY (_keys) AND cancelled AND due_at IS NOT NULL
        RETURNING run_id, generation, step
    )
    SELECT array_agg(run_id), array_agg(generation),
           array_agg(format('{{ACTIVITY_CANCELLED}}', step))
    INTO _runs, _generations, _bodies FROM deleted;
    RETURN QUERY SELECT * FROM driftway.append_to_inbox(_runs, _generations, _bodies);
END $$;

-- Read leased tasks. This is apart from lease_tasks so that no lock is held during a large reply.
CREATE FUNCTION driftway.load_tasks(_keys text[]) RETURNS TABLE (
    key text, run text, workflow_id text, attempt integer, call text, deadline float8, progress text,
    priority smallint, has_run_key boolean
) LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN QUERY
    SELECT t.key, t.run_id::text,
           (SELECT r.workflow_id FROM driftway.runs r WHERE r.id = t.run_id),
           t.attempt, t.call, driftway.epoch_seconds(t.deadline), t.progress, t.priority,
           t.run_key <> ''
    FROM driftway.tasks t WHERE t.key = ANY (_keys);
END $$;

-- End attempts. One with a delay is retried, and any other's outcome goes to its run's inbox.
-- An attempt is ignored unless this worker holds the lease and the attempt number matches.
CREATE FUNCTION driftway.finish_tasks(
    _worker uuid, _runs uuid[], _keys text[], _attempts integer[], _outcomes text[],
    _delays float8[], _progress text[], _uses_attempts boolean[]
) RETURNS SETOF driftway.notice LANGUAGE plpgsql AS $$
DECLARE
    _now timestamptz;
    _generations integer[];
    _bodies text[];
BEGIN
    PERFORM driftway.lock_runs(_runs);
    IF array_remove(_delays, NULL) <> '{}' THEN
        _now := driftway.now();
        PERFORM driftway.hold_progress_blobs(_keys, _progress);
        UPDATE driftway.tasks t
        SET worker = NULL, attempt = t.attempt + f.uses_attempt::integer, failure = f.outcome,
            due_at = _now + make_interval(secs => f.delay), progress = f.progress,
            deadline = driftway.not_before(t.deadline, _now), crashes = 0, struck = false, fatal = NULL
        FROM unnest(_keys, _attempts, _outcomes, _delays, _progress, _uses_attempts)
             f (key, attempt, outcome, delay, progress, uses_attempt)
        WHERE t.key = ANY (_keys) AND t.key = f.key AND f.delay IS NOT NULL
          AND t.worker IS NOT DISTINCT FROM _worker AND t.attempt = f.attempt;
        RETURN QUERY SELECT * FROM driftway.finish_cancelled_tasks(_keys);
    END IF;
    WITH deleted AS (
        DELETE FROM driftway.tasks t
        USING unnest(_keys, _attempts, _outcomes) WITH ORDINALITY f (key, attempt, outcome, ordinal)
        WHERE t.key = ANY (_keys) AND t.key = f.key
          AND t.worker IS NOT DISTINCT FROM _worker AND t.attempt = f.attempt
        RETURNING t.run_id, t.generation, f.outcome, f.ordinal
    )
    SELECT array_agg(run_id ORDER BY ordinal), array_agg(generation ORDER BY ordinal),
           array_agg(outcome ORDER BY ordinal)
    INTO _runs, _generations, _bodies FROM deleted;
    RETURN QUERY SELECT * FROM driftway.append_to_inbox(_runs, _generations, _bodies);
END $$;

-- Give up leases, so that any worker can run the tasks. No attempt is used. This waits for no lock, so
-- it leaves out a task that is locked, and a cancelled one whose run is. The caller tries those again.
CREATE FUNCTION driftway.release_tasks(_worker uuid, _keys text[])
RETURNS SETOF driftway.notice LANGUAGE plpgsql AS $$
DECLARE
    _now timestamptz := driftway.now();
    _runs uuid[] := driftway.try_lock_runs(ARRAY(
        SELECT run_id FROM driftway.tasks WHERE key = ANY (_keys) AND cancelled));
BEGIN
    _keys := ARRAY(SELECT key FROM driftway.tasks
                   WHERE key = ANY (_keys) AND worker IS NOT DISTINCT FROM _worker
                     AND (NOT cancelled OR run_id = ANY (_runs)) FOR UPDATE SKIP LOCKED);
    RETURN QUERY
    WITH released AS (
        UPDATE driftway.tasks
        SET worker = NULL, due_at = _now, deadline = driftway.not_before(deadline, _now)
        WHERE key = ANY (_keys)
        RETURNING key, name, queue, marker
    )
    SELECT 'offer', name, key, queue, marker FROM released;
    RETURN QUERY SELECT * FROM driftway.finish_cancelled_tasks(_keys);
END $$;

-- Store heartbeat progress. This takes no run's lock, so by the lock order it must not wait for a
-- task's. It returns the tasks that it updated, and the worker sends the others again.
CREATE FUNCTION driftway.save_progress(_worker uuid, _keys text[], _progress text[])
RETURNS SETOF driftway.notice LANGUAGE plpgsql AS $$
DECLARE
    _locked text[];
BEGIN
    PERFORM driftway.hold_progress_blobs(_keys, _progress);  -- This may wait, so it holds no task yet.
    _locked := ARRAY(
        SELECT key FROM driftway.tasks
        WHERE key = ANY (_keys) AND worker IS NOT DISTINCT FROM _worker FOR UPDATE SKIP LOCKED);
    RETURN QUERY UPDATE driftway.tasks t SET progress = p.progress
    FROM unnest(_keys, _progress) p (key, progress) WHERE t.key = ANY (_locked) AND t.key = p.key
    RETURNING 'task', NULL, t.key, NULL, NULL;
END $$;

-- Time out tasks that no worker holds: those waiting in a queue, and those awaiting async completion.
CREATE FUNCTION driftway.expire_tasks(_keys text[]) RETURNS SETOF driftway.notice
LANGUAGE plpgsql AS $$
DECLARE
    _now timestamptz := driftway.now();
    _runs uuid[];
    _generations integer[];
    _bodies text[];
BEGIN
    PERFORM driftway.lock_runs(ARRAY(SELECT run_id FROM driftway.tasks WHERE key = ANY (_keys)));
    RETURN QUERY SELECT * FROM driftway.time_out_async_tasks(_keys);
    WITH deleted AS (
        DELETE FROM driftway.tasks
        WHERE key = ANY (_keys) AND due_at < 'infinity' AND (deadline <= _now) IS TRUE
        RETURNING run_id, generation, step, attempt
    )
    SELECT array_agg(run_id), array_agg(generation), array_agg(format(
        '{{TIMED_OUT_IN_QUEUE}}', step, attempt - 1))
    INTO _runs, _generations, _bodies FROM deleted;
    RETURN QUERY SELECT * FROM driftway.append_to_inbox(_runs, _generations, _bodies);
END $$;

-- The tasks that a worker has leased. A bounded scan (scans.sql) looks only at _keys, because under an
-- old snapshot `tasks_leased` keeps an entry for every task that the worker has finished.
CREATE FUNCTION driftway.held_tasks(_worker uuid, _keys text[], _since float8)
RETURNS SETOF driftway.notice LANGUAGE plpgsql STABLE AS $$
DECLARE
    _read_before bigint := driftway.entries_read('driftway.tasks_leased');
    _held bigint;
BEGIN
    IF _since IS NULL THEN
        RETURN QUERY SELECT 'task', NULL, key, cancelled::text, NULL
        FROM driftway.tasks WHERE worker = _worker;
    ELSE
        RETURN QUERY SELECT 'task', NULL, key, cancelled::text, NULL
        FROM driftway.tasks WHERE key = ANY (_keys) AND worker IS NOT DISTINCT FROM _worker;
    END IF;
    GET DIAGNOSTICS _held = ROW_COUNT;
    RETURN NEXT driftway.scan_report(pg_current_snapshot(), now(), NULL,
        driftway.entries_read('driftway.tasks_leased') - _read_before - _held);
END $$;

-- The run that a task key, or a run id as text, belongs to. A task's key starts with its run's id.
CREATE FUNCTION driftway.run_of_key(_key text) RETURNS uuid LANGUAGE sql IMMUTABLE AS $$
    SELECT left(_key, 36)::uuid
$$;
