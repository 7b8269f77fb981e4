-- Compatibility markers: ramping, retiring, and moving runs from one marker to another.

-- The advisory lock key for a marker. Giving a run the marker takes the lock shared, and retiring
-- the marker takes it exclusively. So no uncommitted run escapes the count of the marker's runs.
-- Locking a row FOR SHARE would also work, but would cost a write for every start.
CREATE FUNCTION driftway.marker_lock(_marker text) RETURNS bigint
LANGUAGE sql STABLE AS $$
    SELECT hashtextextended(_marker, 'driftway.retired'::regclass::oid::bigint)
$$;

-- Keep these markers from being retired until the commit, and return those that already are.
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

-- A stable number from 0 up to 100 for a workflow id. Raising a ramp therefore only adds ids to it.
CREATE FUNCTION driftway.ramp_position(_workflow_id text) RETURNS float8
LANGUAGE sql STABLE AS $$
    SELECT ('x' || left(encode(sha256(convert_to(_workflow_id, 'UTF8')), 'hex'), 8))
           ::bit(32)::bigint * 100.0::float8 / 4294967296
$$;

-- Move runs to another marker. Returns 'accepted' for each run that has not changed since its
-- history was checked against the new code.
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
        -- A run with no turn yet has no history for the event. The changed marker fences it instead.
        SET marker = _to, seq = r.seq + (r.start IS NULL)::integer, status = 'running',
            refused = NULL,
            due_at = CASE WHEN r.block IS NULL AND r.start IS NULL AND r.sent = r.read
                          THEN driftway.not_before(r.due_at, _now)
                          ELSE greatest(_now + driftway.delivery_grace(), r.started_at) END
        FROM unnest(_ids, _seqs) u (id, seq)
        WHERE r.id = ANY (_ids) AND r.id = u.id AND r.seq = u.seq
          AND r.marker IS NOT DISTINCT FROM _from AND r.status IN ('running', 'blocked')
        RETURNING r.id, r.seq, r.queue, r.start IS NULL AS has_history,
                  r.due_at <= _now + driftway.delivery_grace() AS due
    LOOP
        IF _run.has_history THEN
            INSERT INTO driftway.history (run_id, seq, at, events)
            VALUES (_run.id, _run.seq, _now, format('{{TURN_OF_ONE_EVENT}}', _event));
            UPDATE driftway.tasks SET marker = _to, due_at = driftway.not_before(due_at, _now)
            WHERE key > _run.id::text AND key < _run.id::text || '~' AND other_service IS NULL;
        END IF;
        RETURN NEXT driftway.make_notice('accepted', _run.id);
        IF _run.due THEN
            RETURN NEXT driftway.make_notice('wake', _run.id, NULL, _run.queue, _to);
        END IF;
    END LOOP;
END $$;
