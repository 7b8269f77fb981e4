import asyncio
import itertools

import pytest

from driftway.model.errors import SchemaError, UnavailableError
from driftway.store import schema
from tests.space import until
from tests.worker import flows


async def test_many_workers_can_start_at_once_on_an_empty_database(space):
    databases = [space.database() for _ in range(8)]
    applied = await asyncio.gather(*map(schema.migrate, databases))
    await asyncio.gather(*(database.close() for database in databases))
    assert sorted(map(len, applied)) == [0] * 7 + [schema.VERSION + 1]


async def test_a_missing_schema_names_the_cure(space):
    async with space.client() as client:
        with pytest.raises(SchemaError, match="dw db:migrate"):
            await client.start("Chain", 1)
    with pytest.raises(SchemaError, match="no tables yet"):
        await space.worker(flows, migrate=False).run()


async def test_a_newer_schema_is_used_if_it_allows_this_release_and_refused_if_not(space, client):
    await space.sql("INSERT INTO driftway.migrations VALUES (900, 1)")
    async with space.worker(flows):
        assert await (await client.start(flows.Chain, 1)).result() == 1
    await space.sql("INSERT INTO driftway.migrations VALUES (901, 901)")
    with pytest.raises(SchemaError, match="Upgrade Driftway"):
        await space.worker(flows).run()


OBJECTS = """
SELECT oid, relname::text FROM pg_class WHERE relnamespace = $1::text::regnamespace
UNION ALL
SELECT oid, pg_get_functiondef(oid) FROM pg_proc WHERE pronamespace = $1::text::regnamespace
"""
FUNCTION = "FUNCTION {}() RETURNS void LANGUAGE plpgsql AS 'BEGIN END'"


@pytest.mark.parametrize(
    "theirs",
    [
        "TABLE {}.tasks (title text)",
        "TABLE {}.migrations (id integer, name text)",
        "TYPE {}.notice AS ENUM ('a')",
        FUNCTION.format("{}.start_runs"),
        FUNCTION.format("{}.demand"),
    ],
)
async def test_a_schema_with_a_name_that_migrating_needs_is_left_alone(space, theirs):
    await space.sql(f"CREATE SCHEMA {space.namespace}")
    await space.sql("CREATE " + theirs.format(space.namespace))
    before = await space.sql(OBJECTS, space.namespace)
    with pytest.raises(SchemaError, match="another DW_NAMESPACE"):
        await space.migrate()
    assert await space.sql(OBJECTS, space.namespace) == before


async def test_migrating_a_shared_schema_changes_nothing_of_the_application(space):
    await space.sql(f"CREATE SCHEMA {space.namespace}")
    await space.sql("CREATE " + FUNCTION.format(f"{space.namespace}.checkout"))
    [theirs] = await space.sql(OBJECTS, space.namespace)
    await space.migrate()
    assert theirs in await space.sql(OBJECTS, space.namespace)


async def test_a_new_namespace_refuses_code_whose_routines_it_never_had(space, client):
    assert await space.sql("SELECT max(oldest_reader) FROM driftway.migrations") == [(10,)]


@pytest.fixture
async def migrate_with_index(space, store, tmp_path):
    """Migrate as a later release would, whose three migrations build an index in the middle."""
    later = {
        "1_before": "ALTER TABLE driftway.retention ADD before integer",
        "2_index": "-- Why.\nCREATE INDEX CONCURRENTLY runs_type ON driftway.runs (type);\n",
        "3_after": "COMMENT ON INDEX driftway.runs_type IS 'built'",
    }
    for name, text in later.items():
        (tmp_path / f"{name}.sql").write_text(text)
    migrations = [*schema.MIGRATIONS, *(tmp_path / f"{name}.sql" for name in later)]

    async def migrate():
        database = space.database()
        try:
            return await schema.migrate(database, migrations)
        finally:
            await database.close()

    return migrate


BUILDING = """
SELECT pid FROM pg_stat_progress_create_index
WHERE relid = 'driftway.runs'::regclass AND phase = 'waiting for writers before build'
"""
VALID = "SELECT indisvalid FROM pg_index WHERE indexrelid = 'driftway.runs_type'::regclass"
WRITE = "UPDATE driftway.runs SET crashes = 0"


async def test_an_index_is_built_once_while_writes_go_on(space, store, migrate_with_index):
    async with store.database.transaction() as transaction:
        await transaction.fetch(WRITE)  # The build cannot finish before this transaction does.
        migrating = asyncio.gather(*(migrate_with_index() for _ in range(4)))
        await until(lambda: space.sql(BUILDING))
        await store.start(5)
        assert await space.sql(VALID) == [(False,)]
    assert sorted(itertools.chain(*await migrating)) == ["1_before", "2_index", "3_after"]
    assert await space.sql(VALID) == [(True,)]
    assert await space.sql("SELECT count(*) FROM driftway.runs") == [(5,)]


async def test_an_invalid_index_that_a_crash_left_is_built_again(space, store, migrate_with_index):
    async with store.database.transaction() as transaction:
        await transaction.fetch(WRITE)
        migrating = asyncio.create_task(migrate_with_index())
        [(builder,)] = await until(lambda: space.sql(BUILDING))
        await space.sql("SELECT pg_terminate_backend($1)", builder)
        with pytest.raises(UnavailableError):
            await migrating
    assert await space.sql(VALID) == [(False,)]
    assert await migrate_with_index() == ["2_index", "3_after"]
    assert await space.sql(VALID) == [(True,)]

    # The process may also die after the build, before it has recorded the migration.
    await space.sql("DELETE FROM driftway.migrations WHERE version > $1", schema.VERSION + 1)
    assert await migrate_with_index() == ["2_index", "3_after"]


async def test_every_table_has_a_primary_key_as_logical_replication_needs(space, store):
    tables = """
    SELECT relname, EXISTS (SELECT FROM pg_index WHERE indrelid = c.oid AND indisprimary)
    FROM pg_class c WHERE relnamespace = $1::text::regnamespace AND relkind IN ('r', 'p')
    """
    has_key = dict(await space.sql(tables, space.namespace))
    assert has_key["runs"]
    assert [table for table in has_key if not has_key[table]] == []
