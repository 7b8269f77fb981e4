"""Postgres loses its latest commits under a running worker, as after a failover or a restore."""

import asyncio

import pytest

from driftway.workflow import Workflow, activity, current_activity, query, signal, wait_condition
from tests.space import until
from tests.worker.flows import WORLDS, world

TABLES = ("runs", "history", "inbox", "receipts", "tasks")


@activity
async def pack(item: str) -> str:
    world().done.append((item, current_activity().idempotency_key))
    if item == "slow":
        await asyncio.shield(world().gate.wait())
    return item


class Basket(Workflow):
    def __init__(self) -> None:
        self.waiting: list[str] = []
        self.packed: list[str] = []

    @signal
    def add(self, item: str) -> None:
        self.waiting.append(item)

    @query
    def contents(self) -> list[str]:
        return self.packed

    async def handle(self) -> list[str]:
        while True:
            await wait_condition(lambda: bool(self.waiting))
            if (item := self.waiting.pop(0)) == "end":
                return self.packed
            self.packed.append(await pack(item))


async def back_up(space):
    """Copy the runs' tables, and return a function that puts the copies back."""

    async def for_each_table(statement):
        statements = "".join(statement.format(table) for table in TABLES)
        await space.sql(f"DO $$ BEGIN {statements} END $$")

    await for_each_table("CREATE TABLE driftway.old_{0} AS TABLE driftway.{0};")
    return lambda: for_each_table(
        "DELETE FROM driftway.{0}; INSERT INTO driftway.{0} TABLE driftway.old_{0};"
    )


async def add(space, run, item):
    """Send an item, and wait until its activity's result is in history."""
    await run.signal("add", item)
    packed = "SELECT FROM driftway.history WHERE strpos(events, $1) > 0"
    await until(lambda: space.sql(packed, f'"result":"{item}"'))


@pytest.mark.parametrize("others", [[], ["b"], ["b", "c"]], ids=["behind", "level", "ahead"])
async def test_cached_runs_and_queries_forget_lost_turns(space, client, others):
    async with space.worker(Basket, pack):
        run = await client.start(Basket, id="basket")
        await add(space, run, "a")
        restore = await back_up(space)
        for item in others:
            await add(space, run, item)
        # The other timeline is written first and set aside, so that the caches never see it.
        await space.sql("CREATE TABLE driftway.other AS TABLE driftway.history")
        await space.sql("CREATE TABLE driftway.other_run AS TABLE driftway.runs")
        await restore()
        await add(space, run, "lost")
        assert await run.query("contents") == ["a", "lost"]
        await space.sql("""DO $$ BEGIN
            DELETE FROM driftway.history; INSERT INTO driftway.history TABLE driftway.other;
            DELETE FROM driftway.runs; INSERT INTO driftway.runs TABLE driftway.other_run;
        END $$""")

        assert await run.query("contents") == ["a", *others]
        await run.signal("add", "end")
        assert await run.result() == ["a", *others]


async def test_a_new_call_gets_neither_the_key_nor_the_result_of_a_lost_one(space, client):
    calls = WORLDS["basket"].done
    async with space.worker(Basket, pack):
        run = await client.start(Basket, id="basket")
        await add(space, run, "a")
        restore = await back_up(space)
        await run.signal("add", "slow")
        await until(lambda: len(calls) == 2)
        await restore()
        WORLDS["basket"].gate.set()
        await add(space, run, "b")
        await run.signal("add", "end")
        assert await run.result() == ["a", "b"]
    assert len({key for _, key in calls}) == len(calls) == 3


async def test_a_client_forgets_a_result_that_was_pushed_before_it_was_lost(space, client):
    async with space.worker(Basket, pack):
        run = await client.start(Basket)
        await add(space, run, "kept")
        restore = await back_up(space)
        await add(space, run, "lost")
        await run.signal("add", "end")
        await until(lambda: space.sql("SELECT FROM driftway.runs WHERE status = 'completed'"))
        await run.query("contents")  # Its answer follows the result on the client's channel.
        await restore()
        await asyncio.sleep(1.1)  # No real failover is quicker.
        await run.signal("add", "end")
        assert await run.result() == ["kept"]


async def test_keys_are_plain_while_a_worker_of_an_earlier_release_runs(space, client):
    async with space.worker(Basket, pack):
        await space.sql("UPDATE driftway.workers SET plain_keys = DEFAULT")
        run = await client.start(Basket, id="basket")
        await add(space, run, "a")
    [(_, key)] = WORLDS["basket"].done
    assert await space.sql("SELECT id || ':1' FROM driftway.runs") == [(key,)]
