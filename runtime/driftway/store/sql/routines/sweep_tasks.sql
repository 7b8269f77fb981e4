-- The sweep for tasks. It finds candidates by reading the heads of an index, and passes them to
-- lease_tasks (admission.sql). sweep_runs.sql explains how sweeps share a worker's capacity.
--
-- All the limited tasks of a queue count as a single backlog.

-- The backlogs of tasks that a sweep must look at, as parallel arrays. See run_backlogs.
CREATE FUNCTION driftway.task_backlogs(
    INOUT _queues text[], INOUT _markers text[], INOUT _names text[], _since float8
) LANGUAGE plpgsql STABLE AS $$
BEGIN
    IF _since IS NOT NULL THEN
        SELECT array_agg(q), array_agg(m), array_agg(n) INTO _queues, _markers, _names
        FROM unnest(_queues) q, unnest(_markers) m, unnest(_names) n;
        RETURN;
    END IF;
    WITH RECURSIVE backlog (q, m, n) AS (
        SELECT q, m, '' COLLATE "C" FROM unnest(_queues) q, unnest(_markers) m
        UNION ALL
        SELECT q, m, next.name FROM backlog, LATERAL (
            SELECT name FROM driftway.tasks
            WHERE queue = q AND marker = m AND name > n AND worker IS NULL
            ORDER BY name LIMIT 1) next
    )
    SELECT array_agg(q), array_agg(m), array_agg(n) INTO _queues, _markers, _names
    FROM backlog WHERE n = ANY (_names);
END $$;

CREATE FUNCTION driftway.sweep_tasks(
    _worker uuid, _queues text[], _markers text[], _names text[], _count integer, _since float8
) RETURNS SETOF driftway.notice LANGUAGE plpgsql AS $$
DECLARE
    _snapshot pg_snapshot := pg_current_snapshot();
    _read_before bigint := driftway.entries_read('driftway.tasks_waiting');
    _read_after bigint;
    _now timestamptz := driftway.now();
    _from timestamptz := driftway.scan_start(_since);
    _oldest timestamptz;
    _backlogs record := driftway.task_backlogs(_queues, _markers, _names, _since);
    _limited_queues text[] := driftway.hold_limits();
    _locked_queues text[] := driftway.lock_queues_with_limited_tasks(
        _backlogs._queues, _backlogs._markers, _backlogs._names, _limited_queues, _from, _now);
    _backlog record;
    _visited integer := 0;
    _share integer;
    _permits record;
    _candidates text[];
    _leased integer;
BEGIN
    FOR _backlog IN
        SELECT head.*, count(*) FILTER (WHERE head.due_at <= _now) OVER () AS due_backlogs,
               min(head.due_at) OVER () AS oldest FROM (
            SELECT q, m, n, first.due_at
            FROM unnest(_backlogs._queues, _backlogs._markers, _backlogs._names) backlog (q, m, n),
            LATERAL (SELECT due_at FROM driftway.tasks
                     WHERE queue = q AND marker = m AND name = n AND worker IS NULL
                       AND limit_key = '' AND crashes < {{CRASH_THRESHOLD}}
                       AND due_at BETWEEN _from AND driftway.scan_end(_since, _now)
                     ORDER BY due_at LIMIT 1) first
            WHERE NOT driftway.needs_permit(q, '', _limited_queues)
            UNION ALL
            SELECT unnest(_locked_queues), NULL, NULL, _now) head
        ORDER BY greatest(head.due_at, _now), random()
    LOOP
        _oldest := _backlog.oldest;
        -- Count only the search for backlogs. What is read from here on is the cost of claiming.
        _read_after := coalesce(_read_after, driftway.entries_read('driftway.tasks_waiting'));
        IF _backlog.due_at > _now OR _count <= 0 THEN
            RETURN NEXT driftway.next_due(_backlog.due_at, _now);
            EXIT;
        END IF;
        _share := 1 + (_count - 1) / (_backlog.due_backlogs - _visited);
        _visited := _visited + 1;
        IF _backlog.n IS NOT NULL THEN
            _candidates := driftway.lock_due_tasks(
                _backlog.q, ARRAY[_backlog.m], ARRAY[_backlog.n], '', _share, _backlog.due_at, _now);
        ELSE
            SELECT * INTO _permits FROM driftway.free_permits(_backlog.q, _now);
            IF _permits.opens_at IS NOT NULL THEN
                RETURN NEXT driftway.next_due(_permits.opens_at, _now);
            END IF;
            CONTINUE WHEN _permits.free = 0;
            _candidates := driftway.lock_limited_tasks(
                _worker, _backlog.q, _markers, _names, least(_share, _permits.free), _now);
        END IF;
        -- lease_tasks locks the worker's row after the candidates, against the usual lock order.
        -- It cannot deadlock: end_lease, which holds that row, waits only for tasks that are leased.
        RETURN QUERY SELECT * FROM driftway.lease_tasks(_worker, _candidates, _share, 'sweep');
        GET DIAGNOSTICS _leased = ROW_COUNT;
        _count := _count - _leased;
    END LOOP;
    -- Limited tasks are in order of key, so the oldest of them is not known.
    RETURN NEXT driftway.scan_report(
        _snapshot, _now, CASE WHEN _locked_queues = '{}' THEN least(_oldest, _now) END,
        coalesce(_read_after, driftway.entries_read('driftway.tasks_waiting')) - _read_before
        - cardinality(_queues)::bigint * cardinality(_markers) * cardinality(_names));
END $$;

-- Lock and return the first _count due tasks of one limit key. _markers and _names are parallel
-- arrays. This reads the index `tasks_waiting`, whose order must agree with that in lease_tasks.
CREATE FUNCTION driftway.lock_due_tasks(
    _queue text, _markers text[], _names text[], _limit_key text, _count integer,
    _from timestamptz, _now timestamptz
) RETURNS text[] LANGUAGE plpgsql AS $$
BEGIN
    RETURN ARRAY(
        SELECT head.key FROM unnest(_markers, _names) backlog (m, n),
        LATERAL (SELECT key, due_at FROM driftway.tasks
                 WHERE queue = _queue AND marker = backlog.m AND name = backlog.n AND worker IS NULL
                   AND limit_key = _limit_key AND due_at BETWEEN _from AND _now
                   AND crashes < {{CRASH_THRESHOLD}}
                 ORDER BY due_at LIMIT _count FOR UPDATE SKIP LOCKED) head
        ORDER BY head.due_at LIMIT _count);
END $$;

-- Return the queues of those of these backlogs that have limited tasks due, and lock their limits.
CREATE FUNCTION driftway.lock_queues_with_limited_tasks(
    _queues text[], _markers text[], _names text[], _limited_queues text[], _from timestamptz,
    _now timestamptz
) RETURNS text[] LANGUAGE plpgsql AS $$
BEGIN
    _queues := ARRAY(
        SELECT DISTINCT q FROM unnest(_queues, _markers, _names) backlog (q, m, n),
        LATERAL (SELECT FROM driftway.tasks
                 WHERE queue = q AND marker = m AND name = n AND worker IS NULL
                   AND limit_key >= driftway.first_limited_key(q = ANY (_limited_queues))
                   AND due_at BETWEEN _from AND _now AND crashes < {{CRASH_THRESHOLD}}
                 ORDER BY limit_key, due_at LIMIT 1) head);
    IF _queues <> '{}' THEN
        PERFORM driftway.lock_limits(_queues);
    END IF;
    RETURN _queues;
END $$;

-- Lock and return about _count of a queue's limited tasks, spread over the limit keys that have a
-- free permit. It visits the keys once, from the queue's cursor and wrapping round. Each visit is
-- one descent of the index, however long the key's backlog is.
CREATE FUNCTION driftway.lock_limited_tasks(
    _worker uuid, _queue text, _markers text[], _names text[], _count integer, _now timestamptz
) RETURNS text[] LANGUAGE plpgsql AS $$
DECLARE
    _limit driftway.limits;
    _reserved text[] := driftway.reserved_permits(_worker, _queue);
    _first text COLLATE "C";
    _start text COLLATE "C";
    _from text COLLATE "C";
    _wrapped boolean := false;
    _limit_key text COLLATE "C";
    _free integer;
    _full_keys text[];
    _head text;
    _candidates text[] := '{}';
    -- The visited keys that have more than one free permit, and how many each has.
    _deep_keys text[];
    _deep_free integer[];
    _depth integer;
BEGIN
    SELECT * INTO _limit FROM driftway.limits WHERE queue = _queue;
    _first := driftway.first_limited_key(_limit.concurrency IS NOT NULL OR _limit.rate IS NOT NULL);
    -- From here on, these are parallel arrays of the pairs that have waiting tasks.
    SELECT array_agg(m), array_agg(n) INTO _markers, _names
    FROM unnest(_markers) m, unnest(_names) n,
    LATERAL (SELECT FROM driftway.tasks
             WHERE queue = _queue AND marker = m AND name = n AND worker IS NULL
               AND limit_key >= _first ORDER BY limit_key, due_at LIMIT 1) backlog;

    -- First, one task from each key.
    _start := greatest(_limit.next_key, _first);
    _from := _start;
    WHILE cardinality(_candidates) < _count LOOP
        SELECT head.key, head.limit_key INTO _head, _limit_key
        FROM unnest(_markers, _names) backlog (m, n),
        LATERAL (SELECT key, limit_key, due_at FROM driftway.tasks
                 WHERE queue = _queue AND marker = backlog.m AND name = backlog.n AND worker IS NULL
                   AND limit_key >= _from AND due_at <= _now AND crashes < {{CRASH_THRESHOLD}}
                 ORDER BY limit_key, due_at LIMIT 1) head
        ORDER BY head.limit_key, head.due_at LIMIT 1;
        IF _limit_key IS NULL AND NOT _wrapped AND _start <> _first THEN
            _from := _first;
            _wrapped := true;
            CONTINUE;
        END IF;
        EXIT WHEN _limit_key IS NULL OR (_wrapped AND _limit_key >= _start);
        _from := _limit_key || chr(1);
        _free := coalesce(driftway.free_key_permits(_queue, _limit_key, _reserved), _count);
        IF _free = 0 THEN
            -- Many keys may be full. List them once, and skip to the next key that is not.
            _full_keys := coalesce(_full_keys, ARRAY(
                SELECT limit_key FROM driftway.places WHERE queue = _queue AND limit_key > ''
                GROUP BY limit_key HAVING count(*) >= _limit.per_key ORDER BY limit_key));
            _from := driftway.next_open_key(_queue, _markers, _names, _full_keys, _from, _now);
            CONTINUE;
        END IF;
        PERFORM FROM driftway.tasks WHERE key = _head AND due_at <= _now FOR UPDATE SKIP LOCKED;
        CONTINUE WHEN NOT FOUND;
        _candidates := _candidates || _head;
        IF _free > 1 THEN
            _deep_keys := _deep_keys || _limit_key;
            _deep_free := _deep_free || _free;
        END IF;
    END LOOP;

    -- Then an equal share of the remainder from each key that can take more. If some keys have too
    -- few tasks, the worker's next sweep, which follows at once, makes up the difference.
    IF cardinality(_candidates) < _count AND _deep_keys IS NOT NULL THEN
        _depth := 2 + (_count - cardinality(_candidates) - 1) / cardinality(_deep_keys);
        FOR _limit_key, _free IN SELECT * FROM unnest(_deep_keys, _deep_free) LOOP
            -- This repeats the key's first task, which lease_tasks still leases only once.
            _candidates := _candidates || driftway.lock_due_tasks(
                _queue, _markers, _names, _limit_key, least(_depth, _free), '-infinity', _now);
        END LOOP;
    END IF;
    RETURN _candidates;
END $$;

-- The first limit key from _from onward that has a due task and is not in _full_keys, or else a text
-- after every key. _full_keys is sorted, and one statement probes each gap between them.
CREATE FUNCTION driftway.next_open_key(
    _queue text, _markers text[], _names text[], _full_keys text[], _from text, _now timestamptz
) RETURNS text LANGUAGE plpgsql STABLE AS $$
DECLARE
    _after_every_key text := repeat(chr(1114111), 256);
BEGIN
    RETURN coalesce((
        SELECT min(first.limit_key) FROM unnest(_markers, _names) backlog (m, n), LATERAL (
            SELECT head.limit_key
            FROM unnest(''::text || _full_keys, _full_keys || _after_every_key) gap (low, high),
            LATERAL (SELECT limit_key FROM driftway.tasks
                     WHERE queue = _queue AND marker = backlog.m AND name = backlog.n
                       AND worker IS NULL
                       AND limit_key >= greatest(gap.low || chr(1), _from COLLATE "C")
                       AND limit_key < gap.high AND due_at <= _now AND crashes < {{CRASH_THRESHOLD}}
                     ORDER BY limit_key, due_at LIMIT 1) head
            WHERE gap.high > _from COLLATE "C" LIMIT 1) first), _after_every_key);
END $$;
