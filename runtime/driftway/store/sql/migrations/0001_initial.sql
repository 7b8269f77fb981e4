-- Payloads are JSON in text columns: jsonb would reject \u0000, reorder keys and rewrite numbers.

-- One row per chain of runs. Continue-as-new files the ended run in a row of its own and reuses
-- this one, so senders, children and waiting clients never have to follow a successor.
CREATE TABLE driftway.runs (
    id uuid PRIMARY KEY,
    chain uuid,                            -- Only on a filed run: the row that it was copied from.
    parent uuid,
    started_at timestamptz NOT NULL,
    closed_at timestamptz,
    due_at timestamptz,                    -- When a sweep must take the run, if nothing else has.
    deadline timestamptz,
    gated_until timestamptz,               -- Senders wait until then, so that the run can close.
    sent bigint NOT NULL DEFAULT 0,        -- The number of the last entry put in the inbox,
    read bigint NOT NULL DEFAULT 0,        -- and of the last one that a turn has taken.
    seq integer NOT NULL DEFAULT 0,        -- The number of the last turn: the fence.
    base_seq integer NOT NULL DEFAULT 0,   -- The last turn of the runs before this one.
    generation integer NOT NULL DEFAULT 0,
    parent_generation integer,
    parent_step integer,
    workflow_id text COLLATE "C" NOT NULL,
    type text COLLATE "C" NOT NULL,
    queue text COLLATE "C" NOT NULL,
    marker text COLLATE "C" NOT NULL,      -- Empty for none, so that it can be an index key.
    status text NOT NULL DEFAULT 'running',
    fingerprint text,
    parent_workflow_id text,
    on_parent_close text,
    start text,                            -- Until the first turn has put it in history.
    outcome text,                          -- The event that closed the run.
    block text,                            -- Why the last attempt at a turn was given up.
    refused text[],                        -- The digests of the code that has given it up.
    versions jsonb,                        -- Recorded versions, by change id.
    watchers text[]                        -- Clients to tell when it closes or blocks.
) WITH (fillfactor = 80, autovacuum_vacuum_scale_factor = 0.02);

-- One open run per workflow id; in descending order, the latest run first.
CREATE UNIQUE INDEX runs_workflow_id ON driftway.runs (workflow_id, closed_at) NULLS NOT DISTINCT;
-- The type is a key so that a backlog of a type that no worker knows costs a sweep nothing.
CREATE INDEX runs_open ON driftway.runs (queue, marker, type, due_at) WHERE closed_at IS NULL;
CREATE INDEX runs_deadline ON driftway.runs (deadline)
    WHERE deadline IS NOT NULL AND closed_at IS NULL;
CREATE INDEX runs_children ON driftway.runs (parent) WHERE parent IS NOT NULL;
CREATE INDEX runs_refused ON driftway.runs (status, id) WHERE block IS NOT NULL;

CREATE TABLE driftway.history (
    run_id uuid NOT NULL,
    worker uuid,                           -- Tells a worker whose reply was lost that it won.
    at timestamptz NOT NULL,
    seq integer NOT NULL,
    events text NOT NULL,
    PRIMARY KEY (run_id, seq)
);

CREATE TABLE driftway.inbox (
    run_id uuid NOT NULL,
    n bigint NOT NULL,
    generation integer,                    -- A step's outcome is for one run, a message for any.
    body text NOT NULL,
    PRIMARY KEY (run_id, n)
) WITH (autovacuum_vacuum_scale_factor = 0, autovacuum_vacuum_threshold = 10000,
        autovacuum_vacuum_cost_delay = 0, vacuum_truncate = off);

-- Message ids outlive their inbox rows, so that a message sent twice is delivered once.
CREATE TABLE driftway.receipts (
    run_id uuid NOT NULL,
    message_id text COLLATE "C" NOT NULL,
    watcher text,
    reply text,
    PRIMARY KEY (run_id, message_id)
);

-- One row per activity that has no outcome yet. It is leased to `worker`, or due at `due_at`.
CREATE TABLE driftway.tasks (
    run_id uuid NOT NULL,
    worker uuid,
    due_at timestamptz,
    deadline timestamptz,
    generation integer NOT NULL,
    step integer NOT NULL,
    attempt integer NOT NULL DEFAULT 1,
    crashes integer NOT NULL DEFAULT 0,    -- Workers that died holding it. Not failed attempts.
    cancelled boolean NOT NULL DEFAULT false,
    key text COLLATE "C" PRIMARY KEY,      -- Starts with run_id, so a run's tasks are one range.
    queue text COLLATE "C" NOT NULL,
    marker text COLLATE "C" NOT NULL,
    name text COLLATE "C" NOT NULL,
    call text NOT NULL,
    failure text,
    progress text
) WITH (autovacuum_vacuum_scale_factor = 0, autovacuum_vacuum_threshold = 10000,
        autovacuum_vacuum_cost_delay = 0, vacuum_truncate = off);

CREATE INDEX tasks_waiting ON driftway.tasks (queue, marker, name, due_at) WHERE worker IS NULL;
CREATE INDEX tasks_leased ON driftway.tasks (worker) WHERE worker IS NOT NULL;
CREATE INDEX tasks_deadline ON driftway.tasks (deadline)
    WHERE deadline IS NOT NULL AND worker IS NULL;

CREATE TABLE driftway.definitions (
    type text COLLATE "C" NOT NULL,
    fingerprint text NOT NULL,
    queue text,
    change_points text NOT NULL,
    first_loaded_at timestamptz NOT NULL DEFAULT now(),
    loaded_at timestamptz NOT NULL DEFAULT now(),
    PRIMARY KEY (type, fingerprint)
);

-- One row per incarnation of a worker. It is the lease on all of that worker's tasks.
CREATE TABLE driftway.workers (
    id uuid PRIMARY KEY,
    started_at timestamptz NOT NULL DEFAULT now(),
    expires_at timestamptz NOT NULL,
    draining boolean NOT NULL DEFAULT false,
    name text NOT NULL,
    code text NOT NULL,                    -- A digest of its source.
    marker text NOT NULL,
    markers text[] NOT NULL,               -- All that it serves: '' and its own, or '*'.
    queues text[] NOT NULL,
    workflows text[] NOT NULL,
    fingerprints text[] NOT NULL,          -- One for each of `workflows`.
    activities text[] NOT NULL
) WITH (fillfactor = 50);

-- One row, which only the test kit changes.
CREATE TABLE driftway.clock (skew interval NOT NULL);
INSERT INTO driftway.clock VALUES ('0');

-- What a routine tells its caller. driftway.store.notices lists the kinds.
CREATE TYPE driftway.notice AS (kind text, run text, item text, target text, marker text);
