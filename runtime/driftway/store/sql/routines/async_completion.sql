-- Async completion: an activity whose outcome is sent later by whoever holds its token.
--
-- While it waits, the task has no worker and its due time is 'infinity'. `times_out_at` is the end of
-- the attempt's timeout, `beat` is its heartbeat timeout, and `lapses_at` is whichever ends first.

-- Give up the leases on attempts that now await async completion. An attempt is ignored unless this
-- worker holds the lease and the attempt number matches.
CREATE FUNCTION driftway.defer_tasks(
    _worker uuid, _runs uuid[], _keys text[], _attempts integer[], _timeouts float8[],
    _heartbeat_timeouts float8[], _delays float8[], _progress text[]
) RETURNS SETOF driftway.notice LANGUAGE plpgsql AS $$
DECLARE
    _now timestamptz := driftway.now();
BEGIN
    PERFORM driftway.lock_runs(_runs);
    PERFORM driftway.hold_progress_blobs(_keys, _progress);
    UPDATE driftway.tasks t
    SET worker = NULL, due_at = 'infinity', progress = coalesce(d.progress, t.progress),
        times_out_at = _now + make_interval(secs => d.timeout),
        beat = make_interval(secs => d.beat), retry_delay = make_interval(secs => d.delay),
        lapses_at = coalesce(_now + make_interval(secs => least(d.timeout, d.beat)), 'infinity'),
        crashes = 0, struck = false, fatal = NULL
    FROM unnest(_keys, _attempts, _timeouts, _heartbeat_timeouts, _delays, _progress)
         d (key, attempt, timeout, beat, delay, progress)
    WHERE t.key = ANY (_keys) AND t.key = d.key
      AND t.worker IS NOT DISTINCT FROM _worker AND t.attempt = d.attempt;
    RETURN QUERY SELECT * FROM driftway.finish_cancelled_tasks(_keys);
END $$;

-- Retry or fail the attempts that timed out while awaiting async completion. The caller has locked
-- their runs.
CREATE FUNCTION driftway.time_out_async_tasks(_keys text[]) RETURNS SETOF driftway.notice
LANGUAGE plpgsql AS $$
DECLARE
    _now timestamptz := driftway.now();
    _task driftway.tasks;
    _failure text;
BEGIN
    FOR _task IN SELECT * FROM driftway.tasks
                 WHERE key = ANY (_keys) AND (least(lapses_at, deadline) <= _now) IS TRUE
                   AND (due_at = 'infinity') IS TRUE LOOP
        _failure := format(
            '{{TIMED_OUT_AWAITING_COMPLETION}}', _task.step,
            CASE WHEN _task.deadline <= _task.lapses_at THEN 'total_timeout'
                 WHEN _task.times_out_at <= _task.lapses_at THEN 'timeout'
                 ELSE 'heartbeat_timeout' END,
            _task.attempt);
        IF _now + _task.retry_delay < coalesce(_task.deadline, 'infinity') THEN
            UPDATE driftway.tasks
            SET attempt = attempt + 1, failure = _failure, due_at = _now + retry_delay,
                lapses_at = NULL, times_out_at = NULL, beat = NULL, retry_delay = NULL
            WHERE key = _task.key;
        ELSE
            DELETE FROM driftway.tasks WHERE key = _task.key;
            RETURN QUERY SELECT * FROM
                driftway.append_to_inbox(ARRAY[_task.run_id], ARRAY[_task.generation], ARRAY[_failure]);
        END IF;
    END LOOP;
END $$;

-- Record a task's outcome, whatever state it is in: the activity's code may not have returned yet.
CREATE FUNCTION driftway.complete_async_task(_key text, _message_id text, _outcome text)
RETURNS SETOF driftway.notice LANGUAGE plpgsql AS $$
DECLARE
    _run uuid := driftway.run_of_key(_key);
    _task driftway.tasks;
BEGIN
    PERFORM driftway.lock_runs(ARRAY[_run]);
    DELETE FROM driftway.tasks WHERE key = _key RETURNING * INTO _task;
    IF NOT FOUND THEN
        PERFORM FROM driftway.receipts WHERE run_id = _run AND message_id = _message_id;
        RETURN NEXT driftway.make_notice(CASE WHEN FOUND THEN 'duplicate' ELSE 'closed' END, _run);
        RETURN;
    END IF;
    INSERT INTO driftway.receipts (run_id, message_id) VALUES (_run, _message_id);
    RETURN NEXT driftway.make_notice('accepted', _run);
    IF _task.worker IS NOT NULL THEN
        RETURN NEXT driftway.make_notice('poke', NULL, NULL, _task.worker::text);
    END IF;
    RETURN QUERY SELECT * FROM driftway.append_to_inbox(ARRAY[_run], ARRAY[_task.generation], ARRAY[_outcome]);
END $$;

-- Restart the heartbeat timeout, and store progress. Returns 'closed' if the task is gone or cancelled.
CREATE FUNCTION driftway.heartbeat_async_task(_key text, _progress text)
RETURNS SETOF driftway.notice LANGUAGE plpgsql AS $$
DECLARE
    _run uuid := driftway.run_of_key(_key);
    _now timestamptz := driftway.now();
BEGIN
    PERFORM driftway.lock_runs(ARRAY[_run]);
    PERFORM driftway.hold_progress_blobs(ARRAY[_key], ARRAY[_progress]);
    UPDATE driftway.tasks
    SET progress = coalesce(_progress, progress),
        lapses_at = coalesce(least(times_out_at, _now + beat), lapses_at)
    WHERE key = _key AND NOT cancelled;
    RETURN NEXT driftway.make_notice(CASE WHEN FOUND THEN 'accepted' ELSE 'closed' END, _run);
END $$;
