"""Workflows that get stuck. The tests run them in this process, so they share CALLS and BROKEN."""

import asyncio
from datetime import timedelta

from driftway.workflow import (
    ActivityError,
    ApplicationError,
    Retry,
    Saga,
    Workflow,
    activity,
    child,
    now,
    query,
    signal,
    sleep,
    update,
    uuid4,
    wait_condition,
)

CALLS: list[str] = []
BROKEN: set[str] = set()
HELD: set[str] = set()


@activity
async def work(name: str) -> str:
    CALLS.append(name)
    while name in HELD:
        await asyncio.sleep(0.01)
    if name in BROKEN:
        raise ApplicationError(f"{name} is broken", retryable=False)
    return name


@activity(retry=Retry(initial_delay=3600))
async def stubborn(name: str, *, times: int = 1) -> str:
    CALLS.append(name)
    if name in BROKEN:
        raise ApplicationError(f"{name} is broken")
    return name * times


class Steps(Workflow):
    async def handle(self, names: list[str]) -> list[str]:
        return [await work(name) for name in names]


class Branches(Workflow):
    async def handle(self, branches: list[list[str]]) -> list[list[str]]:
        async def branch(names: list[str]) -> list[str]:
            return [await work(name) for name in names]

        found = await asyncio.gather(*map(branch, branches), return_exceptions=True)
        for each in found:
            if isinstance(each, BaseException):
                raise each
        return found


class Lenient(Workflow):
    async def handle(self, names: list[str]) -> None:
        errors = []
        for name in names:
            try:
                await work(name)
            except ActivityError as error:
                errors.append(error)
        if errors:
            raise errors[0]


class Stamped(Workflow):
    async def handle(self, stamp: str) -> None:
        try:
            await work("charge")
        finally:
            stamps = {
                "uuid": uuid4,
                "datetime": lambda: (now() + timedelta(days=1)).isoformat(),
                "seconds": lambda: now().timestamp(),
            }
            await work(f"audit {stamps[stamp]()}")


class Sequel(Workflow):
    async def handle(self, names: list[str], abandon: bool) -> None:
        try:
            await work("charge")
        finally:
            if abandon:
                child(Steps, names, on_parent_close="abandon")
            else:
                await child(Family, [names])


class Impatient(Workflow):
    async def handle(self) -> str:
        await work("first")
        async with asyncio.timeout(3600):
            return await work("slow")


class Family(Workflow):
    async def handle(self, branches: list[list[str]]) -> list[list[str]]:
        return await asyncio.gather(*(child(Steps, names) for names in branches))


class Grandparent(Workflow):
    async def handle(self, branches: list[list[str]]) -> list[list[str]]:
        return await child(Family, branches)


class Booking(Workflow):
    async def handle(self) -> str:
        try:
            await work("optional")
        except ActivityError:
            await work("fallback")
        try:
            async with Saga() as saga:
                saga.undo(work, "release")
                await work("reserve")
                return await work("charge")
        finally:
            await work("tidy")


class Waiting(Workflow):
    async def handle(self, name: str) -> str:
        try:
            return await stubborn(name)
        except ActivityError as error:
            return f"{error.cause.type}: {error.cause}"


class Shares(Workflow):
    def __init__(self) -> None:
        self.shares: list[int] = []
        self.done = False

    async def handle(self) -> list[int]:
        await wait_condition(lambda: self.done)
        await sleep(0.001)
        return self.shares

    @signal
    def divide(self, by: int) -> None:
        self.shares.append(100 // (by or int("zero" not in BROKEN)))

    @update
    def split(self, by: int) -> int:
        return 100 // by

    @signal
    def finish(self) -> None:
        self.done = True

    @query
    def seen(self) -> list[int]:
        return self.shares


EVERYTHING = (
    Steps,
    Lenient,
    Stamped,
    Sequel,
    Impatient,
    Branches,
    Family,
    Grandparent,
    Booking,
    Waiting,
    Shares,
    work,
    stubborn,
)
