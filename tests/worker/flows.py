"""Workflows for tests whose workers run in the test's own process."""

import asyncio
import threading
from collections import defaultdict
from dataclasses import dataclass

from driftway.workflow import (
    ActivityError,
    ApplicationError,
    ChildError,
    Retry,
    Saga,
    Workflow,
    activity,
    child,
    continue_as_new,
    current_activity,
    info,
    query,
    signal,
    update,
    wait_condition,
)


class World:
    """What activities did, and the gates that they wait at, by workflow id."""

    def __init__(self):
        self.done = []
        self.gate = asyncio.Event()
        self.thread_gate = threading.Event()


WORLDS = defaultdict(World)


def world():
    return WORLDS[current_activity().workflow_id]


@dataclass
class Order:
    id: str
    cents: int


@activity
async def add_one(n: int) -> int:
    return n + 1


@activity
def double_price(order: Order) -> Order:
    return Order(order.id, order.cents * 2)


@activity
async def note(text: str) -> str:
    world().done.append(text)
    return text


@activity
async def at_gate(text: str) -> str:
    world().done.append(f"began {text}")
    try:
        await world().gate.wait()
    except asyncio.CancelledError:
        await asyncio.sleep(0.05)
        world().done.append(f"stopped {text}")
        raise
    return text


@activity(retry=Retry(max_attempts=3, initial_delay=0.01, non_retryable=[LookupError]))
async def flaky(failures: int, kind: str) -> list[str]:
    attempt = current_activity()
    world().done.append(attempt.idempotency_key)
    if attempt.attempt > failures:
        return world().done
    raise {
        "passing": OSError("the line is busy"),
        "listed": KeyError("no such customer"),
        "final": ApplicationError("declined", retryable=False, details={"code": 51}),
        "exit": SystemExit(3),
    }[kind]


class Chain(Workflow):
    async def handle(self, steps: int) -> int:
        n = 0
        for _ in range(steps):
            n = await add_one(n)
        return n


class Fan(Workflow):
    async def handle(self, width: int) -> int:
        return sum(await asyncio.gather(*(add_one(n) for n in range(width))))


class Price(Workflow):
    async def handle(self, order: Order, queue: str | None = None) -> Order:
        return await double_price.options(queue=queue)(order)


class Flaky(Workflow):
    async def handle(self, failures: int, kind: str = "passing") -> list[str]:
        return await flaky(failures, kind)


class Nap(Workflow):
    async def handle(self, seconds: float) -> str:
        await asyncio.sleep(seconds)
        return "rested"


class Gated(Workflow):
    async def handle(self) -> str:
        return await note(await at_gate("work"))


class Booking(Workflow):
    async def handle(self) -> None:
        async with Saga() as saga:
            saga.undo(note, "release room")
            await note("reserve room")
            saga.undo(note, "refund")
            await at_gate("charge")


class Inbox(Workflow):
    def __init__(self):
        self.items = []
        self.open = True

    @signal
    def put(self, item: int) -> None:
        self.items.append(item)

    @signal
    def close(self) -> None:
        self.open = False

    @update
    async def add(self, item: int) -> int:
        self.items.append(await add_one(item))
        if item == 13:
            raise ApplicationError("unlucky")
        return len(self.items)

    @add.validator
    def check_add(self, item: int) -> None:
        if item < 0:
            raise ValueError("Add no negative number")

    @query
    def contents(self) -> list[int]:
        return self.items

    @query
    def careless(self) -> int:
        return self.items.pop()

    @query
    def broken(self) -> int:
        return 1 // 0

    async def handle(self, deadline: float | None = None) -> list[int]:
        await wait_condition(lambda: not self.open, deadline)
        return self.items


class Relay(Inbox):
    """Continues as new after every ten signals."""

    async def handle(self, earlier: list[int]) -> list[int]:
        await wait_condition(lambda: len(self.items) >= 10 or not self.open)
        if self.open:
            continue_as_new(earlier + self.items)
        return earlier + self.items


class Brief(Inbox):
    """Closes as soon as it has had one signal."""

    async def handle(self) -> list[int]:
        await wait_condition(lambda: self.items)
        await add_one(0)
        return self.items


class Parent(Workflow):
    async def handle(self, count: int) -> int:
        return sum(await asyncio.gather(*(child(Chain, n % 4) for n in range(count))))


class Guardian(Workflow):
    async def handle(self, name: str, args: list, id: str | None = None) -> list:
        try:
            return [await child(name, *args, id=id)]
        except ChildError as error:
            cause = error.cause
            while cause.__cause__ is not None:
                cause = cause.__cause__
            return [error.status, cause.type, cause.details]


class Leaver(Inbox):
    async def handle(self, policy: str) -> None:
        child(Inbox, id=f"{info().id}-child", on_parent_close=policy)
        await wait_condition(lambda: not self.open)


@activity(retry=Retry(initial_delay=0))
def import_rows(rows: int) -> list[int]:
    attempt = current_activity()
    for row in range(attempt.progress(int) or 0, rows):
        world().done.append(row)
        attempt.heartbeat(row + 1)
        if row == 2:
            raise OSError("the line dropped")
    return world().done


@activity
def stuck() -> None:
    world().done.append("began")
    while not world().thread_gate.wait(0.01):
        if current_activity().cancelled:
            world().done.append("told")
            return


@activity
async def unstorable() -> float:
    world().done.append("ran")
    return float("nan")


class Calls(Workflow):
    """Calls one activity with the given options, and says how it ended."""

    async def handle(self, name: str, args: list, options: dict) -> list:
        known = {a.name: a for a in (at_gate, flaky, import_rows, stuck, unstorable)}
        options = {"retry": Retry(max_attempts=2, initial_delay=0), **options}
        if options["retry"] == "forever":
            options["retry"] = Retry(max_attempts=None, initial_delay=0.01, backoff=1)
        try:
            return [await known[name].options(**options)(*args)]
        except ActivityError as error:
            return [error.cause.type, str(error.cause), error.attempts]
