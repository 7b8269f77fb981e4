-- Starting the runs of schedules.

-- Whether any of these runs is still open.
CREATE FUNCTION driftway.any_open(_ids uuid[]) RETURNS boolean
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN EXISTS (SELECT FROM driftway.runs
                   WHERE id = ANY (_ids) AND status IN ('running', 'blocked'));
END $$;

-- Start one run of a schedule. A schedule outlives builds, so it gives no compatibility marker.
CREATE FUNCTION driftway.start_scheduled(
    _schedule uuid, _run uuid, _workflow_id text, _reuse text DEFAULT 'always'
) RETURNS SETOF driftway.notice LANGUAGE plpgsql AS $$
DECLARE
    _s driftway.schedules;
BEGIN
    SELECT * INTO _s FROM driftway.schedules WHERE id = _schedule FOR NO KEY UPDATE;
    IF NOT FOUND THEN
        RETURN;
    END IF;
    RETURN QUERY SELECT * FROM driftway.create_runs(
        ARRAY[_run], ARRAY[_workflow_id], ARRAY[_s.type], ARRAY[_s.queue], ARRAY[''],
        ARRAY[_s.start], ARRAY[_s.timeout], ARRAY[NULL], ARRAY[false], ARRAY[_reuse], NULL, NULL,
        json_build_array(json_build_object('run', _run, 'attributes', _s.attributes::json)),
        ARRAY[_s.priority], ARRAY[_s.limit_key])
    WHERE kind <> 'taken';
    IF FOUND AND _s.last_run IS DISTINCT FROM _workflow_id THEN
        UPDATE driftway.schedules
        SET started = started + 1, last_run = _workflow_id,
            runs = CASE WHEN overlap = 'allow' THEN runs ELSE _run || ARRAY(
                SELECT r FROM unnest(runs) r WHERE driftway.any_open(ARRAY[r])) END
        WHERE id = _schedule;
    END IF;
END $$;

-- Advance schedules to their next tick, and start their runs in the same transaction. A schedule
-- advances only from the due time that the caller read, so any number of workers may try, or crash
-- while trying. Returns 'accepted', or 'skipped' with a reason, for each schedule that advanced.
CREATE FUNCTION driftway.fire_schedules(
    _ids uuid[], _dues timestamptz[], _nexts timestamptz[], _ticks timestamptz[], _runs uuid[],
    _workflow_ids text[]
) RETURNS SETOF driftway.notice LANGUAGE plpgsql AS $$
DECLARE
    _s record;
    _skip_reason text;
BEGIN
    FOR _n IN 1 .. cardinality(_ids) LOOP
        SELECT name, overlap, runs INTO _s FROM driftway.schedules
        WHERE id = _ids[_n] AND (due_at = _dues[_n]) IS TRUE FOR NO KEY UPDATE SKIP LOCKED;
        CONTINUE WHEN NOT FOUND;
        _skip_reason := NULL;
        IF _ticks[_n] IS DISTINCT FROM _dues[_n] THEN
            _skip_reason := 'it was missed';
        END IF;
        IF _s.overlap <> 'allow' AND driftway.any_open(_s.runs) THEN
            CONTINUE WHEN _s.overlap = 'wait';
            _skip_reason := coalesce(_skip_reason, 'an earlier run was open');
        ELSIF _ticks[_n] IS NOT NULL THEN
            RETURN QUERY SELECT * FROM
                driftway.start_scheduled(_ids[_n], _runs[_n], _workflow_ids[_n]);
            IF NOT FOUND THEN
                _skip_reason := 'another open run had its id';
            END IF;
        END IF;
        UPDATE driftway.schedules
        SET due_at = _nexts[_n], last_skip = coalesce(_skip_reason, last_skip),
            last_skip_at = CASE WHEN _skip_reason IS NULL THEN last_skip_at ELSE _dues[_n] END
        WHERE id = _ids[_n];
        RETURN NEXT driftway.make_notice(
            CASE WHEN _skip_reason IS NULL THEN 'accepted' ELSE 'skipped' END,
            NULL, _skip_reason, _s.name);
    END LOOP;
END $$;
