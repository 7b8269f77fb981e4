-- The waiting tasks, in the order in which sweeps take them. The condition on `priority` is always
-- true. Only the queries that need this index state it, so no other query can be planned on it.
CREATE INDEX CONCURRENTLY tasks_in_order
    ON driftway.tasks (queue, marker, name, priority, limit_key, is_new, run_key, due_at)
    WHERE due_at IS NOT NULL AND priority >= -100;
