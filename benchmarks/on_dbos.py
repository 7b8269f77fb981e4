"""DBOS, with the settings at which it did best here. Run as a module, this is its worker."""

import asyncio
import os
import sys
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from typing import Any

import uvloop
from dbos import DBOS, DBOSClient, WorkflowHandleAsync, run_dbos_database_migrations

from benchmarks.engine import ORDER, Engine, Goal, Order, count_up, result_pause, worker

QUEUE = "bench"
QUEUE_POLL = {"throughput": 0.05, "latency": 0.005}  # The default is a second.


@DBOS.step()
async def step(order: Order) -> Order:
    return count_up(order)


@DBOS.workflow(name="in_sequence")
async def in_sequence(order: Order, steps: int) -> int:
    for _ in range(steps):
        order = await step(order)
    return order["n"]


@DBOS.workflow(name="at_once")
async def at_once(order: Order, width: int) -> int:
    results = await asyncio.gather(*(step(order) for _ in range(width)))
    return sum(result["n"] for result in results)


@DBOS.workflow(name="waiting")
async def waiting() -> int:
    return (await DBOS.recv_async(timeout_seconds=60))["n"]


class Queued:
    """A client enqueues, and a worker runs the workflow."""

    def __init__(self, url: str, goal: Goal, worker_pid: int) -> None:
        self.pids = {"worker": worker_pid}
        self.client = DBOSClient(system_database_url=url)
        self._goal = goal
        self._pollers = asyncio.Semaphore(4)  # More pollers would take CPU from its worker.

    async def _enqueue(self, name: str, *args: object) -> WorkflowHandleAsync[Any]:
        return await self.client.enqueue_async({"queue_name": QUEUE, "workflow_name": name}, *args)

    async def _outcome(self, handle: WorkflowHandleAsync[int], steps: int = 0) -> int:
        async with self._pollers:
            return await handle.get_result(polling_interval_sec=result_pause(self._goal, steps))

    async def in_sequence(self, steps: int) -> int:
        return await self._outcome(await self._enqueue("in_sequence", ORDER, steps), steps)

    async def at_once(self, width: int) -> int:
        return await self._outcome(await self._enqueue("at_once", ORDER, width), width)

    async def waiting(self) -> Callable[[], Awaitable[int]]:
        handle = await self._enqueue("waiting")

        async def wake() -> int:
            await self.client.send_async(handle.workflow_id, count_up(ORDER))
            return await self._outcome(handle)

        return wake


class Direct:
    """The caller runs the workflow itself, with no queue, no worker and no polling."""

    def __init__(self) -> None:
        self.pids: dict[str, int] = {}
        self._running = asyncio.Semaphore(10)  # Its throughput falls with more at once.

    async def in_sequence(self, steps: int) -> int:
        async with self._running:
            return await in_sequence(ORDER, steps)

    async def at_once(self, width: int) -> int:
        return await at_once(ORDER, width)

    async def waiting(self) -> Callable[[], Awaitable[int]]:
        handle = await DBOS.start_workflow_async(waiting)

        async def wake() -> int:
            await DBOS.send_async(handle.workflow_id, count_up(ORDER))
            return await handle.get_result()

        return wake


def _launch(url: str) -> None:
    DBOS(
        config={
            "name": "bench",
            "log_level": "WARNING",
            "system_database_url": url,
            "sys_db_pool_size": 20,
            "db_engine_kwargs": {"pool_pre_ping": False},
        }
    )
    DBOS.launch()


@asynccontextmanager
async def running(
    database_url: str, redis_url: str, goal: Goal, direct: bool = False
) -> AsyncIterator[Engine]:
    if direct:
        _launch(database_url)
        try:
            yield Direct()
        finally:
            DBOS.destroy()
        return
    run_dbos_database_migrations(database_url)
    with worker(__name__, goal, BENCH_DATABASE_URL=database_url) as process:
        queued = Queued(database_url, goal, process.pid)
        try:
            yield queued
        finally:
            queued.client.destroy()


async def _serve(goal: str) -> None:
    _launch(os.environ["BENCH_DATABASE_URL"])
    await DBOS.register_queue_async(QUEUE, polling_interval_sec=QUEUE_POLL[goal])
    await asyncio.Future()


if __name__ == "__main__":
    uvloop.run(_serve(sys.argv[1]))
