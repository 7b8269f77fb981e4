"""The app that the command's tests serve. It is copied next to each worker."""

import asyncio
import logging
import time
from decimal import Decimal
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from driftway.workflow import (
    ApplicationError,
    Workflow,
    activity,
    logger,
    patched,
    query,
    signal,
    update,
    wait_condition,
)

logging.basicConfig(format="the app's own format: %(message)s")


class Echo(Workflow):
    async def handle(self, value: Any) -> Any:
        return value


class Price(Workflow):
    async def handle(self, amount: Decimal) -> str:
        return str(amount)


class Contact(BaseModel):
    name: str
    phone: str | None = None


@activity
async def look_up(contact: Contact, *, fallback: Contact) -> Contact:
    return contact


class LooksUp(Workflow):
    async def handle(self, name: str) -> Contact:
        return await look_up(Contact(name=name), fallback=Contact(name="nobody"))


class Counter(Workflow):
    def __init__(self) -> None:
        self.total = 0
        self.done = False

    @signal
    def add(self, amount: int) -> None:
        self.total += amount

    @signal
    def finish(self) -> None:
        self.done = True

    @query
    def plus(self, amount: int) -> int:
        return self.total + amount

    @update
    def scale(self, factor: int) -> int:
        self.total *= factor
        return self.total

    @scale.validator
    def check_scale(self, factor: int) -> None:
        if factor == 0:
            raise ValueError("Zero would lose the total")

    async def handle(self) -> int:
        await wait_condition(lambda: self.done)
        return self.total


class Patched(Workflow):
    async def handle(self) -> bool:
        return patched("gift-wrap")


class Fails(Workflow):
    async def handle(self, message: str) -> None:
        raise ApplicationError(message)


class Buggy(Workflow):
    async def handle(self) -> float:
        return 1 / 0


@activity
async def shout(text: str) -> None:
    try:
        raise ValueError(text)
    except ValueError:
        logging.getLogger("shop").exception(text, extra={"said": text, "level": float("nan")})


class Logs(Workflow):
    async def handle(self, text: str) -> None:
        logger.info("From the workflow: %s", text)
        await shout(text)


@activity
async def hold(how: str) -> str:
    """Until the file `go` appears."""

    def wait() -> None:
        while not Path("go").exists():
            time.sleep(0.01)

    Path("holding").touch()
    if how == "in a thread":
        await asyncio.to_thread(wait)
    else:
        wait()
    return "finished"


class Holds(Workflow):
    async def handle(self, how: str) -> str:
        return await hold(how)
