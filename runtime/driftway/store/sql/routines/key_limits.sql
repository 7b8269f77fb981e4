-- What one limit key of a queue may have of its own: a weight, a limit on its open runs, and a
-- concurrency and a rate for its activities. queue_limits.sql has the limits of the whole queue.
--
-- `key_limits` has one row per such key. `key_admissions` logs the attempts that count against a
-- key's rate.
--
-- A task that names no key is limited by its run's key, if that has a concurrency or a rate of its own.
-- The queue's `per_key`, which is 1 by default, is only for calls that name a key. So under a key that
-- has only a rate, such a task gets the key with chr(2) appended, which shares the rate and nothing else.

-- The key as the user wrote it.
CREATE FUNCTION driftway.base_key(_key text) RETURNS text LANGUAGE sql IMMUTABLE AS $$
    SELECT rtrim(_key, chr(2))
$$;

-- The `limit_key` of a task that names none, in a run with this key.
CREATE FUNCTION driftway.inherited_limit_key(_queue text, _run_key text) RETURNS text
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN coalesce((
        SELECT CASE WHEN concurrency IS NOT NULL THEN _run_key WHEN rate IS NOT NULL THEN _run_key || chr(2) END
        FROM driftway.key_limits WHERE queue = _queue AND limit_key = _run_key), '');
END $$;

-- Apply a key's changed limits to the tasks that its runs already have. Running ones count too, as in
-- set_limits. This does not take limits_lock: with a long backlog, that would stall every worker.
CREATE FUNCTION driftway.update_inherited_keys(_queue text, _key text) RETURNS SETOF driftway.notice
LANGUAGE plpgsql AS $$
DECLARE
    _inherited text := driftway.inherited_limit_key(_queue, _key);
    _running text[];
BEGIN
    WITH changed AS (
        UPDATE driftway.tasks SET limit_key = _inherited WHERE key = ANY (ARRAY(
            SELECT key FROM driftway.tasks
            WHERE driftway.own_queue(queue) = _queue AND run_key = _key AND limit_key <> _inherited
            FOR UPDATE SKIP LOCKED))
        RETURNING key, worker
    )
    SELECT array_agg(key) INTO _running FROM changed WHERE worker IS NOT NULL;
    UPDATE driftway.places SET limit_key = _inherited WHERE queue = _queue AND task = ANY (_running);
    IF _inherited <> '' THEN
        RETURN QUERY SELECT * FROM driftway.permit_running_tasks(_queue, _running);
    END IF;
END $$;

-- Change the settings that are not NULL. {{REMOVE_LIMIT}} removes one. A key with none left is forgotten.
CREATE FUNCTION driftway.set_key_limits(
    _queue text, _key text, _concurrency integer, _rate integer, _period float8, _open_runs integer,
    _weight integer
) RETURNS SETOF driftway.notice LANGUAGE plpgsql AS $$
BEGIN
    PERFORM driftway.lock_limits(ARRAY[_queue]);
    INSERT INTO driftway.key_limits (queue, limit_key) VALUES (_queue, _key) ON CONFLICT DO NOTHING;
    UPDATE driftway.key_limits
    SET concurrency = nullif(coalesce(_concurrency, concurrency), {{REMOVE_LIMIT}}),
        rate = nullif(coalesce(_rate, rate), {{REMOVE_LIMIT}}),
        period = CASE WHEN _rate IS NULL THEN period ELSE make_interval(secs => _period) END,
        open_runs = nullif(coalesce(_open_runs, open_runs), {{REMOVE_LIMIT}}),
        weight = coalesce(_weight, weight)
    WHERE queue = _queue AND limit_key = _key;
    DELETE FROM driftway.key_limits
    WHERE queue = _queue AND limit_key = _key AND weight = 1
      AND num_nonnulls(concurrency, rate, open_runs) = 0;
    IF _rate = {{REMOVE_LIMIT}} THEN
        DELETE FROM driftway.key_admissions WHERE queue = _queue AND limit_key = _key;
    END IF;
    IF _concurrency IS NOT NULL OR _rate IS NOT NULL THEN
        RETURN QUERY SELECT * FROM driftway.update_inherited_keys(_queue, _key);
    END IF;
    RETURN QUERY SELECT * FROM driftway.offer_waiting_tasks(_queue);
END $$;

CREATE FUNCTION driftway.key_weight(_queue text, _key text) RETURNS integer
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN coalesce((SELECT weight FROM driftway.key_limits
                     WHERE queue = _queue AND limit_key = driftway.base_key(_key)), 1);
END $$;

-- How many of a key's activities may run at once.
CREATE FUNCTION driftway.key_concurrency(_queue text, _key text) RETURNS integer
LANGUAGE plpgsql STABLE AS $$
BEGIN
    IF _key <> driftway.base_key(_key) THEN
        RETURN 2147483647;
    END IF;
    RETURN coalesce((SELECT concurrency FROM driftway.key_limits WHERE queue = _queue AND limit_key = _key),
                    (SELECT per_key FROM driftway.limits WHERE queue = _queue), 1);
END $$;

-- How many more attempts a key's own rate allows now. NULL if it has none.
CREATE FUNCTION driftway.free_key_rate(_queue text, _key text) RETURNS integer
LANGUAGE plpgsql STABLE AS $$
BEGIN
    _key := driftway.base_key(_key);
    RETURN (SELECT k.rate - (SELECT coalesce(sum(a.count), 0) FROM driftway.key_admissions a
                             WHERE a.queue = _queue AND a.limit_key = _key
                               AND a.expires_at > (SELECT driftway.now()))
            FROM driftway.key_limits k WHERE k.queue = _queue AND k.limit_key = _key AND k.rate > 0);
END $$;

-- Count one started attempt for each of _keys. The queue's row in `limits` is locked.
CREATE FUNCTION driftway.count_against_key_rates(_queue text, _keys text[]) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    _key record;
BEGIN
    _keys := ARRAY(SELECT driftway.base_key(unnest(_keys)));
    FOR _key IN SELECT limit_key, period, driftway.now() AS now FROM driftway.key_limits
                WHERE queue = _queue AND limit_key = ANY (_keys) AND rate > 0 LOOP
        DELETE FROM driftway.key_admissions
        WHERE queue = _queue AND limit_key = _key.limit_key AND expires_at <= _key.now;
        INSERT INTO driftway.key_admissions AS a VALUES (
            _queue, _key.limit_key, _key.now + _key.period,
            cardinality(array_positions(_keys, _key.limit_key)))
        ON CONFLICT (queue, limit_key, expires_at) DO UPDATE SET count = a.count + excluded.count;
    END LOOP;
END $$;

-- How many of a key's runs may be open at once. NULL for no limit.
CREATE FUNCTION driftway.open_run_limit(_queue text, _key text) RETURNS integer
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN coalesce((SELECT open_runs FROM driftway.key_limits WHERE queue = _queue AND limit_key = _key),
                    (SELECT open_runs FROM driftway.limits WHERE queue = _queue));
END $$;

-- How many runs count against that limit. Children do not, or a parent could wait for them for ever.
CREATE FUNCTION driftway.open_runs_of_key(_queue text, _key text) RETURNS integer
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN (SELECT count(*) FROM driftway.runs
            WHERE queue IN (_queue, driftway.paused_queue(_queue))
              AND limit_key = _key AND limit_key > '' AND parent IS NULL
              AND status IN ('running', 'blocked') AND (start IS NULL OR generation > 0 OR admitted));
END $$;

-- How many more of a key's runs may begin. NULL for no limit.
CREATE FUNCTION driftway.room_for_runs(_queue text, _key text) RETURNS integer
LANGUAGE plpgsql STABLE AS $$
DECLARE
    _limit integer := driftway.open_run_limit(_queue, _key);
BEGIN
    RETURN CASE WHEN _limit IS NOT NULL
                THEN greatest(_limit - driftway.open_runs_of_key(_queue, _key), 0) END;
END $$;

-- room_for_runs, kept for this transaction. It is 0 while another sweep admits the key's runs:
-- sweeps visit keys in different orders, so waiting could deadlock.
CREATE FUNCTION driftway.lock_room_for_runs(_queue text, _key text) RETURNS integer
LANGUAGE plpgsql AS $$
DECLARE
    _room integer := driftway.room_for_runs(_queue, _key);
BEGIN
    IF _room IS NULL OR _room = 0 THEN
        RETURN _room;
    ELSIF NOT pg_try_advisory_xact_lock(hashtextextended(
            _queue || chr(1) || _key, 'driftway.key_limits'::regclass::oid::bigint)) THEN
        RETURN 0;
    END IF;
    RETURN driftway.room_for_runs(_queue, _key);  -- Another sweep may have committed meanwhile.
END $$;

-- Whether a run may not begin until a sweep admits it under a limit on open runs.
CREATE FUNCTION driftway.awaits_admission(
    _queue text, _key text, _has_start boolean, _generation integer, _admitted boolean
) RETURNS boolean LANGUAGE sql STABLE AS $$
    SELECT CASE WHEN _key <> '' AND _has_start AND _generation = 0 AND NOT _admitted
                THEN driftway.open_run_limit(_queue, _key) IS NOT NULL ELSE false END
$$;
