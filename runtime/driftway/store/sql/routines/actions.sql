-- Operators' actions on runs, and their log. The caller has locked the run, unless a routine says
-- otherwise.
--
-- Pausing moves a run and its tasks to a queue that no worker can serve, because a queue's name
-- cannot contain braces. Workers of earlier releases therefore leave the run alone too, ordinary
-- claims and commits need no extra test, and senders still see a running run.

CREATE FUNCTION driftway.paused_queue(_queue text) RETURNS text LANGUAGE sql IMMUTABLE AS $$
    SELECT '{{PAUSED_PREFIX}}' || _queue
$$;

CREATE FUNCTION driftway.is_paused(_queue text) RETURNS boolean LANGUAGE sql IMMUTABLE AS $$
    SELECT _queue LIKE '{{PAUSED_PREFIX}}%'
$$;

-- The queue that a run or a task belongs to, whether or not it is paused.
CREATE FUNCTION driftway.own_queue(_queue text) RETURNS text LANGUAGE sql IMMUTABLE AS $$
    SELECT replace(_queue, '{{PAUSED_PREFIX}}', '')
$$;

-- Log an action, in the transaction that performs it.
CREATE FUNCTION driftway.log_action(_id uuid, _entry json) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO driftway.action_log (run_id, at, generation, request_id, operator, action, summary, note)
    SELECT _id, driftway.now(), (SELECT generation FROM driftway.runs WHERE id = _id), e.*
    FROM json_to_record(_entry) e (request_id text, operator text, action text, summary text, note text)
    ON CONFLICT DO NOTHING;
END $$;

-- Make any turn in flight lose its race, without adding to history. The fence includes `read`, so
-- this renumbers the inbox. The new numbers lie beyond the old, so no two rows collide.
CREATE FUNCTION driftway.fence_out_turn(_id uuid) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    _shift bigint := (SELECT sent - read + 1 FROM driftway.runs WHERE id = _id);
BEGIN
    UPDATE driftway.inbox SET n = n + _shift WHERE run_id = _id;
    UPDATE driftway.runs SET read = read + _shift, sent = sent + _shift WHERE id = _id;
END $$;

CREATE FUNCTION driftway.pause_run(_id uuid) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    PERFORM driftway.fence_out_turn(_id);
    UPDATE driftway.runs SET queue = driftway.paused_queue(queue), gated_until = NULL WHERE id = _id;
    UPDATE driftway.tasks SET queue = driftway.paused_queue(driftway.own_queue(queue))
    WHERE key > _id::text AND key < _id::text || '~';
END $$;

CREATE FUNCTION driftway.resume_run(_id uuid) RETURNS SETOF driftway.notice LANGUAGE plpgsql AS $$
DECLARE
    _now timestamptz := driftway.now();
BEGIN
    UPDATE driftway.tasks
    SET queue = driftway.own_queue(queue), due_at = driftway.not_before(due_at, _now)
    WHERE key > _id::text AND key < _id::text || '~';
    UPDATE driftway.runs SET queue = driftway.own_queue(queue), due_at = driftway.not_before(due_at, _now)
    WHERE id = _id;
    -- Builds that were deployed during the pause have not tried a blocked run.
    UPDATE driftway.runs SET status = 'running', refused = NULL, due_at = _now
    WHERE id = _id AND octet_length(block) > 0 AND NOT struck;
    RETURN QUERY SELECT 'wake', id::text, NULL, queue, marker FROM driftway.runs
    WHERE id = _id AND (due_at <= _now + driftway.delivery_grace()) IS TRUE;
END $$;

-- Terminate a run and log that. This takes its own locks.
CREATE FUNCTION driftway.terminate_run(_id uuid, _event text, _entry json, _is_retry boolean)
RETURNS SETOF driftway.notice LANGUAGE plpgsql AS $$
DECLARE
    _notice driftway.notice;
BEGIN
    FOR _notice IN SELECT * FROM driftway.end_runs(ARRAY[_id], 'terminated', _event, _is_retry) LOOP
        IF _notice.kind = 'accepted' THEN
            PERFORM driftway.log_action(_id, _entry);
        END IF;
        RETURN NEXT _notice;
    END LOOP;
END $$;

-- Make a locked task that no worker holds due now, with another call if one is given. A poison
-- candidate stays one, so it is still tried in isolation.
CREATE FUNCTION driftway.retry_task_now(_key text, _call text) RETURNS SETOF driftway.notice
LANGUAGE plpgsql AS $$
BEGIN
    RETURN QUERY UPDATE driftway.tasks
    SET due_at = driftway.now(), call = coalesce(_call, call), fatal = NULL,
        failure = CASE WHEN fatal IS NULL THEN failure END,
        -- Saved progress belongs to the arguments that it was made with.
        progress = CASE WHEN _call IS NULL THEN progress END,
        attempt = attempt + (lapses_at IS NOT NULL)::integer,
        lapses_at = NULL, times_out_at = NULL, beat = NULL, retry_delay = NULL
    WHERE key = _key
    RETURNING 'offer', name, key, queue, marker;
END $$;

-- Keep an unread entry from being delivered. Entries are numbered without gaps, so the row stays.
-- It gets a generation that no run has, and a load leaves such entries out.
CREATE FUNCTION driftway.withdraw_from_inbox(_id uuid, _n bigint) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    UPDATE driftway.inbox SET generation = -1, is_cancel = false WHERE run_id = _id AND n = _n;
END $$;

-- Add a turn in which no code runs. It also fences out any turn in flight.
CREATE FUNCTION driftway.add_operator_turn(_id uuid, _event text) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    _seq integer;
BEGIN
    UPDATE driftway.runs SET seq = seq + 1 WHERE id = _id RETURNING seq INTO _seq;
    INSERT INTO driftway.history (run_id, seq, at, events)
    VALUES (_id, _seq, driftway.now(), format('{{TURN_OF_ONE_EVENT}}', _event));
END $$;
