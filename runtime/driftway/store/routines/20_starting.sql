-- A 'wake' for each run that now exists under the caller's id. Any other's workflow id is taken,
-- unless it has a 'retired': the caller chose a marker that no new run may get.
CREATE OR REPLACE FUNCTION driftway.start_runs(
    _ids uuid[], _workflow_ids text[], _types text[], _queues text[], _markers text[],
    _starts text[], _timeouts float8[], _message_ids text[], _chosen boolean[], _watcher text,
    _extras json = NULL
) RETURNS SETOF driftway.notice LANGUAGE plpgsql AS $$
DECLARE
    _now timestamptz := driftway.now();
    _watchers text[] := array_remove(ARRAY[_watcher], NULL);
    _retired text[];
    _made uuid[];
BEGIN
    IF array_position(_queues, NULL) IS NOT NULL THEN
        _queues := ARRAY(
            SELECT coalesce(s.queue, driftway.declared_queue(s.type))
            FROM unnest(_queues, _types) s (queue, type));
    END IF;
    IF EXISTS (SELECT FROM driftway.rollouts WHERE queue = ANY (_queues)) THEN
        _markers := ARRAY(
            SELECT coalesce((SELECT CASE WHEN p.ramp IS NOT NULL
                                          AND driftway.share_of(s.workflow_id) < p.percent
                                         THEN p.ramp ELSE p.current END
                             FROM driftway.rollouts p WHERE p.queue = s.queue AND NOT s.chosen),
                            s.marker)
            FROM unnest(_queues, _markers, _chosen, _workflow_ids)
                 s (queue, marker, chosen, workflow_id));
    END IF;
    _retired := driftway.hold_markers(_markers);
    IF _retired <> '{}' THEN
        RETURN QUERY SELECT 'retired', s.id::text, NULL, NULL, NULL
        FROM unnest(_ids, _markers, _chosen) s (id, marker, chosen)
        WHERE s.chosen AND s.marker = ANY (_retired);
    END IF;

    WITH made AS (
        INSERT INTO driftway.runs
            (id, workflow_id, type, queue, marker, start, started_at, due_at, deadline, watchers)
        SELECT s.id, s.workflow_id, s.type, s.queue,
               CASE WHEN s.marker = ANY (_retired) THEN '' ELSE s.marker END,
               s.start, _now, _now + driftway.grace(),
               _now + make_interval(secs => s.timeout), _watchers
        FROM unnest(_ids, _workflow_ids, _types, _queues, _markers, _starts, _timeouts, _chosen)
             WITH ORDINALITY s (id, workflow_id, type, queue, marker, start, timeout, chosen, place)
        WHERE NOT (s.chosen AND s.marker = ANY (_retired))
        ORDER BY s.workflow_id COLLATE "C", s.place  -- Two batches wait for each other one way.
        ON CONFLICT DO NOTHING
        RETURNING id
    )
    SELECT array_agg(id) INTO _made FROM made;

    IF _extras IS NOT NULL THEN
        PERFORM driftway.start_extras(_made, _extras, _now);
    END IF;

    IF array_remove(_message_ids, NULL) <> '{}' THEN
        INSERT INTO driftway.receipts (run_id, message_id)
        SELECT * FROM unnest(_ids, _message_ids) m (id, message_id)
        WHERE m.message_id IS NOT NULL AND m.id = ANY (_made);
    END IF;

    -- By id, not from the insert: a batch that is sent again finds the runs it made the first time.
    RETURN QUERY SELECT 'wake', r.id::text, NULL, r.queue, r.marker
    FROM driftway.runs r WHERE r.id = ANY (_ids);
END $$;

-- One verdict for each message, with its place in the batch as the item.
CREATE OR REPLACE FUNCTION driftway.send_messages(
    _workflow_ids text[], _runs uuid[], _message_ids text[], _bodies text[], _watchers text[],
    _most_unread bigint[]
) RETURNS SETOF driftway.notice LANGUAGE plpgsql AS $$
DECLARE
    _verdicts text[];
    _accepted uuid[];
    _accepted_bodies text[];
BEGIN
    _runs := ARRAY(SELECT coalesce(m.id, driftway.latest(m.workflow_id))
                   FROM unnest(_runs, _workflow_ids) m (id, workflow_id));
    PERFORM driftway.lock_runs(_runs);

    WITH judged AS (
        SELECT m.*, CASE
            WHEN r.id IS NULL THEN 'missing'
            WHEN (SELECT true FROM driftway.receipts x
                  WHERE x.run_id = m.id AND x.message_id = m.message_id) THEN 'duplicate'
            WHEN r.closed_at IS NOT NULL THEN 'closed'
            WHEN r.gated_until > clock_timestamp() THEN 'gated'
            WHEN r.sent - r.read >= m.most_unread THEN 'full'
            WHEN row_number() OVER (PARTITION BY m.id, m.message_id ORDER BY m.place) > 1
                THEN 'duplicate'
            ELSE 'accepted' END AS verdict
        FROM unnest(_runs, _message_ids, _bodies, _watchers, _most_unread)
             WITH ORDINALITY m (id, message_id, body, watcher, most_unread, place)
        LEFT JOIN driftway.runs r ON r.id = ANY (_runs) AND r.id = m.id
    ), receipt AS (
        INSERT INTO driftway.receipts (run_id, message_id, watcher)
        SELECT id, message_id, watcher FROM judged WHERE verdict = 'accepted'
    )
    SELECT array_agg(verdict ORDER BY place),
           array_agg(id ORDER BY place) FILTER (WHERE verdict = 'accepted'),
           array_agg(body ORDER BY place) FILTER (WHERE verdict = 'accepted')
    INTO _verdicts, _accepted, _accepted_bodies FROM judged;

    RETURN QUERY SELECT v.verdict, v.id::text, v.place::text, NULL, NULL
    FROM unnest(_verdicts, _runs) WITH ORDINALITY v (verdict, id, place);
    RETURN QUERY SELECT * FROM driftway.post(_accepted, NULL, _accepted_bodies);
    IF array_position(_most_unread, NULL) IS NOT NULL THEN  -- Only a cancel has no limit.
        RETURN QUERY SELECT * FROM driftway.admit_cancels(ARRAY(
            SELECT m.id FROM unnest(_runs, _most_unread) m (id, most) WHERE m.most IS NULL));
    END IF;
END $$;

-- The oldest watchers make room, and fall back on polling.
CREATE OR REPLACE FUNCTION driftway.watch_runs(_ids uuid[], _watcher text) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    PERFORM driftway.lock_runs(_ids);
    UPDATE driftway.runs SET watchers = (_watcher || watchers)[:32]
    WHERE id = ANY (_ids) AND status = 'running' AND NOT coalesce(_watcher = ANY (watchers), false);
END $$;

-- The poll behind the push: those of these runs, or of these updates, that have an answer.
-- A run that has been pruned has no status.
CREATE OR REPLACE FUNCTION driftway.standings(_ids uuid[], _message_ids text[]) RETURNS TABLE (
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
