-- Accepting signals, updates and cancel requests, each at most once.

-- Record a receipt for each new message and append it to its run's inbox. Returns one result for
-- each message, with the message's position in the batch as `item`.
-- _types has the workflow types, one on a line, against which the sender checked each message, or
-- NULL if it needs no check. For a run of another type, the result is 'unchecked', with that type.
-- _log_entries has the entry for each message that an operator sends, and NULL for any other.
-- _past_gate is for a caller that has already dealt with runs that are holding messages back.
CREATE FUNCTION driftway.accept_messages(
    _workflow_ids text[], _runs uuid[], _message_ids text[], _bodies text[], _watchers text[],
    _most_unread bigint[], _handlers text[], _may_start boolean[], _closings text[], _types text[],
    _past_gate boolean = false, _log_entries text[] = NULL
) RETURNS SETOF driftway.notice LANGUAGE plpgsql AS $$
DECLARE
    _verdicts text[];
    _earlier_handlers text[];
    _accepted uuid[];
    _accepted_bodies text[];
    _are_cancels boolean[];
    _cancelled uuid[];
    _unchecked text[];
BEGIN
    -- A repeated `signal_with_start` goes to the run that received it, which has its receipt.
    _runs := ARRAY(
        SELECT coalesce(m.id,
                        CASE WHEN m.may_start THEN (
                            SELECT s.run_id FROM driftway.start_receipts s
                            WHERE s.workflow_id = m.workflow_id AND s.message_id = m.message_id) END,
                        driftway.latest_run(m.workflow_id))
        FROM unnest(_runs, _workflow_ids, _message_ids, _may_start)
             m (id, workflow_id, message_id, may_start));
    PERFORM driftway.lock_runs(_runs);
    IF _types IS NOT NULL THEN
        -- The run's later messages in the batch are returned too, so that they stay in order.
        _unchecked := ARRAY(
            SELECT CASE WHEN bool_or(r.type <> ALL (string_to_array(m.types, E'\n')))
                             OVER (PARTITION BY m.id ORDER BY m.ordinal) THEN r.type END
            FROM unnest(_runs, _types) WITH ORDINALITY m (id, types, ordinal)
            LEFT JOIN driftway.runs r ON r.id = ANY (_runs) AND r.id = m.id ORDER BY m.ordinal);
    END IF;

    WITH message AS MATERIALIZED (
        SELECT m.*, row_number() OVER same_id > 1 AS repeated,
               first_value(m.handler) OVER same_id AS first_handler,
               -- Schema 9 code records no handler. Its watcher tells an update from a signal.
               (SELECT coalesce(x.handler, CASE
                           WHEN (x.watcher IS NULL) = (m.watcher IS NULL) THEN coalesce(m.handler, '')
                           WHEN x.watcher IS NULL THEN 'signal' ELSE 'update' END)
                FROM driftway.receipts x
                WHERE x.run_id = m.id AND x.message_id = m.message_id) AS received
        FROM unnest(_runs, _message_ids, _bodies, _watchers, _most_unread, _handlers)
             WITH ORDINALITY m (id, message_id, body, watcher, most_unread, handler, ordinal)
        WINDOW same_id AS (PARTITION BY m.id, m.message_id ORDER BY m.ordinal)
    ), checked AS (
        SELECT m.*, CASE
            WHEN r.id IS NULL THEN 'missing'
            WHEN m.received <> m.handler THEN 'conflict'
            WHEN m.received IS NOT NULL THEN 'duplicate'
            WHEN r.closed_at IS NOT NULL THEN 'closed'
            WHEN _unchecked[m.ordinal] IS NOT NULL THEN 'unchecked'
            WHEN r.gated_until > clock_timestamp() AND NOT _past_gate THEN 'gated'
            WHEN r.sent - r.read >= m.most_unread THEN 'full'
            WHEN m.first_handler <> m.handler THEN 'conflict'
            WHEN m.repeated THEN 'duplicate'
            ELSE 'accepted' END AS verdict
        FROM message m LEFT JOIN driftway.runs r ON r.id = ANY (_runs) AND r.id = m.id
    ), receipt AS (
        INSERT INTO driftway.receipts (run_id, message_id, watcher, handler)
        SELECT id, message_id, watcher, handler FROM checked WHERE verdict = 'accepted'
    )
    SELECT array_agg(verdict ORDER BY ordinal),
           array_agg(CASE WHEN verdict = 'conflict' THEN coalesce(received, first_handler)
                          WHEN verdict = 'unchecked' THEN _unchecked[ordinal] END
                     ORDER BY ordinal),
           array_agg(id ORDER BY ordinal) FILTER (WHERE verdict = 'accepted'),
           array_agg(body ORDER BY ordinal) FILTER (WHERE verdict = 'accepted'),
           -- Only a cancel has no limit.
           array_agg(most_unread IS NULL ORDER BY ordinal) FILTER (WHERE verdict = 'accepted')
    INTO _verdicts, _earlier_handlers, _accepted, _accepted_bodies, _are_cancels FROM checked;

    IF _log_entries IS NOT NULL THEN
        PERFORM driftway.log_action(m.id, m.entry::json)
        FROM unnest(_runs, _log_entries, _verdicts) m (id, entry, verdict)
        WHERE m.entry IS NOT NULL AND m.verdict = 'accepted';
    END IF;

    IF true = ANY (_may_start) THEN
        INSERT INTO driftway.start_receipts (run_id, workflow_id, message_id)
        SELECT m.id, m.workflow_id, m.message_id
        FROM unnest(_runs, _workflow_ids, _message_ids, _may_start, _verdicts)
             m (id, workflow_id, message_id, may_start, verdict)
        WHERE m.may_start AND m.verdict IN ('accepted', 'duplicate') ON CONFLICT DO NOTHING;
    END IF;

    RETURN QUERY SELECT v.verdict, v.id::text, v.ordinal::text, v.earlier, NULL
    FROM unnest(_verdicts, _runs, _earlier_handlers)
    WITH ORDINALITY v (verdict, id, earlier, ordinal);
    RETURN QUERY SELECT * FROM
        driftway.append_to_inbox(_accepted, NULL, _accepted_bodies, _are_cancels);
    IF true = ANY (_are_cancels) THEN
        SELECT array_agg(m.id), array_agg(m.closing) INTO _cancelled, _closings
        FROM unnest(_runs, _closings, _most_unread, _verdicts) m (id, closing, most_unread, verdict)
        WHERE m.most_unread IS NULL AND m.verdict = 'accepted';
        RETURN QUERY SELECT * FROM driftway.cancel_delayed(_cancelled, _closings);
        RETURN QUERY SELECT * FROM driftway.retry_limit_blocks(_cancelled);
    END IF;
END $$;
