-- Sweeps claim overdue work straight from the tables. They never publish it to Redis again.
--
-- A backlog is the waiting work of one queue, compatibility marker and workflow type or activity. A
-- sweep first reads the earliest due time of every backlog, which also tells it when to sweep again
-- ('next', in seconds). The backlogs that are due share the worker's capacity evenly, in random
-- order. Oldest first would keep a quiet queue or marker waiting until a busy one had drained.

-- The row that tells a worker in how many seconds to sweep again.
CREATE FUNCTION driftway.next_due(_due_at timestamptz, _now timestamptz) RETURNS driftway.notice
LANGUAGE sql STABLE AS $$
    SELECT driftway.make_notice('next', NULL, extract(epoch FROM _due_at - _now)::text)
$$;

-- The backlogs of runs that a sweep must look at. A full scan skips through the index from one type
-- to the next, so a queue with no open runs costs one lookup, however many types there are. A bounded
-- scan tries every type, because skipping would read the dead entries before _since.
CREATE FUNCTION driftway.run_backlogs(_queues text[], _markers text[], _types text[], _since float8)
RETURNS TABLE (q text, m text, t text) LANGUAGE plpgsql STABLE AS $$
BEGIN
    IF _since IS NOT NULL THEN
        RETURN QUERY SELECT * FROM unnest(_queues) a, unnest(_markers) b, unnest(_types) c;
        RETURN;
    END IF;
    RETURN QUERY WITH RECURSIVE backlog (queue, marker, type) AS (
        SELECT a, b, '' COLLATE "C" FROM unnest(_queues) a, unnest(_markers) b
        UNION ALL
        SELECT b.queue, b.marker, next.type FROM backlog b, LATERAL (
            SELECT r.type FROM driftway.runs r
            WHERE r.queue = b.queue AND r.marker = b.marker AND r.type > b.type
              AND r.closed_at IS NULL
            ORDER BY r.type LIMIT 1) next
    )
    SELECT queue, marker, type COLLATE "default" FROM backlog WHERE type = ANY (_types);
END $$;

-- Claim up to _capacity due runs for _claim seconds, skipping those that this build has failed on.
-- The `item` of a run that has not begun is 'new'.
CREATE FUNCTION driftway.sweep_runs(
    _queues text[], _markers text[], _types text[], _code text, _capacity integer, _claim float8,
    _since float8
) RETURNS SETOF driftway.notice LANGUAGE plpgsql AS $$
DECLARE
    _snapshot pg_snapshot := pg_current_snapshot();
    _read_before bigint := driftway.entries_read('driftway.runs_open');
    _now timestamptz := driftway.now();
    _from timestamptz := driftway.scan_start(_since);
    _oldest timestamptz;
    _backlog record;
    _done integer := 0;
    _share integer;
    _useful_reads bigint := cardinality(_queues)::bigint * cardinality(_markers) * cardinality(_types);
    _ids uuid[];
BEGIN
    FOR _backlog IN
        SELECT q, m, t, head.due_at, count(*) FILTER (WHERE head.due_at <= _now) OVER () AS due,
               min(head.due_at) OVER () AS oldest
        FROM driftway.run_backlogs(_queues, _markers, _types, _since),
        LATERAL (SELECT due_at FROM driftway.runs
                 WHERE queue = q AND marker = m AND type = t AND closed_at IS NULL
                   AND due_at BETWEEN _from AND driftway.scan_end(_since, _now)
                   AND (_code = ANY (refused)) IS NOT TRUE AND crashes < {{CRASH_THRESHOLD}}
                 ORDER BY due_at LIMIT 1) head
        ORDER BY greatest(head.due_at, _now), random()
    LOOP
        _oldest := _backlog.oldest;
        IF _backlog.due_at > _now OR _capacity <= 0 THEN
            RETURN NEXT driftway.next_due(_backlog.due_at, _now);
            EXIT;
        END IF;
        _share := 1 + (_capacity - 1) / (_backlog.due - _done);
        -- Runs that have begun go first. The share is rounded at random, as it may be a single run.
        -- This says `status`, not `closed_at`, so that only the index `runs_begun` fits it.
        _ids := ARRAY(SELECT id FROM driftway.runs
                      WHERE queue = _backlog.q AND marker = _backlog.m AND type = _backlog.t
                        AND (start IS NULL OR generation > 0) AND status = 'running'
                        AND due_at BETWEEN _backlog.due_at AND _now
                        AND (_code = ANY (refused)) IS NOT TRUE AND crashes < {{CRASH_THRESHOLD}}
                      ORDER BY due_at LIMIT floor(_share * {{BEGUN_SHARE}} + random())
                      FOR NO KEY UPDATE SKIP LOCKED);
        -- The rest goes to the runs that have waited longest, so that new starts are not starved.
        _ids := _ids || ARRAY(SELECT id FROM driftway.runs
                      WHERE queue = _backlog.q AND marker = _backlog.m AND type = _backlog.t
                        AND closed_at IS NULL AND due_at BETWEEN _backlog.due_at AND _now
                        AND id <> ALL (_ids)
                        AND (_code = ANY (refused)) IS NOT TRUE AND crashes < {{CRASH_THRESHOLD}}
                      ORDER BY due_at LIMIT _share - cardinality(_ids)
                      FOR NO KEY UPDATE SKIP LOCKED);
        -- A claim only postpones the due time. It counts as a crash until a commit resets the count.
        RETURN QUERY UPDATE driftway.runs
        SET due_at = _now + make_interval(secs => _claim), crashes = crashes + 1
        WHERE id = ANY (_ids)
        RETURNING 'run', id::text, CASE WHEN start IS NOT NULL AND generation = 0 THEN 'new' END,
                  NULL, NULL;
        _capacity := _capacity - cardinality(_ids);
        _useful_reads := _useful_reads + cardinality(_ids);
        _done := _done + 1;
    END LOOP;
    RETURN NEXT driftway.scan_report(_snapshot, _now, least(_oldest, _now),
        driftway.entries_read('driftway.runs_open') - _read_before - _useful_reads);
END $$;

-- The compatibility markers that have work on these queues, for a worker that serves `*`. It skips
-- from one marker to the next in the indexes instead of scanning them.
CREATE FUNCTION driftway.markers_in_use(_queues text[]) RETURNS SETOF text
LANGUAGE plpgsql STABLE AS $$
DECLARE
    _queue text;
    _marker text;
BEGIN
    FOREACH _queue IN ARRAY _queues LOOP
        _marker := '';
        LOOP
            _marker := least(
                (SELECT marker FROM driftway.runs
                 WHERE queue = _queue AND marker > _marker AND closed_at IS NULL
                 ORDER BY marker LIMIT 1),
                (SELECT marker FROM driftway.tasks
                 WHERE queue = _queue AND marker > _marker AND worker IS NULL
                 ORDER BY marker LIMIT 1));
            EXIT WHEN _marker IS NULL;
            RETURN NEXT _marker;
        END LOOP;
    END LOOP;
END $$;
