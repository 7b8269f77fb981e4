"""Workflows and activities that emit."""

import asyncio
import threading
from contextlib import suppress
from dataclasses import dataclass

from driftway.workflow import (
    ActivityError,
    Retry,
    Workflow,
    activity,
    continue_as_new,
    current_activity,
    emit,
    query,
    signal,
    sleep,
    wait_condition,
)

GATES: dict[str, asyncio.Event] = {}
FLOOD = threading.Event()
EMITTED: list[int] = []


@dataclass
class Token:
    text: str


@activity
async def count_async(count: int) -> None:
    for n in range(count):
        current_activity().emit(n)
        if n % 7 == 0:
            await asyncio.sleep(0)


@activity
def count_in_thread(count: int) -> None:
    for n in range(count):
        current_activity().emit(n)


@activity(executor="process")
def count_in_process(count: int, padding: int = 0) -> None:
    for n in range(count):
        current_activity().emit([n, "x" * padding])


@activity(retry=Retry(max_attempts=2, initial_delay=0.01))
async def flaky() -> None:
    attempt = current_activity()
    await attempt.emit(f"try {attempt.attempt}")
    if attempt.attempt == 1:
        raise ConnectionError


@activity
async def gated(gate: str) -> None:
    current_activity().emit("before")
    await GATES[gate].wait()
    current_activity().emit("after")


@activity
async def flood_async(count: int) -> None:
    await asyncio.to_thread(FLOOD.wait, 30)
    for n in range(count):
        current_activity().emit("x" * 100_000)
        EMITTED.append(n)
        await asyncio.sleep(0)


@activity
def flood_in_thread(count: int) -> None:
    FLOOD.wait(30)
    for n in range(count):
        current_activity().emit("x" * 100_000)
        EMITTED.append(n)


@activity(timeout=0.05, retry=Retry(max_attempts=1))
async def overstays() -> None:
    current_activity().emit("in time")
    with suppress(asyncio.CancelledError):
        await asyncio.Event().wait()
    await asyncio.to_thread(FLOOD.wait, 30)
    try:
        current_activity().emit("late")
    except asyncio.CancelledError:
        EMITTED.append(0)


ACTIVITIES = {
    each.name: each
    for each in (
        count_async,
        count_in_thread,
        count_in_process,
        flaky,
        gated,
        flood_async,
        flood_in_thread,
    )
}


class Call(Workflow):
    async def handle(self, name: str, args: list[int | str]) -> str:
        emit("begin")
        try:
            await ACTIVITIES[name](*args)
        except ActivityError as error:
            return str(error)
        emit("end")
        return "done"


class Many(Workflow):
    async def handle(self, calls: int, count: int) -> None:
        await asyncio.gather(*(f(count) for f in [count_async, count_in_thread] * calls))


class Echo(Workflow):
    def __init__(self) -> None:
        self.last: str | None = None

    @signal
    def say(self, text: str) -> None:
        emit(Token(text))
        self.last = text

    @query
    def peek(self) -> None:
        emit("from a query")

    async def handle(self) -> None:
        await wait_condition(lambda: self.last in ("bye", "again"))
        if self.last == "again":
            continue_as_new()


class Daily(Workflow):
    async def handle(self) -> None:
        for day in range(3):
            emit(day)
            await sleep(86400)


class Swallows(Workflow):
    async def handle(self, size: int) -> None:
        try:
            emit("x" * size if size else object())
        except Exception:
            return
