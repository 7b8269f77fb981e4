"""What clients write: starts, messages, terminations and repairs."""

from collections.abc import Sequence
from typing import Literal

from msgspec import Struct
from msgspec.structs import astuple

from driftway.model.attributes import Value
from driftway.model.events import WorkflowTerminated, WorkflowTimedOut, to_text
from driftway.model.status import status_after
from driftway.store.database import Database
from driftway.store.notices import Notice, call, columns

Reuse = Literal["never", "if_failed", "always"]
"""When a start may have the workflow id of a run that has closed."""


class StartExtras(Struct, frozen=True):
    """What most starts do not have."""

    run: str
    delay: float | None
    at: float | None
    attributes: dict[str, Value] | None


class NewRun(Struct, frozen=True, gc=False):
    id: str
    workflow_id: str
    type: str
    queue: str | None
    marker: str
    start: str
    timeout: float | None
    message_id: str | None
    """The id of a message that `start` carries."""
    chosen: bool = False
    """The caller named the marker for this run, so no rollout policy applies."""
    reuse: Reuse = "always"
    handler: str | None = None
    """That of the message that `start` carries."""
    extras: StartExtras | None = None


class NewMessage(Struct, frozen=True, gc=False):
    workflow_id: str
    run: str | None
    """None for the latest run with that workflow id."""
    id: str
    body: str
    watcher: str | None
    most_unread: int | None
    handler: str | None = None
    """Its kind and name. A repeat of the id must have the same."""
    may_start: bool = False
    """It is from `signal_with_start`, so its id counts for every run with the workflow id."""
    has_payload: bool = True


_START = f"SELECT * FROM driftway.create_runs({', '.join(f'${n}' for n in range(1, 14))})"
_HOLDERS = "SELECT * FROM driftway.id_holders($1, $2, $3)"
_SEND = "SELECT * FROM driftway.accept_messages($1, $2, $3, $4, $5, $6, $7, $8)"
_WATCH = "SELECT driftway.watch_runs($1, $2)"
_END = "SELECT * FROM driftway.end_runs($1, $2, $3)"
_RETRY = "SELECT * FROM driftway.retry_runs($1, $2)"


async def start(database: Database, runs: Sequence[NewRun], watcher: str) -> list[Notice]:
    batch = columns(map(astuple, runs), 11)[:11]
    given = [run.extras for run in runs if run.extras is not None]
    extras = to_text(given) if given else None
    return await call(database, _START, *batch, watcher, extras, may_split=True, payloads=True)


async def holder(database: Database, run: NewRun) -> Notice | None:
    """A 'taken', if another run keeps this one from having its workflow id."""
    found = await call(database, _HOLDERS, [run.id], [run.workflow_id], [run.reuse])
    return found[0] if found else None


async def send(database: Database, messages: Sequence[NewMessage]) -> list[Notice]:
    batch = columns(map(astuple, messages), 9)
    return await call(database, _SEND, *batch[:8], may_split=True, payloads=any(batch[8]))


async def watch(database: Database, runs: Sequence[str], watcher: str) -> None:
    await database.fetch(_WATCH, runs, watcher, may_split=True)


async def end(
    database: Database, runs: Sequence[str], event: WorkflowTerminated | WorkflowTimedOut
) -> list[Notice]:
    ending, duty = database.seals.write(event), isinstance(event, WorkflowTimedOut)
    has_reason = isinstance(event, WorkflowTerminated) and bool(event.reason)
    return await call(
        database, _END, runs, status_after(event), ending, may_split=duty, payloads=has_reason
    )


async def retry(database: Database, runs: Sequence[str], code: str | None = None) -> list[Notice]:
    return await call(database, _RETRY, runs, code)
