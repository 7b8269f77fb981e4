-- Sweeps claim overdue work straight from the tables; they never publish it again. Each first
-- looks at the head of every lane, which also tells it when to look next ('next', in seconds).
-- The lanes that are due share the room evenly, in random order. Oldest first would keep a quiet
-- queue or marker waiting until a busy one's whole backlog had gone.

CREATE OR REPLACE FUNCTION driftway.sweep_runs(
    _queues text[], _markers text[], _types text[], _code text, _room integer, _claim float8
) RETURNS SETOF driftway.notice LANGUAGE plpgsql AS $$
DECLARE
    _now timestamptz := driftway.now();
    _lane record;
    _done integer := 0;
    _ids uuid[];
BEGIN
    FOR _lane IN
        SELECT q, m, t, head.due_at, count(*) FILTER (WHERE head.due_at <= _now) OVER () AS due
        FROM unnest(_queues) q, unnest(_markers) m, unnest(_types) t,
        LATERAL (SELECT due_at FROM driftway.runs
                 WHERE queue = q AND marker = m AND type = t AND closed_at IS NULL
                   AND due_at IS NOT NULL AND (_code = ANY (refused)) IS NOT TRUE AND crashes < 2
                 ORDER BY due_at LIMIT 1) head
        ORDER BY greatest(head.due_at, _now), random()
    LOOP
        IF _lane.due_at > _now OR _room <= 0 THEN
            RETURN NEXT driftway.say('next', NULL, extract(epoch FROM _lane.due_at - _now)::text);
            RETURN;
        END IF;
        _ids := ARRAY(SELECT id FROM driftway.runs
                      WHERE queue = _lane.q AND marker = _lane.m AND type = _lane.t
                        AND closed_at IS NULL AND due_at <= _now
                        AND (_code = ANY (refused)) IS NOT TRUE AND crashes < 2
                      ORDER BY due_at LIMIT 1 + (_room - 1) / (_lane.due - _done)
                      FOR NO KEY UPDATE SKIP LOCKED);
        -- The claim is only a later due time. It counts as a crash until a commit replaces it.
        RETURN QUERY UPDATE driftway.runs
        SET due_at = _now + make_interval(secs => _claim), crashes = crashes + 1
        WHERE id = ANY (_ids) RETURNING 'run', id::text, NULL, NULL, NULL;
        _room := _room - cardinality(_ids);
        _done := _done + 1;
    END LOOP;
END $$;

CREATE OR REPLACE FUNCTION driftway.sweep_tasks(
    _worker uuid, _queues text[], _markers text[], _names text[], _room integer
) RETURNS SETOF driftway.notice LANGUAGE plpgsql AS $$
DECLARE
    _now timestamptz := driftway.now();
    _lane record;
    _done integer := 0;
    _keys text[];
    _limited text[] := driftway.hold_limits();
    _admitting text[] := driftway.limited_work(_queues, _markers, _names, _limited, _now);
    _share integer;
    _said driftway.notice;
BEGIN
    FOR _lane IN
        SELECT head.*, count(*) FILTER (WHERE head.due_at <= _now) OVER () AS due FROM (
            SELECT q, m, n, first.due_at
            FROM unnest(_queues) q, unnest(_markers) m, unnest(_names) n,
            LATERAL (SELECT due_at FROM driftway.tasks
                     WHERE queue = q AND marker = m AND name = n AND worker IS NULL
                       AND limit_key = '' AND due_at < 'infinity' AND crashes < 2
                     ORDER BY due_at LIMIT 1) first
            WHERE q <> ALL (_limited)
            UNION ALL  -- A queue's limited tasks are one lane.
            SELECT unnest(_admitting), NULL, NULL, _now) head
        ORDER BY greatest(head.due_at, _now), random()
    LOOP
        IF _lane.due_at > _now OR _room <= 0 THEN
            RETURN NEXT driftway.say('next', NULL, extract(epoch FROM _lane.due_at - _now)::text);
            RETURN;
        END IF;
        _share := 1 + (_room - 1) / (_lane.due - _done);
        _done := _done + 1;
        IF _lane.n IS NULL THEN
            FOR _said IN SELECT * FROM driftway.admit(_worker, _lane.q, _markers, _names, _share) LOOP
                RETURN NEXT _said;
                _room := _room - (_said.kind = 'task')::integer;
            END LOOP;
            CONTINUE;
        END IF;
        -- claim_tasks locks the worker's row after these. It cannot deadlock: whoever holds that
        -- row to end the lease waits only for tasks that are leased.
        _keys := ARRAY(SELECT key FROM driftway.tasks
                       WHERE queue = _lane.q AND marker = _lane.m AND name = _lane.n
                         AND worker IS NULL AND limit_key = '' AND due_at <= _now AND crashes < 2
                       ORDER BY due_at LIMIT _share FOR UPDATE SKIP LOCKED);
        RETURN QUERY SELECT * FROM driftway.claim_tasks(_worker, _keys);
        _room := _room - cardinality(_keys);
    END LOOP;
END $$;

-- Duties that any worker may do, since they need no workflow code.
CREATE OR REPLACE FUNCTION driftway.overdue(_worker uuid) RETURNS SETOF driftway.notice
LANGUAGE plpgsql AS $$
DECLARE
    _now timestamptz := driftway.now();
BEGIN
    RETURN QUERY SELECT 'expired worker', NULL, id::text, NULL, NULL FROM driftway.workers
    WHERE expires_at < clock_timestamp() AND id <> _worker;
    RETURN QUERY SELECT 'expired run', id::text, NULL, NULL, NULL FROM driftway.runs
    WHERE deadline <= _now AND closed_at IS NULL ORDER BY deadline LIMIT 500;
    RETURN QUERY SELECT 'expired task', NULL, key, NULL, NULL FROM driftway.tasks
    WHERE deadline <= _now AND worker IS NULL ORDER BY deadline LIMIT 500;
    RETURN QUERY SELECT 'expired task', NULL, key, NULL, NULL FROM driftway.tasks
    WHERE lapses_at <= _now ORDER BY lapses_at LIMIT 500;
    -- Left to other code, which has since gone.
    RETURN QUERY SELECT 'unmovable', r.id::text, NULL, NULL, NULL FROM (
        SELECT * FROM driftway.runs WHERE block IS NOT NULL AND status = 'running'
        ORDER BY status, id LIMIT 500) r
    WHERE r.refused <> '{}' AND driftway.mover(r) IS NULL;
    RETURN QUERY SELECT 'suspect', NULL, s.key, NULL, NULL FROM driftway.suspects(_worker) s LIMIT 1;
    RETURN QUERY SELECT 'tick', NULL, extract(epoch FROM due_at - _now)::text, NULL, NULL
    FROM driftway.schedules
    WHERE due_at <= _now + interval '1 second' AND NOT (overlap = 'wait' AND driftway.any_open(runs))
    ORDER BY due_at LIMIT 1;
    RETURN QUERY SELECT 'retention', NULL, seconds::text, NULL, NULL FROM driftway.retention
    WHERE seconds IS NOT NULL;
    RETURN QUERY SELECT 'oldest reader', NULL, max(oldest_reader)::text, NULL, NULL
    FROM driftway.migrations;
END $$;

-- End a lease and free its tasks: a worker's own as it stops, or another's once that has expired.
CREATE OR REPLACE FUNCTION driftway.end_lease(_worker uuid, _crashed boolean)
RETURNS SETOF driftway.notice LANGUAGE plpgsql AS $$
DECLARE
    _gone driftway.workers;
    _keys text[];
    _runs uuid[];
BEGIN
    -- Or a limit that is being set would give places to this worker, and nobody would free them.
    PERFORM driftway.hold_limits();
    DELETE FROM driftway.workers
    WHERE id = _worker AND (NOT _crashed OR expires_at < clock_timestamp()) RETURNING * INTO _gone;
    IF NOT FOUND THEN
        RETURN;
    END IF;
    RETURN NEXT driftway.say('accepted', NULL);
    SELECT array_agg(key), array_agg(run_id) INTO _keys, _runs
    FROM driftway.tasks WHERE worker = _worker;
    IF _crashed AND _gone.trial IS NOT NULL THEN
        PERFORM driftway.lock_runs(_runs || left(_gone.trial, 36)::uuid);
        RETURN QUERY SELECT * FROM driftway.blame(_gone);
    END IF;
    RETURN QUERY SELECT * FROM driftway.release_tasks(_worker, _keys, _crashed);
    RETURN QUERY SELECT * FROM driftway.free_places(
        ARRAY(SELECT id FROM driftway.held_places(_worker)));
END $$;

-- The markers that have work on these queues, by hopping along the indexes: for `*`.
CREATE OR REPLACE FUNCTION driftway.markers_in_use(_queues text[]) RETURNS SETOF text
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
