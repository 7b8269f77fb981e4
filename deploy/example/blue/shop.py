"""The build that is in production. An order is charged, held for a while, and given a label."""

import asyncio
import contextlib
import time

from driftway.workflow import Workflow, activity, signal, wait_condition


@activity
async def charge(order: str) -> None:
    await asyncio.sleep(0.02)


@activity(queue="labels")
def print_label(order: str) -> str:
    time.sleep(0.02)
    return f"label-{order}"


class ShipOrder(Workflow):
    def __init__(self) -> None:
        self.released = False

    @signal
    def release(self) -> None:
        self.released = True

    async def handle(self, order: str, hold: float = 0) -> str:
        await charge(order)
        with contextlib.suppress(TimeoutError):
            await wait_condition(lambda: self.released, timeout=hold)
        return await print_label(order)
