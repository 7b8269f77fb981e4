"""A row that an application's transaction holds delays only its own run."""

import asyncio
from contextlib import asynccontextmanager

import asyncpg
import pytest

from driftway.client import RunFailedError
from driftway.client.client import connector_of
from driftway.model.ids import tick_id
from driftway.store.writes import schedules
from driftway.worker.scheduler import Scheduler
from driftway.workflow import Workflow, child, signal, wait_condition
from tests.space import until


class Waiter(Workflow):
    released = False

    @signal
    def release(self) -> None:
        self.released = True

    @signal
    def poke(self) -> None: ...

    async def handle(self) -> str:
        await wait_condition(lambda: self.released)
        return "released"


class Awaiter(Waiter):
    async def handle(self) -> str:
        return await child(Waiter, id="child")


class Leaver(Waiter):
    async def handle(self, policy: str, id: str = "child") -> str:
        if id == "child":
            child(Leaver, policy, "grandchild", id=id, on_parent_close=policy)
        else:
            child(Waiter, id=id, on_parent_close=policy)
        return await super().handle()


@asynccontextmanager
async def transaction(client):
    connection = await asyncpg.connect(client.settings.database_url)
    try:
        async with connection.transaction():
            yield connection
    finally:
        await connection.close()


async def begun(space, id):
    await until(
        lambda: space.sql("SELECT FROM driftway.runs WHERE workflow_id = $1 AND seq > 0", id)
    )


async def closed_as(run):
    with pytest.raises(RunFailedError) as raised:
        await run.result()
    return raised.value.status


async def test_a_child_closes_while_its_parent_is_held(space, client):
    async with space.worker(Waiter, Awaiter):
        parent, kid = await client.start(Awaiter), client.run("child")
        await begun(space, "child")
        async with transaction(client) as connection:
            await parent.signal("poke", connection=connection)
            await kid.signal("release")
            assert await kid.result(timeout=30) == "released"
            assert await space.sql("SELECT sum(total) FROM driftway.demand()") == [(1,)]
        assert await parent.result() == "released"
    assert await space.sql("SELECT FROM driftway.deferred_deliveries") == []


@pytest.mark.parametrize(
    ("policy", "status"), [("cancel", "cancelled"), ("terminate", "terminated")]
)
async def test_a_parent_closes_while_its_child_is_held(space, client, policy, status):
    async with space.worker(Waiter, Leaver):
        parent, kid = await client.start(Leaver, policy), client.run("child")
        await begun(space, "grandchild")
        async with transaction(client) as connection:
            await kid.signal("poke", connection=connection)
            await parent.signal("release")
            assert await parent.result(timeout=30) == "released"
        assert [await closed_as(run) for run in (kid, client.run("grandchild"))] == [status] * 2


async def test_a_child_can_be_terminated_while_its_parent_is_held(space, client):
    async with space.worker(Waiter, Awaiter):
        parent, kid = await client.start(Awaiter), client.run("child")
        await begun(space, "child")
        async with transaction(client) as connection:
            await parent.signal("poke", connection=connection)
            await kid.terminate()
            assert await closed_as(kid) == "terminated"
        assert await closed_as(parent) == "failed"


async def test_an_uncommitted_start_with_a_ticks_id_delays_no_other_schedule(space, client):
    await space.migrate()
    for name in ("a", "b", "c"):
        await client.schedules.create(name, Waiter, every=3600)
    await space.sql("UPDATE driftway.clock SET skew = '1 hour'")
    database = await connector_of(client).database()
    [held] = [row for row in await schedules.due(database, []) if row.name == "b"]
    async with transaction(client) as connection:
        await client.start(Waiter, id=tick_id("b", held.due_at), connection=connection)
        assert (await asyncio.wait_for(Scheduler(database).fire_due(), 30)).count == 2
    [skipped] = (await Scheduler(database).fire_due()).skipped
    assert (skipped.schedule, skipped.cause) == ("b", "another open run had its id")
