-- Lets a sweep find the due runs that have begun, without reading a backlog of new starts.
-- It does not name `seq`, because every turn changes that and would then have to update the indexes.
CREATE INDEX CONCURRENTLY runs_begun ON driftway.runs (queue, marker, type, priority, due_at)
    WHERE due_at IS NOT NULL AND (start IS NULL OR generation > 0 OR admitted);
