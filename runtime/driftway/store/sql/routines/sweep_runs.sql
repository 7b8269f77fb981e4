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

-- Claim up to _capacity due runs for _claim seconds, skipping those that this build has failed on.
CREATE FUNCTION driftway.sweep_runs(
    _queues text[], _markers text[], _types text[], _code text, _capacity integer, _claim float8
) RETURNS SETOF driftway.notice LANGUAGE plpgsql AS $$
DECLARE
    _now timestamptz := driftway.now();
    _backlog record;
    _done integer := 0;
    _ids uuid[];
BEGIN
    FOR _backlog IN
        SELECT q, m, t, head.due_at, count(*) FILTER (WHERE head.due_at <= _now) OVER () AS due
        FROM unnest(_queues) q, unnest(_markers) m, unnest(_types) t,
        LATERAL (SELECT due_at FROM driftway.runs
                 WHERE queue = q AND marker = m AND type = t AND closed_at IS NULL
                   AND due_at IS NOT NULL AND (_code = ANY (refused)) IS NOT TRUE
                   AND crashes < {{CRASH_THRESHOLD}}
                 ORDER BY due_at LIMIT 1) head
        ORDER BY greatest(head.due_at, _now), random()
    LOOP
        IF _backlog.due_at > _now OR _capacity <= 0 THEN
            RETURN NEXT driftway.next_due(_backlog.due_at, _now);
            RETURN;
        END IF;
        _ids := ARRAY(SELECT id FROM driftway.runs
                      WHERE queue = _backlog.q AND marker = _backlog.m AND type = _backlog.t
                        AND closed_at IS NULL AND due_at <= _now
                        AND (_code = ANY (refused)) IS NOT TRUE AND crashes < {{CRASH_THRESHOLD}}
                      ORDER BY due_at LIMIT 1 + (_capacity - 1) / (_backlog.due - _done)
                      FOR NO KEY UPDATE SKIP LOCKED);
        -- A claim only postpones the due time. It counts as a crash until a commit resets the count.
        RETURN QUERY UPDATE driftway.runs
        SET due_at = _now + make_interval(secs => _claim), crashes = crashes + 1
        WHERE id = ANY (_ids) RETURNING 'run', id::text, NULL, NULL, NULL;
        _capacity := _capacity - cardinality(_ids);
        _done := _done + 1;
    END LOOP;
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
