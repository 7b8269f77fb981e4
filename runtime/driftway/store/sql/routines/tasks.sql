-- A worker's tasks are found by key. `IS NOT DISTINCT FROM` and `due_at IS NOT NULL` stand where
-- `=` and `worker IS NULL` would let a plan made on an empty table walk a partial index instead.

-- Of these tasks, end those that are cancelled and that nobody holds. The runs are locked.
CREATE FUNCTION driftway.finish_cancelled_tasks(_keys text[]) RETURNS SETOF driftway.notice
LANGUAGE plpgsql AS $$
DECLARE
    _runs uuid[];
    _generations integer[];
    _bodies text[];
BEGIN
    WITH gone AS (
        DELETE FROM driftway.tasks WHERE key = ANY (_keys) AND cancelled AND due_at IS NOT NULL
        RETURNING run_id, generation, step
    )
    SELECT array_agg(run_id), array_agg(generation),
           array_agg(format('{{ACTIVITY_CANCELLED}}', step))
    INTO _runs, _generations, _bodies FROM gone;
    RETURN QUERY SELECT * FROM driftway.append_to_inbox(_runs, _generations, _bodies);
END $$;

-- Lease those of these tasks that are free and that the worker may run. A sweep leases the limited.
CREATE FUNCTION driftway.claim_tasks(_worker uuid, _keys text[])
RETURNS SETOF driftway.notice LANGUAGE plpgsql AS $$
DECLARE
    _me driftway.workers;
    _offered text[] := _keys;
    _limited text[];
    _now timestamptz := driftway.now();
BEGIN
    SELECT * INTO _me FROM driftway.workers WHERE id = _worker FOR KEY SHARE;
    IF NOT FOUND THEN
        RETURN NEXT driftway.make_notice('dead', NULL);
        RETURN;
    END IF;
    _limited := driftway.hold_limits();
    _keys := ARRAY(
        SELECT key FROM driftway.tasks
        -- A stale stream entry must not cut a retry's delay short.
        WHERE key = ANY (_keys) AND due_at < 'infinity' AND (failure IS NULL OR due_at <= _now)
          AND limit_key = '' AND queue <> ALL (_limited)
          AND ARRAY[queue] <@ _me.queues AND ARRAY[name] <@ _me.activities
          AND driftway.serves_marker(_me.markers, marker) AND crashes < {{CRASH_THRESHOLD}}
        FOR UPDATE SKIP LOCKED);
    IF cardinality(_keys) < cardinality(_offered) THEN
        RETURN QUERY SELECT 'limited', NULL, NULL, NULL, NULL FROM driftway.tasks t
        WHERE t.key = ANY (_offered)
          AND (t.limit_key <> '' OR (SELECT true FROM driftway.limits l WHERE l.queue = t.queue))
        LIMIT 1;
    END IF;
    -- The worker loads what it claims in one reply. Sweeps find the rest.
    _keys := ARRAY(
        SELECT t.key FROM (
            SELECT key, sum(octet_length(call)) OVER (ROWS UNBOUNDED PRECEDING EXCLUDE CURRENT ROW)
            FROM driftway.tasks WHERE key = ANY (_keys)
        ) t (key, before) WHERE coalesce(t.before, 0) < {{CLAIM_BYTES}});
    RETURN QUERY UPDATE driftway.tasks SET worker = _worker, due_at = NULL WHERE key = ANY (_keys)
    RETURNING 'task', NULL, key, NULL, NULL;
END $$;

CREATE FUNCTION driftway.load_tasks(_keys text[]) RETURNS TABLE (
    key text, run text, workflow_id text, attempt integer, call text, deadline float8, progress text
) LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN QUERY
    SELECT t.key, t.run_id::text,
           (SELECT r.workflow_id FROM driftway.runs r WHERE r.id = t.run_id),
           t.attempt, t.call, driftway.epoch_seconds(t.deadline), t.progress
    FROM driftway.tasks t WHERE t.key = ANY (_keys);
END $$;

-- End attempts. One with a delay is tried again; the others' outcomes go to their runs' inboxes.
-- Only the holder of the lease, on that attempt, is heard.
CREATE FUNCTION driftway.finish_tasks(
    _worker uuid, _runs uuid[], _keys text[], _attempts integer[], _outcomes text[],
    _delays float8[], _progress text[], _spent boolean[]
) RETURNS SETOF driftway.notice LANGUAGE plpgsql AS $$
DECLARE
    _now timestamptz;
    _generations integer[];
    _bodies text[];
BEGIN
    PERFORM driftway.lock_runs(_runs);
    IF array_remove(_delays, NULL) <> '{}' THEN
        _now := driftway.now();
        UPDATE driftway.tasks t
        SET worker = NULL, attempt = t.attempt + f.spent::integer, failure = f.outcome,
            due_at = _now + make_interval(secs => f.delay), progress = f.progress,
            crashes = 0, struck = false, fatal = NULL
        FROM unnest(_keys, _attempts, _outcomes, _delays, _progress, _spent)
             f (key, attempt, outcome, delay, progress, spent)
        WHERE t.key = ANY (_keys) AND t.key = f.key AND f.delay IS NOT NULL
          AND t.worker IS NOT DISTINCT FROM _worker AND t.attempt = f.attempt;
        RETURN QUERY SELECT * FROM driftway.finish_cancelled_tasks(_keys);
    END IF;
    WITH gone AS (
        DELETE FROM driftway.tasks t
        USING unnest(_keys, _attempts, _outcomes) WITH ORDINALITY f (key, attempt, outcome, place)
        WHERE t.key = ANY (_keys) AND t.key = f.key
          AND t.worker IS NOT DISTINCT FROM _worker AND t.attempt = f.attempt
        RETURNING t.run_id, t.generation, f.outcome, f.place
    )
    SELECT array_agg(run_id ORDER BY place), array_agg(generation ORDER BY place),
           array_agg(outcome ORDER BY place)
    INTO _runs, _generations, _bodies FROM gone;
    RETURN QUERY SELECT * FROM driftway.append_to_inbox(_runs, _generations, _bodies);
END $$;

-- Give tasks back for others to run. No attempt is used.
CREATE FUNCTION driftway.release_tasks(_worker uuid, _keys text[], _crashed boolean)
RETURNS SETOF driftway.notice LANGUAGE plpgsql AS $$
DECLARE
    _now timestamptz := driftway.now();
BEGIN
    PERFORM driftway.lock_runs(ARRAY(SELECT run_id FROM driftway.tasks WHERE key = ANY (_keys)));
    RETURN QUERY
    WITH freed AS (
        UPDATE driftway.tasks SET worker = NULL, due_at = _now, crashes = crashes + _crashed::integer
        WHERE key = ANY (_keys) AND worker IS NOT DISTINCT FROM _worker
        RETURNING key, name, queue, marker
    )
    SELECT 'offer', name, key, queue, marker FROM freed;
    RETURN QUERY SELECT * FROM driftway.finish_cancelled_tasks(_keys);
END $$;

-- Takes no run's lock, so it must not wait for a task's. What it skips goes with the next call.
CREATE FUNCTION driftway.save_progress(_worker uuid, _keys text[], _progress text[])
RETURNS SETOF driftway.notice LANGUAGE plpgsql AS $$
DECLARE
    _free text[] := ARRAY(
        SELECT key FROM driftway.tasks
        WHERE key = ANY (_keys) AND worker IS NOT DISTINCT FROM _worker FOR UPDATE SKIP LOCKED);
BEGIN
    RETURN QUERY UPDATE driftway.tasks t SET progress = p.progress
    FROM unnest(_keys, _progress) p (key, progress) WHERE t.key = ANY (_free) AND t.key = p.key
    RETURNING 'task', NULL, t.key, NULL, NULL;
END $$;

-- Fail tasks that reached a timeout while nobody held them.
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
    WITH gone AS (
        DELETE FROM driftway.tasks
        WHERE key = ANY (_keys) AND due_at < 'infinity' AND (deadline <= _now) IS TRUE
        RETURNING run_id, generation, step, attempt
    )
    SELECT array_agg(run_id), array_agg(generation), array_agg(format(
        '{{TIMED_OUT_IN_QUEUE}}', step, attempt - 1))
    INTO _runs, _generations, _bodies FROM gone;
    RETURN QUERY SELECT * FROM driftway.append_to_inbox(_runs, _generations, _bodies);
END $$;

CREATE FUNCTION driftway.held_tasks(_worker uuid)
RETURNS TABLE (key text, cancelled boolean) LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN QUERY SELECT t.key, t.cancelled FROM driftway.tasks t WHERE t.worker = _worker;
END $$;
