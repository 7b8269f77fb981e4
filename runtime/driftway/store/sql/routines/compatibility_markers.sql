-- Whoever gives a run a marker holds this lock shared, and whoever retires the marker holds it
-- alone. So a marker's runs are counted with none on its way in. A row held FOR SHARE would do the
-- same, at the price of a write for every start.
CREATE FUNCTION driftway.marker_lock(_marker text) RETURNS bigint
LANGUAGE sql STABLE AS $$
    SELECT hashtextextended(_marker, 'driftway.retired'::regclass::oid::bigint)
$$;

-- Keep these markers from being retired until the commit, and name those that already are.
CREATE FUNCTION driftway.hold_markers(_markers text[]) RETURNS text[]
LANGUAGE plpgsql AS $$
BEGIN
    _markers := array_remove(_markers, '');
    IF _markers = '{}' THEN
        RETURN _markers;
    END IF;
    PERFORM pg_advisory_xact_lock_shared(driftway.marker_lock(m))
    FROM (SELECT DISTINCT unnest(_markers)) d (m);
    RETURN ARRAY(SELECT marker FROM driftway.retired WHERE marker = ANY (_markers));
END $$;

-- From 0 up to 100, and the same for a workflow id for ever: raising a ramp only adds ids to it.
CREATE FUNCTION driftway.ramp_position(_workflow_id text) RETURNS float8
LANGUAGE sql STABLE AS $$
    SELECT ('x' || left(encode(sha256(convert_to(_workflow_id, 'UTF8')), 'hex'), 8))
           ::bit(32)::bigint * 100.0::float8 / 4294967296
$$;

-- Move checked runs to another marker. An 'accepted' for each that is still as it was checked.
CREATE FUNCTION driftway.upgrade_runs(
    _ids uuid[], _seqs integer[], _from text, _to text, _event text
) RETURNS SETOF driftway.notice LANGUAGE plpgsql AS $$
DECLARE
    _now timestamptz := driftway.now();
    _run record;
BEGIN
    IF driftway.hold_markers(ARRAY[_to]) <> '{}' THEN
        RETURN NEXT driftway.make_notice('retired', NULL);
        RETURN;
    END IF;
    PERFORM driftway.lock_runs(_ids);
    FOR _run IN
        UPDATE driftway.runs r
        -- A run that has had no turn has no history to put this in. Its marker is its fence.
        SET marker = _to, seq = r.seq + (r.start IS NULL)::integer, status = 'running',
            refused = NULL,
            due_at = CASE WHEN r.block IS NULL AND r.start IS NULL AND r.sent = r.read
                          THEN r.due_at ELSE greatest(_now + driftway.delivery_grace(), r.started_at) END
        FROM unnest(_ids, _seqs) u (id, seq)
        WHERE r.id = ANY (_ids) AND r.id = u.id AND r.seq = u.seq
          AND r.marker IS NOT DISTINCT FROM _from AND r.status IN ('running', 'blocked')
        RETURNING r.id, r.seq, r.queue, r.start IS NULL AS begun,
                  r.due_at <= _now + driftway.delivery_grace() AS due
    LOOP
        IF _run.begun THEN
            INSERT INTO driftway.history (run_id, seq, at, events)
            VALUES (_run.id, _run.seq, _now, format('{{TURN_OF_ONE_EVENT}}', _event));
            UPDATE driftway.tasks SET marker = _to
            WHERE key > _run.id::text AND key < _run.id::text || '~';
        END IF;
        RETURN NEXT driftway.make_notice('accepted', _run.id);
        IF _run.due THEN
            RETURN NEXT driftway.make_notice('wake', _run.id, NULL, _run.queue, _to);
        END IF;
    END LOOP;
END $$;
