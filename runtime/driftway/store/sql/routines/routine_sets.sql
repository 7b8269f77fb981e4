-- Recording which sets of routines are in use, and dropping the rest. See store/routines.py.

-- Record that a process uses this set, and return whether the set is still installed.
-- It runs with its owner's rights, so that a client whose role may only read is counted too.
CREATE FUNCTION driftway.renew_routines() RETURNS boolean
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    IF current_setting('transaction_read_only') = 'off' THEN
        UPDATE driftway.routine_sets SET last_used_at = now()
        WHERE hash = '{{hash}}'
          AND last_used_at < now() - interval '{{ROUTINE_RENEWAL_SECONDS}} seconds';
    END IF;
    RETURN EXISTS (SELECT FROM driftway.routine_sets WHERE hash = '{{hash}}');
END $$;

-- The hashes of the other sets that no process has used for the retention period.
CREATE FUNCTION driftway.unused_routine_sets() RETURNS SETOF text LANGUAGE plpgsql AS $$
BEGIN
    RETURN QUERY SELECT hash FROM driftway.routine_sets
    WHERE hash <> '{{hash}}'
      AND last_used_at < now() - driftway.elapsed('{{ROUTINE_RETENTION_DAYS}} days')
    FOR UPDATE SKIP LOCKED;  -- A locked row is being renewed.
END $$;

-- The functions in this namespace whose names match a LIKE pattern.
CREATE FUNCTION driftway.functions_like(_pattern text) RETURNS SETOF pg_proc LANGUAGE sql AS $$
    SELECT * FROM pg_proc
    WHERE proname LIKE _pattern
      AND pronamespace = (SELECT relnamespace FROM pg_class WHERE oid = 'driftway.runs'::regclass)
$$;

CREATE FUNCTION driftway.drop_unused_routines() RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    _hash text;
BEGIN
    FOR _hash IN SELECT * FROM driftway.unused_routine_sets() LOOP
        BEGIN
            EXECUTE coalesce((SELECT 'DROP FUNCTION ' || string_agg(oid::regprocedure::text, ', ')
                              FROM driftway.functions_like('%\_' || _hash)), '');
            DELETE FROM driftway.routine_sets WHERE hash = _hash;
        EXCEPTION WHEN dependent_objects_still_exist OR insufficient_privilege THEN
            -- A user's view calls it, or another role owns it. Try again after another period.
            UPDATE driftway.routine_sets SET last_used_at = now() WHERE hash = _hash;
        END;
    END LOOP;
END $$;

-- Where EXECUTE is granted role by role, a new set would lock those roles out. So every role that
-- may call the stable `demand` function or an earlier `now` may call this set. The routines run with
-- the caller's rights, so the grants on the tables still decide what each role can do.
CREATE FUNCTION driftway.inherit_grants() RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    _role text;
BEGIN
    FOR _role IN
        SELECT DISTINCT CASE WHEN a.grantee = 0 THEN 'PUBLIC' ELSE a.grantee::regrole::text END
        FROM driftway.functions_like('%') p,
             aclexplode(coalesce(p.proacl, acldefault('f', p.proowner))) a
        WHERE p.proname ~ '^(demand|now(_[0-9a-f]{12})?)$' AND p.proname <> 'now_{{hash}}'
    LOOP
        EXECUTE (SELECT format('GRANT EXECUTE ON FUNCTION %s TO %s',
                               string_agg(oid::regprocedure::text, ', '), _role)
                 FROM driftway.functions_like('%\_{{hash}}'));
    END LOOP;
END $$;
