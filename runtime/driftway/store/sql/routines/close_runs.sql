-- Closing runs without running their code, and the clean-up that follows any close.

-- The parents and descendants that closing these runs would touch, so that the caller can lock them
-- all in one pass.
CREATE FUNCTION driftway.related_runs(_ids uuid[]) RETURNS uuid[] LANGUAGE plpgsql AS $$
DECLARE
    _found uuid[] := ARRAY(SELECT parent FROM driftway.runs WHERE id = ANY (_ids));
    _children uuid[];
BEGIN
    WHILE _ids IS NOT NULL LOOP
        SELECT array_agg(id), array_agg(id) FILTER (WHERE on_parent_close = 'terminate')
        INTO _children, _ids FROM driftway.runs
        WHERE parent = ANY (_ids) AND status IN ('running', 'blocked');
        _found := _found || _children;
    END LOOP;
    RETURN _found;
END $$;

-- Close locked runs without running their code. The added turn fences out any turn in flight.
CREATE FUNCTION driftway.force_close_runs(_ids uuid[], _status text, _event text)
RETURNS SETOF driftway.notice LANGUAGE plpgsql AS $$
DECLARE
    _now timestamptz := driftway.now();
BEGIN
    RETURN QUERY
    WITH closed AS (
        UPDATE driftway.runs
        SET status = _status, outcome = _event, closed_at = _now, seq = seq + 1,
            started_at = least(started_at, _now),  -- It may have been delayed.
            queue = driftway.own_queue(queue),       -- It may have been paused.
            due_at = NULL, block = NULL, refused = NULL, crashes = 0
        WHERE id = ANY (_ids)
        RETURNING id, seq, watchers
    ), recorded AS (
        INSERT INTO driftway.history (run_id, seq, at, events)
        SELECT id, seq, _now, format('{{TURN_OF_ONE_EVENT}}', _event) FROM closed
    )
    SELECT 'tell', c.id::text, NULL, unnest(c.watchers), NULL FROM closed c;
END $$;

-- Clean up after locked runs have ended: deliver each outcome to the parent, delete the run's
-- tasks, and cancel or terminate its children as `on_parent_close` says.
CREATE FUNCTION driftway.finalize_runs(_ids uuid[]) RETURNS SETOF driftway.notice
LANGUAGE plpgsql AS $$
DECLARE
    _id uuid;
    _runs uuid[];
    _generations integer[];
    _bodies text[];
    _held uuid[] := driftway.held_runs(ARRAY(SELECT parent FROM driftway.runs WHERE id = ANY (_ids)));
BEGIN
    WITH closed AS (
        SELECT id, parent, parent_generation, format('{{CHILD_CLOSED}}', parent_step, outcome) AS body
        FROM driftway.runs WHERE id = ANY (_ids) AND parent_step IS NOT NULL AND outcome IS NOT NULL
    ), deferred AS (
        INSERT INTO driftway.deferred_deliveries (run_id, generation, kind, body)
        SELECT parent, parent_generation, 'outcome', body FROM closed WHERE parent = ANY (_held)
    )
    SELECT array_agg(parent ORDER BY id), array_agg(parent_generation ORDER BY id),
           array_agg(body ORDER BY id)
    INTO _runs, _generations, _bodies FROM closed WHERE parent <> ALL (_held);
    RETURN QUERY SELECT * FROM driftway.append_to_inbox(_runs, _generations, _bodies);

    WHILE _ids IS NOT NULL LOOP
        FOREACH _id IN ARRAY _ids LOOP
            RETURN QUERY
            WITH deleted AS (
                DELETE FROM driftway.tasks
                WHERE key > _id::text AND key < _id::text || '~' RETURNING worker
            )
            SELECT DISTINCT 'poke', NULL, NULL, worker::text, NULL FROM deleted
            WHERE worker IS NOT NULL;
        END LOOP;

        SELECT array_agg(c.id) FILTER (WHERE c.on_parent_close = 'cancel'),
               array_agg(c.id) FILTER (WHERE c.on_parent_close = 'terminate')
        INTO _runs, _ids FROM driftway.runs c
        WHERE c.parent = ANY (_ids) AND c.status IN ('running', 'blocked')
          AND c.parent_generation = (SELECT p.generation FROM driftway.runs p WHERE p.id = c.parent);
        IF _runs IS NOT NULL THEN
            RETURN QUERY SELECT * FROM
                driftway.cancel_children(_runs, '{{CANCELLED_AS_PARENT_CLOSED}}');
        END IF;
        IF _ids IS NOT NULL THEN
            _ids := driftway.defer_if_held(_ids, 'terminate', '{{TERMINATED_AS_PARENT_CLOSED}}');
            RETURN QUERY SELECT * FROM driftway.force_close_runs(
                _ids, 'terminated', '{{TERMINATED_AS_PARENT_CLOSED}}');
        END IF;
    END LOOP;
END $$;

-- Terminate or time out runs. Returns 'accepted' for each run that this call closed.
CREATE FUNCTION driftway.end_runs(_ids uuid[], _status text, _event text, _is_retry boolean)
RETURNS SETOF driftway.notice LANGUAGE plpgsql AS $$
BEGIN
    PERFORM driftway.lock_with_related(_ids, driftway.related_runs(_ids), _is_retry);
    SELECT array_agg(id) INTO _ids FROM driftway.runs
    WHERE id = ANY (_ids) AND status IN ('running', 'blocked');
    RETURN QUERY SELECT 'accepted', unnest(_ids)::text, NULL, NULL, NULL;
    RETURN QUERY SELECT * FROM driftway.force_close_runs(_ids, _status, _event);
    RETURN QUERY SELECT * FROM driftway.finalize_runs(_ids);
END $$;
