"""The workflows that `dw worker` serves in benchmarks/backlog.py."""

import asyncio
import random
import time

from driftway.workflow import Workflow, activity, now


@activity
async def work(seconds: float) -> float:
    """Return when it began."""
    began = time.time()
    await asyncio.sleep(seconds * random.uniform(0.5, 1.5))  # Or all slots would free together.
    return began


class Job(Workflow):
    async def handle(self) -> float:
        return await work(0)


class FanOut(Workflow):
    async def handle(self, count: int, seconds: float) -> None:
        await asyncio.gather(*(work(seconds) for _ in range(count)))


class Timer(Workflow):
    async def handle(self, due: float) -> float:
        await asyncio.sleep(due - now().timestamp())
        return await work(0)
