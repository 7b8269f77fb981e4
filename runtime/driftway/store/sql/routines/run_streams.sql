-- Runs' streams: appending the items that their code emits, reading them, and pruning them.
--
-- Every append holds its run's lock. So cursors commit in order, and none commits after the close.

-- Append one batch to the stream of a run that the caller has locked, and notify its readers.
-- Cursors start from the time in microseconds. A plain counter would give out a cursor again after
-- a failover, or to a later run with the same workflow id, and a reader would then skip items.
CREATE FUNCTION driftway.append_to_stream(
    _run uuid, _generation integer, _count integer, _items text,
    _activity text = NULL, _step integer = NULL, _attempt integer = NULL
) RETURNS SETOF driftway.notice LANGUAGE plpgsql AS $$
DECLARE
    _last bigint := (extract(epoch FROM clock_timestamp()) * 1000000)::bigint + _count;
    _readers text[];
BEGIN
    INSERT INTO driftway.run_streams AS s (run_id, last_cursor, generation, bytes)
    VALUES (_run, _last, _generation, octet_length(_items))
    ON CONFLICT (run_id) DO UPDATE
    SET last_cursor = greatest(s.last_cursor + _count, _last), generation = _generation,
        bytes = excluded.bytes + CASE WHEN s.generation = _generation THEN s.bytes ELSE 0 END
    RETURNING s.last_cursor, s.readers INTO _last, _readers;
    INSERT INTO driftway.stream_batches
        (run_id, last_cursor, generation, count, step, attempt, activity, items)
    VALUES (_run, _last, _generation, _count, _step, _attempt, _activity, _items);
    IF starts_with(_items, '{{ENVELOPE_BLOBS}}') THEN
        PERFORM driftway.refer_from_text(_run, _generation, _items);
    END IF;
    IF _readers IS NOT NULL THEN
        RETURN QUERY SELECT 'emitted', _run::text, NULL, unnest(_readers), NULL;
    END IF;
END $$;

-- Append activities' items. A batch is ignored as 'stale' unless this worker holds its task's lease
-- for that attempt, and is refused as 'full' if the run's stream is at its limit.
-- A writer is one execution of an activity's code. It numbers its batches, so a resent one is ignored.
CREATE FUNCTION driftway.emit_from_tasks(
    _worker uuid, _runs uuid[], _keys text[], _attempts integer[], _writers bigint[],
    _numbers integer[], _counts integer[], _items text[]
) RETURNS SETOF driftway.notice LANGUAGE plpgsql AS $$
DECLARE
    _task record;
BEGIN
    PERFORM driftway.lock_runs(_runs);
    FOR _n IN 1 .. cardinality(_keys) LOOP
        SELECT t.generation, t.step, t.name,
               t.stream_writer = _writers[_n] AND t.stream_batch >= _numbers[_n] AS resent,
               -- A crash uses up no attempt, but readers must be able to drop what came before it.
               CASE WHEN t.stream_writer = _writers[_n] THEN t.stream_attempt
                    ELSE greatest(t.attempt, t.stream_attempt + 1) END AS attempt,
               (SELECT s.generation = t.generation AND s.bytes >= {{STREAM_BYTES}}
                FROM driftway.run_streams s WHERE s.run_id = t.run_id) AS is_full
        INTO _task FROM driftway.tasks t
        WHERE t.key = _keys[_n] AND t.worker IS NOT DISTINCT FROM _worker AND t.attempt = _attempts[_n];
        IF NOT FOUND THEN
            RETURN NEXT driftway.make_notice('stale', NULL, _writers[_n]::text);
        ELSIF _task.resent THEN
            CONTINUE;
        ELSIF _task.is_full THEN
            RETURN NEXT driftway.make_notice('full', NULL, _writers[_n]::text);
        ELSE
            UPDATE driftway.tasks
            SET stream_writer = _writers[_n], stream_batch = _numbers[_n], stream_attempt = _task.attempt
            WHERE key = _keys[_n];
            RETURN QUERY SELECT * FROM driftway.append_to_stream(
                _runs[_n], _task.generation, _counts[_n], _items[_n], _task.name, _task.step,
                _task.attempt);
        END IF;
    END LOOP;
END $$;

-- Register a client to be notified when these runs emit or close. When the list is full, the oldest
-- reader is dropped and relies on polling.
CREATE FUNCTION driftway.watch_streams(_ids uuid[], _reader text) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    PERFORM driftway.watch_runs(_ids, '{}', _reader);
    INSERT INTO driftway.run_streams AS s (run_id, readers)
    SELECT id, ARRAY[_reader] FROM driftway.runs WHERE id = ANY (_ids) AND (closed_at IS NULL) IS TRUE
    ON CONFLICT (run_id) DO UPDATE
    SET readers = (_reader || array_remove(s.readers, _reader))[:{{MAX_WATCHERS}}];
END $$;

-- For each request, return a row with the run's state, and then about _bytes of the batches after its
-- cursor. All are from one snapshot, so a closed run's `newest` is final. A pruned run has no row.
CREATE FUNCTION driftway.read_streams(_ids uuid[], _cursors bigint[], _bytes bigint) RETURNS TABLE (
    request integer, closed boolean, newest bigint, last_cursor bigint, count integer,
    generation integer, activity text, step integer, attempt integer, items text
) LANGUAGE plpgsql STABLE AS $$
DECLARE
    _left bigint;
BEGIN
    FOR _n IN 1 .. cardinality(_ids) LOOP
        SELECT _n - 1, r.closed_at IS NOT NULL,
               (SELECT s.last_cursor FROM driftway.run_streams s WHERE s.run_id = r.id), NULL, NULL
        INTO request, closed, newest, last_cursor, items FROM driftway.runs r WHERE r.id = _ids[_n];
        CONTINUE WHEN NOT FOUND;
        RETURN NEXT;
        CONTINUE WHEN (newest > _cursors[_n]) IS NOT TRUE;
        _left := _bytes;
        FOR last_cursor, count, generation, activity, step, attempt, items IN
            SELECT b.last_cursor, b.count, b.generation, b.activity, b.step, b.attempt, b.items
            FROM driftway.stream_batches b WHERE b.run_id = _ids[_n] AND b.last_cursor > _cursors[_n]
            ORDER BY b.last_cursor LIMIT {{STREAM_PAGE_BATCHES}}
        LOOP
            RETURN NEXT;
            _left := _left - octet_length(items);
            EXIT WHEN _left <= 0;
        END LOOP;
    END LOOP;
END $$;

-- Delete the items of a pruned generation and of those before it, or with NULL a chain's whole stream.
-- Return the number of batches.
CREATE FUNCTION driftway.prune_stream(_chain uuid, _generation integer) RETURNS bigint
LANGUAGE plpgsql AS $$
DECLARE
    _last bigint;
    _deleted bigint;
BEGIN
    SELECT last_cursor INTO _last FROM driftway.run_streams WHERE run_id = _chain;
    IF NOT FOUND THEN
        RETURN 0;
    ELSIF _generation IS NULL THEN
        DELETE FROM driftway.run_streams WHERE run_id = _chain;
    ELSE
        _last := least(_last, (
            SELECT last_cursor - 1 FROM driftway.stream_batches
            WHERE run_id = _chain AND generation > _generation ORDER BY last_cursor LIMIT 1));
    END IF;
    DELETE FROM driftway.stream_batches WHERE run_id = _chain AND last_cursor <= _last;
    GET DIAGNOSTICS _deleted = ROW_COUNT;
    RETURN _deleted;
END $$;
