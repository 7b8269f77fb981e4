"""Workflows that are stuck or have failed, for an operator to look into."""

import asyncio
import enum
from dataclasses import dataclass

from driftway.workflow import (
    Retry,
    Saga,
    Workflow,
    activity,
    child,
    current_activity,
    query,
    side_effect,
    signal,
    signal_run,
    sleep,
    update,
    wait_condition,
)


class Speed(enum.Enum):
    SLOW = "slow"
    FAST = "fast"


@dataclass
class Parcel:
    label: str
    weight: float
    speed: Speed = Speed.SLOW
    fragile: bool = False


@activity
async def double(number: int) -> int:
    return number * 2


@activity
async def copy_rows() -> None:
    current_activity().heartbeat({"copied": 41})
    await asyncio.Event().wait()


@activity(retry=Retry(max_attempts=1))
async def weigh(number: int) -> float:
    return 1 / (number - 57)


class Shipment(Workflow):
    def __init__(self) -> None:
        self.parcels: list[Parcel] = []
        self.approved = False
        self.lock = asyncio.Lock()

    @signal
    async def hold(self, hours: int = 1) -> None:
        async with self.lock:
            await sleep(hours * 3600)

    @update
    def add(self, parcel: Parcel, copies: int = 1) -> int:
        self.parcels += [parcel] * copies
        return len(self.parcels)

    @query
    def contents(self) -> list[Parcel]:
        return self.parcels

    async def approval(self) -> None:
        await wait_condition(
            lambda: self.approved,
            timeout=86400,
        )

    async def handle(self) -> None:
        await asyncio.gather(self.approval(), copy_rows())


class Ratio(Workflow):
    def __init__(self) -> None:
        self.divisor: int | None = None

    @signal
    def divide(self, by: int) -> None:
        self.divisor = by

    async def handle(self, number: int) -> float:
        first = await double(number)
        second = await double(first)
        await wait_condition(lambda: self.divisor is not None)
        return second / self.divisor


class Stamped(Workflow):
    async def handle(self) -> float:
        return 1 / side_effect(lambda: 0)


class Weighing(Workflow):
    async def handle(self, number: int) -> float:
        return await weigh(number)


class Waiter(Workflow):
    @signal
    def nudge(self, text: str) -> None:
        pass

    async def handle(self) -> None:
        await wait_condition(lambda: False)


class Batch(Workflow):
    async def handle(self, text: str, first: int) -> None:
        waiter = child(Waiter)
        await signal_run(waiter, Waiter.nudge, "hello")
        async with Saga() as saga:
            saga.undo(double, 0)
            children = [child(Weighing, number) for number in range(first, 60)]
            await asyncio.wait(children)
            await asyncio.gather(*children)
