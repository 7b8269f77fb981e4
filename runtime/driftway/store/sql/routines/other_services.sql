-- The compatibility marker of a child or an activity that may belong to another service.

-- The marker that a queue's rollout policy gives to this workflow id, or NULL if it has none.
CREATE FUNCTION driftway.policy_marker(_queue text, _workflow_id text) RETURNS text
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN (SELECT CASE WHEN p.ramp IS NOT NULL AND driftway.ramp_position(_workflow_id) < p.percent
                        THEN p.ramp ELSE p.current END
            FROM driftway.rollouts p WHERE p.queue = _queue);
END $$;

-- The markers that are known on a queue, from workers past and present and from its policy. The
-- highest `rank` is the one that new runs most likely get.
CREATE FUNCTION driftway.markers_on_queue(_queue text)
RETURNS TABLE (marker text, rank timestamptz) LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN QUERY
    SELECT q.marker COLLATE "C", q.joined_at FROM driftway.queue_markers q WHERE q.queue = _queue
    UNION ALL  -- Workers of schema 10 and earlier do not write to that table.
    SELECT w.marker, w.started_at FROM driftway.workers w WHERE _queue = ANY (w.queues)
    UNION ALL
    SELECT m.marker, m.rank FROM driftway.rollouts p,
        LATERAL (VALUES (p.current, 'infinity'::timestamptz), (p.ramp, '-infinity')) m (marker, rank)
    WHERE p.queue = _queue AND m.marker IS NOT NULL;
END $$;

-- Whether a worker with this marker has ever loaded the workflow.
CREATE FUNCTION driftway.has_loaded(_marker text, _type text) RETURNS boolean
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN EXISTS (SELECT FROM driftway.contracts
                   WHERE kind = 'workflow' AND name = _type AND marker = _marker);
END $$;

-- Whether the step _name on _queue is for another service than that of its run, which has _type,
-- _home for a queue, and _marker. _given is what the caller holds: 'code', a 'name' or a 'stub'.
-- The answer must not depend on which workers are up, because a queue may be scaled to zero, and
-- the workers of a new build may start only once there is work with its marker. So a step also
-- stays in the service if the build that would otherwise get it has had the run's own workflow.
CREATE FUNCTION driftway.is_other_service(
    _name text, _queue text, _given text, _type text, _home text, _marker text
) RETURNS boolean LANGUAGE plpgsql STABLE AS $$
DECLARE
    _latest text;
    _has_served boolean;
BEGIN
    IF _given = 'stub' THEN
        RETURN true;
    END IF;
    -- The queue says little here: every service's workers serve `default` unless told otherwise.
    IF _given = 'name' AND NOT driftway.has_loaded(_marker, _name) THEN
        SELECT marker INTO _latest FROM driftway.contracts
        WHERE kind = 'workflow' AND name = _name ORDER BY loaded_at DESC LIMIT 1;
        IF FOUND THEN
            RETURN _latest = '' OR NOT driftway.has_loaded(_latest, _type);
        END IF;
    END IF;
    IF _queue = _home THEN
        RETURN false;
    END IF;
    SELECT (array_agg(m.marker ORDER BY m.rank DESC))[1], bool_or(m.marker = _marker)
    INTO _latest, _has_served FROM driftway.markers_on_queue(_queue) m;
    IF _marker <> '' AND (_has_served OR EXISTS (
        SELECT FROM driftway.workers w
        WHERE _queue = ANY (w.queues) AND driftway.serves_marker(w.markers, _marker))) THEN
        RETURN false;
    END IF;
    IF _latest IS NULL THEN
        RETURN _given = 'name';
    END IF;
    RETURN NOT driftway.has_loaded(_latest, _type);
END $$;

-- Those of the steps that are for another service, each with the marker that a client's start
-- would get there. _routes is a list of `Route`, from store/writes/turns.py.
CREATE FUNCTION driftway.other_service_markers(
    _committed uuid[], _routes json, OUT steps text[], OUT markers text[]
) LANGUAGE plpgsql AS $$
DECLARE
    _retired text[];
BEGIN
    WITH route AS (
        SELECT * FROM json_to_recordset(_routes) r (
            run uuid, step text, name text, queue text, given text, type text, home text,
            marker text, workflow_id text)
        WHERE r.run = ANY (_committed)
    ), kind AS MATERIALIZED (
        SELECT DISTINCT name, queue, given, type, home, marker FROM route
    ), other AS MATERIALIZED (
        SELECT * FROM kind WHERE driftway.is_other_service(name, queue, given, type, home, marker)
    )
    SELECT array_agg(step), array_agg(coalesce(driftway.policy_marker(queue, workflow_id), ''))
    INTO steps, markers FROM route JOIN other USING (name, queue, given, type, home, marker);
    _retired := driftway.hold_markers(coalesce(markers, '{}'));
    markers := ARRAY(SELECT CASE WHEN m = ANY (_retired) THEN '' ELSE m END FROM unnest(markers) m);
END $$;

-- Give each new child that is for another service that service's marker.
CREATE FUNCTION driftway.route_children(_committed uuid[], _routes json) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    _other record := driftway.other_service_markers(_committed, _routes);
    _ids uuid[] := _other.steps;
BEGIN
    UPDATE driftway.runs r SET marker = m.marker, other_service = true
    FROM unnest(_ids, _other.markers) m (id, marker) WHERE r.id = ANY (_ids) AND r.id = m.id;
END $$;

-- The same for new tasks. Returns 'routed' for each one that is for another service.
CREATE FUNCTION driftway.route_tasks(_committed uuid[], _routes json)
RETURNS SETOF driftway.notice LANGUAGE plpgsql AS $$
DECLARE
    _other record := driftway.other_service_markers(_committed, _routes);
BEGIN
    RETURN QUERY
    UPDATE driftway.tasks t SET marker = m.marker, other_service = true
    FROM unnest(_other.steps, _other.markers) m (key, marker)
    WHERE t.key = ANY (_other.steps) AND t.key = m.key
    RETURNING 'routed', NULL, m.key, NULL, m.marker;
END $$;
