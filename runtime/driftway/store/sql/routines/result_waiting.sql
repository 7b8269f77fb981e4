-- Clients waiting for a run's result or an update's reply.

-- Register a client to be notified when these runs close or block. When the list is full, the
-- oldest watcher is dropped and relies on polling. An update has one watcher, the latest.
CREATE FUNCTION driftway.watch_runs(_ids uuid[], _message_ids text[], _watcher text) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    PERFORM driftway.lock_runs(_ids);
    UPDATE driftway.runs SET watchers = (_watcher || watchers)[:{{MAX_WATCHERS}}]
    WHERE id = ANY (_ids) AND status = 'running' AND NOT coalesce(_watcher = ANY (watchers), false);
    FOR _n IN 1 .. cardinality(_ids) LOOP
        CONTINUE WHEN _message_ids[_n] IS NULL;
        UPDATE driftway.receipts SET watcher = _watcher
        WHERE run_id = _ids[_n] AND message_id = _message_ids[_n]
          AND watcher <> _watcher AND reply IS NULL;
    END LOOP;
END $$;

-- The poll that backs up notifications: return the runs that are no longer running, and the updates
-- that have a reply or a running handler. A run that has been pruned has a NULL status.
CREATE FUNCTION driftway.poll_results(_ids uuid[], _message_ids text[]) RETURNS TABLE (
    run text, message_id text, status text, outcome text, block text, reply text,
    handler_started boolean
) LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN QUERY SELECT * FROM (
        SELECT w.id::text, w.message_id, r.status, r.outcome, r.block, x.reply,
               x.handler_started IS TRUE AS handler_started
        FROM unnest(_ids, _message_ids) w (id, message_id)
        LEFT JOIN driftway.runs r ON r.id = ANY (_ids) AND r.id = w.id
        LEFT JOIN LATERAL (SELECT x.reply, x.handler_started FROM driftway.receipts x
                           WHERE x.run_id = w.id AND x.message_id = w.message_id OFFSET 0) x ON true
        OFFSET 0
    ) s WHERE s.status IS DISTINCT FROM 'running' OR s.reply IS NOT NULL OR s.handler_started;
END $$;
