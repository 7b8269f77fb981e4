-- The queue for a caller that has only the type's name.
CREATE FUNCTION driftway.declared_queue(_type text) RETURNS text
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN coalesce((SELECT queue FROM driftway.definitions WHERE type = _type
                     ORDER BY loaded_at DESC LIMIT 1), 'default');
END $$;

-- A null in _changes removes the attribute.
CREATE FUNCTION driftway.set_attributes(_id uuid, _changes jsonb) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    DELETE FROM driftway.attributes WHERE run_id = _id AND _changes -> key = 'null';
    INSERT INTO driftway.attributes (run_id, key, value)
    SELECT _id, c.key, c.value FROM jsonb_each(_changes) c WHERE c.value <> 'null'
    ON CONFLICT (run_id, key) DO UPDATE SET value = excluded.value;
END $$;

-- What most starts do not have, for the runs that have just been made.
-- A delayed run is one with no turn yet, whose `started_at` lies ahead. It is due then.
CREATE FUNCTION driftway.apply_start_options(_made uuid[], _extras json, _now timestamptz)
RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    _each record;
    _at timestamptz;
BEGIN
    FOR _each IN SELECT * FROM json_to_recordset(_extras)
                     x (run uuid, delay float8, at float8, attributes jsonb)
                 WHERE x.run = ANY (_made) LOOP
        _at := coalesce(to_timestamp(_each.at), _now + make_interval(secs => _each.delay));
        IF _at > _now THEN
            UPDATE driftway.runs SET started_at = _at, due_at = _at, deadline = deadline + (_at - _now)
            WHERE id = _each.run;
        END IF;
        IF _each.attributes IS NOT NULL THEN
            PERFORM driftway.set_attributes(_each.run, _each.attributes);
        END IF;
    END LOOP;
END $$;

-- These locked runs have been sent a cancel. One that is delayed has nothing to clean up, so it
-- closes with none of its code run. But no run finishes over messages: with any, it begins now.
CREATE FUNCTION driftway.cancel_delayed(_ids uuid[]) RETURNS SETOF driftway.notice
LANGUAGE plpgsql AS $$
DECLARE
    _now timestamptz := driftway.now();
    _id uuid;
    _event text;
BEGIN
    FOR _id IN SELECT id FROM driftway.runs WHERE id = ANY (_ids) AND status = 'running'
                                              AND start IS NOT NULL AND started_at > _now LOOP
        IF EXISTS (SELECT FROM driftway.inbox
                   WHERE run_id = _id AND NOT starts_with(body, '{"type":"CancelRequested"')
                     AND NOT starts_with(body, '{"outline":{"type":"CancelRequested"'))
           -- A signal that the start carries has a receipt, and no place in the inbox.
           OR (SELECT count(*) FROM driftway.receipts WHERE run_id = _id)
              > (SELECT sent FROM driftway.runs WHERE id = _id) THEN
            RETURN QUERY UPDATE driftway.runs
            SET started_at = _now, due_at = _now, deadline = deadline - (started_at - _now)
            WHERE id = _id
            RETURNING 'wake', id::text, NULL, queue, marker;
            CONTINUE;
        END IF;
        WITH taken AS (
            DELETE FROM driftway.inbox
            WHERE run_id = _id AND starts_with(body, '{"type":"CancelRequested"') RETURNING n, body
        )
        SELECT regexp_replace(body, 'CancelRequested', 'WorkflowCancelled') INTO _event
        FROM taken ORDER BY n LIMIT 1;
        -- A sealed reason cannot be moved to another event, so its cancel stays in view, unread.
        _event := coalesce(_event, '{"type":"WorkflowCancelled"}');
        RETURN QUERY SELECT * FROM driftway.force_close_runs(ARRAY[_id], 'cancelled', _event);
    END LOOP;
END $$;
