-- The optional parts of a start: the default queue, search attributes and a delay.

-- The queue that a workflow type declares, for a caller that knows only the type's name.
CREATE FUNCTION driftway.declared_queue(_type text) RETURNS text
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN coalesce((SELECT queue FROM driftway.definitions WHERE type = _type
                     ORDER BY loaded_at DESC LIMIT 1),
                    (SELECT queue FROM driftway.contracts
                     WHERE kind = 'activity' AND name = _type
                       AND NOT EXISTS (SELECT FROM driftway.definitions WHERE type = _type)
                     ORDER BY loaded_at DESC LIMIT 1),
                    'default');
END $$;

-- Set a run's search attributes. A null in _changes removes that attribute.
CREATE FUNCTION driftway.set_attributes(_id uuid, _changes jsonb) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    DELETE FROM driftway.attributes WHERE run_id = _id AND _changes -> key = 'null';
    INSERT INTO driftway.attributes (run_id, key, value)
    SELECT _id, c.key, c.value FROM jsonb_each(_changes) c WHERE c.value <> 'null'
    ON CONFLICT (run_id, key) DO UPDATE SET value = excluded.value;
END $$;

-- Apply delays and search attributes to runs that were just created.
-- A delayed run is one with no turn yet whose `started_at` is in the future. It is due at that
-- time.
CREATE FUNCTION driftway.apply_start_options(_created uuid[], _extras json, _now timestamptz)
RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    _each record;
    _at timestamptz;
BEGIN
    FOR _each IN SELECT * FROM json_to_recordset(_extras)
                     x (run uuid, delay float8, at float8, attributes jsonb)
                 WHERE x.run = ANY (_created) LOOP
        _at := coalesce(to_timestamp(_each.at), _now + make_interval(secs => _each.delay));
        IF _at > _now THEN
            UPDATE driftway.runs
            SET started_at = _at, due_at = _at, deadline = deadline + driftway.elapsed(_at - _now)
            WHERE id = _each.run;
        END IF;
        IF _each.attributes IS NOT NULL THEN
            PERFORM driftway.set_attributes(_each.run, _each.attributes);
        END IF;
    END LOOP;
END $$;
