-- The functions that users call by name, as KEDA does. Their names and signatures never change.
-- Each forwards to the set of routines that migrated last. Replacing one keeps its grants.
-- The name is quoted so that it does not get the set's hash.
CREATE OR REPLACE FUNCTION driftway."demand"(
    _queue text = NULL, _marker text = NULL, _soon interval = '{{DEMAND_HORIZON_SECONDS}} seconds',
    _most bigint = {{DEMAND_COUNT_LIMIT}}
) RETURNS TABLE (
    queue text, marker text, kind text, name text,
    ready bigint, running bigint, soon bigint, total bigint, blocked bigint, age float8
) LANGUAGE sql STABLE AS $$
    SELECT * FROM driftway.demand(_queue, _marker, _soon, _most)
$$;
