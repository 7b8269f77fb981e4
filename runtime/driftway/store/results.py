"""Calling SQL routines, and the result types that several of them share.

Most routines return rows of one generic SQL type. Those rows never leave the store: `call` decodes
the notifications among them, and each function in `store.writes` decodes the rest into the types
that its own routine can give. A row of any other kind is ignored, so that the routines of a newer
release can add kinds.
"""

import functools
from collections.abc import Iterable, Sequence
from operator import attrgetter
from typing import Any, TypeAlias

from msgspec import Struct

from driftway.model.events import to_text
from driftway.store.database import Database
from driftway.store.staging import StagedTexts


class RunReady(Struct, frozen=True, gc=False):
    """A run has new input, so a worker should take a turn."""

    run: str
    queue: str
    marker: str
    is_new: bool = False
    """Whether this is the run's start, which waits behind the input of runs that have begun."""
    by_sweep: bool = False
    """It is a start with a priority or a limit key, so a worker should sweep for it."""


class TaskReady(Struct, frozen=True, gc=False):
    """An activity task can be claimed."""

    key: str
    activity: str
    queue: str
    marker: str


class ResultReady(Struct, frozen=True, gc=False):
    """A client is waiting for a run that has closed or is blocked, or for an update's reply."""

    client: str
    run: str
    message_id: str | None
    """The update that was answered. None if this is about the run itself."""


class TasksChanged(Struct, frozen=True, gc=False):
    """A task that the worker holds was cancelled, deleted or given a permit."""

    worker: str


class RunHandedOff(Struct, frozen=True, gc=False):
    """One build could not replay the run, and this worker's build has not tried yet."""

    worker: str
    run: str


class ItemsEmitted(Struct, frozen=True, gc=False):
    """A run's stream has new items, and a client is reading it."""

    client: str
    run: str


Notification: TypeAlias = (
    RunReady | TaskReady | ResultReady | TasksChanged | RunHandedOff | ItemsEmitted
)
"""A hint for another process. Losing one only delays the work until a sweep or a poll finds it."""


class LeaseLost(Struct, frozen=True):
    """The worker's lease has ended, so the call wrote nothing."""


class MarkerRetired(Struct, frozen=True):
    """The compatibility marker is retired, so no run may be given it."""


class ChangedRuns(Struct, frozen=True):
    """The result of a write that may apply to only some of the runs that it was given."""

    runs: set[str]
    notifications: list[Notification]


Row: TypeAlias = tuple[str, str, str, str, str]
"""`(kind, run, item, target, marker)`. The kind gives the others' meaning; unused ones are NULL."""


async def call(
    database: Database,
    statement: str,
    *args: Any,
    may_split: bool = False,
    payloads: bool = False,
    staged: StagedTexts | None = None,
) -> tuple[list[Row], list[Notification]]:
    """Call a routine. Return the rows that are for its caller to decode, and the notifications."""
    rows: list[Row] = []
    notifications: list[Notification] = []
    for row in await database.fetch(
        statement, *args, may_split=may_split, payloads=payloads, staged=staged
    ):
        kind, run, item, target, marker = row
        match kind:
            case "wake":
                notifications.append(RunReady(run, target, marker, bool(item), item == "ranked"))
            case "tell":
                notifications.append(ResultReady(client=target, run=run, message_id=item))
            case "offer":
                notifications.append(TaskReady(key=item, activity=run, queue=target, marker=marker))
            case "poke":
                notifications.append(TasksChanged(worker=target))
            case "hand":
                notifications.append(RunHandedOff(worker=target, run=run))
            case "emitted":
                notifications.append(ItemsEmitted(client=target, run=run))
            case _:
                rows.append(row)
    return rows, notifications


async def call_for_notifications(
    database: Database, statement: str, *args: Any, may_split: bool = False, payloads: bool = False
) -> list[Notification]:
    """Call a routine that returns nothing but notifications."""
    return (await call(database, statement, *args, may_split=may_split, payloads=payloads))[1]


async def call_named(
    database: Database,
    routine: str,
    arguments: dict[str, Any],
    *,
    may_split: bool = False,
    staged: StagedTexts | None = None,
) -> tuple[list[Row], list[Notification]]:
    """Like `call`, but pass each argument by the name of the routine's parameter.

    For a value from `array_literal`, add its type to the name: `_seqs::integer[]`.
    """
    statement = _named_statement(routine, tuple(arguments))
    return await call(database, statement, *arguments.values(), may_split=may_split, staged=staged)


@functools.cache
def _named_statement(routine: str, parameters: tuple[str, ...]) -> str:
    listed = []
    for number, parameter in enumerate(parameters, 1):
        name, _, cast = parameter.partition("::")
        listed.append(f"{name} => ${number}::text::{cast}" if cast else f"{name} => ${number}")
    return f"SELECT * FROM {routine}({', '.join(listed)})"


def array_literal(values: Sequence[float | str | None]) -> str:
    """Write finite numbers, booleans or ids as a Postgres array. Not for text from users.

    asyncpg takes five times as long, because it asks whether each element is itself an array.
    """
    return f"{{{to_text(values)[1:-1]}}}"


def names_literal(names: Iterable[str | None]) -> str:
    """Like `array_literal`, for texts of which there are few, such as queues' names."""
    return f"{{{','.join(map(_array_element, names))}}}"


@functools.lru_cache(maxsize=1024)
def _array_element(text: str | None) -> str:
    if text is None:
        return "NULL"
    return '"' + text.replace("\\", "\\\\").replace('"', '\\"') + '"'


def runs_of(rows: Iterable[Row], kind: str) -> set[str]:
    """Return the runs that rows of this kind name."""
    return {run for row_kind, run, *_ in rows if row_kind == kind}


def has_kind(rows: Iterable[Row], kind: str) -> bool:
    return any(row[0] == kind for row in rows)


def columns(items: Sequence[object], *fields: str) -> list[Sequence[Any]]:
    """Return one array for each named field (two or more). Routines take a batch in this form."""
    return list(zip(*map(attrgetter(*fields), items), strict=True)) or [()] * len(fields)
