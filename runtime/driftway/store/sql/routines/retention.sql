-- Deleting closed runs.

-- Delete up to _count of the receipts that a continue-as-new chain accepted before _before, and return
-- how many. An update that has no reply yet keeps its receipt, in which the reply will be stored.
CREATE FUNCTION driftway.prune_receipts(
    _chain uuid, _workflow_id text, _before timestamptz, _count bigint
) RETURNS integer LANGUAGE plpgsql AS $$
DECLARE
    -- A younger receipt may still be needed, by a client that lost the reply and sends again.
    _cutoff timestamptz := least(_before, driftway.now() - interval '{{MIN_RECEIPT_SECONDS}} seconds');
    _message_ids text[] := ARRAY(
        SELECT message_id FROM driftway.receipts
        WHERE run_id = _chain AND accepted_at < _cutoff AND (watcher IS NULL OR reply IS NOT NULL)
        ORDER BY accepted_at LIMIT _count FOR UPDATE SKIP LOCKED);
    _message_id text;
BEGIN
    FOREACH _message_id IN ARRAY _message_ids LOOP
        DELETE FROM driftway.receipts WHERE run_id = _chain AND message_id = _message_id;
        DELETE FROM driftway.start_receipts
        WHERE workflow_id = _workflow_id AND message_id = _message_id
          AND run_id IS NOT DISTINCT FROM _chain;
    END LOOP;
    RETURN cardinality(_message_ids);
END $$;

-- Delete one small batch of the runs that closed before _before, starting after the cursor (_from,
-- _after). Returns the count and the cursor for the next batch, or no row at the end.
CREATE FUNCTION driftway.prune_runs(_before timestamptz, _from timestamptz, _after uuid)
RETURNS TABLE (deleted integer, last_closed timestamptz, last_id uuid) LANGUAGE plpgsql AS $$
DECLARE
    _run record;
    _rows bigint := 0;
BEGIN
    deleted := 0;
    FOR _run IN
        SELECT id, chain, generation, workflow_id, closed_at, base_seq, seq, sent, parent, parent_generation
        FROM driftway.runs
        WHERE closed_at >= _from AND closed_at < _before AND (closed_at, id) > (_from, _after)
        ORDER BY closed_at, id LIMIT {{PRUNE_RUNS}}
    LOOP
        IF _run.chain IS NOT NULL THEN
            _rows := _rows + driftway.prune_receipts(
                _run.chain, _run.workflow_id, _run.closed_at, {{PRUNE_ROWS}} + 1 - _rows);
            IF _rows > {{PRUNE_ROWS}} THEN  -- There may be more, so the next batch starts with this run.
                last_closed := coalesce(last_closed, _from);
                last_id := coalesce(last_id, _after);
                EXIT;
            END IF;
        END IF;
        last_closed := _run.closed_at;
        last_id := _run.id;
        -- A child stays for as long as the run that started it is open.
        CONTINUE WHEN (SELECT p.closed_at IS NULL AND p.generation = _run.parent_generation
                       FROM driftway.runs p WHERE p.id = _run.parent);
        PERFORM FROM driftway.runs WHERE id = _run.id FOR UPDATE SKIP LOCKED;
        CONTINUE WHEN NOT FOUND;
        DELETE FROM driftway.runs WHERE id = _run.id AND (closed_at = _run.closed_at) IS TRUE;
        CONTINUE WHEN NOT FOUND;
        -- An archived run owns only its range of the history. The rest belongs to other runs.
        DELETE FROM driftway.history
        WHERE run_id = coalesce(_run.chain, _run.id) AND seq > _run.base_seq AND seq <= _run.seq;
        DELETE FROM driftway.inbox WHERE run_id = _run.id;
        DELETE FROM driftway.receipts WHERE run_id = _run.id;
        DELETE FROM driftway.attributes WHERE run_id = _run.id;
        DELETE FROM driftway.unknown_input WHERE run_id = _run.id;
        _rows := _rows + driftway.prune_stream(
            coalesce(_run.chain, _run.id), CASE WHEN _run.chain IS NOT NULL THEN _run.generation END);
        PERFORM driftway.release_run_blobs(_run.id, _run.chain, _run.generation);
        DELETE FROM driftway.set_aside_messages WHERE run_id = _run.id;
        DELETE FROM driftway.action_log
        WHERE run_id = coalesce(_run.chain, _run.id)
          AND at <= CASE WHEN _run.chain IS NULL THEN 'infinity' ELSE _run.closed_at END;
        deleted := deleted + 1;
        _rows := _rows + _run.seq - _run.base_seq + _run.sent;
        EXIT WHEN _rows > {{PRUNE_ROWS}};
    END LOOP;
    IF last_id IS NOT NULL THEN
        RETURN NEXT;
    END IF;
END $$;

-- Earlier releases prune a run, and leave its rows in the tables that they do not know. Delete those
-- of a few such runs, and return whether to go on. Run ids sort by time, so the ids below _before_id
-- are only these and the runs that have outlived the retention period.
CREATE FUNCTION driftway.prune_leftovers(_before_id uuid) RETURNS boolean LANGUAGE plpgsql AS $$
DECLARE
    _ids uuid[] := ARRAY(
        SELECT run_id FROM (
            SELECT run_id FROM driftway.run_streams WHERE run_id < _before_id
            UNION SELECT run_id FROM driftway.set_aside_messages WHERE run_id < _before_id
            UNION SELECT run_id FROM driftway.action_log WHERE run_id < _before_id) old
        WHERE (SELECT true FROM driftway.runs r WHERE r.id = old.run_id) IS NULL
        LIMIT {{PRUNE_RUNS}});
BEGIN
    PERFORM driftway.prune_stream(id, NULL) FROM unnest(_ids) id;
    DELETE FROM driftway.set_aside_messages WHERE run_id = ANY (_ids);
    DELETE FROM driftway.action_log WHERE run_id = ANY (_ids);
    RETURN cardinality(_ids) = {{PRUNE_RUNS}};
END $$;
