-- Helpers that routines in many files call, and the rules that all routines follow.
--
-- A caller runs each routine as one statement, and so as one transaction and one round trip.
-- A routine that takes locks returns only ids. A large reply could fill the socket of a frozen
-- caller, and the locks would be held until it was read.
-- Locks are taken in one order: the caller's worker row, then runs in one sorted pass, then tasks.
-- Intervals are in seconds or hours, never days: the length of a day depends on the session's
-- time zone. The difference of two times has days in it, so use `elapsed`.

-- The namespace's current time. Only the test kit moves it away from the real time.
CREATE FUNCTION driftway.now() RETURNS timestamptz LANGUAGE plpgsql AS $$
BEGIN
    RETURN clock_timestamp() + (SELECT skew FROM driftway.clock);
END $$;

-- How long Redis has to deliver new work before a sweep may claim it.
CREATE FUNCTION driftway.delivery_grace() RETURNS interval LANGUAGE sql IMMUTABLE AS $$
    SELECT interval '{{DELIVERY_GRACE_SECONDS}} seconds'
$$;

CREATE FUNCTION driftway.epoch_seconds(_at timestamptz) RETURNS float8 LANGUAGE sql STABLE AS $$
    SELECT extract(epoch FROM _at)::float8
$$;

-- The same length of time, with every day as 24 hours.
CREATE FUNCTION driftway.elapsed(_interval interval) RETURNS interval LANGUAGE sql IMMUTABLE AS $$
    SELECT make_interval(secs => extract(epoch FROM _interval)::float8)
$$;

-- Whether a worker that serves _markers may take work with this compatibility marker.
CREATE FUNCTION driftway.serves_marker(_markers text[], _marker text) RETURNS boolean
LANGUAGE sql IMMUTABLE AS $$
    SELECT _marker = ANY (_markers) OR '*' = ANY (_markers)
$$;

-- Build one result row. store/results.py decodes these rows into typed results.
CREATE FUNCTION driftway.make_notice(
    _kind text, _run uuid, _item text = NULL, _target text = NULL, _marker text = NULL
) RETURNS driftway.notice LANGUAGE sql STABLE AS $$
    SELECT ROW(_kind, _run::text, _item, _target, _marker)::driftway.notice
$$;

-- Lock runs in id order, so that two batches cannot deadlock.
CREATE FUNCTION driftway.lock_runs(_ids uuid[]) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    IF current_setting('{{NOWAIT_SETTING}}', true) = 'on' THEN
        PERFORM FROM driftway.runs WHERE id = ANY (_ids) ORDER BY id FOR NO KEY UPDATE NOWAIT;
    ELSE
        PERFORM FROM driftway.runs WHERE id = ANY (_ids) ORDER BY id FOR NO KEY UPDATE;
    END IF;
END $$;

-- The `lock_timeout` for inserting runs. An insert waits for any uncommitted run that has the same
-- workflow id, and it has no NOWAIT.
CREATE FUNCTION driftway.insert_lock_timeout() RETURNS text LANGUAGE sql STABLE AS $$
    SELECT CASE WHEN current_setting('{{NOWAIT_SETTING}}', true) = 'on' THEN '10ms'
                ELSE current_setting('lock_timeout') END
$$;

-- Make this transaction's commit wait for the synchronous standbys, which it does only if it has
-- written something. A write that finds its work already done needs this, because the first attempt
-- may have reached the primary alone. This row lock is a write that blocks nobody.
CREATE FUNCTION driftway.await_standbys() RETURNS void LANGUAGE sql AS $$
    SELECT FROM driftway.clock FOR KEY SHARE
$$;

-- Lock those of the runs that no other transaction holds, and return them. This never waits.
CREATE FUNCTION driftway.try_lock_runs(_ids uuid[]) RETURNS uuid[] LANGUAGE plpgsql AS $$
BEGIN
    RETURN ARRAY(SELECT id FROM driftway.runs WHERE id = ANY (_ids) FOR NO KEY UPDATE SKIP LOCKED);
END $$;

-- The run that a workflow id refers to: the open one, or else the last to close. For an archived
-- run, this is the id of the row that it was copied from.
CREATE FUNCTION driftway.latest_run(_workflow_id text) RETURNS uuid
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN (SELECT coalesce(chain, id) FROM driftway.runs WHERE workflow_id = _workflow_id
            ORDER BY closed_at DESC LIMIT 1);
END $$;

-- Append entries to the inboxes of runs that the caller has locked. Entries are numbered from the
-- run's `sent` counter. A turn checks that counter before the run goes idle or closes, so no entry
-- is missed.
CREATE FUNCTION driftway.append_to_inbox(
    _runs uuid[], _generations integer[], _bodies text[], _cancels boolean[] = NULL
) RETURNS SETOF driftway.notice LANGUAGE plpgsql AS $$
DECLARE
    _soon timestamptz;
BEGIN
    IF _runs IS NULL THEN
        RETURN;
    END IF;
    IF driftway.may_have_blobs(_bodies) THEN
        PERFORM driftway.hold_blobs(_runs, _bodies);
    END IF;
    _soon := driftway.now() + driftway.delivery_grace();
    RETURN QUERY
    WITH entry AS (
        SELECT e.*, row_number() OVER (PARTITION BY e.id ORDER BY e.ordinal) AS n
        FROM unnest(_runs, _generations, _bodies, _cancels)
             WITH ORDINALITY e (id, generation, body, is_cancel, ordinal)
    ), counted AS (
        UPDATE driftway.runs r
        SET sent = r.sent + c.entries,
            due_at = CASE WHEN r.status = 'running' THEN least(r.due_at, greatest(
                         -- An urgent run must not depend on its place in a stream.
                         CASE WHEN r.priority > 0 THEN _soon - driftway.delivery_grace() ELSE _soon END,
                         r.started_at)) END  -- A message does not end a delay.
        FROM (SELECT id, count(*) AS entries FROM entry GROUP BY id) c
        WHERE r.id = ANY (_runs) AND r.id = c.id AND r.status IN ('running', 'blocked')
        RETURNING r.id, r.sent - c.entries AS before, r.read, r.status, r.queue, r.marker
    ), stored AS (
        INSERT INTO driftway.inbox (run_id, n, generation, body, is_cancel)
        SELECT id, c.before + e.n, e.generation, e.body, e.is_cancel IS TRUE
        FROM entry e JOIN counted c USING (id)
    )
    -- Wake a run only if its inbox was empty. Otherwise a worker is already draining it.
    SELECT (driftway.make_notice('wake', c.id, NULL, c.queue, c.marker)).*
    FROM counted c WHERE c.before = c.read AND c.status = 'running';
END $$;
