-- Signals and cancels that one run sends to another. They are part of the sender's commit, so each
-- is sent exactly once, and the sender never waits for the other run's worker.

-- The run that each message is for, so that the commit can lock it in its one sorted pass.
CREATE FUNCTION driftway.send_targets(_sends json, OUT senders uuid[], OUT targets uuid[])
LANGUAGE plpgsql STABLE AS $$
BEGIN
    SELECT array_agg(s.run), array_agg(coalesce(s.target, driftway.latest_run(s.workflow_id)))
    INTO senders, targets
    FROM (SELECT DISTINCT * FROM json_to_recordset(_sends) j (run uuid, target uuid, workflow_id text)) s;
END $$;

-- The senders whose turns must be taken again, because a target is holding messages back so that
-- it can close. A sender that is closing too goes ahead, or two runs could hold each other up.
CREATE FUNCTION driftway.gated_senders(_senders uuid[], _targets uuid[]) RETURNS uuid[]
LANGUAGE plpgsql AS $$
DECLARE
    _gated uuid[] := ARRAY(
        SELECT id FROM driftway.runs WHERE id = ANY (_senders || _targets)
          AND closed_at IS NULL AND gated_until > clock_timestamp());
BEGIN
    RETURN ARRAY(SELECT s.run FROM unnest(_senders, _targets) s (run, target)
                 WHERE s.target = ANY (_gated) AND s.run <> ALL (_gated));
END $$;

-- Put the messages of committed turns in their targets' inboxes, and each outcome in its sender's.
CREATE FUNCTION driftway.send_from_runs(_committed uuid[], _sends json)
RETURNS SETOF driftway.notice LANGUAGE plpgsql AS $$
DECLARE
    _batch record;
    _notices driftway.notice[];
BEGIN
    SELECT array_agg(run) AS runs, array_agg(generation) AS generations, array_agg(step) AS steps,
           array_agg(workflow_id) AS workflow_ids, array_agg(target) AS targets,
           array_agg(id) AS ids, array_agg(most_unread) AS most_unread,
           array_agg(driftway.unstage(body, run || '/' || step)) AS bodies,
           array_agg(handler) AS handlers, array_agg(closing) AS closings
    INTO _batch FROM (
        SELECT * FROM json_to_recordset(_sends) j (
            run uuid, generation integer, step integer, workflow_id text, target uuid, id text,
            body text, most_unread bigint, handler text, closing text)
        WHERE j.run = ANY (_committed) ORDER BY j.run, j.step) s;
    IF _batch.runs IS NULL THEN
        RETURN;
    END IF;
    _notices := ARRAY(SELECT n FROM driftway.accept_messages(
        _batch.workflow_ids, _batch.targets, _batch.ids, _batch.bodies, NULL, _batch.most_unread,
        _batch.handlers, NULL, _batch.closings, NULL, _past_gate => true) n);
    RETURN QUERY SELECT * FROM unnest(_notices) n WHERE n.kind IN ('wake', 'tell');
    RETURN QUERY SELECT * FROM driftway.append_to_inbox(_batch.runs, _batch.generations, ARRAY(
        SELECT CASE WHEN v.kind IN ('missing', 'closed', 'full')
                    THEN format('{{SEND_FAILED}}', s.step, v.kind)
                    ELSE format('{{SEND_COMPLETED}}', s.step) END
        FROM unnest(_batch.steps) WITH ORDINALITY s (step, ordinal)
        JOIN (SELECT n.kind, n.item::bigint AS ordinal FROM unnest(_notices) n
              WHERE n.kind NOT IN ('wake', 'tell') OFFSET 0) v USING (ordinal)
        ORDER BY ordinal));
END $$;
