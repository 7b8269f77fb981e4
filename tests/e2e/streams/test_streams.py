"""Runs' streams, from `emit` to a reader."""

import asyncio
import zlib
from collections import defaultdict

import anyio
import pytest

from driftway.client import (
    DriftwayError,
    QueryFailedError,
    RunBlockedError,
    RunNotFoundError,
    SealedError,
    SyncClient,
    UsageError,
)
from driftway.model.limits import STREAM_BYTES, STREAM_ITEM_BYTES
from driftway.store.writes import retention, run_streams
from driftway.store.writes.run_streams import BatchRefused, TaskBatch
from driftway.testing import WorkflowEnvironment
from driftway.workflow import Workflow, emit, signal, wait_condition
from tests.cli.support import CONTROLS, HOSTILE
from tests.e2e.streams import emitters
from tests.e2e.streams.emitters import Call, Daily, Echo, Many, Swallows, Token
from tests.space import until


@pytest.fixture(autouse=True)
def _reset():
    emitters.GATES["gate"] = asyncio.Event()
    emitters.EMITTED.clear()
    emitters.FLOOD.clear()


async def read(run, *annotation, **options):
    with anyio.fail_after(60):
        return [item async for item in run.stream(*annotation, **options)]


async def values(run, **options):
    return [item.value for item in await read(run, **options)]


async def test_items_arrive_once_and_in_order_with_their_source(space, client, cache):
    async with space.worker(emitters, cache=cache):
        run = await client.start(Call, "flaky", [])
        items = await read(run)
    assert [(i.value, i.source, i.activity, i.step, i.attempt) for i in items] == [
        ("begin", "workflow", None, None, None),
        ("try 1", "activity", "flaky", 1, 1),
        ("try 2", "activity", "flaky", 1, 2),
        ("end", "workflow", None, None, None),
    ]
    assert "begin" not in (await run.export()).to_json().decode()
    with pytest.raises(UsageError, match="not a cursor"):
        await read(run, after="-1")
    with pytest.raises(RunNotFoundError):
        await read(client.run("missing"))


async def test_a_reader_that_keeps_reconnecting_misses_nothing_of_concurrent_writers(space, client):
    async with space.worker(emitters, activity_slots=2), space.worker(emitters):
        run, items, ended = await client.start(Many, 4, 300), [], False
        while not ended:
            ended = True
            async for item in run.stream(after=f" {items[-1].cursor}\n" if items else None):
                items.append(item)
                if len(items) % 97 == 0:
                    ended = False
                    break
    assert items == await read(run)
    assert [item.cursor for item in items] == sorted({item.cursor for item in items})
    by_step = defaultdict(list)
    for item in items:
        by_step[item.step].append(item.value)
    assert by_step == {step: list(range(300)) for step in range(1, 9)}


async def test_a_stream_follows_continue_as_new_and_reset_and_is_pruned_with_them(space, client):
    async def prune():
        database = space.database()
        await retention.prune(database, 0)
        await database.close()

    async with space.worker(emitters):
        run = await client.start(Echo)
        live = run.stream(Token)
        for text, generation in (("hi", 0), ("again", 0), ("more", 1)):
            await run.signal(Echo.say, text)
            item = await anext(live)
            assert (item.value, item.generation) == (Token(text), generation)
        with pytest.raises(QueryFailedError, match="may only read"):
            await run.query(Echo.peek)
        await prune()
        assert await values(run, follow=False) == [{"text": "more"}]
        await run.terminate()
        assert await anext(live, None) is None
        await run.reset(0)
        await run.signal(Echo.say, "bye")
        again = await read(run, Token, after=item.cursor)
    assert [(i.value.text, i.generation) for i in again] == [("more", 2), ("bye", 2)]
    await prune()
    for table in ("run_streams", "stream_batches"):
        assert await space.sql(f"SELECT * FROM driftway.{table}") == []
    with pytest.raises(RunNotFoundError, match="pruned"):
        await read(run)


async def test_a_cursor_from_an_earlier_run_with_the_id_skips_nothing(space, client):
    async with space.worker(emitters):
        first = await read(await client.start(Call, "count_async", [50], id="reused"))
        await client.start(Call, "count_async", [1], id="reused", reuse="always")
        assert await values(client.run("reused"), after=first[-1].cursor) == ["begin", 0, "end"]


async def test_code_that_runs_again_on_another_worker_has_a_higher_attempt(space, client):
    run = await client.start(Call, "gated", ["gate"])
    live = run.stream()
    async with space.worker(emitters, drain=0):
        items = [await anext(live), await anext(live)]
    emitters.GATES["gate"].set()
    async with space.worker(emitters):
        items += [item async for item in live]
    assert [(item.value, item.attempt) for item in items[1:-1]] == [
        ("before", 1),
        ("before", 2),
        ("after", 2),
    ]


async def test_a_resent_batch_is_stored_once_and_a_stale_one_never(space, client):
    database = space.database()
    async with space.worker(emitters, drain=0):
        run = await client.start(Call, "gated", ["gate"])
        [(chain, key, worker)] = await until(
            lambda: space.sql(
                "SELECT run_id::text, key, worker::text FROM driftway.tasks WHERE stream_batch = 1"
            )
        )

        async def send(number, attempt=1, worker=worker):
            batch = TaskBatch(chain, key, attempt, 7, number, 1, f"[{number}]")
            return (await run_streams.emit(database, worker, [batch]))[0].get(7)

        assert [await send(1), await send(1), await send(2), await send(1)] == [None] * 4
        assert await send(3, attempt=2) is await send(3, worker=chain) is BatchRefused.STALE
        await run.terminate()
        assert await send(3) is BatchRefused.STALE
    await database.close()
    assert await values(run) == ["begin", "before", 1, 2]


@pytest.mark.parametrize("name", ["flood_async", "flood_in_thread"])
async def test_an_activity_waits_while_its_items_cannot_be_stored(space, client, name):
    database = space.database()
    async with space.worker(emitters):
        run = await client.start(Call, name, [40])
        await until(lambda: space.sql("SELECT FROM driftway.tasks"))
        async with database.transaction() as transaction:
            await transaction.fetch("SELECT FROM driftway.runs FOR UPDATE")
            emitters.FLOOD.set()
            await until(lambda: len(emitters.EMITTED) >= 10)
            assert await values(run, follow=False) == ["begin"]
            assert len(emitters.EMITTED) <= 11
        assert len(await values(run)) == 42
    await database.close()


async def test_a_plain_task_that_has_timed_out_can_emit_no_more(space, client):
    async with space.worker(emitters):
        run = await client.start(emitters.overstays)
        assert await values(run) == ["in time"]
        emitters.FLOOD.set()
        await until(lambda: emitters.EMITTED)
    assert await values(run) == ["in time"]


async def test_limits_and_bad_values_are_refused(space, client):
    async with space.worker(emitters):
        for size, cause in ((STREAM_ITEM_BYTES, "Emit it in parts"), (0, "cannot be encoded")):
            with pytest.raises(RunBlockedError, match=cause):
                await (await client.start(Swallows, size)).result()
        run = await client.start(Call, "gated", ["gate"])
        await until(lambda: space.sql("SELECT FROM driftway.tasks WHERE stream_batch = 1"))
        await space.sql("UPDATE driftway.run_streams SET bytes = $1", STREAM_BYTES)
        emitters.GATES["gate"].set()
        assert "limit of 1,024 MiB" in await run.result()
    assert await values(run) == ["begin", "before"]


async def test_the_blocking_client_reads_encrypted_items(space, client):
    class Compressed:
        encode, decode = staticmethod(zlib.compress), staticmethod(zlib.decompress)

    def read_blocking():
        with SyncClient(**space.options, payload_codec=Compressed()) as blocking:
            run = blocking.start(Call, "count_in_thread", [3], id="secret")
            first = next(run.stream())
            return [first.value, *(item.value for item in run.stream(after=first.cursor))]

    async with space.worker(emitters, payload_codec=Compressed()):
        assert await asyncio.to_thread(read_blocking) == ["begin", 0, 1, 2, "end"]
    stored = await space.sql("SELECT items FROM driftway.stream_batches")
    assert all(text.startswith("sealed ") for (text,) in stored)
    with pytest.raises(SealedError):
        await read(client.run("secret"))


async def test_dw_prints_each_item_on_one_safe_line(space, client, dw_in):
    async with space.worker(emitters):
        run = await client.start(Echo, id="echo")
        await run.signal(Echo.say, HOSTILE)
        first = await anext(run.stream())
        so_far = await asyncio.to_thread(dw_in, space, "workflow:stream", "echo", "--no-follow")
        await run.signal(Echo.say, "bye")
        after = "--after", str(first.cursor)
        rest = await asyncio.to_thread(dw_in, space, "workflow:stream", "echo", *after, "--json")
    [line] = so_far.out.splitlines()
    assert line.startswith(f'{first.cursor}  workflow  {{"text":') and not set(line) & set(CONTROLS)
    assert rest.json["value"] == {"text": "bye"}


async def test_closing_the_client_ends_its_readers(space, client):
    async with space.client() as other:
        reading = asyncio.create_task(read(await other.start(Echo)))
        await until(lambda: space.sql("SELECT FROM driftway.run_streams"))
    with pytest.raises(DriftwayError, match="closed"):
        await reading


def release(emits):
    class Steps(Workflow, name="Steps"):
        go = False

        @signal
        def resume(self) -> None:
            self.go = True

        async def handle(self) -> None:
            for word in emits:
                emit(word)
            await emitters.count_async(0)
            await wait_condition(lambda: self.go)
            emit("last")

    return Steps


async def test_the_test_kit_skips_time_for_a_reader_and_emits_may_change(shared_servers):
    old, new = release(["old"]), release(["new", "newer"])
    async with WorkflowEnvironment(emitters, old, servers=shared_servers) as env:
        began, run = await env.now(), await env.client.start(Daily)
        days = [(item.value, (await env.now() - began).days) async for item in run.stream()]
        assert days == [(0, 0), (1, 1), (2, 2)]
        run = await env.client.start(old)
        await env.sleep(0)
        await env.deploy(emitters, new)
        await run.signal("resume")
        assert await values(run) == ["old", "last"]
        with pytest.raises(UsageError, match="No workflow named 'Misspelt'"):
            await read(await env.client.start("Misspelt"))


@pytest.mark.long
async def test_a_process_activity_emits_more_than_its_buffers_hold(space, client):
    async with space.worker(emitters):
        items = await read(await client.start(Call, "count_in_process", [3000, 2000]))
    assert [item.value[0] for item in items[1:-1]] == list(range(3000))
    assert items[-1].value == "end"


@pytest.mark.long
async def test_a_reader_misses_nothing_when_redis_is_flushed_and_then_stopped(own_space):
    await own_space.migrate()
    async with own_space.client() as client, own_space.worker(emitters):
        run = await client.start(Echo)
        reading = asyncio.create_task(read(run, Token))
        await run.signal(Echo.say, "one")
        with own_space.redis() as redis:
            redis.flushall()
            await run.signal(Echo.say, "two")
            redis.shutdown(nosave=True)
        await run.signal(Echo.say, "bye")
        assert [item.value.text for item in await reading] == ["one", "two", "bye"]


async def test_pruning_deletes_the_items_of_a_run_that_an_earlier_release_pruned(space, client):
    async with space.worker(emitters):
        gone = await client.start(Call, "flaky", [])
        await gone.result()
    await space.sql("DELETE FROM driftway.runs")
    kept = await client.start(Call, "flaky", [])
    await space.sql("SELECT driftway.append_to_stream(id, 0, 1, '[7]') FROM driftway.runs")
    await space.sql("UPDATE driftway.clock SET skew = skew + '1 hour'")
    await client.admin.prune(0)
    assert [row[0] for row in await space.sql("SELECT items FROM driftway.stream_batches")] == [
        "[7]"
    ]
    assert await values(kept, follow=False) == [7]
