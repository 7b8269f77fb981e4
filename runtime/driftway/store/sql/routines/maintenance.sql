-- Periodic work that any worker can do, because it needs no workflow code.

-- The earliest timeout or schedule tick between these times, and the cost of finding it.
CREATE FUNCTION driftway.oldest_overdue(
    _from timestamptz, _now timestamptz, OUT oldest timestamptz, OUT entries_read bigint
) LANGUAGE plpgsql AS $$
DECLARE
    _indexes regclass[] := ARRAY['driftway.runs_deadline', 'driftway.tasks_deadline',
                                 'driftway.tasks_outside', 'driftway.schedules_due'];
    _read_before bigint := driftway.entries_read(VARIADIC _indexes);
BEGIN
    oldest := least(
        (SELECT deadline FROM driftway.runs
         WHERE deadline BETWEEN _from AND _now AND closed_at IS NULL ORDER BY deadline LIMIT 1),
        (SELECT deadline FROM driftway.tasks
         WHERE deadline BETWEEN _from AND _now AND worker IS NULL ORDER BY deadline LIMIT 1),
        (SELECT lapses_at FROM driftway.tasks
         WHERE lapses_at BETWEEN _from AND _now ORDER BY lapses_at LIMIT 1),
        (SELECT due_at FROM driftway.schedules
         WHERE due_at BETWEEN _from AND _now ORDER BY due_at LIMIT 1));
    entries_read := driftway.entries_read(VARIADIC _indexes) - _read_before;
END $$;

-- Whether no other transaction holds this run. Pages of overdue work leave held runs out, or a
-- transaction that holds a page of them would hide all the others. The cost makes Postgres ask last.
CREATE FUNCTION driftway.is_unlocked(_run uuid) RETURNS boolean LANGUAGE plpgsql COST 10000 AS $$
BEGIN
    RETURN driftway.try_lock_runs(ARRAY[_run]) <> '{}'
        OR NOT EXISTS (SELECT FROM driftway.runs WHERE id = _run);
END $$;

-- List what needs attention: expired leases and timeouts, runs to block, poison candidates and due
-- schedules. It also reports the retention period and the oldest schema version that may still run.
CREATE FUNCTION driftway.find_overdue(_worker uuid, _since float8) RETURNS SETOF driftway.notice
LANGUAGE plpgsql AS $$
DECLARE
    _snapshot pg_snapshot := pg_current_snapshot();
    _now timestamptz := driftway.now();
    _overdue record := driftway.oldest_overdue(driftway.scan_start(_since), _now);
    _from timestamptz := least(_overdue.oldest, _now);
BEGIN
    RETURN NEXT driftway.scan_report(_snapshot, _now, _from, _overdue.entries_read);
    RETURN QUERY SELECT 'expired worker', NULL, id::text, NULL, NULL FROM driftway.workers
    WHERE expires_at < clock_timestamp() AND id <> _worker;
    RETURN QUERY SELECT 'expired worker', NULL, worker::text, NULL, NULL FROM driftway.ended_leases
    WHERE has_tasks;
    RETURN QUERY SELECT 'lease', NULL, extract(epoch FROM expires_at - clock_timestamp())::text, NULL, NULL
    FROM driftway.workers WHERE id = _worker;
    RETURN QUERY SELECT 'expired run', id::text, NULL, NULL, NULL FROM driftway.runs
    WHERE deadline BETWEEN _from AND _now AND closed_at IS NULL AND driftway.is_unlocked(id)
    ORDER BY deadline LIMIT {{OVERDUE_BATCH}};
    RETURN QUERY SELECT 'expired task', NULL, key, NULL, NULL FROM driftway.tasks
    WHERE deadline BETWEEN _from AND _now AND worker IS NULL AND driftway.is_unlocked(run_id)
    ORDER BY deadline LIMIT {{OVERDUE_BATCH}};
    RETURN QUERY SELECT 'expired task', NULL, key, NULL, NULL FROM driftway.tasks
    WHERE lapses_at BETWEEN _from AND _now AND driftway.is_unlocked(run_id)
    ORDER BY lapses_at LIMIT {{OVERDUE_BATCH}};
    -- Runs that were handed to other builds, whose workers have all gone since.
    RETURN QUERY SELECT 'unmovable', r.id::text, NULL, NULL, NULL FROM (
        SELECT * FROM driftway.runs WHERE block IS NOT NULL AND status = 'running'
        ORDER BY status, id LIMIT {{OVERDUE_BATCH}}) r
    WHERE r.refused <> '{}' AND driftway.find_other_worker(r) IS NULL;
    RETURN QUERY SELECT 'deferred', run_id::text, NULL, NULL, NULL
    FROM driftway.deferred_deliveries ORDER BY run_id LIMIT 1;
    RETURN QUERY SELECT 'ended wait', w.id::text, NULL, NULL, NULL
    FROM driftway.ended_build_waits(_now) w (id);
    RETURN QUERY SELECT 'suspect', NULL, s.key, NULL, NULL
    FROM driftway.poison_candidates(_worker) s LIMIT 1;
    RETURN QUERY SELECT 'tick', NULL, extract(epoch FROM due_at - _now)::text, NULL, NULL
    FROM driftway.schedules
    WHERE due_at BETWEEN _from AND _now + interval '{{MAINTENANCE_SECONDS}} seconds'
      AND NOT (overlap = 'wait' AND driftway.any_open(runs))
    ORDER BY due_at LIMIT 1;
    RETURN QUERY SELECT 'retention', NULL, seconds::text, NULL, NULL FROM driftway.retention
    WHERE seconds IS NOT NULL;
    RETURN QUERY SELECT 'oldest reader', NULL, max(oldest_reader)::text, NULL, NULL
    FROM driftway.migrations;
END $$;

-- End a worker's lease and release its tasks. A worker ends its own when it stops. With _crashed,
-- it ends another worker's, if that has expired. Tasks that are locked are left for a later call.
CREATE FUNCTION driftway.end_lease(_worker uuid, _crashed boolean)
RETURNS SETOF driftway.notice LANGUAGE plpgsql AS $$
DECLARE
    _ended driftway.workers;
BEGIN
    -- Otherwise a limit that is being set could give this worker permits that are never released.
    PERFORM driftway.hold_limits();
    DELETE FROM driftway.workers
    WHERE id = _worker AND (NOT _crashed OR expires_at < clock_timestamp()) RETURNING * INTO _ended;
    IF FOUND THEN
        RETURN NEXT driftway.make_notice('accepted', NULL);
        IF _crashed THEN
            RETURN QUERY SELECT * FROM driftway.record_crash(_ended);
        END IF;
        DELETE FROM driftway.ended_leases WHERE worker = ANY (ARRAY(
            SELECT worker FROM driftway.ended_leases
            WHERE NOT has_tasks AND ended_at < now() - interval '24 hours' FOR UPDATE SKIP LOCKED));
    ELSE
        UPDATE driftway.ended_leases SET has_tasks = false WHERE worker = _worker AND has_tasks;
        IF NOT FOUND THEN
            RETURN;
        END IF;
    END IF;
    RETURN QUERY SELECT * FROM driftway.release_tasks(
        _worker, ARRAY(SELECT key FROM driftway.tasks WHERE worker = _worker));
    IF EXISTS (SELECT FROM driftway.tasks WHERE worker = _worker) THEN
        INSERT INTO driftway.ended_leases (worker, code, has_tasks)
        VALUES (_worker, coalesce(_ended.code, ''), true)
        ON CONFLICT (worker) DO UPDATE SET has_tasks = true;
    END IF;
    RETURN QUERY SELECT * FROM driftway.release_permits(
        ARRAY(SELECT id FROM driftway.held_permits(_worker)));
END $$;
