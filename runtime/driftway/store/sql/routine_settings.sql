-- Runs after a set of routines is created, and gives them their planner settings.
--
-- A plan made while the tables are small must still be good when they are large. So each table in
-- a batch has its own `key = ANY (...)`, and the routines may only scan indexes and join by hash.
-- The settings belong to the routines, not the connection, so they also apply behind PgBouncer.
DO $$
DECLARE
    _routine regprocedure;
    _name text;
BEGIN
    FOR _routine, _name IN
        SELECT p.oid, replace(p.proname, '_{{hash}}', '') FROM pg_proc p JOIN pg_language l ON l.oid = p.prolang
        WHERE l.lanname = 'plpgsql' AND p.proname LIKE '%\_{{hash}}'
          AND p.pronamespace = (SELECT relnamespace FROM pg_class WHERE oid = 'driftway.runs'::regclass)
          -- Settings cost microseconds a call. Every commit calls these, which read only tiny tables.
          AND replace(p.proname, '_{{hash}}', '') NOT IN (
              'now', 'hold_markers', 'hold_limits', 'limited_queues', 'check_plaintext',
              -- These are called only by other routines, whose settings they inherit.
              'free_key_permits', 'grant_permits', 'lock_due_tasks', 'lock_limited_tasks',
              'lock_queues_with_limited_tasks', 'next_open_key', 'reserved_permits',
              'append_to_stream', 'prune_stream',
              'lock_in_order', 'lock_by_key', 'lock_oldest', 'next_due_key', 'waiting_priorities',
              'key_weight', 'free_key_rate', 'count_against_key_rates', 'lock_room_for_runs',
              'entries_read', 'run_backlogs', 'scan_report', 'task_backlogs')
    LOOP
        EXECUTE format(
            'ALTER FUNCTION %s SET plan_cache_mode = force_generic_plan SET jit = off '
            'SET enable_seqscan = off SET enable_bitmapscan = off SET enable_nestloop = off '
            'SET enable_mergejoin = off %s', _routine, CASE
                -- Other runs' writes wait behind these batches, so they soon give up and are split.
                WHEN _name IN ('commit_turns', 'start_children', 'finish_tasks', 'emit_from_tasks') THEN 'SET lock_timeout = 250'
                WHEN _name IN ('lock_runs', 'lock_with_related') THEN ''  -- As their caller has it.
                ELSE 'SET lock_timeout = 2000' END);
    END LOOP;
END $$;
