-- A task is limited if it has a key, or if its queue has a concurrency or a rate. Only `admit` and
-- a trial lease such a task, under the lock of its queue's row in `limits`, and each takes a place.

-- Whoever leases a task holds this lock shared, and whoever sets a limit holds it alone. So a new
-- limit counts every lease, with none on its way in.
CREATE FUNCTION driftway.limits_lock() RETURNS bigint LANGUAGE sql STABLE AS $$
    SELECT hashtextextended('limits', 'driftway.limits'::regclass::oid::bigint)
$$;

-- The queues whose every task is limited.
CREATE FUNCTION driftway.limited_queues() RETURNS text[] LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN ARRAY(SELECT queue FROM driftway.limits
                 WHERE queue > '' AND (concurrency IS NOT NULL OR rate IS NOT NULL));
END $$;

-- The same, and the limits stay as they are until the commit.
CREATE FUNCTION driftway.hold_limits() RETURNS text[] LANGUAGE plpgsql AS $$
BEGIN
    PERFORM pg_advisory_xact_lock_shared(driftway.limits_lock());
    RETURN driftway.limited_queues();
END $$;

-- The lowest key that a queue's limited tasks can have. No name has a control character.
CREATE FUNCTION driftway.first_key(_every_task boolean) RETURNS text
LANGUAGE sql IMMUTABLE AS $$
    SELECT CASE WHEN _every_task THEN '' ELSE chr(1) END
$$;

CREATE FUNCTION driftway.lock_limits(_queues text[]) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    _queue text;
BEGIN
    FOR _queue IN SELECT unnest(_queues) ORDER BY 1 LOOP
        INSERT INTO driftway.limits (queue) VALUES (_queue) ON CONFLICT DO NOTHING;
        PERFORM FROM driftway.limits WHERE queue = _queue FOR NO KEY UPDATE;
    END LOOP;
END $$;

-- Change the limits that are not NULL. A concurrency or a rate of -1 removes that limit.
CREATE FUNCTION driftway.set_limits(
    _queue text, _concurrency integer, _per_key integer, _rate integer, _period float8
) RETURNS SETOF driftway.notice LANGUAGE plpgsql AS $$
BEGIN
    PERFORM pg_advisory_xact_lock(driftway.limits_lock());
    PERFORM driftway.lock_limits(ARRAY[_queue]);
    UPDATE driftway.limits
    SET concurrency = nullif(coalesce(_concurrency, concurrency), -1),
        per_key = coalesce(_per_key, per_key),
        rate = nullif(coalesce(_rate, rate), -1),
        period = CASE WHEN _rate IS NULL THEN period ELSE make_interval(secs => _period) END,
        begun = CASE WHEN _rate = -1 THEN 0 ELSE begun END
    WHERE queue = _queue;
    IF _rate = -1 THEN
        DELETE FROM driftway.admissions WHERE queue = _queue;
    END IF;
    IF _queue = ANY (driftway.limited_queues()) THEN
        -- What is running already counts. Its workers are told, and free the places as it ends.
        RETURN QUERY
        WITH placed AS (
            INSERT INTO driftway.places (worker, queue, limit_key, task)
            SELECT worker, _queue, '', key FROM driftway.tasks
            WHERE worker IS NOT NULL AND queue = _queue AND limit_key = ''
              AND key NOT IN (SELECT task FROM driftway.places WHERE queue = _queue)
            RETURNING worker
        )
        SELECT DISTINCT 'poke', NULL, NULL, worker::text, NULL FROM placed;
    END IF;
    RETURN QUERY SELECT * FROM driftway.offer_waiting_tasks(_queue);
END $$;

CREATE FUNCTION driftway.set_limit_keys(_keys text[], _limit_keys text[]) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    _now timestamptz := driftway.now();
BEGIN
    UPDATE driftway.tasks t SET limit_key = k.limit_key, due_at = _now
    FROM unnest(_keys, _limit_keys) k (key, limit_key) WHERE t.key = ANY (_keys) AND t.key = k.key;
END $$;

-- How many more attempts the concurrency and the rate allow now. If the rate allows none, `opens_at`
-- is when it next may.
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

-- Count attempts against the rate of a queue whose row is locked.
CREATE FUNCTION driftway.count_against_rate(_queue text, _count integer, _next_key text) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    _now timestamptz := driftway.now();
    _period interval := (SELECT period FROM driftway.limits WHERE queue = _queue);
    _change integer := 0;
BEGIN
    IF _period IS NOT NULL THEN
        WITH gone AS (
            DELETE FROM driftway.admissions WHERE queue = _queue AND at <= _now - _period
            RETURNING count
        )
        SELECT _count - coalesce(sum(count), 0) INTO _change FROM gone;
        INSERT INTO driftway.admissions VALUES (_queue, _now, _count);
    END IF;
    UPDATE driftway.limits SET begun = begun + _change, next_key = coalesce(_next_key, next_key)
    WHERE queue = _queue;
END $$;

-- Of these queues, those where limited tasks are due for this code. Their rows are locked.
CREATE FUNCTION driftway.limited_work(
    _queues text[], _markers text[], _names text[], _limited text[], _now timestamptz
) RETURNS text[] LANGUAGE plpgsql AS $$
BEGIN
    _queues := ARRAY(
        SELECT DISTINCT q FROM unnest(_queues) q, unnest(_markers) m, unnest(_names) n,
        LATERAL (SELECT FROM driftway.tasks
                 WHERE queue = q AND marker = m AND name = n AND worker IS NULL
                   AND limit_key >= driftway.first_key(q = ANY (_limited))
                   AND due_at <= _now AND crashes < {{CRASH_THRESHOLD}}
                 ORDER BY limit_key, due_at LIMIT 1) head);
    IF _queues <> '{}' THEN
        PERFORM driftway.lock_limits(_queues);
    END IF;
    RETURN _queues;
END $$;

-- The first key from _from on that has a task due and is not one of _full, which is sorted; or else
-- a text past every key. It looks only between the full keys, and in one statement.
CREATE FUNCTION driftway.open_key(
    _queue text, _markers text[], _names text[], _full text[], _from text, _now timestamptz
) RETURNS text LANGUAGE plpgsql STABLE AS $$
DECLARE
    _end text := repeat(chr(1114111), 256);
BEGIN
    RETURN coalesce((
        SELECT min(first.limit_key) FROM unnest(_markers, _names) lane (m, n), LATERAL (
            SELECT head.limit_key FROM unnest(''::text || _full, _full || _end) gap (low, high),
            LATERAL (SELECT limit_key FROM driftway.tasks
                     WHERE queue = _queue AND marker = lane.m AND name = lane.n AND worker IS NULL
                       AND limit_key >= greatest(gap.low || chr(1), _from COLLATE "C")
                       AND limit_key < gap.high AND due_at <= _now AND crashes < {{CRASH_THRESHOLD}}
                     ORDER BY limit_key, due_at LIMIT 1) head
            WHERE gap.high > _from COLLATE "C" LIMIT 1) first), _end);
END $$;

-- Lease as many limited tasks as the limits allow, on a queue whose row is locked. Keys take turns,
-- a task at a time. Each step is one descent of the index, however long a key's backlog is.
-- A 'task' has its place as the target.
CREATE FUNCTION driftway.admit(
    _worker uuid, _queue text, _markers text[], _names text[], _room integer
) RETURNS SETOF driftway.notice LANGUAGE plpgsql AS $$
DECLARE
    _now timestamptz := driftway.now();
    _limit driftway.limits;
    _open record;
    _head record;
    _first text;
    _from text;
    _next text;
    _suspects text[];
    _full text[];
    _size integer;
    _place bigint;
    _bytes bigint := 0;
    _count integer := 0;
    _fruitful boolean;
BEGIN
    PERFORM FROM driftway.workers WHERE id = _worker FOR KEY SHARE;
    IF NOT FOUND THEN
        RETURN NEXT driftway.make_notice('dead', NULL);
        RETURN;
    END IF;
    SELECT * INTO _open FROM driftway.free_permits(_queue, _now);
    IF _open.opens_at IS NOT NULL THEN
        RETURN NEXT driftway.make_notice('next', NULL, extract(epoch FROM _open.opens_at - _now)::text);
    END IF;
    IF _open.free = 0 THEN
        RETURN;
    END IF;
    SELECT * INTO _limit FROM driftway.limits WHERE queue = _queue;
    _first := driftway.first_key(_limit.concurrency IS NOT NULL OR _limit.rate IS NOT NULL);
    -- Trials are slower to claim, and on a busy queue would never find a place unless one is left.
    _suspects := ARRAY(SELECT key FROM driftway.poison_candidates(_worker) WHERE kind = 'task');
    _suspects := ARRAY(SELECT t.limit_key FROM driftway.tasks t
                       WHERE t.key = ANY (_suspects) AND t.queue IS NOT DISTINCT FROM _queue
                         -- One whose key is full could not use it.
                         AND (t.limit_key = '' OR _limit.per_key > (
                             SELECT count(*) FROM driftway.places p
                             WHERE p.queue = _queue AND p.limit_key = t.limit_key)));
    _room := least(_room, _open.free - cardinality(_suspects));
    SELECT array_agg(m), array_agg(n) INTO _markers, _names
    FROM unnest(_markers) m, unnest(_names) n,
    LATERAL (SELECT FROM driftway.tasks
             WHERE queue = _queue AND marker = m AND name = n AND worker IS NULL
               AND limit_key >= _first ORDER BY limit_key, due_at LIMIT 1) lane;

    _from := greatest(_limit.next_key, _first);
    _fruitful := _from <> _first;  -- A round that began midway has not seen every key.
    WHILE _count < _room AND _bytes < {{CLAIM_BYTES}} LOOP
        SELECT head.* INTO _head FROM unnest(_markers, _names) lane (m, n),
        LATERAL (SELECT key, limit_key, due_at FROM driftway.tasks
                 WHERE queue = _queue AND marker = lane.m AND name = lane.n AND worker IS NULL
                   AND limit_key >= _from AND due_at <= _now AND crashes < {{CRASH_THRESHOLD}}
                 ORDER BY limit_key, due_at LIMIT 1) head
        ORDER BY head.limit_key, head.due_at LIMIT 1;
        IF NOT FOUND THEN
            EXIT WHEN NOT _fruitful;
            _from := _first;
            _fruitful := false;
            CONTINUE;
        END IF;
        _from := _head.limit_key || chr(1);
        IF _head.limit_key <> '' AND _limit.per_key <=
            cardinality(array_positions(_suspects, _head.limit_key COLLATE "default"))
            + (SELECT count(*) FROM driftway.places
               WHERE queue = _queue AND limit_key = _head.limit_key)
        THEN
            _full := coalesce(_full, ARRAY(
                SELECT limit_key FROM driftway.places WHERE queue = _queue AND limit_key > ''
                GROUP BY limit_key HAVING count(*) >= _limit.per_key ORDER BY limit_key));
            _from := driftway.open_key(_queue, _markers, _names, _full, _from, _now);
            CONTINUE;
        END IF;
        SELECT octet_length(call) INTO _size FROM driftway.tasks
        WHERE key = _head.key AND due_at <= _now FOR UPDATE SKIP LOCKED;
        CONTINUE WHEN NOT FOUND;
        UPDATE driftway.tasks SET worker = _worker, due_at = NULL WHERE key = _head.key;
        INSERT INTO driftway.places (worker, queue, limit_key, task)
        VALUES (_worker, _queue, _head.limit_key, _head.key) RETURNING id INTO _place;
        RETURN NEXT driftway.make_notice('task', NULL, _head.key, _place::text);
        _count := _count + 1;
        _bytes := _bytes + _size;
        _next := _from;
        _fruitful := true;
    END LOOP;
    IF _count > 0 THEN
        PERFORM driftway.count_against_rate(_queue, _count, _next);
    END IF;
END $$;

-- Whether a suspect, which is locked, may begin. If it is limited, this takes its place.
CREATE FUNCTION driftway.admit_poison_candidate(_worker uuid, _key text, _limited text[])
RETURNS boolean LANGUAGE plpgsql AS $$
DECLARE
    _task driftway.tasks;
    _per_key integer;
BEGIN
    SELECT * INTO _task FROM driftway.tasks WHERE key = _key;
    IF _task.limit_key = '' AND _task.queue <> ALL (_limited) THEN
        RETURN true;
    END IF;
    SELECT per_key INTO _per_key FROM driftway.limits WHERE queue = _task.queue FOR NO KEY UPDATE;
    IF (driftway.free_permits(_task.queue, driftway.now())).free = 0
       OR (_task.limit_key <> '' AND _per_key <= (
           SELECT count(*) FROM driftway.places
           WHERE queue = _task.queue AND limit_key = _task.limit_key)) THEN
        RETURN false;
    END IF;
    INSERT INTO driftway.places (worker, queue, limit_key, task)
    VALUES (_worker, _task.queue, _task.limit_key, _key);
    PERFORM driftway.count_against_rate(_task.queue, 1, NULL);
    RETURN true;
END $$;

-- Offer one waiting task of each marker and activity, so that whoever can run it comes to look.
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

CREATE FUNCTION driftway.release_permits(_ids bigint[]) RETURNS SETOF driftway.notice
LANGUAGE plpgsql AS $$
DECLARE
    _queue text;
BEGIN
    FOR _queue IN
        WITH gone AS (DELETE FROM driftway.places WHERE id = ANY (_ids) RETURNING queue)
        SELECT DISTINCT queue FROM gone
    LOOP
        RETURN QUERY SELECT * FROM driftway.offer_waiting_tasks(_queue);
    END LOOP;
END $$;

CREATE FUNCTION driftway.held_permits(_worker uuid) RETURNS TABLE (id bigint, task text)
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN QUERY SELECT p.id, p.task FROM driftway.places p WHERE p.worker = _worker;
END $$;

-- The limited tasks of one activity and marker that could begin now if there were a worker, and
-- those that could by _horizon. Each key is one step.
CREATE FUNCTION driftway.admissible(
    _queue text, _marker text, _name text, _now timestamptz, _horizon timestamptz, _most bigint,
    OUT ready bigint, OUT soon bigint
) LANGUAGE plpgsql STABLE AS $$
DECLARE
    _limit driftway.limits;
    _from text;
    _key text;
    _free bigint := (driftway.free_permits(_queue, _now)).free;
    -- Work that a rate will soon let go needs a worker to be there, but no more than one.
    _later bigint := least(greatest(_free, 1), (driftway.free_permits(_queue, _horizon)).free, _most);
    _lapsed boolean := EXISTS (SELECT FROM driftway.workers WHERE expires_at < clock_timestamp());
    _room bigint;
    _due record;
BEGIN
    SELECT * INTO _limit FROM driftway.limits WHERE queue = _queue;
    _from := driftway.first_key(_limit.concurrency IS NOT NULL OR _limit.rate IS NOT NULL);
    ready := 0;
    soon := 0;
    WHILE ready + soon < greatest(_later, _lapsed::integer) LOOP
        SELECT limit_key INTO _key FROM driftway.tasks
        WHERE queue = _queue AND marker = _marker AND name = _name AND worker IS NULL
          AND limit_key >= _from AND due_at <= _horizon ORDER BY limit_key, due_at LIMIT 1;
        EXIT WHEN NOT FOUND;
        _from := _key || chr(1);
        _room := _later - ready - soon;
        IF _key <> '' THEN
            SELECT least(_room, greatest(coalesce(_limit.per_key, 1) - count(*), 0)) INTO _room
            FROM driftway.places WHERE queue = _queue AND limit_key = _key;
        END IF;
        SELECT count(*) FILTER (WHERE due_at <= _now) AS ready, count(*) AS total INTO _due FROM (
            SELECT due_at FROM driftway.tasks
            WHERE queue = _queue AND marker = _marker AND name = _name AND worker IS NULL
              AND limit_key = _key AND due_at <= _horizon ORDER BY due_at LIMIT _room) t;
        _room := least(_due.ready, _free - ready);
        ready := ready + _room;
        soon := soon + _due.total - _room;
        IF _lapsed AND ready + soon = 0 THEN
            soon := 1;  -- It takes a live worker to free the places of a dead one.
        END IF;
    END LOOP;
END $$;
