-- Limits on a queue's activities, and activities that are completed from outside.
ALTER TABLE driftway.tasks
    ADD limit_key text COLLATE "C" NOT NULL DEFAULT '',
    -- The rest are set while it waits outside, when it has no worker and is never due.
    ADD lapses_at timestamptz,             -- The nearer of the next two.
    ADD times_out_at timestamptz,
    ADD beat interval,                     -- Its heartbeat_timeout.
    ADD retry_delay interval;              -- After a lapse. NULL on the last attempt.

-- Each key's tasks are a range of their own, so one key's backlog is never in another's way.
DROP INDEX driftway.tasks_waiting;
CREATE INDEX tasks_waiting ON driftway.tasks (queue, marker, name, limit_key, due_at)
    WHERE worker IS NULL;
CREATE INDEX tasks_outside ON driftway.tasks (lapses_at) WHERE lapses_at IS NOT NULL;

-- One row for each queue that has a limit, or has had a task with a key. Claims lock it.
CREATE TABLE driftway.limits (
    queue text COLLATE "C" PRIMARY KEY,
    concurrency integer,
    per_key integer NOT NULL DEFAULT 1,
    rate integer,                          -- So many attempts begin in any `period`.
    period interval,
    begun integer NOT NULL DEFAULT 0,      -- The sum of its rows in `admissions`.
    next_key text COLLATE "C" NOT NULL DEFAULT ''  -- Keys take turns, from here on.
) WITH (fillfactor = 20);

-- A worker's lease on a place under the limits. It lasts for as long as the attempt's code runs,
-- which is longer than its task's lease if the attempt times out or its run closes.
CREATE TABLE driftway.places (
    id bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    worker uuid NOT NULL,
    queue text COLLATE "C" NOT NULL,
    limit_key text COLLATE "C" NOT NULL,
    task text COLLATE "C" NOT NULL
) WITH (autovacuum_vacuum_scale_factor = 0, autovacuum_vacuum_threshold = 1000,
        autovacuum_vacuum_cost_delay = 0, vacuum_truncate = off);
CREATE INDEX places_taken ON driftway.places (queue, limit_key);
CREATE INDEX places_held ON driftway.places (worker);

-- The attempts that began within a rate's period: one row for each claim.
CREATE TABLE driftway.admissions (
    queue text COLLATE "C" NOT NULL,
    at timestamptz NOT NULL,
    count integer NOT NULL
) WITH (autovacuum_vacuum_scale_factor = 0, autovacuum_vacuum_threshold = 1000,
        autovacuum_vacuum_cost_delay = 0, vacuum_truncate = off);
CREATE INDEX admissions_at ON driftway.admissions (queue, at);

-- One row: what activities' tokens are signed with. Each UUID has 122 random bits.
CREATE TABLE driftway.secret (secret bytea NOT NULL);
INSERT INTO driftway.secret VALUES (uuid_send(gen_random_uuid()) || uuid_send(gen_random_uuid()));
