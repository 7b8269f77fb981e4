-- The measure of waiting work that autoscalers read. Users call it through public_functions.sql.

-- Whether runs of this type are plain tasks: workers have had an activity of the name, and no workflow.
CREATE FUNCTION driftway.is_plain_task(_type text) RETURNS boolean LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN NOT EXISTS (SELECT FROM driftway.definitions WHERE type = _type)
       AND EXISTS (SELECT FROM driftway.contracts WHERE kind = 'activity' AND name = _type);
END $$;

-- Count the work that needs a worker, for each workflow type and activity that has open work.
-- _queue limits it to one queue. _marker limits it to what a worker with that compatibility marker
-- serves: its own work and unmarked work.
-- It skips through the indexes, so a run that sleeps for longer than _soon costs nothing. Each
-- row's waiting work is counted only up to _most, oldest first, so a deep backlog is not slow
-- either.
-- Tasks that wait for a permit or for async completion do not count, nor do runs that a limit holds.
CREATE FUNCTION driftway.demand(
    _queue text = NULL, _marker text = NULL, _soon interval = '{{DEMAND_HORIZON_SECONDS}} seconds',
    _most bigint = {{DEMAND_COUNT_LIMIT}}
) RETURNS TABLE (
    queue text, marker text, kind text, name text,
    ready bigint, running bigint, soon bigint, total bigint, blocked bigint, age float8
) LANGUAGE plpgsql STABLE AS $$
#variable_conflict use_column
DECLARE
    _now timestamptz := driftway.now();
    _ready timestamptz := _now + driftway.delivery_grace();  -- New work is due only after its grace.
    _horizon timestamptz := greatest(_now + driftway.elapsed(_soon), _ready);
BEGIN
    RETURN QUERY
    WITH RECURSIVE workflows AS (
        (SELECT queue, marker, type FROM driftway.runs
         WHERE closed_at IS NULL AND queue >= coalesce(_queue, '')
         ORDER BY queue, marker, type LIMIT 1)
        UNION ALL
        SELECT next.* FROM workflows w, LATERAL (
            SELECT queue, marker, type FROM driftway.runs
            WHERE closed_at IS NULL AND (queue, marker, type) > (w.queue, w.marker, w.type)
            ORDER BY queue, marker, type LIMIT 1) next
        WHERE w.queue = coalesce(_queue, w.queue)
    ), activities AS (
        (SELECT queue, marker, name FROM driftway.tasks
         WHERE worker IS NULL AND queue >= coalesce(_queue, '')
         ORDER BY queue, marker, name LIMIT 1)
        UNION ALL
        SELECT next.* FROM activities a, LATERAL (
            SELECT queue, marker, name FROM driftway.tasks
            WHERE worker IS NULL AND (queue, marker, name) > (a.queue, a.marker, a.name)
            ORDER BY queue, marker, name LIMIT 1) next
        WHERE a.queue = coalesce(_queue, a.queue)
    ), parts (queue, marker, kind, name, ready, soon, oldest, running, blocked) AS (
        SELECT w.queue, w.marker, 'workflow', w.type, due.*, 0, 0 FROM workflows w, LATERAL (
            SELECT coalesce(sum(least(ready, room)), 0)::bigint,
                   coalesce(sum(least(ready + soon, room) - least(ready, room)), 0)::bigint,
                   min(oldest) FILTER (WHERE room IS DISTINCT FROM 0)
            FROM (SELECT count(*) FILTER (WHERE due_at <= _ready) AS ready,
                         count(*) FILTER (WHERE due_at > _ready) AS soon, min(due_at) AS oldest,
                         CASE WHEN new_key <> '' THEN driftway.room_for_runs(w.queue, new_key) END AS room
                  FROM (SELECT due_at, CASE WHEN start IS NOT NULL AND generation = 0 AND NOT admitted
                                            THEN limit_key END AS new_key
                        FROM driftway.runs
                        WHERE queue = w.queue AND marker = w.marker AND type = w.type
                          AND closed_at IS NULL AND due_at <= _horizon ORDER BY due_at LIMIT _most) r
                  GROUP BY new_key) by_key) due
        UNION ALL
        SELECT a.queue, a.marker, 'activity', a.name, due.*, 0, 0 FROM activities a, LATERAL (
            SELECT count(*) FILTER (WHERE due_at <= _ready), count(*) FILTER (WHERE due_at > _ready),
                   min(due_at)
            FROM (SELECT due_at FROM driftway.tasks
                  WHERE queue = a.queue AND marker = a.marker AND name = a.name
                    AND worker IS NULL AND limit_key = '' AND due_at <= _horizon
                  ORDER BY due_at LIMIT _most) t) due
        WHERE a.queue <> ALL (driftway.limited_queues())
        UNION ALL
        SELECT a.queue, a.marker, 'activity', a.name, due.*, NULL, 0, 0 FROM activities a,
        driftway.startable_limited_tasks(a.queue, a.marker, a.name, _now, _horizon, _most) due
        UNION ALL
        -- A task that awaits async completion needs a worker to time it out.
        SELECT queue, marker, 'activity', name, 0, 1, NULL, 0, 0 FROM (
            SELECT queue, marker, name FROM driftway.tasks
            WHERE lapses_at <= _horizon ORDER BY lapses_at LIMIT _most) t
        UNION ALL
        -- This includes a dead worker's tasks, which need a live worker to release them.
        SELECT driftway.own_queue(queue), marker, 'activity', name, 0, 0, NULL, 1, 0
        FROM driftway.tasks WHERE worker IS NOT NULL
        UNION ALL
        -- A due schedule needs a worker. It counts for the queue's promoted marker, because unmarked
        -- demand would also keep the workers of drained markers running.
        SELECT s.queue, coalesce((SELECT current FROM driftway.rollouts WHERE queue = s.queue), ''),
               'workflow', type, (due_at <= _ready)::integer, (due_at > _ready)::integer, due_at, 0, 0
        FROM (SELECT coalesce(queue, driftway.declared_queue(type)) AS queue, type, due_at
              FROM driftway.schedules
              WHERE due_at <= _horizon AND NOT (overlap = 'wait' AND driftway.any_open(runs))) s
        UNION ALL
        -- A run's timeout is a timer like any other.
        SELECT driftway.own_queue(queue), marker, 'workflow', type, 0, 1, NULL, 0, 0 FROM (
            SELECT queue, marker, type, due_at FROM driftway.runs
            WHERE deadline <= _horizon AND closed_at IS NULL ORDER BY deadline LIMIT _most) r
        WHERE (due_at <= _horizon) IS NOT TRUE
        UNION ALL
        -- A deferred delivery needs a worker to make it.
        SELECT driftway.own_queue(queue), marker, 'workflow', type, 0, 1, NULL, 0, 0 FROM driftway.runs
        WHERE id = ANY (ARRAY(SELECT run_id FROM driftway.deferred_deliveries LIMIT _most))
        UNION ALL
        SELECT queue, marker, 'workflow', type, 0, 0, NULL, 0, 1
        FROM driftway.runs WHERE block IS NOT NULL AND status = 'blocked'
    )
    SELECT queue COLLATE "default", marker COLLATE "default", kind, name COLLATE "default",
           sum(ready)::bigint, sum(running)::bigint, sum(soon)::bigint, sum(ready + running + soon)::bigint,
           sum(blocked)::bigint, greatest(extract(epoch FROM _now - min(oldest)), 0)::float8
    FROM (
        -- Only a worker that has the activity can start a plain task.
        SELECT queue, marker, name, ready, soon, oldest, running, blocked,
               CASE WHEN kind = 'workflow' AND driftway.is_plain_task(name COLLATE "default")
                    THEN 'activity' ELSE kind END AS kind
        FROM (SELECT queue, marker, kind, name, sum(ready) AS ready, sum(soon) AS soon,
                     min(oldest) AS oldest, sum(running)::bigint AS running,
                     sum(blocked)::bigint AS blocked
              FROM parts GROUP BY queue, marker, kind, name) by_name
    ) named WHERE queue = coalesce(_queue, queue) AND marker IN (coalesce(_marker, marker), '')
      AND NOT driftway.is_paused(queue)
    GROUP BY queue, marker, kind, name;
END $$;
