-- Periodic work that any worker can do, because it needs no workflow code.

-- List what needs attention: expired leases and timeouts, runs to block, poison candidates and due
-- schedules. It also reports the retention period and the oldest schema version that may still run.
CREATE FUNCTION driftway.find_overdue(_worker uuid) RETURNS SETOF driftway.notice
LANGUAGE plpgsql AS $$
DECLARE
    _now timestamptz := driftway.now();
BEGIN
    RETURN QUERY SELECT 'expired worker', NULL, id::text, NULL, NULL FROM driftway.workers
    WHERE expires_at < clock_timestamp() AND id <> _worker;
    RETURN QUERY SELECT 'expired run', id::text, NULL, NULL, NULL FROM driftway.runs
    WHERE deadline <= _now AND closed_at IS NULL ORDER BY deadline LIMIT {{OVERDUE_BATCH}};
    RETURN QUERY SELECT 'expired task', NULL, key, NULL, NULL FROM driftway.tasks
    WHERE deadline <= _now AND worker IS NULL ORDER BY deadline LIMIT {{OVERDUE_BATCH}};
    RETURN QUERY SELECT 'expired task', NULL, key, NULL, NULL FROM driftway.tasks
    WHERE lapses_at <= _now ORDER BY lapses_at LIMIT {{OVERDUE_BATCH}};
    -- Runs that were handed to other builds, whose workers have all gone since.
    RETURN QUERY SELECT 'unmovable', r.id::text, NULL, NULL, NULL FROM (
        SELECT * FROM driftway.runs WHERE block IS NOT NULL AND status = 'running'
        ORDER BY status, id LIMIT {{OVERDUE_BATCH}}) r
    WHERE r.refused <> '{}' AND driftway.find_other_worker(r) IS NULL;
    RETURN QUERY SELECT 'ended wait', w.id::text, NULL, NULL, NULL
    FROM driftway.ended_build_waits(_now) w (id);
    RETURN QUERY SELECT 'suspect', NULL, s.key, NULL, NULL
    FROM driftway.poison_candidates(_worker) s LIMIT 1;
    RETURN QUERY SELECT 'tick', NULL, extract(epoch FROM due_at - _now)::text, NULL, NULL
    FROM driftway.schedules
    WHERE due_at <= _now + interval '{{MAINTENANCE_SECONDS}} seconds'
      AND NOT (overlap = 'wait' AND driftway.any_open(runs))
    ORDER BY due_at LIMIT 1;
    RETURN QUERY SELECT 'retention', NULL, seconds::text, NULL, NULL FROM driftway.retention
    WHERE seconds IS NOT NULL;
    RETURN QUERY SELECT 'oldest reader', NULL, max(oldest_reader)::text, NULL, NULL
    FROM driftway.migrations;
END $$;

-- End a worker's lease and release its tasks. A worker ends its own when it stops. With _crashed,
-- it ends another worker's, if that has expired.
CREATE FUNCTION driftway.end_lease(_worker uuid, _crashed boolean)
RETURNS SETOF driftway.notice LANGUAGE plpgsql AS $$
DECLARE
    _ended driftway.workers;
    _keys text[];
    _runs uuid[];
BEGIN
    -- Otherwise a limit that is being set could give this worker permits that are never released.
    PERFORM driftway.hold_limits();
    DELETE FROM driftway.workers
    WHERE id = _worker AND (NOT _crashed OR expires_at < clock_timestamp()) RETURNING * INTO _ended;
    IF NOT FOUND THEN
        RETURN;
    END IF;
    RETURN NEXT driftway.make_notice('accepted', NULL);
    SELECT array_agg(key), array_agg(run_id) INTO _keys, _runs
    FROM driftway.tasks WHERE worker = _worker;
    IF _crashed AND _ended.trial IS NOT NULL THEN
        PERFORM driftway.lock_runs(_runs || driftway.run_of_key(_ended.trial));
        RETURN QUERY SELECT * FROM driftway.record_isolated_crash(_ended);
    END IF;
    RETURN QUERY SELECT * FROM driftway.release_tasks(_worker, _keys, _crashed);
    RETURN QUERY SELECT * FROM driftway.release_permits(
        ARRAY(SELECT id FROM driftway.held_permits(_worker)));
END $$;
