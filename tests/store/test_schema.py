import asyncio

import pytest

from driftway.model.errors import SchemaError
from driftway.store import schema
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


async def test_a_schema_that_something_else_uses_is_left_alone(space):
    await space.sql(f"CREATE SCHEMA {space.namespace}")
    await space.sql("CREATE TABLE driftway.tasks (title text)")
    with pytest.raises(SchemaError, match="another DW_NAMESPACE"):
        await space.migrate()
    tables = "SELECT tablename FROM pg_tables WHERE schemaname = $1"
    assert await space.sql(tables, space.namespace) == [("tasks",)]
