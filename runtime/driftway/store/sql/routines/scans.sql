-- What sweeps and maintenance report about their scans of due times. store/scan_cursor.py decides
-- from that where the next scan starts, and passes the answer as _since: NULL for a full scan.

CREATE FUNCTION driftway.scan_start(_since float8) RETURNS timestamptz LANGUAGE sql STABLE AS $$
    SELECT coalesce(to_timestamp(_since), '-infinity')
$$;

-- A bounded scan does not look back. So a routine that lets a row be swept or timed out must not
-- leave its due time or its deadline in the past. NULL stays NULL.
CREATE FUNCTION driftway.not_before(_at timestamptz, _now timestamptz) RETURNS timestamptz
LANGUAGE sql IMMUTABLE AS $$
    SELECT CASE WHEN _at < _now THEN _now ELSE _at END
$$;

-- A bounded sweep looks only as far as the next one, because cancelled timers leave dead entries in
-- the future. No sweep reads the tasks that are due at 'infinity'.
CREATE FUNCTION driftway.scan_end(_since float8, _now timestamptz) RETURNS timestamptz
LANGUAGE sql STABLE AS $$
    SELECT CASE WHEN _since IS NULL THEN '9999-01-01 00:00+00'
                ELSE _now + interval '{{SWEEP_SECONDS}} seconds' END
$$;

-- A counter of the entries that this session has read from these indexes, dead ones included.
CREATE FUNCTION driftway.entries_read(VARIADIC _indexes regclass[]) RETURNS bigint
LANGUAGE plpgsql AS $$
BEGIN
    RETURN (SELECT sum(pg_stat_get_xact_tuples_returned(i)) FROM unnest(_indexes) i);
END $$;

-- _snapshot must be taken before the scan, so that every transaction that it missed is in it.
CREATE FUNCTION driftway.scan_report(
    _snapshot pg_snapshot, _now timestamptz, _oldest timestamptz, _wasted bigint
) RETURNS driftway.notice LANGUAGE plpgsql AS $$
BEGIN
    RETURN driftway.make_notice('scan', NULL, json_build_object(
        'now', driftway.epoch_seconds(_now),
        'oldest', driftway.epoch_seconds(_oldest),
        'wasted', _wasted,
        'running', ARRAY(SELECT pg_snapshot_xip(_snapshot)::text::bigint),
        'unfinished_from', pg_snapshot_xmax(_snapshot)::text::bigint)::text);
END $$;
