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
    _worker uuid, _queues text[], _markers text[], _names text[], _count integer, _turns jsonb,
    _since float8
) RETURNS SETOF driftway.notice LANGUAGE plpgsql AS $$
DECLARE
    _snapshot pg_snapshot := pg_current_snapshot();
    _read_before bigint := driftway.entries_read('driftway.tasks_waiting');
    _now timestamptz := driftway.now();
    _from timestamptz := driftway.scan_start(_since);
    _backlogs record := driftway.task_backlogs(_queues, _markers, _names, _since);
    _limited_queues text[] := driftway.hold_limits();
    _locked_queues text[] := driftway.lock_queues_with_limited_tasks(
        _backlogs._queues, _backlogs._markers, _backlogs._names, _limited_queues, _from, _now);
    -- The backlogs that have waiting tasks, as parallel arrays. A limited one has only its queue.
    _waiting record;
    _visit record;
    _scope driftway.sweep_scope;
    _share integer;
    _permits record;
    _candidates text[];
    _leased integer;
    _floor integer;  -- As in sweep_runs.
BEGIN
    SELECT array_agg(q) AS queues, array_agg(m) AS markers, array_agg(n) AS names,
           array_agg(due_at) AS heads, min(due_at) AS oldest,
           min(due_at) FILTER (WHERE due_at > _now) AS next
    INTO _waiting FROM (
        SELECT q, m, n, first.due_at
        FROM unnest(_backlogs._queues, _backlogs._markers, _backlogs._names) backlog (q, m, n),
        LATERAL (SELECT due_at FROM driftway.tasks
                 WHERE queue = q AND marker = m AND name = n AND worker IS NULL
                   AND limit_key = '' AND crashes < {{CRASH_THRESHOLD}}
                   AND due_at BETWEEN _from AND driftway.scan_end(_since, _now)
                 ORDER BY due_at LIMIT 1) first
        WHERE NOT driftway.needs_permit(q, '', _limited_queues)
        UNION ALL
        SELECT unnest(_locked_queues), NULL, NULL, _now) head;
    -- Limited tasks are in order of key, so the oldest of them is not known.
    RETURN NEXT driftway.scan_report(
        _snapshot, _now, CASE WHEN _locked_queues = '{}' THEN least(_waiting.oldest, _now) END,
        driftway.entries_read('driftway.tasks_waiting') - _read_before
        - cardinality(_queues)::bigint * cardinality(_markers) * cardinality(_names));
    IF _waiting.next IS NOT NULL THEN
        RETURN NEXT driftway.next_due(_waiting.next, _now);
    END IF;
    IF (_waiting.oldest <= _now) IS NOT TRUE THEN
        RETURN;
    END IF;

    FOR _visit IN
        SELECT v.* FROM (
            SELECT array_agg(b::integer) AS backlogs, array_agg(p) AS priorities
            FROM unnest(_waiting.queues, _waiting.markers, _waiting.names, _waiting.heads)
                 WITH ORDINALITY w (q, m, n, head, b),
            LATERAL (SELECT driftway.waiting_priorities('task', w.q, w.m, w.n, w.head)
                     WHERE w.n IS NOT NULL
                     UNION
                     SELECT driftway.waiting_priorities('task', a.q, a.m, a.n, _from)
                     FROM unnest(_backlogs._queues, _backlogs._markers, _backlogs._names) a (q, m, n)
                     WHERE w.n IS NULL AND a.q = w.q) waiting (p)
            WHERE w.head <= _now + driftway.delivery_grace()
        ) pairs, driftway.sweep_visits(backlogs, priorities, _turns) v
    LOOP
        EXIT WHEN _count <= 0 OR _visit.priority < _floor;
        _share := 1 + (_count - 1) / _visit.peers;
        _scope := ROW('task', _waiting.queues[_visit.backlog], _waiting.markers[_visit.backlog],
                      _waiting.names[_visit.backlog], _visit.priority, _waiting.heads[_visit.backlog],
                      _now - _visit.min_wait, NULL);
        IF _scope.name IS NOT NULL THEN
            SELECT * INTO _candidates, _turns FROM driftway.lock_in_order(_scope, _share, '{}', _turns);
        ELSE
            SELECT * INTO _permits FROM driftway.free_permits(_scope.queue, _now);
            IF _permits.opens_at IS NOT NULL THEN
                RETURN NEXT driftway.next_due(_permits.opens_at, _now);
            END IF;
            CONTINUE WHEN _permits.free = 0;
            _scope.due_from := _from;
            SELECT * INTO _candidates, _turns FROM driftway.lock_limited_tasks(
                _worker, _scope, _markers, _names, least(_share, _permits.free), '{}', _turns);
        END IF;
        CONTINUE WHEN _candidates = '{}';
        -- lease_tasks locks the worker's row after the candidates, against the usual lock order.
        -- It cannot deadlock: end_lease, which holds that row, waits only for tasks that are leased.
        RETURN QUERY SELECT * FROM driftway.lease_tasks(_worker, _candidates, _share, 'sweep');
        GET DIAGNOSTICS _leased = ROW_COUNT;
        _count := _count - _leased;
        _turns := _turns || _visit.passed_over;
        IF _leased > 0 AND cardinality(_candidates) >= _share THEN
            _floor := _visit.priority;
        END IF;
    END LOOP;
    RETURN NEXT driftway.make_notice('turns', NULL, _turns::text);
    IF _count > 0 AND _locked_queues <> '{}' THEN
        RETURN QUERY SELECT (driftway.next_due(min(expires_at), _now)).* FROM driftway.key_admissions
        WHERE queue = ANY (_locked_queues) AND expires_at > _now HAVING count(*) > 0;
    END IF;
END $$;

-- Lock up to _count more of one limit key's due tasks, and add them to _taken. _markers and _names
-- are parallel arrays of the backlogs to look in.
CREATE FUNCTION driftway.lock_due_tasks(
    _scope driftway.sweep_scope, _markers text[], _names text[], _limit_key text, _count integer,
    INOUT _taken text[], INOUT _turns jsonb
) LANGUAGE plpgsql AS $$
DECLARE
    _goal integer := cardinality(_taken) + _count;
BEGIN
    IF _limit_key <> '' THEN
        _taken := _taken || ARRAY(
            SELECT head.key FROM unnest(_markers, _names) backlog (m, n),
            LATERAL (SELECT key, due_at FROM driftway.tasks
                     WHERE queue = _scope.queue AND marker = backlog.m AND name = backlog.n
                       AND priority = _scope.priority AND priority >= -100 AND limit_key = _limit_key
                       AND due_at <= _scope.due_by AND crashes < {{CRASH_THRESHOLD}}
                       AND key <> ALL (_taken)
                     ORDER BY is_new, run_key, due_at LIMIT _count FOR UPDATE SKIP LOCKED) head
            ORDER BY head.due_at LIMIT _count);
        RETURN;
    END IF;
    FOR _scope.marker, _scope.name IN SELECT * FROM unnest(_markers, _names) ORDER BY random() LOOP
        SELECT * INTO _taken, _turns
        FROM driftway.lock_in_order(_scope, _goal - cardinality(_taken), _taken, _turns);
        EXIT WHEN cardinality(_taken) = _goal;
    END LOOP;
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

-- Lock about _count of a queue's limited tasks of one priority, spread by weight over the limit keys
-- that have a free permit. It visits the keys once, from the queue's cursor and wrapping round. Each
-- visit is one descent of the index, however long the key's backlog is.
CREATE FUNCTION driftway.lock_limited_tasks(
    _worker uuid, _scope driftway.sweep_scope, _markers text[], _names text[], _count integer,
    INOUT _taken text[], INOUT _turns jsonb
) LANGUAGE plpgsql AS $$
DECLARE
    _queue text := _scope.queue;
    _limit driftway.limits;
    _reserved text[] := driftway.reserved_permits(_worker, _queue);
    _first text COLLATE "C";
    _start text COLLATE "C";
    _from text COLLATE "C";
    _wrapped boolean := false;
    _limit_key text COLLATE "C";
    _free integer;
    _full_keys text[];
    _weight integer;
    _wanted integer;
    _before integer;
    -- The visited keys that may have more tasks, with the free permits and the weight of each.
    _deep_keys text[];
    _deep_free integer[];
    _deep_weights integer[];
    _rounds integer;
BEGIN
    SELECT * INTO _limit FROM driftway.limits WHERE queue = _queue;
    _first := driftway.first_limited_key(_limit.concurrency IS NOT NULL OR _limit.rate IS NOT NULL);
    -- From here on, these are parallel arrays of the pairs that have waiting tasks.
    SELECT array_agg(m), array_agg(n) INTO _markers, _names
    FROM unnest(_markers) m, unnest(_names) n,
    LATERAL (SELECT FROM driftway.tasks
             WHERE queue = _queue AND marker = m AND name = n AND priority = _scope.priority
               AND priority >= -100 AND limit_key >= _first AND due_at IS NOT NULL
             ORDER BY limit_key LIMIT 1) backlog;

    -- First, one turn for each key.
    _start := greatest(_limit.next_key, _first);
    _from := _start;
    WHILE cardinality(_taken) < _count LOOP
        SELECT min(head.limit_key) INTO _limit_key FROM unnest(_markers, _names) backlog (m, n),
        LATERAL (SELECT limit_key FROM driftway.tasks
                 WHERE queue = _queue AND marker = backlog.m AND name = backlog.n
                   AND priority = _scope.priority AND priority >= -100 AND limit_key >= _from
                   AND due_at <= _scope.due_by AND crashes < {{CRASH_THRESHOLD}}
                 ORDER BY limit_key LIMIT 1) head;
        IF _limit_key IS NULL AND NOT _wrapped AND _start <> _first THEN
            _from := _first;
            _wrapped := true;
            CONTINUE;
        END IF;
        EXIT WHEN _limit_key IS NULL OR (_wrapped AND _limit_key >= _start);
        _from := _limit_key || chr(1);
        _free := least(driftway.free_key_permits(_queue, _limit_key, _reserved), _count);
        IF _free = 0 THEN
            -- Many keys may be full. List them once, and skip to the next key that is not.
            _full_keys := coalesce(_full_keys, ARRAY(
                SELECT limit_key FROM driftway.places
                WHERE queue = _queue AND limit_key > '' AND limit_key = driftway.base_key(limit_key)
                GROUP BY limit_key HAVING count(*) >= _limit.per_key
                EXCEPT SELECT limit_key FROM driftway.key_limits WHERE queue = _queue AND concurrency > 0
                ORDER BY limit_key));
            _from := driftway.next_open_key(_scope, _markers, _names, _full_keys, _from);
            CONTINUE;
        END IF;
        _weight := driftway.key_weight(_queue, _limit_key);
        _wanted := least(_free, greatest(
            _weight - CASE WHEN _limit_key = _limit.next_key THEN _limit.served ELSE 0 END, 1));
        _before := cardinality(_taken);
        SELECT * INTO _taken, _turns
        FROM driftway.lock_due_tasks(_scope, _markers, _names, _limit_key, _wanted, _taken, _turns);
        IF cardinality(_taken) - _before = _wanted AND _free > _wanted THEN
            _deep_keys := _deep_keys || _limit_key;
            _deep_free := _deep_free || _free - _wanted;
            _deep_weights := _deep_weights || _weight;
        END IF;
    END LOOP;

    -- Then as many whole rounds as make up the remainder, from the keys that can take more.
    WHILE cardinality(_taken) < _count AND 0 < ANY (_deep_free) LOOP
        SELECT 1 + (_count - cardinality(_taken) - 1) / sum(weight) INTO _rounds
        FROM unnest(_deep_free, _deep_weights) k (free, weight) WHERE free > 0;
        FOR _n IN 1 .. cardinality(_deep_keys) LOOP
            _wanted := least(_rounds * _deep_weights[_n], _deep_free[_n]);
            CONTINUE WHEN _wanted = 0;
            _before := cardinality(_taken);
            SELECT * INTO _taken, _turns FROM driftway.lock_due_tasks(
                _scope, _markers, _names, _deep_keys[_n], _wanted, _taken, _turns);
            _deep_free[_n] := CASE WHEN cardinality(_taken) - _before = _wanted
                                   THEN _deep_free[_n] - _wanted ELSE 0 END;
        END LOOP;
    END LOOP;
END $$;

-- The first limit key from _from onward that has a due task and is not in _full_keys, or else a text
-- after every key. _full_keys is sorted, and one statement probes each gap between them.
CREATE FUNCTION driftway.next_open_key(
    _scope driftway.sweep_scope, _markers text[], _names text[], _full_keys text[], _from text
) RETURNS text LANGUAGE plpgsql STABLE AS $$
DECLARE
    _after_every_key text := repeat(chr(1114111), 256);
BEGIN
    RETURN coalesce((
        SELECT min(first.limit_key) FROM unnest(_markers, _names) backlog (m, n), LATERAL (
            SELECT head.limit_key
            FROM unnest(''::text || _full_keys, _full_keys || _after_every_key) gap (low, high),
            LATERAL (SELECT limit_key FROM driftway.tasks
                     WHERE queue = _scope.queue AND marker = backlog.m AND name = backlog.n
                       AND priority = _scope.priority AND priority >= -100
                       AND limit_key >= greatest(gap.low || chr(1), _from COLLATE "C")
                       AND limit_key < gap.high AND due_at <= _scope.due_by
                       AND crashes < {{CRASH_THRESHOLD}}
                     ORDER BY limit_key LIMIT 1) head
            WHERE gap.high > _from COLLATE "C" LIMIT 1) first), _after_every_key);
END $$;
