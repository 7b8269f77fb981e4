"""Absurd, with the settings at which it did best here. Run as a module, this is its worker."""

import asyncio
import os
import subprocess
import sys
import uuid
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any, NamedTuple

import uvloop
from absurd_sdk import AsyncAbsurd, AsyncTaskContext

from benchmarks.engine import ORDER, Engine, Goal, Order, count_up, result_pause, worker

QUEUE = "bench"


class Tuning(NamedTuple):
    loops: int
    """Worker loops, each with a connection and ten tasks at once."""
    claim_poll: float


# On its defaults it runs one task at a time and polls four times a second.
TUNING = {"throughput": Tuning(8, 0.005), "latency": Tuning(1, 0.001)}


class Absurd:
    def __init__(self, url: str, goal: Goal) -> None:
        self.pids: dict[str, int] = {}
        self.sender, self.poller = AsyncAbsurd(url, QUEUE), AsyncAbsurd(url, QUEUE)
        self._goal = goal
        self._pollers = asyncio.Semaphore(4)  # More pollers would take CPU from its worker.

    async def _spawn(self, task: str, params: object) -> str:
        return (await self.sender.spawn(task, params, queue=QUEUE))["task_id"]

    async def _outcome(self, task_id: str, steps: int = 0) -> Any:
        async with self._pollers:
            while True:
                found = await self.poller.fetch_task_result(task_id)
                if found is not None and found.state in ("completed", "failed", "cancelled"):
                    return found.result
                await asyncio.sleep(result_pause(self._goal, steps))

    async def in_sequence(self, steps: int) -> int:
        task_id = await self._spawn("in_sequence", [ORDER, steps])
        return (await self._outcome(task_id, steps))["n"]

    async def at_once(self, width: int) -> int:
        return await self._outcome(await self._spawn("at_once", [ORDER, width]), width)

    async def waiting(self) -> Callable[[], Awaitable[int]]:
        event = str(uuid.uuid4())
        task_id = await self._spawn("waiting", event)

        async def wake() -> int:
            await self.sender.emit_event(event, count_up(ORDER))
            return (await self._outcome(task_id))["n"]

        return wake


@asynccontextmanager
async def running(database_url: str, redis_url: str, goal: Goal) -> AsyncIterator[Engine]:
    install = [Path(sys.executable).parent / "absurdctl", "init", "-d", database_url]
    subprocess.run(install, check=True, stdout=subprocess.DEVNULL)
    absurd = Absurd(database_url, goal)
    await absurd.sender.create_queue()
    try:
        with worker(__name__, goal, ABSURD_DATABASE_URL=database_url) as process:
            absurd.pids["worker"] = process.pid
            yield absurd
    finally:
        await absurd.sender.close()
        await absurd.poller.close()


def _step(context: AsyncTaskContext, name: str, order: Order) -> Awaitable[Order]:
    async def work() -> Order:
        return count_up(order)

    return context.step(name, work)


async def _serve(tuning: Tuning) -> None:
    app = AsyncAbsurd(os.environ["ABSURD_DATABASE_URL"], QUEUE)

    @app.register_task("in_sequence")
    async def in_sequence(params: Any, context: AsyncTaskContext) -> Order:
        order, steps = params
        for _ in range(steps):
            order = await _step(context, "step", order)
        return order

    @app.register_task("at_once")
    async def at_once(params: Any, context: AsyncTaskContext) -> int:
        order, width = params
        results = await asyncio.gather(*(_step(context, f"step {n}", order) for n in range(width)))
        return sum(result["n"] for result in results)

    @app.register_task("waiting")
    async def waiting(event: Any, context: AsyncTaskContext) -> Any:
        return await context.await_event(event)

    await app.start_worker(concurrency=10, poll_interval=tuning.claim_poll)


async def _main(tuning: Tuning) -> None:
    await asyncio.gather(*(_serve(tuning) for _ in range(tuning.loops)))


if __name__ == "__main__":
    uvloop.run(_main(TUNING[sys.argv[1]]))
