-- The sweep for tasks. sweep_runs.sql explains how sweeps work.

CREATE FUNCTION driftway.sweep_tasks(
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
                       AND limit_key = '' AND due_at < 'infinity' AND crashes < {{CRASH_THRESHOLD}}
                     ORDER BY due_at LIMIT 1) first
            WHERE q <> ALL (_limited)
            UNION ALL  -- A queue's limited tasks are one lane.
            SELECT unnest(_admitting), NULL, NULL, _now) head
        ORDER BY greatest(head.due_at, _now), random()
    LOOP
        IF _lane.due_at > _now OR _room <= 0 THEN
            RETURN NEXT driftway.make_notice('next', NULL, extract(epoch FROM _lane.due_at - _now)::text);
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
                         AND worker IS NULL AND limit_key = '' AND due_at <= _now AND crashes < {{CRASH_THRESHOLD}}
                       ORDER BY due_at LIMIT _share FOR UPDATE SKIP LOCKED);
        RETURN QUERY SELECT * FROM driftway.claim_tasks(_worker, _keys);
        _room := _room - cardinality(_keys);
    END LOOP;
END $$;
