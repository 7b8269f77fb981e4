-- Tables are altered in the order in which routines lock them.
-- The new columns are NULL in rows that code of schema 9 writes.
ALTER TABLE driftway.workers ADD has_codec boolean;

-- The hash of `block`, if that is known not to be a LimitError. A cancel retries any other block.
-- It is a hash and not a flag because code of schema 9 replaces `block` without updating this.
ALTER TABLE driftway.runs ADD non_limit_block bigint;

-- The run that received each `signal_with_start`. Ordinary receipts are looked up by run, but a
-- repeat of such a message must be recognised even after later runs have reused the workflow id.
CREATE TABLE driftway.start_receipts (
    -- The cascade also covers runs that workers of schema 9 prune.
    run_id uuid NOT NULL REFERENCES driftway.runs ON DELETE CASCADE,
    workflow_id text COLLATE "C" NOT NULL,
    message_id text COLLATE "C" NOT NULL,
    PRIMARY KEY (workflow_id, message_id)
) WITH (autovacuum_vacuum_scale_factor = 0.05, vacuum_truncate = off);

CREATE INDEX start_receipts_run ON driftway.start_receipts (run_id);

ALTER TABLE driftway.receipts ADD handler text;   -- Its kind and name, such as "signal approve".
ALTER TABLE driftway.inbox ADD is_cancel boolean;

-- One row for each installed set of routines. See store/routines.py.
CREATE TABLE driftway.routine_sets (
    hash text PRIMARY KEY,
    last_used_at timestamptz NOT NULL DEFAULT now()
);

-- One row: whether a process with no payload codec may write payloads.
CREATE TABLE driftway.plaintext (
    one boolean PRIMARY KEY DEFAULT true CHECK (one),
    policy text NOT NULL CHECK (policy IN ('auto', 'allow', 'refuse'))
);
INSERT INTO driftway.plaintext (policy) VALUES ('auto');

-- A role that was granted the tables one by one, to start runs in its own transactions, would
-- otherwise be refused from now on.
DO $$
DECLARE
    _grant record;
BEGIN
    FOR _grant IN SELECT a.* FROM pg_class c, aclexplode(c.relacl) a
                  WHERE c.oid = 'driftway.receipts'::regclass LOOP
        EXECUTE format('GRANT %s ON driftway.start_receipts, driftway.plaintext TO %s',
                       _grant.privilege_type,
                       CASE WHEN _grant.grantee = 0 THEN 'PUBLIC' ELSE _grant.grantee::regrole::text END);
    END LOOP;
END $$;

-- Each contract that workers have loaded. It is not a column of `definitions`, because a contract
-- can change while the fingerprint does not, and because activities have contracts too.
CREATE TABLE driftway.contracts (
    kind text NOT NULL CHECK (kind IN ('workflow', 'activity')),
    name text COLLATE "C" NOT NULL,
    fingerprint text NOT NULL,             -- Empty for an activity.
    marker text NOT NULL,
    digest text NOT NULL,
    contract text NOT NULL,
    first_loaded_at timestamptz NOT NULL,
    loaded_at timestamptz NOT NULL,
    PRIMARY KEY (kind, name, fingerprint, marker, digest)
);

-- Roles keep the access that they have to `definitions`.
DO $$
DECLARE
    _grant record;
BEGIN
    FOR _grant IN SELECT a.* FROM pg_class c, aclexplode(c.relacl) a
                  WHERE c.oid = 'driftway.definitions'::regclass LOOP
        EXECUTE format('GRANT %s ON driftway.contracts TO %s', _grant.privilege_type,
                       CASE WHEN _grant.grantee = 0 THEN 'PUBLIC' ELSE _grant.grantee::regrole::text END);
    END LOOP;
END $$;

-- `markers`: the current compatibility markers of the workers that have loaded the definition.
-- `lines`: a checksum of each line of its code, which shows whether it descends from another.
ALTER TABLE driftway.definitions ADD markers text[] NOT NULL DEFAULT '{}', ADD lines bigint[];
UPDATE driftway.definitions d SET markers = ARRAY(
    SELECT DISTINCT w.marker FROM driftway.workers w
    WHERE w.marker <> '' AND d.fingerprint = ANY (w.fingerprints));

-- A run that has had input which some build did not know. It has no foreign key, which would slow
-- every write to `runs`.
CREATE TABLE driftway.unknown_input (
    run_id uuid PRIMARY KEY,
    -- The run's last turn before the latest such input, and when a worker first met that input.
    seq integer NOT NULL,
    since timestamptz NOT NULL,
    -- How many of those inputs each build did not know, by its source digest.
    builds jsonb NOT NULL,
    -- When the run stops waiting for another build.
    retry_at timestamptz,
    -- Whether the run has ever set a signal aside.
    set_aside boolean NOT NULL
);
CREATE INDEX unknown_input_retry ON driftway.unknown_input (retry_at) WHERE retry_at IS NOT NULL;
