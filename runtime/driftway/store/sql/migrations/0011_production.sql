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
