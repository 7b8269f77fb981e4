-- The oldest watchers make room, and fall back on polling.
CREATE FUNCTION driftway.watch_runs(_ids uuid[], _watcher text) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    PERFORM driftway.lock_runs(_ids);
    UPDATE driftway.runs SET watchers = (_watcher || watchers)[:{{MAX_WATCHERS}}]
    WHERE id = ANY (_ids) AND status = 'running' AND NOT coalesce(_watcher = ANY (watchers), false);
END $$;

-- The poll behind the push: those of these runs, or of these updates, that have an answer.
-- A run that has been pruned has no status.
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
