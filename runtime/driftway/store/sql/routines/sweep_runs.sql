-- Sweeps claim overdue work straight from the tables. They never publish it to Redis again.
--
-- A backlog is the waiting work of one queue, compatibility marker and workflow type or activity. A
-- sweep first reads the earliest due time of every backlog, which also tells it when to sweep again
-- ('next', in seconds). At each priority, the backlogs that are due share the worker's capacity evenly,
-- in random order. Oldest first would keep a quiet queue or marker waiting until a busy one had
-- drained. order.sql has the order within a backlog.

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
-- Each 'run' row has 'new' if the run has not begun, then its priority and its limit key.
CREATE FUNCTION driftway.sweep_runs(
    _queues text[], _markers text[], _types text[], _code text, _capacity integer, _claim float8,
    _turns jsonb, _since float8
) RETURNS SETOF driftway.notice LANGUAGE plpgsql AS $$
DECLARE
    _snapshot pg_snapshot := pg_current_snapshot();
    _read_before bigint := driftway.entries_read('driftway.runs_open');
    _now timestamptz := driftway.now();
    _from timestamptz := driftway.scan_start(_since);
    _lookups bigint := cardinality(_queues)::bigint * cardinality(_markers) * cardinality(_types);
    _heads timestamptz[];
    _oldest timestamptz;
    _next timestamptz;
    _visit record;
    _share integer;
    _ids text[];
    _claimed integer := 0;
    -- The priority at which a backlog had more than its share. Nothing lower may be claimed.
    _floor integer;
BEGIN
    -- From here on, these are parallel arrays of the backlogs that are due.
    SELECT array_agg(q) FILTER (WHERE due_at <= _now), array_agg(m) FILTER (WHERE due_at <= _now),
           array_agg(t) FILTER (WHERE due_at <= _now), array_agg(due_at) FILTER (WHERE due_at <= _now),
           min(due_at), min(due_at) FILTER (WHERE due_at > _now)
    INTO _queues, _markers, _types, _heads, _oldest, _next
    FROM driftway.run_backlogs(_queues, _markers, _types, _since),
    LATERAL (SELECT due_at FROM driftway.runs
             WHERE queue = q AND marker = m AND type = t AND closed_at IS NULL
               AND due_at BETWEEN _from AND driftway.scan_end(_since, _now)
               AND (_code = ANY (refused)) IS NOT TRUE AND crashes < {{CRASH_THRESHOLD}}
             ORDER BY due_at LIMIT 1) head;
    RETURN NEXT driftway.scan_report(_snapshot, _now, least(_oldest, _now),
        driftway.entries_read('driftway.runs_open') - _read_before - _lookups);
    IF _heads IS NOT NULL THEN
        FOR _visit IN
            SELECT v.* FROM (
                SELECT array_agg(b) AS backlogs, array_agg(p) AS priorities
                FROM generate_subscripts(_heads, 1) b,
                     driftway.waiting_priorities('run', _queues[b], _markers[b], _types[b], _heads[b]) p
            ) pairs, driftway.sweep_visits(backlogs, priorities, _turns) v
        LOOP
            EXIT WHEN _claimed >= _capacity OR _visit.priority < _floor;
            _share := 1 + (_capacity - _claimed - 1) / _visit.peers;
            SELECT * INTO _ids, _turns FROM driftway.lock_in_order(
                ROW('run', _queues[_visit.backlog], _markers[_visit.backlog], _types[_visit.backlog],
                    _visit.priority, _heads[_visit.backlog], _now - _visit.min_wait, _code),
                _share, '{}', _turns);
            CONTINUE WHEN _ids = '{}';
            -- A claim only postpones the due time. It counts as a crash until a commit resets the count.
            RETURN QUERY UPDATE driftway.runs
            SET due_at = _now + make_interval(secs => _claim), crashes = crashes + 1
            WHERE id = ANY (_ids::uuid[])
            RETURNING 'run', id::text, CASE WHEN start IS NOT NULL AND generation = 0 THEN 'new' END,
                      priority::text, limit_key COLLATE "default";
            _claimed := _claimed + cardinality(_ids);
            _turns := _turns || _visit.passed_over;
            IF cardinality(_ids) = _share THEN
                _floor := _visit.priority;
            END IF;
        END LOOP;
        RETURN NEXT driftway.make_notice('turns', NULL, _turns::text);
        IF _claimed = 0 THEN
            -- What is due is held by a limit, and hides the timers behind it.
            SELECT least(_next, min(due_at)) INTO _next FROM unnest(_queues, _markers, _types) b (q, m, t),
            LATERAL (SELECT due_at FROM driftway.runs
                     WHERE queue = q AND marker = m AND type = t AND closed_at IS NULL
                       AND due_at > _now AND due_at <= _now + interval '{{SWEEP_SECONDS}} seconds'
                     ORDER BY due_at LIMIT 1) head;
        END IF;
    END IF;
    IF _next IS NOT NULL THEN
        RETURN NEXT driftway.next_due(_next, _now);
    END IF;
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
