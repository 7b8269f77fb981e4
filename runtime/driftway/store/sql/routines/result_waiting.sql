-- Clients waiting for a run's result or an update's reply.

-- Register a client to be notified when these runs close or block. When the list is full, the
-- oldest watcher is dropped and relies on polling.
CREATE FUNCTION driftway.watch_runs(_ids uuid[], _watcher text) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    PERFORM driftway.lock_runs(_ids);
    UPDATE driftway.runs SET watchers = (_watcher || watchers)[:{{MAX_WATCHERS}}]
    WHERE id = ANY (_ids) AND status = 'running' AND NOT coalesce(_watcher = ANY (watchers), false);
END $$;

-- The poll that backs up notifications: return the runs that are no longer running, and the updates
-- that have a reply. A run that has been pruned has a NULL status.
CREATE FUNCTION driftway.poll_results(_ids uuid[], _message_ids text[]) RETURNS TABLE (
    run text, message_id text, status text, outcome text, block text, reply text
) LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN QUERY SELECT * FROM (
        SELECT w.id::text, w.message_id, r.status, r.outcome, r.block,
               (SELECT x.reply FROM driftway.receipts x
                WHERE x.run_id = w.id AND x.message_id = w.message_id)
        FROM unnest(_ids, _message_ids) w (id, message_id)
        LEFT JOIN driftway.runs r ON r.id = ANY (_ids) AND r.id = w.id
        OFFSET 0
    ) s WHERE s.status IS DISTINCT FROM 'running' OR s.reply IS NOT NULL;
END $$;
