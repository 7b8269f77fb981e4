-- Poison candidates, isolation and quarantine. worker/isolation.py chooses the groups.
--
-- A run or task that has been through {{CRASH_THRESHOLD}} worker crashes is a poison candidate. Ordinary claims skip it,
-- and a worker retries it in isolation, in a group. A crash there sets `crash_group` to the group's
-- size, so that the next group is half as large. A crash in a group of one sets `struck`. Another, with
-- nothing else running, quarantines it for that worker's source digest, which is added to
-- `tasks.fatal` or `runs.refused`.
--
-- `workers.isolated` is the group, and `workers.alone` says whether all other work had stopped. Workers
-- of schema 10 and older know only `workers.trial`, which holds a group of one.

CREATE FUNCTION driftway.isolated_by(_worker driftway.workers) RETURNS text[]
LANGUAGE sql IMMUTABLE AS $$
    SELECT coalesce(_worker.isolated, array_remove(ARRAY[_worker.trial], NULL))
$$;

-- The due poison candidates that this worker serves and that are not quarantined for its code. The
-- likeliest culprits come first.
CREATE FUNCTION driftway.poison_candidates(_worker uuid, _count integer = {{POISON_CANDIDATE_BATCH}})
RETURNS TABLE (
    kind text, key text, queue text, name text, crashes integer, struck boolean, crash_group integer
) LANGUAGE plpgsql AS $$
DECLARE
    _me driftway.workers;
    _now timestamptz := driftway.now();
BEGIN
    SELECT * INTO _me FROM driftway.workers WHERE id = _worker;
    -- Take some from each queue, so that those held back by one queue's limit hide no others.
    RETURN QUERY SELECT 'task', s.* FROM unnest(ARRAY(
        SELECT DISTINCT t.queue FROM driftway.tasks t
        WHERE t.crashes >= {{CRASH_THRESHOLD}} AND ARRAY[t.queue] <@ _me.queues)) q, LATERAL (
        SELECT t.key COLLATE "default", t.queue COLLATE "default", t.name COLLATE "default",
               t.crashes, t.struck, t.crash_group
        FROM driftway.tasks t
        WHERE t.crashes >= {{CRASH_THRESHOLD}} AND t.due_at <= _now
          AND (_me.code = ANY (t.fatal)) IS NOT TRUE
          AND t.queue IS NOT DISTINCT FROM q AND ARRAY[t.name] <@ _me.activities
          AND driftway.serves_marker(_me.markers, t.marker)
        ORDER BY t.struck DESC, t.crash_group, t.crashes DESC LIMIT _count) s;
    RETURN QUERY SELECT 'run', r.id::text, r.queue COLLATE "default", r.type COLLATE "default",
                        r.crashes, r.struck, r.crash_group
    FROM driftway.runs r
    WHERE r.crashes >= {{CRASH_THRESHOLD}} AND r.due_at <= _now
      AND (_me.code = ANY (r.refused)) IS NOT TRUE
      AND ARRAY[r.queue] <@ _me.queues AND ARRAY[r.type] <@ (_me.workflows || _me.activities)
      AND driftway.serves_marker(_me.markers, r.marker)
      -- Skip a run that a worker still has in isolation. Its claim expires before that worker's
      -- lease does, and a crash is only recorded when the lease ends.
      AND r.id::text <> ALL (ARRAY(SELECT unnest(driftway.isolated_by(w)) FROM driftway.workers w))
    ORDER BY r.struck DESC, r.crash_group, r.crashes DESC LIMIT _count;
END $$;

-- Lease those of these candidates that are still free and that their queues' limits allow.
CREATE FUNCTION driftway.claim_poison_tasks(_worker uuid, _keys text[]) RETURNS SETOF text
LANGUAGE plpgsql AS $$
DECLARE
    _limited_queues text[];
BEGIN
    PERFORM FROM driftway.workers WHERE id = _worker FOR KEY SHARE;
    _limited_queues := driftway.hold_limits();
    PERFORM driftway.lock_limits(ARRAY(
        SELECT DISTINCT t.queue FROM driftway.tasks t
        WHERE t.key = ANY (_keys) AND driftway.needs_permit(t.queue, t.limit_key, _limited_queues)));
    -- Another worker may have quarantined one since they were listed.
    _keys := ARRAY(
        SELECT key FROM driftway.tasks WHERE key = ANY (_keys)
          AND ((SELECT code FROM driftway.workers WHERE id = _worker) = ANY (fatal)) IS NOT TRUE);
    RETURN QUERY SELECT l.item FROM driftway.lease_tasks(_worker, _keys, cardinality(_keys), 'isolation') l
    WHERE l.kind = 'task';
END $$;

-- Hide those of these candidates that are still due from other workers, for _claim_seconds.
CREATE FUNCTION driftway.claim_poison_runs(_ids uuid[], _claim_seconds float8) RETURNS SETOF text
LANGUAGE plpgsql AS $$
DECLARE
    _now timestamptz := driftway.now();
BEGIN
    _ids := driftway.try_lock_runs(_ids);
    RETURN QUERY UPDATE driftway.runs
    SET due_at = _now + make_interval(secs => _claim_seconds), crashes = crashes + 1
    WHERE id = ANY (_ids) AND (due_at <= _now AND crashes >= {{CRASH_THRESHOLD}}) IS TRUE RETURNING id::text;
END $$;

-- The worker has survived its group. Runs that took their turn start afresh. Tasks keep their record,
-- because one may yet crash the worker later in its attempt.
CREATE FUNCTION driftway.end_isolation(_worker uuid, _runs uuid[]) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    UPDATE driftway.workers SET isolated = NULL, trial = NULL, alone = false WHERE id = _worker;
    _runs := driftway.try_lock_runs(_runs);
    UPDATE driftway.runs SET crash_group = NULL
    WHERE id = ANY (_runs) AND crashes < {{CRASH_THRESHOLD}} AND crash_group IS NOT NULL;
END $$;

-- Forget the crashes of tasks that have now run for a long time without one.
CREATE FUNCTION driftway.clear_suspicion(_worker uuid, _keys text[]) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    _keys := ARRAY(SELECT key FROM driftway.tasks
                   WHERE key = ANY (_keys) AND worker IS NOT DISTINCT FROM _worker AND crashes <> 0
                   FOR UPDATE SKIP LOCKED);
    UPDATE driftway.tasks SET crashes = 0, struck = false, crash_group = NULL WHERE key = ANY (_keys);
END $$;

-- Count an expired lease as a crash, against the work that its worker held. Locked rows are passed
-- over: a real culprit will crash another worker.
CREATE FUNCTION driftway.record_crash(_dead driftway.workers) RETURNS SETOF driftway.notice
LANGUAGE plpgsql AS $$
DECLARE
    _isolated text[] := driftway.isolated_by(_dead);
    _runs uuid[] := driftway.try_lock_runs(ARRAY(
        SELECT k::uuid FROM unnest(_isolated) k WHERE k = driftway.run_of_key(k)::text));
    _held text[] := ARRAY(SELECT key FROM driftway.tasks WHERE worker = _dead.id FOR UPDATE SKIP LOCKED);
    _blamed text[] := ARRAY(SELECT unnest(_held) EXCEPT SELECT unnest(_isolated));
    _tasks text[] := ARRAY(SELECT unnest(_held) INTERSECT SELECT unnest(_isolated));
BEGIN
    -- A task's `crashes` sets how long its isolation lasts, so it rises only for a crash outside one.
    UPDATE driftway.tasks
    SET crashes = crashes + 1, crash_group = CASE WHEN crashes >= {{CRASH_THRESHOLD}} THEN crash_group END
    WHERE key = ANY (_blamed);
    UPDATE driftway.tasks SET crash_group = cardinality(_isolated) WHERE key = ANY (_tasks);
    -- A run whose turn was committed is no longer a candidate.
    UPDATE driftway.runs
    SET crash_group = CASE WHEN crashes >= {{CRASH_THRESHOLD}} THEN cardinality(_isolated) END,
        due_at = CASE WHEN crashes >= {{CRASH_THRESHOLD}} THEN driftway.now() ELSE due_at END
    WHERE id = ANY (_runs) AND status = 'running';
    IF cardinality(_isolated) = 1 AND (_tasks <> '{}' OR _runs <> '{}') THEN
        RETURN QUERY SELECT * FROM driftway.record_lone_crash(_dead, _isolated[1]);
    END IF;
    INSERT INTO driftway.ended_leases (worker, code, blamed, isolated)
    VALUES (_dead.id, _dead.code, _blamed, _tasks || _runs::text[])
    ON CONFLICT (worker) DO UPDATE SET blamed = excluded.blamed, isolated = excluded.isolated;
END $$;

-- Record a crash in a group of one, and quarantine the candidate if its guilt is now proven. The
-- caller has locked its row.
CREATE FUNCTION driftway.record_lone_crash(_dead driftway.workers, _key text)
RETURNS SETOF driftway.notice LANGUAGE plpgsql AS $$
DECLARE
    _task driftway.tasks;
    _run driftway.runs;
    _cause text := ' keeps killing its worker, even with nothing else running, and is set aside. '
                   'Deploy a fix, or try it again with `dw workflow:repair`.';
BEGIN
    SELECT * INTO _run FROM driftway.runs WHERE id = driftway.run_of_key(_key);
    SELECT * INTO _task FROM driftway.tasks WHERE key = _key;
    IF FOUND THEN
        UPDATE driftway.tasks SET struck = true WHERE key = _task.key;
        IF _task.struck AND _dead.alone THEN
            _cause := 'The activity ' || _task.name || _cause;
            UPDATE driftway.tasks SET fatal = fatal || _dead.code, failure = format(
                '{{ACTIVITY_QUARANTINED}}', step, to_json(_cause), attempt)
            WHERE key = _task.key;
            RETURN NEXT driftway.make_notice('set aside', NULL, _cause, _run.workflow_id);
        END IF;
    ELSIF _run.crashes >= {{CRASH_THRESHOLD}} THEN
        UPDATE driftway.runs SET struck = true WHERE id = _run.id AND status = 'running';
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

-- Undo record_crash, for a worker that turns out to be alive. Returns 'more' if some rows were locked,
-- and another call then deals with those.
CREATE FUNCTION driftway.retract_crash(_worker uuid) RETURNS SETOF driftway.notice
LANGUAGE plpgsql AS $$
DECLARE
    _lease driftway.ended_leases;
    _ids uuid[];
    _runs uuid[];
    _keys text[];
    _locked text[];
BEGIN
    SELECT * INTO _lease FROM driftway.ended_leases WHERE worker = _worker FOR UPDATE;
    IF NOT FOUND THEN
        RETURN;
    END IF;
    _ids := ARRAY(SELECT id FROM driftway.runs WHERE id = ANY (ARRAY(
        SELECT k::uuid FROM unnest(_lease.isolated) k WHERE k = driftway.run_of_key(k)::text)));
    _runs := driftway.try_lock_runs(_ids);
    _keys := ARRAY(SELECT key FROM driftway.tasks WHERE key = ANY (_lease.blamed || _lease.isolated)
                   FOR UPDATE SKIP LOCKED);
    UPDATE driftway.tasks SET crashes = greatest(crashes - 1, 0)
    WHERE key = ANY (_keys) AND key <> ALL (_lease.isolated);
    UPDATE driftway.tasks
    SET struck = false, crash_group = NULL, fatal = nullif(array_remove(fatal, _lease.code), '{}'),
        failure = CASE WHEN fatal IS DISTINCT FROM ARRAY[_lease.code] THEN failure END
    WHERE key = ANY (_keys) AND key <> ALL (_lease.blamed);
    UPDATE driftway.runs SET struck = false, crash_group = NULL WHERE id = ANY (_runs);
    RETURN QUERY SELECT * FROM driftway.retry_runs(_runs, _lease.code);

    _locked := ARRAY(
        SELECT key COLLATE "default" FROM driftway.tasks WHERE key = ANY (_lease.blamed || _lease.isolated)
        UNION SELECT unnest(_ids)::text
        EXCEPT SELECT unnest(_keys || _runs::text[]));
    UPDATE driftway.ended_leases
    SET blamed = ARRAY(SELECT unnest(blamed) INTERSECT SELECT unnest(_locked)),
        isolated = ARRAY(SELECT unnest(isolated) INTERSECT SELECT unnest(_locked))
    WHERE worker = _worker;
    IF _locked <> '{}' THEN
        RETURN NEXT driftway.make_notice('more', NULL);
    END IF;
END $$;
