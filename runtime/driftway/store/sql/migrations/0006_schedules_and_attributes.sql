CREATE TABLE driftway.schedules (
    id uuid PRIMARY KEY,
    created_at timestamptz NOT NULL,
    due_at timestamptz,                    -- The next tick, and the fence. NULL while it is paused.
    last_skip_at timestamptz,
    every float8,                          -- Either this, or `cron` and `time_zone`.
    timeout float8,
    started bigint NOT NULL DEFAULT 0,
    name text COLLATE "C" NOT NULL UNIQUE,
    type text COLLATE "C" NOT NULL,
    queue text COLLATE "C",
    cron text,
    time_zone text,
    overlap text NOT NULL,
    missed text NOT NULL,
    runs uuid[] NOT NULL DEFAULT '{}',     -- Those that may be open, unless overlaps are allowed.
    last_run text,
    last_skip text,
    attributes text NOT NULL,
    start text NOT NULL                    -- Of each run. It may be sealed, so it is only copied.
);

CREATE INDEX schedules_due ON driftway.schedules (due_at) WHERE due_at IS NOT NULL;

-- Not a column of `runs`, whose every turn would then write to this index.
CREATE TABLE driftway.attributes (
    run_id uuid NOT NULL,
    key text COLLATE "C" NOT NULL,
    value jsonb NOT NULL,                  -- A string, a number or a boolean.
    PRIMARY KEY (run_id, key)
) WITH (vacuum_truncate = off);

CREATE INDEX attributes_value ON driftway.attributes (key, value, run_id);

DROP FUNCTION IF EXISTS driftway.start_runs;
