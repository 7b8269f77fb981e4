"""Cases that time a client's calls against a live worker."""

import asyncio
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack
from typing import Any

from benchmarks.figures import expect
from benchmarks.wide import flows
from benchmarks.wide.stage import Stage, Timing, Timings, each, timed
from benchmarks.workloads import IN_FLIGHT
from driftway.client import SyncClient

_SENDING_WORKERS = 3
_SENDERS_EACH = 8
_STEPS = 10


async def sync_client(threads: int, stage: Stage, count: int) -> Timings:
    def in_threads() -> float:
        with SyncClient(**stage.urls) as client, ThreadPoolExecutor(threads) as pool:

            def one_run(n: int) -> None:
                expect(client.start(flows.Count, n, 3).result(timeout=60), n + 3)

            one_run(0)
            began = time.perf_counter()
            list(pool.map(one_run, range(count)))
            return time.perf_counter() - began

    async with stage.worker():
        return {"": Timing(await asyncio.to_thread(in_threads), count, "run")}


async def plain_activities(stage: Stage, count: int) -> Timings:
    async def one_run(n: int) -> None:
        expect(await stage.result(flows.CountInThreads, n, 3), n + 3)

    async with stage.worker():
        await one_run(0)
        return {"": Timing(await each(count, IN_FLIGHT, one_run), count, "run")}


async def one_large_run(workflow: Any, item: str, stage: Stage, count: int) -> Timings:
    async with stage.worker():
        expect(await stage.result(workflow, 1), [1])
        seconds = await timed(stage.result(workflow, count), list(range(1, count + 1)))
    return {"": Timing(seconds, count, item)}


async def updates(stage: Stage, count: int) -> Timings:
    async def with_lanes(lanes: int) -> Timing:
        run, answers = await stage.client.start(flows.Counter, 0, 0), []

        async def one_update(n: int) -> None:
            answers.append(await run.update(flows.Counter.add))

        await one_update(0)
        seconds = await each(count, lanes, one_update)
        expect(sorted(answers), list(range(1, count + 2)))
        return Timing(seconds, count, "update")

    async with stage.worker():
        return {"one at a time": await with_lanes(1), "many at once": await with_lanes(IN_FLIGHT)}


async def queries(stage: Stage, count: int) -> Timings:
    async def one_query(n: int) -> None:
        expect(await stage.client.run(str(n)).query(flows.Counter.value), n + _STEPS)

    async with stage.worker():
        await stage.start_many(count, flows.Counter, _STEPS)
        await stage.all_waiting(count)
        cached = await each(count, 1, one_query)
    async with stage.worker():
        expect(await stage.result(flows.Count, 0, 1), 1)
        cold = await each(count, 1, one_query)
    return {"cached": Timing(cached, count, "query"), "cold": Timing(cold, count, "query")}


async def hot_run(stage: Stage, count: int) -> Timings:
    among = _SENDING_WORKERS * _SENDERS_EACH
    queues = [f"sender-{n}" for n in range(_SENDING_WORKERS)]

    async def signal_it() -> int:
        hot = await stage.client.start(flows.Hot, count, id=flows.HOT)
        for n, queue in enumerate(queues):
            senders = list(range(n, among, _SENDING_WORKERS))
            await stage.client.start(flows.Send, senders, among, count, queue=queue)
        return await hot.result()

    async with AsyncExitStack() as workers:
        for queue in queues:  # Each sends from its own queue, and any may move the hot run.
            await workers.enter_async_context(stage.worker(queues=["default", queue]))
        return {"": Timing(await timed(signal_it(), count), count, "signal")}
