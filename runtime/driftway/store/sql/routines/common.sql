-- Each routine is one statement to its caller, and so one transaction and one round trip. Those
-- that lock return ids only: a frozen caller must not hold locks behind a reply it does not read.
-- Locks are taken in one order: the caller's worker row, then runs in one sorted pass, then tasks.

CREATE FUNCTION driftway.now() RETURNS timestamptz LANGUAGE plpgsql AS $$
BEGIN
    RETURN clock_timestamp() + (SELECT skew FROM driftway.clock);
END $$;

-- How long a stream has to deliver new work before sweeps may claim it.
CREATE FUNCTION driftway.delivery_grace() RETURNS interval LANGUAGE sql IMMUTABLE AS $$
    SELECT interval '{{DELIVERY_GRACE_SECONDS}} seconds'
$$;

CREATE FUNCTION driftway.epoch_seconds(_at timestamptz) RETURNS float8 LANGUAGE sql STABLE AS $$
    SELECT extract(epoch FROM _at)::float8
$$;

CREATE FUNCTION driftway.serves_marker(_markers text[], _marker text) RETURNS boolean
LANGUAGE sql IMMUTABLE AS $$
    SELECT _marker = ANY (_markers) OR '*' = ANY (_markers)
$$;

CREATE FUNCTION driftway.make_notice(
    _kind text, _run uuid, _item text = NULL, _target text = NULL, _marker text = NULL
) RETURNS driftway.notice LANGUAGE sql STABLE AS $$
    SELECT ROW(_kind, _run::text, _item, _target, _marker)::driftway.notice
$$;

CREATE FUNCTION driftway.lock_runs(_ids uuid[]) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    IF current_setting('{{NOWAIT_SETTING}}', true) = 'on' THEN
        PERFORM FROM driftway.runs WHERE id = ANY (_ids) ORDER BY id FOR NO KEY UPDATE NOWAIT;
    ELSE
        PERFORM FROM driftway.runs WHERE id = ANY (_ids) ORDER BY id FOR NO KEY UPDATE;
    END IF;
END $$;

-- The chain that a workflow id means now: the open one, or else the last to close.
CREATE FUNCTION driftway.latest_run(_workflow_id text) RETURNS uuid
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN (SELECT coalesce(chain, id) FROM driftway.runs WHERE workflow_id = _workflow_id
            ORDER BY closed_at DESC LIMIT 1);
END $$;

-- Put entries in the inboxes of runs that the caller has locked. They are numbered from the run's
-- own counter, which a turn compares before it idles or closes, so none can slip past it.
CREATE FUNCTION driftway.append_to_inbox(
    _runs uuid[], _generations integer[], _bodies text[], _cancels boolean[] = NULL
) RETURNS SETOF driftway.notice LANGUAGE plpgsql AS $$
DECLARE
    _soon timestamptz;
BEGIN
    IF _runs IS NULL THEN
        RETURN;
    END IF;
    _soon := driftway.now() + driftway.delivery_grace();
    RETURN QUERY
    WITH entry AS (
        SELECT e.*, row_number() OVER (PARTITION BY e.id ORDER BY e.place) AS n
        FROM unnest(_runs, _generations, _bodies, _cancels)
             WITH ORDINALITY e (id, generation, body, is_cancel, place)
    ), counted AS (
        UPDATE driftway.runs r
        SET sent = r.sent + c.entries,
            due_at = CASE WHEN r.status = 'running' THEN least(r.due_at, greatest(
                         _soon, r.started_at)) END  -- A message does not end a delay.
        FROM (SELECT id, count(*) AS entries FROM entry GROUP BY id) c
        WHERE r.id = ANY (_runs) AND r.id = c.id AND r.status IN ('running', 'blocked')
        RETURNING r.id, r.sent - c.entries AS before, r.read, r.status, r.queue, r.marker
    ), stored AS (
        INSERT INTO driftway.inbox (run_id, n, generation, body, is_cancel)
        SELECT id, c.before + e.n, e.generation, e.body, e.is_cancel IS TRUE
        FROM entry e JOIN counted c USING (id)
    )
    -- If the inbox was not empty, whoever was woken for it goes on until it is.
    SELECT (driftway.make_notice('wake', c.id, NULL, c.queue, c.marker)).*
    FROM counted c WHERE c.before = c.read AND c.status = 'running';
END $$;
