-- Tables are altered in the order in which routines lock them.
ALTER TABLE driftway.workers
    ADD trial text,                               -- The suspect run or task that it is trying,
    ADD alone boolean NOT NULL DEFAULT false;     -- and whether it runs nothing else.

ALTER TABLE driftway.runs
    ADD crashes integer NOT NULL DEFAULT 0,       -- Claims since the last turn. Each came to nothing.
    ADD struck boolean NOT NULL DEFAULT false,    -- A worker died while trying it.
    SET (autovacuum_vacuum_scale_factor = 0.01, autovacuum_vacuum_threshold = 10000,
         vacuum_truncate = off);

ALTER TABLE driftway.tasks
    ADD struck boolean NOT NULL DEFAULT false,
    ADD fatal text[];                             -- The digests of the code that it has killed.

CREATE INDEX runs_suspect ON driftway.runs (crashes) WHERE crashes >= 2;
CREATE INDEX tasks_suspect ON driftway.tasks (crashes) WHERE crashes >= 2;
CREATE INDEX runs_closed ON driftway.runs (closed_at) WHERE closed_at IS NOT NULL;

-- Only pruning leaves dead rows here. Truncating would lock out every commit while it lasted.
ALTER TABLE driftway.history SET (autovacuum_vacuum_scale_factor = 0.05, vacuum_truncate = off);
ALTER TABLE driftway.receipts SET (autovacuum_vacuum_scale_factor = 0.05, vacuum_truncate = off);

-- One row: how long workers keep closed runs. NULL is for ever.
CREATE TABLE driftway.retention (seconds float8);
INSERT INTO driftway.retention VALUES (NULL);

DROP FUNCTION IF EXISTS driftway.load_runs, driftway.refuse_runs;
