-- Deleting closed runs.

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
        SELECT id, chain, closed_at, base_seq, seq, sent, parent, parent_generation
        FROM driftway.runs
        WHERE closed_at >= _from AND closed_at < _before AND (closed_at, id) > (_from, _after)
        ORDER BY closed_at, id LIMIT {{PRUNE_RUNS}}
    LOOP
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
        deleted := deleted + 1;
        _rows := _rows + _run.seq - _run.base_seq + _run.sent;
        EXIT WHEN _rows > {{PRUNE_ROWS}};
    END LOOP;
    IF last_id IS NOT NULL THEN
        RETURN NEXT;
    END IF;
END $$;
