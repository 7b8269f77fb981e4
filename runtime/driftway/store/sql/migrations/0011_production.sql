-- Routines lock these two first. Taking them in another order could deadlock with every busy worker.
LOCK TABLE driftway.workers, driftway.runs;

-- Every table needs a primary key: once a table is published for logical replication, Postgres
-- refuses to update or delete its rows without one. The first three tables have a single row.
ALTER TABLE driftway.clock ADD one boolean PRIMARY KEY DEFAULT true CHECK (one);
ALTER TABLE driftway.retention ADD one boolean PRIMARY KEY DEFAULT true CHECK (one);
ALTER TABLE driftway.secret ADD one boolean PRIMARY KEY DEFAULT true CHECK (one);
-- This table holds only the claims of the current rate period, so rewriting it is quick.
ALTER TABLE driftway.admissions
    ADD id bigint GENERATED ALWAYS AS IDENTITY,
    ADD PRIMARY KEY (queue, at, id);
DROP INDEX driftway.admissions_at;

-- A promoted replica or a restored backup hands out turn and inbox numbers again, so each turn and
-- each inbox entry also gets a random id. Setting the defaults separately leaves old rows NULL, and
-- the tables are not rewritten.
ALTER TABLE driftway.history
    ADD turn_id bigint,
    ADD sticky boolean;                    -- Its worker should get the run's next wake-up.
ALTER TABLE driftway.history ALTER turn_id SET DEFAULT (random() * 9e18)::bigint;
ALTER TABLE driftway.inbox ADD entry_id bigint;
ALTER TABLE driftway.inbox ALTER entry_id SET DEFAULT (random() * 9e18)::bigint;
-- True for workers of schema 10 and earlier, which find a task by its run id and step alone.
ALTER TABLE driftway.workers ADD plain_keys boolean NOT NULL DEFAULT true;
CREATE INDEX workers_plain_keys ON driftway.workers (id) WHERE plain_keys;

-- A chain's receipts are pruned with the run during which they were accepted. Existing rows get the
-- time of this migration, which needs no rewrite.
ALTER TABLE driftway.receipts ADD accepted_at timestamptz NOT NULL DEFAULT now();

-- Poison candidates are isolated in groups.
ALTER TABLE driftway.workers
    ADD isolated text[],                             -- The candidates that it has in isolation.
    ADD hung text[];                                 -- The name of each of its hung activities.
ALTER TABLE driftway.runs ADD crash_group integer;   -- The size of the last group that crashed with it.
ALTER TABLE driftway.tasks ADD crash_group integer;

-- A lease that has ended and may still need attention. The row is kept for a day.
CREATE TABLE driftway.ended_leases (
    worker uuid PRIMARY KEY,
    ended_at timestamptz NOT NULL DEFAULT now(),
    code text NOT NULL,
    has_tasks boolean NOT NULL DEFAULT false,  -- Some of its tasks were locked, and are not released.
    blamed text[] NOT NULL DEFAULT '{}',       -- The tasks whose `crashes` it raised.
    isolated text[] NOT NULL DEFAULT '{}'      -- The runs or tasks that it had in isolation.
);
CREATE INDEX ended_leases_with_tasks ON driftway.ended_leases (worker) WHERE has_tasks;

-- Set for an update whose handler was still running at the end of the turn that accepted it.
ALTER TABLE driftway.receipts ADD handler_started boolean;

-- The queue that an activity declares, for a plain task that is started by name.
ALTER TABLE driftway.contracts ADD queue text;

-- What a run could not deliver to its parent or to a child, because a transaction held that row.
CREATE TABLE driftway.deferred_deliveries (
    run_id uuid NOT NULL,                  -- The run that it is for.
    id bigint GENERATED ALWAYS AS IDENTITY,
    generation integer,                    -- As in `inbox`.
    kind text NOT NULL,                    -- 'outcome', 'cancel' or 'terminate'.
    body text NOT NULL,
    PRIMARY KEY (run_id, id)
);

-- Set on a child or a task that another service runs. It has that service's compatibility marker.
ALTER TABLE driftway.runs ADD other_service boolean;
ALTER TABLE driftway.tasks ADD other_service boolean;

-- The compatibility markers of the workers that each queue has had. It outlives those workers.
CREATE TABLE driftway.queue_markers (
    queue text COLLATE "C" NOT NULL,
    marker text COLLATE "C" NOT NULL,
    joined_at timestamptz NOT NULL DEFAULT now(),
    PRIMARY KEY (queue, marker)
);
INSERT INTO driftway.queue_markers
SELECT queue, marker, max(started_at) FROM driftway.workers, unnest(queues) queue GROUP BY 1, 2;

-- The texts of a large commit, in pieces. The transaction that inserts them also deletes them.
CREATE UNLOGGED TABLE driftway.staged_texts (
    xact xid8 NOT NULL DEFAULT pg_current_xact_id(),
    name text COLLATE "C" NOT NULL,
    n integer NOT NULL,
    piece text NOT NULL,
    PRIMARY KEY (xact, name, n)
);
ALTER TABLE driftway.staged_texts ALTER piece SET STORAGE EXTERNAL;

-- One row for each chain of runs that has emitted items, or whose stream has had a reader.
CREATE TABLE driftway.run_streams (
    run_id uuid PRIMARY KEY,
    last_cursor bigint NOT NULL DEFAULT 0,
    bytes bigint NOT NULL DEFAULT 0,       -- The size of the items of `generation`.
    generation integer NOT NULL DEFAULT 0,
    readers text[]                         -- Clients to notify of new items.
) WITH (fillfactor = 50);

-- Items with one source, whose cursors are the `count` numbers up to `last_cursor`.
CREATE TABLE driftway.stream_batches (
    run_id uuid NOT NULL,
    last_cursor bigint NOT NULL,
    generation integer NOT NULL,
    count integer NOT NULL,
    step integer,                          -- These three are NULL for a workflow's items.
    attempt integer,
    activity text,
    items text NOT NULL,                   -- A JSON array, through the payload codec.
    PRIMARY KEY (run_id, last_cursor)
);
ALTER TABLE driftway.stream_batches ALTER items SET STORAGE EXTERNAL;  -- pglz would slow each append.

-- The latest batch that a task's code has emitted, and the attempt that its items carry.
ALTER TABLE driftway.tasks ADD stream_writer bigint, ADD stream_batch integer, ADD stream_attempt integer;

-- Large values. See model/blobs/format.py.
CREATE TABLE driftway.blobs (
    id uuid PRIMARY KEY,                   -- The hash of its bytes.
    uploaded_at timestamptz,               -- NULL once a run that used the last upload is pruned.
    check_at timestamptz NOT NULL,         -- When to look whether anything still refers to it.
    base uuid,                             -- The blob that it is a delta to.
    object text,                           -- Its key in the object store,
    data bytea                             -- or else its bytes.
);
ALTER TABLE driftway.blobs ALTER data SET STORAGE EXTERNAL;  -- It is already compressed.
CREATE INDEX blobs_base ON driftway.blobs (base) WHERE base IS NOT NULL;
CREATE INDEX blobs_check ON driftway.blobs (check_at);

CREATE TABLE driftway.blob_references (
    holder uuid NOT NULL,                  -- A chain of runs, a schedule or another blob.
    blob uuid NOT NULL,
    held_at timestamptz NOT NULL,
    generation integer,                    -- The last run of the chain to need it. NULL for a blob.
    PRIMARY KEY (holder, blob)
);
CREATE INDEX blob_references_blob ON driftway.blob_references (blob);

-- Objects that no blob names: they are being uploaded, or their blob has been deleted.
CREATE TABLE driftway.unused_objects (
    key text COLLATE "C" PRIMARY KEY,
    delete_at timestamptz NOT NULL,
    claimed boolean NOT NULL DEFAULT false
);
CREATE INDEX unused_objects_due ON driftway.unused_objects (delete_at);

-- Priority and fairness. Constant defaults do not rewrite a table.
ALTER TABLE driftway.runs
    ADD priority smallint NOT NULL DEFAULT 0,
    ADD limit_key text COLLATE "C" NOT NULL DEFAULT '',
    ADD admitted boolean NOT NULL DEFAULT false;      -- It has a limit key, and may begin.
ALTER TABLE driftway.tasks
    ADD priority smallint NOT NULL DEFAULT 0,
    -- These two order the tasks that have no limit key of their own.
    ADD is_new boolean NOT NULL DEFAULT false,        -- Its run's first turn scheduled it.
    ADD run_key text COLLATE "C" NOT NULL DEFAULT ''; -- Its run's limit key.
ALTER TABLE driftway.schedules
    ADD priority smallint NOT NULL DEFAULT 0,
    ADD limit_key text COLLATE "C";
ALTER TABLE driftway.limits
    ADD open_runs integer,                            -- For each limit key.
    ADD served integer NOT NULL DEFAULT 0;            -- How much of its turn `next_key` has had.
CREATE TABLE driftway.key_limits (
    queue text COLLATE "C" NOT NULL,
    limit_key text COLLATE "C" NOT NULL,
    concurrency integer,
    rate integer,
    period interval,
    open_runs integer,
    weight integer NOT NULL DEFAULT 1,
    PRIMARY KEY (queue, limit_key)
);
CREATE TABLE driftway.key_admissions (
    queue text COLLATE "C" NOT NULL,
    limit_key text COLLATE "C" NOT NULL,
    expires_at timestamptz NOT NULL,                  -- When these attempts stop counting.
    count integer NOT NULL,
    PRIMARY KEY (queue, limit_key, expires_at)
) WITH (autovacuum_vacuum_scale_factor = 0, autovacuum_vacuum_threshold = 1000,
        autovacuum_vacuum_cost_delay = 0, vacuum_truncate = off);
-- What a sweep asks of one backlog. See routines/order.sql. `code` is the worker's source digest.
CREATE TYPE driftway.sweep_scope AS (
    kind text, queue text, marker text, name text, priority integer, due_from timestamptz,
    due_by timestamptz, code text
);

-- The one store that holds the namespace's objects. See store/objects/namespace.py.
CREATE TABLE driftway.object_store (
    id text PRIMARY KEY,
    address text NOT NULL                  -- Only for error messages.
);
INSERT INTO driftway.object_store VALUES ('none', '');

-- A role that was granted the existing tables needs the new ones too.
DO $$
DECLARE
    _grant record;
BEGIN
    FOR _grant IN
        SELECT t.added, a.* FROM (VALUES
            ('driftway.blobs', 'driftway.runs'), ('driftway.blob_references', 'driftway.runs'),
            ('driftway.key_limits', 'driftway.limits'), ('driftway.key_admissions', 'driftway.admissions'),
            ('driftway.unused_objects', 'driftway.runs'), ('driftway.object_store', 'driftway.runs'),
            ('driftway.ended_leases', 'driftway.workers'), ('driftway.queue_markers', 'driftway.workers'),
            ('driftway.run_streams', 'driftway.runs'), ('driftway.stream_batches', 'driftway.history'),
            ('driftway.deferred_deliveries', 'driftway.inbox'), ('driftway.staged_texts', 'driftway.inbox')
        ) t (added, model), pg_class c, aclexplode(c.relacl) a WHERE c.oid = t.model::regclass
    LOOP
        EXECUTE format('GRANT %s ON %s TO %s', _grant.privilege_type, _grant.added,
                       CASE WHEN _grant.grantee = 0 THEN 'PUBLIC' ELSE _grant.grantee::regrole::text END);
    END LOOP;
END $$;

-- Who did what to a run. `request_id` lets a repeated request be recognised.
CREATE TABLE driftway.action_log (
    run_id uuid NOT NULL,
    at timestamptz NOT NULL,
    generation integer NOT NULL,
    request_id text COLLATE "C" NOT NULL,
    operator text NOT NULL,
    action text NOT NULL,
    summary text NOT NULL,
    note text NOT NULL,                    -- The reason and any values given. A codec encodes it.
    PRIMARY KEY (request_id, action, run_id)
);
CREATE INDEX action_log_run ON driftway.action_log (run_id, at);

-- Signals that an operator took out of a run's inbox, until they are restored or discarded.
CREATE TABLE driftway.set_aside_messages (
    run_id uuid NOT NULL,
    message_id text COLLATE "C" NOT NULL,
    at timestamptz NOT NULL,
    body text NOT NULL,
    PRIMARY KEY (run_id, message_id)
);

DO $$
DECLARE
    _grant record;
BEGIN
    FOR _grant IN SELECT a.* FROM pg_class c, aclexplode(c.relacl) a
                  WHERE c.oid = 'driftway.inbox'::regclass LOOP
        EXECUTE format('GRANT %s ON driftway.action_log, driftway.set_aside_messages TO %s',
                       _grant.privilege_type,
                       CASE WHEN _grant.grantee = 0 THEN 'PUBLIC' ELSE _grant.grantee::regrole::text END);
    END LOOP;
END $$;
