-- Keeping a run that a user's transaction holds from delaying its parent and its children.
--
-- A child's outcome, and a parent's cancel or termination, normally reach the other run in the same
-- transaction. If that run is held, they wait in `deferred_deliveries` for maintenance to deliver them.

-- Lock _ids, and those of _related that are worth waiting for, in one sorted pass. The usual holder
-- is another worker's commit, which ends in a moment. A run that already has a deferred delivery is
-- held for longer, and so may any be in a statement that is retried after a lock timeout.
CREATE FUNCTION driftway.lock_with_related(_ids uuid[], _related uuid[], _is_retry boolean = false)
RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    IF _is_retry OR current_setting('{{NOWAIT_SETTING}}', true) = 'on' THEN
        -- Workers of schema 10 and earlier would never make a deferred delivery.
        IF EXISTS (SELECT FROM driftway.workers WHERE NOT plain_keys) THEN
            _related := '{}';
        END IF;
    ELSIF _related <> '{}' THEN
        _related := ARRAY(SELECT unnest(_related) EXCEPT
                          SELECT run_id FROM driftway.deferred_deliveries WHERE run_id = ANY (_related));
    END IF;
    PERFORM driftway.lock_runs(_ids || _related);
END $$;

-- Lock those of the runs that are free, and return the others. This never waits.
CREATE FUNCTION driftway.held_runs(_ids uuid[]) RETURNS uuid[] LANGUAGE plpgsql AS $$
BEGIN
    RETURN ARRAY(SELECT id FROM driftway.runs WHERE id = ANY (_ids)
                 EXCEPT SELECT unnest(driftway.try_lock_runs(_ids)));
END $$;

-- Defer a 'cancel' or a 'terminate' for those of the runs that are held. Lock and return the others,
-- or NULL if there are none.
CREATE FUNCTION driftway.defer_if_held(_ids uuid[], _kind text, _body text) RETURNS uuid[]
LANGUAGE plpgsql AS $$
DECLARE
    _held uuid[] := driftway.held_runs(_ids);
BEGIN
    IF _held = '{}' THEN
        RETURN _ids;
    END IF;
    INSERT INTO driftway.deferred_deliveries (run_id, kind, body) SELECT unnest(_held), _kind, _body;
    RETURN (SELECT array_agg(id) FROM (SELECT unnest(_ids) EXCEPT SELECT unnest(_held)) free (id));
END $$;

-- Make one page of the deferred deliveries whose runs are now free. Returns 'accepted' for each.
CREATE FUNCTION driftway.deliver_deferred() RETURNS SETOF driftway.notice LANGUAGE plpgsql AS $$
DECLARE
    _each driftway.deferred_deliveries;
    _run uuid[];
BEGIN
    FOR _each IN SELECT * FROM driftway.deferred_deliveries WHERE driftway.is_unlocked(run_id)
                 ORDER BY run_id, id LIMIT {{OVERDUE_BATCH}} FOR UPDATE SKIP LOCKED LOOP
        DELETE FROM driftway.deferred_deliveries WHERE run_id = _each.run_id AND id = _each.id;
        RETURN NEXT driftway.make_notice('accepted', _each.run_id);
        _run := ARRAY(SELECT id FROM driftway.runs
                      WHERE id = _each.run_id AND status IN ('running', 'blocked'));
        CONTINUE WHEN _run = '{}';
        CASE _each.kind
        WHEN 'outcome' THEN
            RETURN QUERY SELECT * FROM
                driftway.append_to_inbox(_run, ARRAY[_each.generation], ARRAY[_each.body]);
        WHEN 'cancel' THEN
            RETURN QUERY SELECT * FROM driftway.cancel_children(_run, _each.body);
        WHEN 'terminate' THEN
            RETURN QUERY SELECT * FROM driftway.force_close_runs(_run, 'terminated', _each.body);
            RETURN QUERY SELECT * FROM driftway.finalize_runs(_run);
        END CASE;
    END LOOP;
END $$;
