-- Admission: which tasks a worker may lease, in what order, and under which limits.
--
-- lease_tasks is the only routine that leases an existing task. Its candidates come from a stream
-- (straight from the worker), a sweep (sweep_tasks.sql) or isolation (quarantine.sql). The one other
-- lease is taken by commit_turns as it inserts a task, and only where needs_permit is false.

-- A task is limited, and so needs a permit, if it has a limit key or if its queue has a concurrency
-- or a rate. _limited_queues comes from hold_limits. Postgres inlines this function.
CREATE FUNCTION driftway.needs_permit(_queue text, _limit_key text, _limited_queues text[])
RETURNS boolean LANGUAGE sql IMMUTABLE AS $$
    SELECT _limit_key <> '' OR _queue = ANY (_limited_queues)
$$;

-- Lease up to _count of the candidates. Returns a 'task' row for each lease, with its permit's id.
--
-- _source is 'stream', 'sweep' or 'isolation':
-- * Only isolation gets poison candidates, and it gets nothing else.
-- * A stream gets no task that is limited, or has a priority or its run's key, because stream order
--   would be wrong for it. A 'limited' row tells the worker to sweep instead.
-- * The other sources must already have locked their limited queues with lock_limits.
CREATE FUNCTION driftway.lease_tasks(_worker uuid, _candidates text[], _count integer, _source text)
RETURNS SETOF driftway.notice LANGUAGE plpgsql AS $$
DECLARE
    _now timestamptz := driftway.now();
    _me driftway.workers;
    _limited_queues text[];
    _batch record;
    _keys text[];
    _permits bigint[];
    _leased integer := 0;
BEGIN
    SELECT * INTO _me FROM driftway.workers WHERE id = _worker FOR KEY SHARE;
    IF NOT FOUND THEN
        RETURN NEXT driftway.make_notice('dead', NULL);
        RETURN;
    END IF;
    _limited_queues := driftway.hold_limits();

    -- One batch for the tasks that need no permit, and one for each queue of those that do.
    FOR _batch IN
        WITH eligible AS (
            SELECT t.key, t.limit_key, t.due_at, octet_length(t.call) AS bytes,
                   CASE WHEN driftway.needs_permit(t.queue, t.limit_key, _limited_queues)
                        THEN t.queue END AS permit_queue
            FROM driftway.tasks t
            WHERE t.key = ANY (_candidates) AND t.due_at < 'infinity'
              -- A new task may be leased before it is due, but a stale stream entry must not cut a
              -- retry's delay short.
              AND (t.failure IS NULL OR t.due_at <= _now)
              AND ARRAY[t.queue] <@ _me.queues AND ARRAY[t.name] <@ _me.activities
              AND driftway.serves_marker(_me.markers, t.marker)
              AND (t.crashes >= {{CRASH_THRESHOLD}}) = (_source = 'isolation')
              AND NOT (_source = 'stream'
                       AND (driftway.needs_permit(t.queue, t.limit_key, _limited_queues)
                            OR driftway.is_ranked(t.priority, t.run_key)))
            FOR UPDATE SKIP LOCKED
        ), ranked AS (
            -- A limit key gives as many tasks to a round as its weight, in the order of _candidates.
            SELECT e.*, CASE WHEN e.permit_queue IS NULL THEN place
                             ELSE (place - 1 + (SELECT CASE WHEN l.next_key = e.limit_key THEN l.served ELSE 0 END
                                                FROM driftway.limits l WHERE l.queue = e.permit_queue))
                                  / driftway.key_weight(e.permit_queue, e.limit_key) END AS round,
                   CASE WHEN e.permit_queue IS NOT NULL THEN e.limit_key <
                       (SELECT l.next_key FROM driftway.limits l WHERE l.queue = e.permit_queue)
                   END AS before_cursor
            FROM (SELECT *, row_number() OVER (PARTITION BY limit_key ORDER BY
                                CASE WHEN permit_queue IS NOT NULL THEN array_position(_candidates, key) END,
                                due_at, key) AS place
                  FROM eligible) e
        ), ordered AS (
            -- Limit keys are served round-robin, starting from their queue's cursor.
            SELECT r.*, row_number() OVER admission AS ordinal,
                   sum(r.bytes) OVER admission - r.bytes AS bytes_before
            FROM ranked r
            WINDOW admission AS (ORDER BY r.round, r.before_cursor, r.limit_key, r.place)
        )
        SELECT o.permit_queue, array_agg(o.key ORDER BY o.ordinal) AS keys,
               array_agg(o.limit_key ORDER BY o.ordinal) AS limit_keys
        FROM ordered o
        -- The worker loads what it leases in one reply. A sweep finds the rest.
        WHERE o.ordinal <= _count AND o.bytes_before < {{CLAIM_BYTES}}
        GROUP BY o.permit_queue
    LOOP
        IF _batch.permit_queue IS NULL THEN
            _keys := _batch.keys;
            _permits := NULL;
        ELSE
            SELECT * INTO _keys, _permits FROM driftway.grant_permits(
                _worker, _batch.permit_queue, _batch.keys, _batch.limit_keys, _source = 'isolation');
        END IF;
        UPDATE driftway.tasks SET worker = _worker, due_at = NULL WHERE key = ANY (_keys);
        RETURN QUERY SELECT 'task', NULL, l.key, l.permit::text, NULL
        FROM unnest(_keys, _permits) l (key, permit);
        _leased := _leased + coalesce(cardinality(_keys), 0);
    END LOOP;

    IF _source = 'stream' AND _leased < cardinality(_candidates) THEN
        -- Any queue with a row in `limits` counts, since an extra sweep does no harm.
        RETURN QUERY SELECT 'limited', NULL, NULL, NULL, NULL FROM driftway.tasks t
        WHERE t.key = ANY (_candidates)
          AND (t.limit_key <> '' OR driftway.is_ranked(t.priority, t.run_key)
               OR (SELECT true FROM driftway.limits l WHERE l.queue = t.queue))
        LIMIT 1;
    END IF;
END $$;

-- For lease_tasks: give permits to as many of one queue's tasks, in the given order, as its limits
-- allow. The queue's row in `limits` is locked, so no other claim can see the same permit as free.
CREATE FUNCTION driftway.grant_permits(
    _worker uuid, _queue text, _keys text[], _limit_keys text[], _isolated boolean,
    OUT granted_keys text[], OUT permit_ids bigint[]
) LANGUAGE plpgsql AS $$
DECLARE
    _reserved text[] := CASE WHEN _isolated THEN '{}'
                             ELSE driftway.reserved_permits(_worker, _queue) END;
    _free integer := (driftway.free_permits(_queue, driftway.now())).free - cardinality(_reserved);
    _granted_limit_keys text[];
    _last_key text;
    _served integer;
BEGIN
    WITH candidate AS (
        SELECT c.*, row_number() OVER (PARTITION BY driftway.base_key(c.limit_key) ORDER BY c.ordinal) AS round
        FROM unnest(_keys, _limit_keys) WITH ORDINALITY c (key, limit_key, ordinal)
    ), granted AS (
        INSERT INTO driftway.places (worker, queue, limit_key, task)
        SELECT _worker, _queue, c.limit_key, c.key FROM candidate c
        WHERE c.limit_key = '' OR c.round <= driftway.free_key_permits(_queue, c.limit_key, _reserved)
        ORDER BY c.ordinal LIMIT greatest(_free, 0)
        RETURNING id, task, limit_key
    )
    SELECT array_agg(task ORDER BY id), array_agg(id ORDER BY id),
           array_agg(limit_key ORDER BY id DESC)
    INTO granted_keys, permit_ids, _granted_limit_keys FROM granted;
    IF granted_keys IS NULL THEN
        RETURN;
    END IF;
    PERFORM driftway.count_against_key_rates(_queue, _granted_limit_keys);
    -- The last key keeps the cursor until it has had as many as its weight.
    _last_key := _granted_limit_keys[1];
    SELECT (cardinality(array_positions(_granted_limit_keys, _last_key))
            + CASE WHEN next_key = _last_key THEN served ELSE 0 END) % driftway.key_weight(_queue, _last_key)
    INTO _served FROM driftway.limits WHERE queue = _queue;
    -- Isolation is outside the round-robin, so it leaves the cursor where it is.
    PERFORM driftway.count_against_rate(
        _queue, cardinality(granted_keys),
        CASE WHEN _isolated THEN NULL WHEN _served > 0 THEN _last_key ELSE _last_key || chr(1) END,
        CASE WHEN NOT _isolated THEN _served END);
END $$;

-- The limit key of each poison candidate for which a permit must be left free. Isolation claims
-- less often than sweeps do, so on a busy queue it would otherwise never get one.
CREATE FUNCTION driftway.reserved_permits(_worker uuid, _queue text) RETURNS text[]
LANGUAGE plpgsql AS $$
DECLARE
    _keys text[];
BEGIN
    IF NOT EXISTS (SELECT FROM driftway.tasks WHERE crashes >= {{CRASH_THRESHOLD}}) THEN
        RETURN '{}';
    END IF;
    _keys := ARRAY(SELECT key FROM driftway.poison_candidates(_worker) WHERE kind = 'task');
    RETURN ARRAY(
        SELECT t.limit_key FROM driftway.tasks t
        WHERE t.key = ANY (_keys) AND t.queue IS NOT DISTINCT FROM _queue
          -- A candidate whose limit key is full could not use the permit.
          AND driftway.free_key_permits(_queue, t.limit_key, '{}') IS DISTINCT FROM 0);
END $$;
