-- The runs that count against their limit key's limit on open runs.
CREATE INDEX CONCURRENTLY runs_of_key ON driftway.runs (queue, limit_key)
    WHERE limit_key > '' AND parent IS NULL AND status IN ('running', 'blocked')
      AND (start IS NULL OR generation > 0 OR admitted);
