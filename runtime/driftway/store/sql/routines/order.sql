-- The one order in which sweeps take waiting runs and tasks:
--
-- 1. The highest priority. After {{AGEING_PERIOD}} - 1 sweeps in a row have passed over a lower one, the
--    next starts with work of a lower priority that has waited {{AGEING_SECONDS}} seconds.
-- 2. Work of runs that have begun, before that of new starts, which keep a fixed share.
-- 3. Limit keys in turn, each taking as many as its weight.
-- 4. The earliest due time.
--
-- _kind is 'run' or 'task', and _name is the workflow type or the activity. _turns says whose turn
-- is next. Each worker keeps its own between sweeps, so that sweeps share no row.
--
-- Each query states the condition of just one index: runs_begun, runs_new or tasks_in_order. Work
-- with no priority and no key is found by equality, so it never reads the entries of other work.

-- Whether work must wait for a sweep, because the order of a stream would be wrong for it.
CREATE FUNCTION driftway.is_ranked(_priority integer, _key text) RETURNS boolean
LANGUAGE sql IMMUTABLE AS $$
    SELECT _priority <> 0 OR _key <> ''
$$;

-- The priorities that may have waiting work in a backlog. It always includes 0.
CREATE FUNCTION driftway.waiting_priorities(
    _kind text, _queue text, _marker text, _name text, _from timestamptz
) RETURNS SETOF integer LANGUAGE plpgsql STABLE AS $$
DECLARE
    _after integer := -101;
    _before integer := 0;
BEGIN
    LOOP
        IF _kind = 'task' THEN
            _after := (SELECT priority FROM driftway.tasks
                       WHERE queue = _queue AND marker = _marker AND name = _name AND priority >= -100
                         AND priority > _after AND priority < _before AND due_at >= _from
                       ORDER BY priority LIMIT 1);
        ELSE
            _after := least(
                (SELECT priority FROM driftway.runs
                 WHERE queue = _queue AND marker = _marker AND type = _name
                   AND (start IS NULL OR generation > 0 OR admitted)
                   AND priority > _after AND priority < _before AND due_at >= _from
                 ORDER BY priority LIMIT 1),
                (SELECT priority FROM driftway.runs
                 WHERE queue = _queue AND marker = _marker AND type = _name
                   AND start IS NOT NULL AND generation = 0 AND NOT admitted
                   AND priority > _after AND priority < _before AND due_at >= _from
                 ORDER BY priority LIMIT 1));
        END IF;
        IF _after IS NULL THEN
            EXIT WHEN _before > 0;
            _after := 0;
            _before := 101;
        END IF;
        RETURN NEXT _after;
    END LOOP;
END $$;

-- The visits that one sweep makes, given each pair of a backlog's number and a priority in it.
-- `peers` is how many backlogs of this priority are left, which share the capacity evenly.
-- A visit takes work that has been due for `min_wait`. `passed_over` is for _turns, if it takes any.
CREATE FUNCTION driftway.sweep_visits(_backlogs integer[], _priorities integer[], _turns jsonb)
RETURNS TABLE (backlog integer, priority integer, peers bigint, min_wait interval, passed_over jsonb)
LANGUAGE sql AS $$
    WITH pair AS (
        SELECT b, p, random() AS lot, min(p) OVER () AS lowest, max(p) OVER () AS highest,
               coalesce((_turns ->> 'passed over')::integer, 0) + 1 AS passes
        FROM unnest(_backlogs, _priorities) pair (b, p)
    )
    SELECT b, p, peers, min_wait, jsonb_build_object('passed over', passes) FROM (
        SELECT b, p, lot, NULL AS rank, 1 AS peers, 0 AS passes,
               interval '{{AGEING_SECONDS}} seconds' AS min_wait
        FROM pair WHERE passes >= {{AGEING_PERIOD}} AND p < highest
        UNION ALL
        SELECT b, p, lot, p, row_number() OVER (PARTITION BY p ORDER BY lot DESC),
               CASE WHEN p > lowest THEN passes % {{AGEING_PERIOD}} ELSE 0 END, interval '0'
        FROM pair) visit
    ORDER BY rank DESC NULLS FIRST, lot
$$;

-- What a sweep asks of one backlog, at one priority, is passed on as a driftway.sweep_scope.
-- Lock up to _count of its runs or tasks, and add their ids or keys to _taken.
CREATE FUNCTION driftway.lock_in_order(
    _scope driftway.sweep_scope, _count integer, INOUT _taken text[], INOUT _turns jsonb
) LANGUAGE plpgsql AS $$
DECLARE
    _goal integer := cardinality(_taken) + _count;
    -- The share is rounded at random, as it may be of a single slot.
    _begun_goal integer := cardinality(_taken) + floor(_count * {{BEGUN_SHARE}} + random());
    _more_begun boolean;
BEGIN
    SELECT * INTO _taken, _turns FROM driftway.lock_by_key(_scope, false, _begun_goal, _taken, _turns);
    _more_begun := cardinality(_taken) = _begun_goal;
    SELECT * INTO _taken, _turns FROM driftway.lock_by_key(_scope, true, _goal, _taken, _turns);
    IF _more_begun THEN
        SELECT * INTO _taken, _turns FROM driftway.lock_by_key(_scope, false, _goal, _taken, _turns);
    END IF;
END $$;

-- Fill _taken up to _goal with the work of new starts, or of runs that have begun, by weighted
-- round-robin over their limit keys. The empty key takes its turn like any other.
CREATE FUNCTION driftway.lock_by_key(
    _scope driftway.sweep_scope, _is_new boolean, _goal integer, INOUT _taken text[], INOUT _turns jsonb
) LANGUAGE plpgsql AS $$
DECLARE
    _rotation text;
    _key text;
    _served integer;
    _weight integer;
    _wanted integer;
    _found text[];
    _whole_round boolean := false;
    -- The weights of the keys that had as much as was asked of them in this round.
    _round_weight integer := 0;
    _rounds_at_once integer := 1;
BEGIN
    IF cardinality(_taken) >= _goal THEN
        RETURN;
    ELSIF driftway.next_due_key(_scope, _is_new, '') IS NULL THEN
        _taken := _taken || driftway.lock_oldest(_scope, _is_new, '', _goal - cardinality(_taken), _taken);
        RETURN;
    END IF;
    _rotation := json_build_array(_scope.queue, _scope.marker, _scope.name, _scope.priority, _is_new);
    _key := coalesce(_turns -> _rotation ->> 0, '');
    _served := coalesce((_turns -> _rotation ->> 1)::integer, 0);
    WHILE cardinality(_taken) < _goal LOOP
        _weight := driftway.key_weight(_scope.queue, _key);
        _wanted := greatest(_weight * _rounds_at_once - _served, 0);
        _found := driftway.lock_oldest(
            _scope, _is_new, _key, least(_wanted, _goal - cardinality(_taken)), _taken);
        _taken := _taken || _found;
        _served := _served + cardinality(_found);
        IF cardinality(_found) = _wanted THEN
            _round_weight := _round_weight + _weight;
        ELSIF cardinality(_taken) = _goal THEN
            EXIT;  -- The key has the rest of its turn in the next sweep.
        END IF;
        _served := 0;
        _key := driftway.next_due_key(_scope, _is_new, _key);
        CONTINUE WHEN _key IS NOT NULL;
        _key := '';
        IF _whole_round THEN
            EXIT WHEN _round_weight = 0;
            _rounds_at_once := greatest((_goal - cardinality(_taken)) / _round_weight, 1);
        END IF;
        _whole_round := true;
        _round_weight := 0;
    END LOOP;
    _turns := _turns || jsonb_build_object(_rotation, jsonb_build_array(_key, _served));
END $$;

-- The first limit key after _key that has due work. Turns of runs that have begun are not rotated:
-- they are short, and most such runs are asleep, so finding their keys would be slow.
CREATE FUNCTION driftway.next_due_key(_scope driftway.sweep_scope, _is_new boolean, _key text)
RETURNS text LANGUAGE plpgsql STABLE AS $$
BEGIN
    IF _scope.kind = 'task' THEN
        RETURN (SELECT run_key FROM driftway.tasks
                WHERE queue = _scope.queue AND marker = _scope.marker AND name = _scope.name
                  AND priority = _scope.priority AND priority >= -100 AND limit_key = ''
                  AND is_new = _is_new AND run_key >= _key || chr(1)
                  AND due_at BETWEEN _scope.due_from AND _scope.due_by
                ORDER BY run_key LIMIT 1);
    ELSIF _is_new THEN
        RETURN (SELECT limit_key FROM driftway.runs
                WHERE queue = _scope.queue AND marker = _scope.marker AND type = _scope.name
                  AND start IS NOT NULL AND generation = 0 AND NOT admitted
                  AND priority = _scope.priority AND limit_key >= _key || chr(1)
                  AND due_at BETWEEN _scope.due_from AND _scope.due_by
                ORDER BY limit_key LIMIT 1);
    END IF;
    RETURN NULL;
END $$;

-- Lock and return the _count runs or tasks of one key that have been due longest, apart from _taken.
CREATE FUNCTION driftway.lock_oldest(
    _scope driftway.sweep_scope, _is_new boolean, _key text, _count integer, _taken text[]
) RETURNS text[] LANGUAGE plpgsql AS $$
DECLARE
    _ids uuid[];
BEGIN
    IF _scope.kind = 'task' THEN
        -- A first attempt that is still on its way through a stream keeps its place in the order.
        RETURN ARRAY(SELECT key FROM driftway.tasks
                     WHERE queue = _scope.queue AND marker = _scope.marker AND name = _scope.name
                       AND priority = _scope.priority AND priority >= -100 AND limit_key = ''
                       AND is_new = _is_new AND run_key = _key
                       AND due_at BETWEEN _scope.due_from AND _scope.due_by + driftway.delivery_grace()
                       AND (due_at <= _scope.due_by OR failure IS NULL)
                       AND crashes < {{CRASH_THRESHOLD}} AND key <> ALL (_taken)
                     ORDER BY due_at LIMIT _count FOR UPDATE SKIP LOCKED);
    ELSIF NOT _is_new THEN
        RETURN ARRAY(SELECT id FROM driftway.runs
                     WHERE queue = _scope.queue AND marker = _scope.marker AND type = _scope.name
                       AND (start IS NULL OR generation > 0 OR admitted) AND status = 'running'
                       AND priority = _scope.priority
                       AND due_at BETWEEN _scope.due_from AND _scope.due_by
                       AND (_scope.code = ANY (refused)) IS NOT TRUE
                       AND crashes < {{CRASH_THRESHOLD}} AND id::text <> ALL (_taken)
                     ORDER BY due_at LIMIT _count FOR NO KEY UPDATE SKIP LOCKED)::text[];
    END IF;
    IF _key <> '' THEN
        _count := least(_count, driftway.lock_room_for_runs(_scope.queue, _key));
        IF _count = 0 THEN
            RETURN '{}';
        END IF;
    END IF;
    _ids := ARRAY(SELECT id FROM driftway.runs
                  WHERE queue = _scope.queue AND marker = _scope.marker AND type = _scope.name
                    AND start IS NOT NULL AND generation = 0 AND NOT admitted AND status = 'running'
                    AND priority = _scope.priority AND limit_key = _key
                    AND due_at BETWEEN _scope.due_from AND _scope.due_by
                    AND (_scope.code = ANY (refused)) IS NOT TRUE
                    AND crashes < {{CRASH_THRESHOLD}} AND id::text <> ALL (_taken)
                  ORDER BY due_at LIMIT _count FOR NO KEY UPDATE SKIP LOCKED);
    IF _key <> '' THEN
        -- From here on they count as open, and as begun, so a lost claim is not held back again.
        UPDATE driftway.runs SET admitted = true WHERE id = ANY (_ids);
    END IF;
    RETURN _ids::text[];
END $$;
