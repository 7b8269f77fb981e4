-- Lets a sweep find the new starts of one priority and limit key, without reading the others.
CREATE INDEX CONCURRENTLY runs_new ON driftway.runs (queue, marker, type, priority, limit_key, due_at)
    WHERE due_at IS NOT NULL AND start IS NOT NULL AND generation = 0 AND NOT admitted;
