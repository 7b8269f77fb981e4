"""Workflows that pass values by reference."""

import asyncio
from dataclasses import dataclass

from pydantic import BaseModel

from driftway.workflow import Blob, Workflow, activity, child, continue_as_new, current_activity


@dataclass
class Row:
    amount: int


class Batch(BaseModel):
    rows: Blob[list[Row]]


@dataclass
class Index:
    parts: list[Blob[list[Row]]]


@activity
async def extract(count: int) -> Blob[list[Row]]:
    return await Blob.put([Row(n) for n in range(count)])


@activity
def double(batch: Batch) -> Blob[list[Row]]:
    return Blob.put_sync([Row(2 * row.amount) for row in batch.rows.get_sync()])


@activity(executor="process")
def index(parts: list[Blob[list[Row]]]) -> Blob[Index]:
    return Blob.put_sync(Index([part for part in parts if part.get_sync()]))


@activity
async def total(blob: Blob[Index] | None) -> int:
    parts = await asyncio.gather(*(part.get() for part in (await blob.get()).parts))
    return sum(row.amount for part in parts for row in part)


class Double(Workflow):
    async def handle(self, rows: Blob[list[Row]]) -> Blob[list[Row]]:
        return await double(Batch(rows=rows))


class Prepare(Workflow):
    async def handle(self, counts: list[int]) -> Blob[Index]:
        return await index([await child(Double, await extract(count)) for count in counts])


class Total(Workflow):
    async def handle(self, blob: Blob[Index], rounds: int) -> int:
        if rounds:
            continue_as_new(blob, rounds - 1)
        return await total(blob)


class Forward(Workflow):
    async def handle(self, blob: Blob[str], peek: bool) -> Blob[str]:
        if peek:
            await blob.get()
        return blob


TOKENS: asyncio.Queue[str] = asyncio.Queue()
OUTSIDE: dict[str, Blob[str]] = {}
"""Blobs that reach an activity through no payload."""


@activity
async def announce() -> None:
    this = current_activity()
    this.emit({"report": OUTSIDE["emitted"]})
    this.heartbeat(OUTSIDE["progress"])
    TOKENS.put_nowait(this.token())
    this.complete_later()


class Announce(Workflow):
    async def handle(self) -> None:
        await announce()
