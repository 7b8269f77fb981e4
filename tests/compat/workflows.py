"""The code that the histories and dumps were recorded with. Add to it, but change nothing."""

import asyncio
import enum
from dataclasses import dataclass
from datetime import datetime, timedelta
from decimal import Decimal

from pydantic import BaseModel

from driftway.workflow import (
    DEFAULT_VERSION,
    ActivityError,
    ApplicationError,
    Blob,
    ChildError,
    Retry,
    Saga,
    SendError,
    Workflow,
    activity,
    cancel_run,
    child,
    continue_as_new,
    deprecate_patch,
    emit,
    get_version,
    now,
    patched,
    query,
    random,
    side_effect,
    signal,
    signal_run,
    update,
    uuid4,
    wait_condition,
)


class Size(enum.Enum):
    LARGE = "large"


@dataclass
class Parcel:
    price: Decimal
    label: bytes
    size: Size
    packed: datetime | None = None


@activity
async def echo(text: str, *, times: int = 1) -> str:
    return text * times


@activity
def weigh(parcel: Parcel) -> Parcel:
    return parcel


@activity(retry=Retry(max_attempts=2, initial_delay=0), timeout=30)
async def refuse(reason: str) -> None:
    raise ApplicationError(reason, details={"code": 51})


class Patient(Workflow):
    def __init__(self) -> None:
        self.heard: list[str] = []
        self.going = False

    @signal
    def tell(self, text: str) -> None:
        self.heard.append(text)

    @signal
    def go(self) -> None:
        self.going = True

    @update
    async def shout(self, text: str) -> str:
        self.heard.append(await echo(text, times=2))
        return self.heard[-1]

    @query
    def news(self) -> list[str]:
        return self.heard

    async def handle(self) -> list[str]:
        await wait_condition(lambda: self.going, timeout=3e9)
        return self.heard


class Concurrent(Patient):
    async def handle(self) -> list[str]:
        lock = asyncio.Lock()

        async def chain(name: str) -> None:
            first = await echo(name)
            async with lock:
                await asyncio.sleep(0.01)
                self.heard.append(await echo(first + "!"))

        await asyncio.gather(*map(chain, "abc"))
        for next_done in asyncio.as_completed([echo(name) for name in "defg"]):
            await echo(await next_done)
        done, _ = await asyncio.wait([echo("h"), echo("i")])
        for step in done:
            await echo(step.result())
        try:
            async with asyncio.TaskGroup() as group:
                group.create_task(asyncio.sleep(3600))
                group.create_task(echo.options(queue="nobody")("never"))
                group.create_task(refuse("no"))
        except* ActivityError:
            self.heard.append("refused")
        try:
            await asyncio.wait_for(asyncio.Event().wait(), 0.01)
        except TimeoutError:
            self.heard.append("late")
        return await super().handle()


class Versioned(Patient):
    async def handle(self) -> list[str]:
        deprecate_patch("first")
        if patched("second"):
            await weigh(Parcel(Decimal("1.50"), b"\0\xff", Size.LARGE, now()))
        await echo(f"{uuid4()} {random().random()} {side_effect(lambda: 7)}")
        await super().handle()
        return [f"version {get_version('third', DEFAULT_VERSION, 2)}"]


class Undone(Patient):
    async def handle(self) -> list[str]:
        async with Saga() as saga:
            saga.undo(echo, "undo")
            saga.undo(refuse, "cannot undo")
            await super().handle()
            await refuse("too late")
        return []


class Family(Patient):
    async def handle(self, rounds: int) -> list[str]:
        if rounds:
            continue_as_new(rounds - 1)
        try:
            await child(Patient, timeout=0.01)
        except ChildError as error:
            self.heard.append(error.status)
        return self.heard + await child(Patient, id="child")


class Remote(Workflow):
    async def handle(self) -> str:
        return await echo.options(queue="remote")("far", times=2)


# Since schema 10: payloads with notes, stored set order, and an async generator that is left open.


class Change(BaseModel):
    name: str | None = None
    phone: str | None = None


class Noted(Patient):
    async def pages(self):
        try:
            yield await echo("page")
        finally:
            await echo("closed")

    async def handle(self, at: datetime, change: Change, tags: set[str]) -> list[str]:
        async for _ in self.pages():
            break
        echoed = [await echo(tag) for tag in tags]
        await super().handle()
        return [(at + timedelta(days=1)).isoformat(), *change.model_fields_set, *sorted(echoed)]


# Since schema 16: blobs and deltas, streams, and messages between runs.


@activity
async def measure(text: str) -> int:
    return len(text)


@activity
async def put_text(text: str) -> Blob[str]:
    return await Blob.put(text)


@activity
async def get_text(blob: Blob[str]) -> str:
    return await blob.get()


class Bulky(Patient):
    async def handle(self) -> list[str]:
        text = " ".join(map(str, range(14_000)))
        for _ in range(3):
            text += " more"
            emit(await measure(text))
        blob = await put_text("by reference")
        await signal_run("paused", "tell", "from a run")
        try:
            await cancel_run("nobody", "not needed")
        except SendError as error:
            self.heard.append(error.status)
        return [*await super().handle(), await get_text(blob)]
