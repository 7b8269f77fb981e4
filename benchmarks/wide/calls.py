"""Cases that time a client's calls against a live worker."""

import asyncio
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack
from typing import Any

from benchmarks.support import expect
from benchmarks.wide import flows
from benchmarks.wide.environment import CaseEnvironment, Timing, Timings, each, timed
from benchmarks.workloads import IN_FLIGHT
from driftway.client import SyncClient

_SENDING_WORKERS = 3
_SENDERS_EACH = 8
_STEPS = 10


async def sync_client(threads: int, env: CaseEnvironment, count: int) -> Timings:
    def in_threads() -> float:
        with SyncClient(**env.urls) as client, ThreadPoolExecutor(threads) as pool:

            def one_run(n: int) -> None:
                expect(client.start(flows.Count, n, 3).result(timeout=60), n + 3)

            one_run(0)
            began = time.perf_counter()
            list(pool.map(one_run, range(count)))
            return time.perf_counter() - began

    async with env.worker():
        return {"": Timing(await asyncio.to_thread(in_threads), count, "run")}


async def plain_activities(env: CaseEnvironment, count: int) -> Timings:
    async def one_run(n: int) -> None:
        expect(await env.result(flows.CountInThreads, n, 3), n + 3)

    async with env.worker():
        await one_run(0)
        return {"": Timing(await each(count, IN_FLIGHT, one_run), count, "run")}


async def one_large_run(workflow: Any, item: str, env: CaseEnvironment, count: int) -> Timings:
    async with env.worker():
        expect(await env.result(workflow, 1), [1])
        seconds = await timed(env.result(workflow, count), list(range(1, count + 1)))
    return {"": Timing(seconds, count, item)}


async def updates(env: CaseEnvironment, count: int) -> Timings:
    async def with_concurrency(concurrency: int) -> Timing:
        run, answers = await env.client.start(flows.Counter, 0, 0), []

        async def one_update(n: int) -> None:
            answers.append(await run.update(flows.Counter.add))

        await one_update(0)
        seconds = await each(count, concurrency, one_update)
        expect(sorted(answers), list(range(1, count + 2)))
        return Timing(seconds, count, "update")

    async with env.worker():
        return {
            "one at a time": await with_concurrency(1),
            "many at once": await with_concurrency(IN_FLIGHT),
        }


async def queries(env: CaseEnvironment, count: int) -> Timings:
    async def one_query(n: int) -> None:
        expect(await env.client.run(str(n)).query(flows.Counter.value), n + _STEPS)

    async with env.worker():
        await env.start_many(count, flows.Counter, _STEPS)
        await env.all_waiting(count)
        cached = await each(count, 1, one_query)
    async with env.worker():
        expect(await env.result(flows.Count, 0, 1), 1)
        cold = await each(count, 1, one_query)
    return {"cached": Timing(cached, count, "query"), "cold": Timing(cold, count, "query")}


async def hot_run(env: CaseEnvironment, count: int) -> Timings:
    total_senders = _SENDING_WORKERS * _SENDERS_EACH
    queues = [f"sender-{n}" for n in range(_SENDING_WORKERS)]

    async def signal_it() -> int:
        hot = await env.client.start(flows.Hot, count, id=flows.HOT)
        for n, queue in enumerate(queues):
            senders = list(range(n, total_senders, _SENDING_WORKERS))
            await env.client.start(flows.Send, senders, total_senders, count, queue=queue)
        return await hot.result()

    async with AsyncExitStack() as workers:
        # Each worker sends from its own queue, and any may run the hot workflow.
        for queue in queues:
            await workers.enter_async_context(env.worker(queues=["default", queue]))
        return {"": Timing(await timed(signal_it(), count), count, "signal")}
