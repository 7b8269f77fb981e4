-- Runs with input that a build does not know, such as a signal for which it has no handler.
-- Such a run goes to the other live builds first, and may wait for a build to be deployed. Only then
-- does a build that does not know the input take the turn without it.

-- Return the runs whose next turn the build _code may take without that input. The caller refuses the
-- others. For each run, _counts has how many inputs this build does not know, and _waits the seconds
-- for which the run waits for a build that is not live.
CREATE FUNCTION driftway.allow_skipping_input(
    _code text, _ids uuid[], _seqs integer[], _counts integer[], _waits float8[], _sets_aside boolean[]
) RETURNS SETOF driftway.notice LANGUAGE plpgsql AS $$
DECLARE
    _now timestamptz := driftway.now();
    _run driftway.runs;
    _seen driftway.unknown_input;
    _until timestamptz;
    _allowed boolean;
    _better text[];
    _n integer;
BEGIN
    PERFORM driftway.lock_runs(_ids);
    FOR _run IN SELECT * FROM driftway.runs WHERE id = ANY (_ids) LOOP
        _n := array_position(_ids, _run.id);
        CONTINUE WHEN _run.seq <> _seqs[_n];
        SELECT * INTO _seen FROM driftway.unknown_input WHERE run_id = _run.id;
        IF _seen.seq IS DISTINCT FROM _run.seq THEN
            _seen.since := _now;
            _seen.builds := '{}';
        END IF;
        _until := _seen.since + make_interval(secs => _waits[_n]);
        -- If no build knows everything, the one that knows the most takes the turn.
        _better := ARRAY(SELECT b.key FROM jsonb_each_text(_seen.builds) b
                         WHERE b.value::integer < _counts[_n] AND b.key <> _code);
        IF _until <= _now AND _better <> '{}' THEN
            _seen.builds := _seen.builds - _better;
            UPDATE driftway.runs SET refused = ARRAY(SELECT unnest(refused) EXCEPT SELECT unnest(_better))
            WHERE id = _run.id RETURNING refused INTO _run.refused;
        END IF;
        _run.refused := _run.refused || _code;
        _allowed := _until <= _now AND driftway.find_other_worker(_run) IS NULL;
        INSERT INTO driftway.unknown_input AS u (run_id, seq, since, builds, retry_at, set_aside)
        VALUES (_run.id, _run.seq, _seen.since, _seen.builds || jsonb_build_object(_code, _counts[_n]),
                CASE WHEN NOT _allowed THEN _until END, _allowed AND _sets_aside[_n])
        ON CONFLICT (run_id) DO UPDATE
        SET seq = excluded.seq, since = excluded.since, builds = excluded.builds,
            retry_at = excluded.retry_at, set_aside = u.set_aside OR excluded.set_aside;
        IF _allowed THEN
            RETURN NEXT driftway.make_notice('accepted', _run.id);
        END IF;
    END LOOP;
END $$;

-- The runs whose wait for a build is over. One that is still with another build is not included.
CREATE FUNCTION driftway.ended_build_waits(_now timestamptz) RETURNS SETOF uuid
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN QUERY SELECT u.run_id FROM driftway.unknown_input u
    WHERE u.retry_at <= _now
      AND (SELECT r.status = 'running' AND r.seq = u.seq FROM driftway.runs r WHERE r.id = u.run_id)
          IS NOT TRUE
    ORDER BY u.retry_at LIMIT {{OVERDUE_BATCH}};
END $$;

-- Let the builds that did not know these runs' input try again.
CREATE FUNCTION driftway.end_build_waits(_ids uuid[]) RETURNS SETOF driftway.notice
LANGUAGE plpgsql AS $$
DECLARE
    _wait driftway.unknown_input;
    _code text;
BEGIN
    PERFORM driftway.lock_runs(_ids);
    FOR _wait IN UPDATE driftway.unknown_input SET retry_at = NULL
                 WHERE run_id = ANY (_ids) AND retry_at <= driftway.now() RETURNING * LOOP
        PERFORM FROM driftway.runs WHERE id = _wait.run_id AND seq = _wait.seq AND closed_at IS NULL;
        CONTINUE WHEN NOT FOUND;
        FOR _code IN SELECT jsonb_object_keys(_wait.builds) LOOP
            RETURN QUERY SELECT * FROM driftway.retry_runs(ARRAY[_wait.run_id], _code);
        END LOOP;
    END LOOP;
END $$;
