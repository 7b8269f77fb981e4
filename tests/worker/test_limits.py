"""Runs that grow too long or too wide, and backlogs that would fill a worker's memory."""

import asyncio
import gc
from contextlib import AsyncExitStack

import pytest

from driftway.client import RunBlockedError, RunFailedError
from driftway.model.limits import MIB
from driftway.replay.commands import steps
from driftway.store.writes import turns as store
from driftway.worker.workflows import cache, commit_plan, processor, run_table
from driftway.workflow import Saga, Workflow, activity, signal
from tests.space import until
from tests.worker import flows


class Endless(Workflow):
    @signal
    def nudge(self) -> None: ...

    async def handle(self) -> None:
        async with Saga() as saga:
            saga.undo(flows.note, "undone")
            while True:
                await flows.add_one(0)


@pytest.mark.parametrize("unread", [0, 12])
async def test_a_history_that_keeps_growing_warns_then_blocks_and_can_be_cancelled(
    space, client, cache, monkeypatch, caplog, unread
):
    monkeypatch.setattr(commit_plan, "HISTORY_EVENTS", 50)
    monkeypatch.setattr(processor, "HISTORY_WARNING", 20)
    monkeypatch.setattr(processor, "INBOX_PAGE", 5)
    async with space.worker(Endless, flows.add_one, flows.note, cache=cache):
        run = await client.start(Endless)
        with pytest.raises(RunBlockedError, match=r"test_limits.py:\d+: .* limit of 50 events"):
            await run.result(timeout=30)
        assert caplog.text.count("history is long") == 2
        assert len(await run.history()) == 50
        for _ in range(unread):
            await run.signal("nudge")
        await run.cancel()
        with pytest.raises(RunFailedError, match="cancelled"):
            await run.result(timeout=30)
    assert flows.WORLDS[run.id].done == ["undone"]


async def test_too_many_open_steps_block_the_run_before_any_starts(space, client, monkeypatch):
    monkeypatch.setattr(steps, "PENDING_STEPS", 10)
    async with space.worker(flows):
        assert await (await client.start(flows.Fan, 10)).result() == 55
        for wide in (flows.Fan, flows.Parent):
            run = await client.start(wide, 11)
            with pytest.raises(RunBlockedError, match=r"flows.py:\d+: .* Start them in batches"):
                await run.result(timeout=30)
            assert await run.history() == []


@activity
async def weigh(text: str) -> int:
    world = flows.WORLDS["all"]
    world.done.append(1)
    await world.gate.wait()
    return len(text)


class Heavy(Workflow):
    async def handle(self, text: str) -> int:
        return await weigh(text)


async def test_a_backlog_of_large_payloads_is_taken_a_little_at_a_time(space, client, monkeypatch):
    size, replies, load = MIB // 2, [], store.load

    async def measured(*args):
        rows = await load(*args)
        replies.append(sum(len(row.start or "") for row in rows))
        return rows

    monkeypatch.setattr(store, "load", measured)
    runs = await asyncio.gather(*(client.start(Heavy, "x" * size) for _ in range(20)))
    async with space.worker(Heavy, weigh, memory=16 * size):
        await until(lambda: space.sql("SELECT 1 FROM driftway.tasks HAVING count(*) = 20"))
        assert await space.sql("SELECT count(worker) FROM driftway.tasks") == [(4,)]
        flows.WORLDS["all"].gate.set()
        assert [await run.result(timeout=30) for run in runs] == [size] * 20
    assert max(replies) < 2 * size


async def test_long_histories_are_replayed_a_few_at_a_time(space, client, monkeypatch):
    async with space.worker(flows):
        runs = [await client.start(flows.Inbox) for _ in range(12)]
        for n in range(3):
            await asyncio.gather(*(run.update("add", n) for run in runs))
    for run in runs:
        await run.signal("close")
    begun, most, catch_up = set(), 0, cache.CachedRun.catch_up

    def counted(cached, row, *deadline):
        nonlocal most
        if cached.seq:
            begun.add(row.id)
        most = max(most, len(begun))
        if complete := catch_up(cached, row, *deadline):
            begun.discard(row.id)
        return complete

    monkeypatch.setattr(cache.CachedRun, "catch_up", counted)
    monkeypatch.setattr(store, "HISTORY_PAGE_BYTES", 12)
    monkeypatch.setattr(run_table, "MAX_LONG_REPLAYS", 2)
    async with space.worker(flows):
        assert [await run.result(timeout=30) for run in runs] == [[1, 2, 3]] * 12
    assert most == 2


@activity
async def inflate(size: int) -> str:
    flows.WORLDS["all"].done.append(1)
    return "x" * size


class Inflating(Workflow):
    async def handle(self, size: int) -> int:
        texts = await asyncio.gather(*(inflate.options(queue="far")(size) for _ in range(8)))
        return sum(map(len, texts))


async def test_results_that_cannot_be_committed_stop_further_claims(space, client):
    size, database = MIB // 2, space.database()
    async with space.worker(Inflating, queues=["default"]):
        run = await client.start(Inflating, size)
        await until(run.history)
        async with AsyncExitStack() as later:
            async with database.transaction() as holder:
                await holder.fetch("SELECT FROM driftway.runs FOR UPDATE")
                await later.enter_async_context(
                    space.worker(inflate, queues=["far"], activity_slots=1, memory=16 * size)
                )
                await until(lambda: len(flows.WORLDS["all"].done) >= 2)
                await asyncio.sleep(0.1)
                assert len(flows.WORLDS["all"].done) == 2
            assert await run.result(timeout=30) == 8 * size
    await database.close()


@pytest.mark.long
async def test_discarded_executions_do_not_keep_their_payloads(space, client, monkeypatch):
    size = MIB // 8
    monkeypatch.setattr(cache, "MAX_GARBAGE_BYTES", 3 * size)
    gc.collect()
    gc.disable()
    try:
        async with space.worker(Heavy, weigh, cache=0, drain=0):
            await asyncio.gather(*(client.start(Heavy, "x" * size) for _ in range(12)))
            await until(lambda: len(flows.WORLDS["all"].done) == 12)
            assert sum(type(item) is steps.Step for item in gc.get_objects()) <= 2
    finally:
        gc.enable()
