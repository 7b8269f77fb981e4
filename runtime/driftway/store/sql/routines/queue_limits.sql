-- Fleet-wide limits on a queue's activities, and the permits that count against them.
-- admission.sql applies these limits.
--
-- `limits` has one row per limited queue. Its `next_key` is the cursor of the round-robin over limit
-- keys, and `begun` is the sum of the queue's rows in `admissions`, the log of attempts that started
-- within the rate's period. `places` has one row per permit.

-- Leasing a task takes this advisory lock shared, and setting a limit takes it exclusively. A new
-- limit therefore counts every lease, with none left uncommitted.
CREATE FUNCTION driftway.limits_lock() RETURNS bigint LANGUAGE sql STABLE AS $$
    SELECT hashtextextended('limits', 'driftway.limits'::regclass::oid::bigint)
$$;

-- The queues that have a concurrency or a rate, so that all their tasks are limited.
CREATE FUNCTION driftway.limited_queues() RETURNS text[] LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN ARRAY(SELECT queue FROM driftway.limits
                 WHERE queue > '' AND (concurrency IS NOT NULL OR rate IS NOT NULL));
END $$;

-- Return limited_queues, and stop limits from changing until this transaction ends.
CREATE FUNCTION driftway.hold_limits() RETURNS text[] LANGUAGE plpgsql AS $$
BEGIN
    PERFORM pg_advisory_xact_lock_shared(driftway.limits_lock());
    RETURN driftway.limited_queues();
END $$;

-- The lowest limit key that a queue's limited tasks can have. No key contains a control character,
-- so `key || chr(1)` is a lower bound for all the keys after it.
CREATE FUNCTION driftway.first_limited_key(_queue_is_limited boolean) RETURNS text
LANGUAGE sql IMMUTABLE AS $$
    SELECT CASE WHEN _queue_is_limited THEN '' ELSE chr(1) END
$$;

-- Lock these queues' rows in `limits`, in sorted order, creating any that are missing.
CREATE FUNCTION driftway.lock_limits(_queues text[]) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    _queue text;
BEGIN
    FOR _queue IN SELECT unnest(_queues) ORDER BY 1 LOOP
        INSERT INTO driftway.limits (queue) VALUES (_queue) ON CONFLICT DO NOTHING;
        PERFORM FROM driftway.limits WHERE queue = _queue FOR NO KEY UPDATE;
    END LOOP;
END $$;

-- Make running tasks count against a new limit. Their workers are notified, and release the permits
-- as usual.
CREATE FUNCTION driftway.permit_running_tasks(_queue text, _keys text[]) RETURNS SETOF driftway.notice
LANGUAGE plpgsql AS $$
BEGIN
    RETURN QUERY
    WITH permitted AS (
        INSERT INTO driftway.places (worker, queue, limit_key, task)
        SELECT worker, _queue, limit_key, key FROM driftway.tasks
        WHERE key = ANY (_keys) AND worker IS NOT NULL
          AND key NOT IN (SELECT task FROM driftway.places WHERE queue = _queue)
        RETURNING worker
    )
    SELECT DISTINCT 'poke', NULL, NULL, worker::text, NULL FROM permitted;
END $$;

-- Change the limits that are not NULL. {{REMOVE_LIMIT}} removes a limit.
CREATE FUNCTION driftway.set_limits(
    _queue text, _concurrency integer, _per_key integer, _rate integer, _period float8,
    _open_runs integer
) RETURNS SETOF driftway.notice LANGUAGE plpgsql AS $$
BEGIN
    PERFORM pg_advisory_xact_lock(driftway.limits_lock());
    PERFORM driftway.lock_limits(ARRAY[_queue]);
    UPDATE driftway.limits
    SET concurrency = nullif(coalesce(_concurrency, concurrency), {{REMOVE_LIMIT}}),
        per_key = coalesce(_per_key, per_key),
        open_runs = nullif(coalesce(_open_runs, open_runs), {{REMOVE_LIMIT}}),
        rate = nullif(coalesce(_rate, rate), {{REMOVE_LIMIT}}),
        period = CASE WHEN _rate IS NULL THEN period ELSE make_interval(secs => _period) END,
        begun = CASE WHEN _rate = {{REMOVE_LIMIT}} THEN 0 ELSE begun END
    WHERE queue = _queue;
    IF _rate = {{REMOVE_LIMIT}} THEN
        DELETE FROM driftway.admissions WHERE queue = _queue;
    END IF;
    IF _queue = ANY (driftway.limited_queues()) THEN
        RETURN QUERY SELECT * FROM driftway.permit_running_tasks(_queue, ARRAY(
            SELECT key FROM driftway.tasks WHERE worker IS NOT NULL AND queue = _queue AND limit_key = ''));
    END IF;
    RETURN QUERY SELECT * FROM driftway.offer_waiting_tasks(_queue);
END $$;

-- Give new tasks their limit keys. They are due at once, since only a sweep can lease them.
CREATE FUNCTION driftway.set_limit_keys(_keys text[], _limit_keys text[]) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    _now timestamptz := driftway.now();
BEGIN
    UPDATE driftway.tasks t SET limit_key = k.limit_key, due_at = _now, is_new = false, run_key = ''
    FROM unnest(_keys, _limit_keys) k (key, limit_key) WHERE t.key = ANY (_keys) AND t.key = k.key;
END $$;

-- How many more attempts the queue's concurrency and rate allow now. If the rate allows none,
-- `opens_at` is when it next may.
CREATE FUNCTION driftway.free_permits(
    _queue text, _now timestamptz, OUT free integer, OUT opens_at timestamptz
) LANGUAGE plpgsql STABLE AS $$
DECLARE
    _limit driftway.limits;
BEGIN
    SELECT * INTO _limit FROM driftway.limits WHERE queue = _queue;
    IF _limit.rate IS NOT NULL THEN
        SELECT _limit.rate - _limit.begun + coalesce(sum(count), 0) INTO free
        FROM driftway.admissions WHERE queue = _queue AND at <= _now - _limit.period;
        IF free <= 0 THEN
            SELECT at + _limit.period INTO opens_at FROM driftway.admissions
            WHERE queue = _queue AND at > _now - _limit.period ORDER BY at LIMIT 1;
        END IF;
    END IF;
    IF _limit.concurrency IS NOT NULL THEN
        SELECT least(free, _limit.concurrency - count(*)) INTO free
        FROM driftway.places WHERE queue = _queue;
    END IF;
    free := greatest(coalesce(free, 2147483647), 0);
END $$;

-- How many more attempts one limit key allows now, leaving a permit for each time that it appears
-- in _reserved. NULL for the empty key, which has no limit of its own.
CREATE FUNCTION driftway.free_key_permits(_queue text, _limit_key text, _reserved text[])
RETURNS integer LANGUAGE plpgsql STABLE AS $$
BEGIN
    IF _limit_key = '' THEN
        RETURN NULL;
    END IF;
    RETURN greatest(0,
        least(driftway.key_concurrency(_queue, _limit_key)
              - (SELECT count(*) FROM driftway.places WHERE queue = _queue AND limit_key = _limit_key),
              driftway.free_key_rate(_queue, _limit_key))
        - cardinality(array_positions(_reserved, _limit_key)));
END $$;

-- Count started attempts against the rate, and move the cursor to _next_key unless that is NULL.
-- The queue's row in `limits` is locked.
CREATE FUNCTION driftway.count_against_rate(_queue text, _count integer, _next_key text, _served integer)
RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    _now timestamptz := driftway.now();
    _period interval := (SELECT period FROM driftway.limits WHERE queue = _queue);
    _change integer := 0;
BEGIN
    IF _period IS NOT NULL THEN
        WITH deleted AS (
            DELETE FROM driftway.admissions WHERE queue = _queue AND at <= _now - _period
            RETURNING count
        )
        SELECT _count - coalesce(sum(count), 0) INTO _change FROM deleted;
        INSERT INTO driftway.admissions VALUES (_queue, _now, _count);
    END IF;
    UPDATE driftway.limits
    SET begun = begun + _change, next_key = coalesce(_next_key, next_key),
        served = coalesce(_served, served)
    WHERE queue = _queue;
END $$;

-- Announce one waiting task for each compatibility marker and activity on the queue, so that the
-- workers that can run them sweep.
CREATE FUNCTION driftway.offer_waiting_tasks(_queue text) RETURNS SETOF driftway.notice
LANGUAGE plpgsql AS $$
DECLARE
    _marker text := '';
    _name text := '';
    _key text;
BEGIN
    LOOP
        SELECT marker, name, key INTO _marker, _name, _key FROM driftway.tasks
        WHERE queue = _queue AND (marker, name) > (_marker, _name) AND worker IS NULL
        ORDER BY marker, name LIMIT 1;
        EXIT WHEN NOT FOUND;
        RETURN NEXT ROW('offer', _name, _key, _queue, _marker)::driftway.notice;
    END LOOP;
END $$;

-- Delete permits, and wake the workers that may be waiting for them.
CREATE FUNCTION driftway.release_permits(_ids bigint[]) RETURNS SETOF driftway.notice
LANGUAGE plpgsql AS $$
DECLARE
    _queue text;
BEGIN
    FOR _queue IN
        WITH deleted AS (DELETE FROM driftway.places WHERE id = ANY (_ids) RETURNING queue)
        SELECT DISTINCT queue FROM deleted
    LOOP
        RETURN QUERY SELECT * FROM driftway.offer_waiting_tasks(_queue);
    END LOOP;
END $$;

CREATE FUNCTION driftway.held_permits(_worker uuid) RETURNS TABLE (id bigint, task text)
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN QUERY SELECT p.id, p.task FROM driftway.places p WHERE p.worker = _worker;
END $$;

-- For `demand`: of the limited tasks of one activity and compatibility marker, count those that the
-- limits would let start now, and those that they would let start by _horizon. The cost is one index
-- lookup per limit key.
CREATE FUNCTION driftway.startable_limited_tasks(
    _queue text, _marker text, _name text, _now timestamptz, _horizon timestamptz, _max_count bigint,
    OUT ready bigint, OUT soon bigint
) LANGUAGE plpgsql STABLE AS $$
DECLARE
    _limit driftway.limits;
    _from text;
    _key text;
    _free bigint := (driftway.free_permits(_queue, _now)).free;
    -- Work that the rate will soon allow needs a worker to be running, but only one.
    _free_by_horizon bigint := least(greatest(_free, 1), (driftway.free_permits(_queue, _horizon)).free, _max_count);
    _worker_expired boolean := EXISTS (SELECT FROM driftway.workers WHERE expires_at < clock_timestamp());
    _startable bigint;
    _due record;
BEGIN
    SELECT * INTO _limit FROM driftway.limits WHERE queue = _queue;
    _from := driftway.first_limited_key(_limit.concurrency IS NOT NULL OR _limit.rate IS NOT NULL);
    ready := 0;
    soon := 0;
    WHILE ready + soon < greatest(_free_by_horizon, _worker_expired::integer) LOOP
        SELECT limit_key INTO _key FROM driftway.tasks
        WHERE queue = _queue AND marker = _marker AND name = _name AND worker IS NULL
          AND limit_key >= _from AND due_at <= _horizon ORDER BY limit_key, due_at LIMIT 1;
        EXIT WHEN NOT FOUND;
        _from := _key || chr(1);
        _startable := least(_free_by_horizon - ready - soon,
                            driftway.free_key_permits(_queue, _key, '{}'));
        SELECT count(*) FILTER (WHERE due_at <= _now) AS ready, count(*) AS total INTO _due FROM (
            SELECT due_at FROM driftway.tasks
            WHERE queue = _queue AND marker = _marker AND name = _name AND worker IS NULL
              AND limit_key = _key AND due_at <= _horizon ORDER BY due_at LIMIT _startable) t;
        _startable := least(_due.ready, _free - ready);
        ready := ready + _startable;
        soon := soon + _due.total - _startable;
        IF _worker_expired AND ready + soon = 0 THEN
            soon := 1;  -- Only a live worker can release a dead worker's permits.
        END IF;
    END LOOP;
END $$;
