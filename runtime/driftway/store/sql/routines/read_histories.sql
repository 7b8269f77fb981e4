-- Reading whole histories, for exports and replay checks.

-- Return whole runs, in the order given and from one snapshot, until they total about _bytes.
CREATE FUNCTION driftway.read_histories(_ids uuid[], _bytes bigint) RETURNS TABLE (
    place integer, id text, workflow_id text, type text, queue text, marker text, status text,
    generation integer, seq integer, fingerprint text, start text, times float8[], turns text[],
    unread text[]
) LANGUAGE plpgsql STABLE AS $$
DECLARE
    _run driftway.runs;
    _size bigint;
BEGIN
    FOR _ordinal IN 1 .. cardinality(_ids) LOOP
        SELECT * INTO _run FROM driftway.runs r WHERE r.id = _ids[_ordinal];
        CONTINUE WHEN NOT FOUND;
        SELECT coalesce(array_agg(driftway.epoch_seconds(h.at) ORDER BY h.seq), '{}'),
               coalesce(array_agg(h.events ORDER BY h.seq), '{}'), sum(octet_length(h.events))
        INTO times, turns, _size FROM driftway.history h
        WHERE h.run_id = _run.id AND h.seq > _run.base_seq;
        unread := '{}';
        IF _run.sent > _run.read THEN
            SELECT coalesce(array_agg(i.body ORDER BY i.n), '{}'),
                   coalesce(_size, 0) + coalesce(sum(octet_length(i.body)), 0)
            INTO unread, _size FROM driftway.inbox i
            WHERE i.run_id = _run.id AND coalesce(i.generation, _run.generation) = _run.generation;
        END IF;
        place := _ordinal; id := _run.id; workflow_id := _run.workflow_id; type := _run.type;
        queue := driftway.own_queue(_run.queue);
        marker := _run.marker; status := _run.status; seq := _run.seq;
        generation := _run.generation; fingerprint := _run.fingerprint; start := _run.start;
        RETURN NEXT;
        _bytes := _bytes - coalesce(_size, 0) - coalesce(octet_length(start), 0);
        EXIT WHEN _bytes <= 0;
    END LOOP;
END $$;
