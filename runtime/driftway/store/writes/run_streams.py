"""Append to runs' streams, and register their readers."""

from collections.abc import Iterator, Sequence
from enum import Enum

from msgspec import Struct

from driftway.model.envelopes import PayloadEnvelope
from driftway.model.limits import MIB
from driftway.store.database import Database
from driftway.store.results import Notification, call, columns

BATCH_BYTES = MIB // 4
"""A batch takes no more items at this size, so that a reader's page stays small."""

_EMIT = "SELECT * FROM driftway.emit_from_tasks($1, $2, $3, $4, $5, $6, $7, $8)"
_WATCH = "SELECT driftway.watch_streams($1, $2)"


class TaskBatch(Struct, frozen=True, gc=False):
    """Items that an activity has emitted."""

    run: str
    key: str
    attempt: int
    writer: int
    """A random id for this execution of the activity's code."""
    number: int
    """Counts the writer's batches."""
    count: int
    items: str


class BatchRefused(Enum):
    STALE = "stale"
    """The attempt no longer holds its task, as when the run has closed."""
    FULL = "full"
    """The run's stream is at its limit."""


def encode_batch(envelope: PayloadEnvelope, items: Sequence[bytes]) -> str:
    """Return the text to store for some encoded items: a JSON array, through the codec."""
    return envelope.write_value(b"[%b]" % b",".join(items))


def batches_of(envelope: PayloadEnvelope, items: Sequence[bytes]) -> Iterator[tuple[int, str]]:
    """Split items into batches, and yield the count and the text of each."""
    start = size = 0
    for end, item in enumerate(items, 1):
        size += len(item)
        if size >= BATCH_BYTES or end == len(items):
            yield end - start, encode_batch(envelope, items[start:end])
            start, size = end, 0


async def emit(
    database: Database, worker: str, batches: Sequence[TaskBatch]
) -> tuple[dict[int, BatchRefused], list[Notification]]:
    """Append the batches, and return the writers whose batch was refused."""
    arrays = columns(batches, *TaskBatch.__struct_fields__)
    rows, notifications = await call(database, _EMIT, worker, *arrays, may_split=True)
    return {int(writer): BatchRefused(kind) for kind, _, writer, _, _ in rows}, notifications


async def watch(database: Database, runs: Sequence[str], reader: str) -> None:
    """Have a client notified when these runs emit or close."""
    await database.fetch(_WATCH, runs, reader, may_split=True)
