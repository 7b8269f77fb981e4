-- Which marker a queue's new runs get, where an operator has said.
CREATE TABLE driftway.rollouts (
    queue text COLLATE "C" PRIMARY KEY,
    current text COLLATE "C",
    ramp text COLLATE "C",
    percent float8 NOT NULL,               -- Of new runs, those that get `ramp`.
    earlier text[] NOT NULL,               -- What `current` was before, the latest last; '' for none.
    changed_at timestamptz NOT NULL
);

CREATE TABLE driftway.rollout_log (
    id bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    at timestamptz NOT NULL DEFAULT now(),
    operator text NOT NULL,
    action text NOT NULL,
    queue text,
    marker text,
    detail text NOT NULL
);

-- Markers that no new run may get.
CREATE TABLE driftway.retired (marker text COLLATE "C" PRIMARY KEY);
