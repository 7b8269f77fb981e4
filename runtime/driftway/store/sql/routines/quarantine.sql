-- Poison candidates, isolation and quarantine.
--
-- A run or task that has been through {{CRASH_THRESHOLD}} worker crashes is a poison candidate. Ordinary claims skip it,
-- and a worker retries it in isolation. The first crash in isolation sets its `struck` column.
-- Another, with nothing else running, quarantines it for that worker's source digest, which is added
-- to `tasks.fatal` or `runs.refused`.
--
-- `workers.trial` is the candidate that a worker is running in isolation, and `workers.alone` says
-- whether all its other work had stopped.

-- The due poison candidates that this worker serves and that are not quarantined for its code.
CREATE FUNCTION driftway.poison_candidates(_worker uuid)
RETURNS TABLE (kind text, key text, crashes integer, struck boolean) LANGUAGE plpgsql AS $$
DECLARE
    _me driftway.workers;
    _now timestamptz := driftway.now();
BEGIN
    SELECT * INTO _me FROM driftway.workers WHERE id = _worker;
    -- Take some from each queue, so that those held back by one queue's limit hide no others.
    RETURN QUERY SELECT 'task', s.* FROM unnest(_me.queues) q, LATERAL (
        SELECT t.key COLLATE "default", t.crashes, t.struck FROM driftway.tasks t
        WHERE t.crashes >= {{CRASH_THRESHOLD}} AND t.due_at <= _now
          AND (_me.code = ANY (t.fatal)) IS NOT TRUE
          AND t.queue IS NOT DISTINCT FROM q AND ARRAY[t.name] <@ _me.activities
          AND driftway.serves_marker(_me.markers, t.marker)
        ORDER BY t.crashes DESC LIMIT {{POISON_CANDIDATE_BATCH}}) s;
    RETURN QUERY SELECT 'run', r.id::text, r.crashes, r.struck FROM driftway.runs r
    WHERE r.crashes >= {{CRASH_THRESHOLD}} AND r.due_at <= _now
      AND (_me.code = ANY (r.refused)) IS NOT TRUE
      AND ARRAY[r.queue] <@ _me.queues AND ARRAY[r.type] <@ _me.workflows
      AND driftway.serves_marker(_me.markers, r.marker)
      -- Skip a run that a worker still has in isolation. Its claim expires before that worker's
      -- lease does, and a crash is only recorded when the lease ends.
      AND r.id::text <> ALL (ARRAY(SELECT trial FROM driftway.workers WHERE trial IS NOT NULL))
    ORDER BY r.crashes DESC LIMIT {{POISON_CANDIDATE_BATCH}};
END $$;

-- Claim one candidate. The likeliest culprit goes first, so that its next crash spares the others.
CREATE FUNCTION driftway.claim_poison_candidate(_worker uuid, _claim_seconds float8)
RETURNS TABLE (kind text, key text, crashes integer, struck boolean) LANGUAGE plpgsql AS $$
DECLARE
    _now timestamptz := driftway.now();
    _key text;
    _limited_queues text[];
BEGIN
    PERFORM FROM driftway.workers WHERE id = _worker FOR KEY SHARE;
    IF NOT FOUND THEN
        RETURN;
    END IF;
    _limited_queues := driftway.hold_limits();
    PERFORM driftway.lock_limits(ARRAY(
        SELECT t.queue FROM driftway.tasks t
        WHERE t.key = ANY (ARRAY(SELECT s.key FROM driftway.poison_candidates(_worker) s))
          AND driftway.needs_permit(t.queue, t.limit_key, _limited_queues)));
    FOR kind, _key, crashes, struck IN
        SELECT * FROM driftway.poison_candidates(_worker) s ORDER BY s.struck DESC, s.crashes DESC
    LOOP
        key := _key;
        IF kind = 'task' THEN
            PERFORM FROM driftway.lease_tasks(_worker, ARRAY[_key], 1, 'isolation');
            CONTINUE WHEN NOT FOUND;
        ELSE
            PERFORM FROM driftway.runs r WHERE r.id = _key::uuid AND r.due_at <= _now
            FOR NO KEY UPDATE SKIP LOCKED;
            CONTINUE WHEN NOT FOUND;
            UPDATE driftway.runs r
            SET due_at = _now + make_interval(secs => _claim_seconds), crashes = r.crashes + 1
            WHERE r.id = _key::uuid;
        END IF;
        RETURN NEXT;
        RETURN;
    END LOOP;
END $$;

-- Record that a worker died while running a candidate in isolation, and quarantine the candidate if
-- that is now proven. The caller has locked its run.
CREATE FUNCTION driftway.record_isolated_crash(_dead driftway.workers) RETURNS SETOF driftway.notice
LANGUAGE plpgsql AS $$
DECLARE
    _task driftway.tasks;
    _run driftway.runs;
    _cause text := ' keeps killing its worker, even with nothing else running, and is set aside. '
                   'Deploy a fix, or try it again with `dw workflow:repair`.';
BEGIN
    SELECT * INTO _run FROM driftway.runs WHERE id = driftway.run_of_key(_dead.trial);
    SELECT * INTO _task FROM driftway.tasks
    WHERE key = _dead.trial AND worker IS NOT DISTINCT FROM _dead.id;
    IF FOUND THEN
        UPDATE driftway.tasks SET struck = true WHERE key = _task.key;
        IF _task.struck AND _dead.alone THEN
            _cause := 'The activity ' || _task.name || _cause;
            UPDATE driftway.tasks SET fatal = fatal || _dead.code, failure = format(
                '{{ACTIVITY_QUARANTINED}}', step, to_json(_cause), attempt)
            WHERE key = _task.key;
            RETURN NEXT driftway.make_notice('set aside', NULL, _cause, _run.workflow_id);
        END IF;
    ELSIF _run.id::text = _dead.trial AND _run.crashes >= {{CRASH_THRESHOLD}} THEN
        UPDATE driftway.runs SET struck = true, due_at = driftway.now()
        WHERE id = _run.id AND status = 'running';
        IF FOUND AND _run.struck AND _dead.alone THEN
            _cause := 'This run''s workflow code' || _cause;
            UPDATE driftway.runs SET refused = refused || _dead.code, block = format(
                '{{RUN_QUARANTINED}}',
                to_json(_cause), to_json(type),
                to_json(_dead.fingerprints[array_position(_dead.workflows, type COLLATE "default")]))
            WHERE id = _run.id;
            RETURN NEXT driftway.make_notice('set aside', NULL, _cause, _run.workflow_id);
            RETURN QUERY SELECT * FROM driftway.hand_off_or_block(ARRAY[_run.id]);
        END IF;
    END IF;
END $$;
