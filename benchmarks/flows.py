"""The workflows that `dw worker` serves in the benchmarks."""

import asyncio

from benchmarks.engine import Order, count_up
from driftway.workflow import Workflow, activity, signal, wait_condition


@activity
async def step(order: Order) -> Order:
    return count_up(order)


ELSEWHERE = "elsewhere"
_step_elsewhere = step.options(queue=ELSEWHERE)


class InSequence(Workflow):
    async def handle(self, order: Order, steps: int) -> Order:
        for _ in range(steps):
            order = await step(order)
        return order


class Routed(Workflow):
    async def handle(self, order: Order, steps: int) -> Order:
        for _ in range(steps):
            order = await _step_elsewhere(order)
        return order


class AtOnce(Workflow):
    async def handle(self, order: Order, width: int) -> int:
        results = await asyncio.gather(*(step(order) for _ in range(width)))
        return sum(result["n"] for result in results)


class Waiting(Workflow):
    def __init__(self) -> None:
        self.order: Order = {}

    @signal
    def place(self, order: Order) -> None:
        self.order = order

    async def handle(self) -> Order:
        await wait_condition(lambda: self.order)
        return self.order


class Sleeping(Workflow):
    async def handle(self) -> None:
        await asyncio.sleep(30 * 86400)
