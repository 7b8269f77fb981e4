"""An escalation through a list of people, with `get_version`, an `IntEnum` and a task group."""

import asyncio
import enum

from pydantic import BaseModel

from benchmarks.edits.world import effect
from driftway.workflow import (
    DEFAULT_VERSION,
    Workflow,
    activity,
    get_version,
    signal,
    update,
    wait_condition,
)

ROTA = ["primary", "secondary"]


class Severity(enum.IntEnum):
    MINOR = enum.auto()
    MAJOR = enum.auto()


class Alarm(BaseModel):
    service: str
    severity: Severity = Severity.MINOR
    runbook: str | None = None


@activity
async def page(person: str, text: str) -> None:
    await effect("page", person, text)


@activity
async def open_ticket(service: str) -> int:
    await effect("open", service)
    return 42


@activity
async def post_status(service: str, text: str) -> None:
    await effect("status", service, text)


@activity
async def close_ticket(ticket: int, owner: str, cause: str) -> None:
    await effect("close", ticket, owner, cause)


class Incident(Workflow):
    def __init__(self) -> None:
        self.owner = ""
        self.cause = ""

    @update
    def acknowledge(self, person: str) -> bool:
        first = self.owner == ""
        if first:
            self.owner = person
        return first

    @signal
    def resolve(self, cause: str, component: str = "core") -> None:
        self.cause = f"{component}:{cause}"

    async def handle(self, alarm: Alarm) -> str:
        version = get_version("status-page", DEFAULT_VERSION, 1)
        async with asyncio.TaskGroup() as group:
            opening = group.create_task(open_ticket(alarm.service))
            if version == 1 and alarm.severity is Severity.MAJOR:
                group.create_task(post_status(alarm.service, "We are looking into a problem"))
        for person in ROTA:
            await page(person, f"There is an alarm on {alarm.service}")
            try:
                await wait_condition(lambda: self.owner != "", timeout=36000)
                break
            except TimeoutError:
                continue
        await wait_condition(lambda: self.cause != "")
        await close_ticket(opening.result(), self.owner, self.cause)
        return self.owner
