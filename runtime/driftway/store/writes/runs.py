"""What clients write: starts, messages, terminations and repairs."""

from collections.abc import Sequence
from enum import Enum
from typing import TypeAlias, cast

from msgspec import DecodeError, Struct

from driftway.model.attributes import Value
from driftway.model.events import (
    CancelRequested,
    Message,
    SignalReceived,
    WorkflowCancelled,
    WorkflowTerminated,
    WorkflowTimedOut,
    decode_delivery,
    to_text,
)
from driftway.model.status import Reuse, Status, status_after
from driftway.store.database import Database
from driftway.store.results import (
    ChangedRuns,
    MarkerRetired,
    Notification,
    Row,
    RunReady,
    array_literal,
    call,
    columns,
    names_literal,
    runs_of,
)


class StartExtras(Struct, frozen=True):
    """The options that most starts do not use. They travel as one JSON parameter."""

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
    """The caller named this run's compatibility marker, so no rollout policy applies."""
    reuse: Reuse = "always"
    handler: str | None = None
    """The handler of the message that `start` carries."""
    extras: StartExtras | None = None
    priority: int = 0
    limit_key: str | None = None


class NewMessage(Struct, frozen=True, gc=False):
    workflow_id: str
    run: str | None
    """None means the latest run with that workflow id."""
    id: str
    body: str
    watcher: str | None
    """The client to notify when an update has its reply."""
    most_unread: int | None
    """Refuse the message if the inbox has this many unread entries. None means no limit."""
    handler: str | None = None
    """The handler's kind and name. A later message with this id must have the same handler."""
    may_start: bool = False
    """Sent by `signal_with_start`, so the id is deduplicated across the workflow id's runs."""
    has_payload: bool = True
    types: str | None = None
    """The workflow types that it was checked against, one on a line. None if it needs no check."""
    log_entry: str | None = None
    """What to add to the run's action log, if the message is accepted."""


class IdTaken(Struct, frozen=True):
    """A start was refused because this other run has the workflow id."""

    run: str
    status: Status
    type: str


StartResult: TypeAlias = RunReady | IdTaken | MarkerRetired
"""`RunReady` means that the run now exists. The caller must publish it."""


class MessageAccepted(Struct, frozen=True, gc=False):
    run: str
    duplicate: bool
    """The run already had a message with this id, so nothing was added to its inbox."""


class MessageIdConflict(Struct, frozen=True):
    """The run already had a message with this id, for another handler."""

    handler: str


class TypeNotChecked(Struct, frozen=True):
    """Nothing was stored. Check the message against the run's workflow type, and send it again."""

    type: str


class MessageRefused(Enum):
    RUN_NOT_FOUND = "missing"
    RUN_CLOSED = "closed"
    RUN_CLOSING = "gated"
    """The run is briefly refusing messages so that it can close. Send the message again."""
    INBOX_FULL = "full"


SendResult: TypeAlias = MessageAccepted | MessageIdConflict | MessageRefused

# JSON goes as text, because an application's connection may have a JSON codec of its own.
_START = """
SELECT * FROM driftway.create_runs(
    $1::text::uuid[], $2, $3::text::text[], $4::text::text[], $5::text::text[], $6,
    $7::text::float8[], $8, $9::text::boolean[], $10::text::text[], $11::text::text[], $12,
    $13::text::json, $14, $15)
"""
_HOLDERS = "SELECT * FROM driftway.id_holders($1, $2, $3)"
_START_RECEIPT = """
SELECT s.run_id::text, coalesce(r.handler, $3)
FROM driftway.start_receipts s LEFT JOIN driftway.receipts r USING (run_id, message_id)
WHERE s.workflow_id = $1 AND s.message_id = $2
"""
_SEND = """
SELECT * FROM driftway.accept_messages($1, $2, $3, $4, $5, $6, $7, $8, $9, $10, _log_entries => $11)
"""
_WATCH = "SELECT driftway.watch_runs($1, $2, $3)"
_END = "SELECT * FROM driftway.end_runs($1, $2, $3, false)"
_DELIVER_DEFERRED = "SELECT * FROM driftway.deliver_deferred()"
_RETRY = "SELECT * FROM driftway.retry_runs($1, $2)"


async def start(database: Database, runs: Sequence[NewRun], watcher: str) -> dict[str, StartResult]:
    """Start runs, and return the results by run id. A start that lost a race has no result."""
    batch = (
        array_literal([run.id for run in runs]),
        [run.workflow_id for run in runs],
        names_literal([run.type for run in runs]),
        names_literal([run.queue for run in runs]),
        names_literal([run.marker for run in runs]),
        [run.start for run in runs],
        array_literal([run.timeout for run in runs]),
        [run.message_id for run in runs],
        array_literal([run.chosen for run in runs]),
        names_literal([run.reuse for run in runs]),
        names_literal([run.handler for run in runs]),
    )
    given = [run.extras for run in runs if run.extras is not None]
    extras = to_text(given) if given else None
    ranked = [run for run in runs if run.priority or run.limit_key]
    ranks = columns(runs, "priority", "limit_key") if ranked else (None, None)
    rows, ready = await call(
        database, _START, *batch, watcher, extras, *ranks, may_split=True, payloads=True
    )
    results: dict[str, StartResult] = dict.fromkeys(runs_of(rows, "retired"), MarkerRetired())
    results.update((each.run, each) for each in ready if type(each) is RunReady)
    results.update(_taken_ids(rows))
    return results


async def holder(database: Database, run: NewRun) -> IdTaken | None:
    """Return the run that keeps this one from having its workflow id, if there is one."""
    rows, _ = await call(database, _HOLDERS, [run.id], [run.workflow_id], [run.reuse])
    return _taken_ids(rows).get(run.id)


async def start_receipt(database: Database, run: NewRun) -> tuple[str, str] | None:
    """Return the run and the handler of an earlier start with this workflow id and message id."""
    rows = await database.fetch(_START_RECEIPT, run.workflow_id, run.message_id, run.handler)
    return (rows[0][0], rows[0][1]) if rows else None


def _taken_ids(rows: list[Row]) -> dict[str, IdTaken]:
    return {
        run: IdTaken(holder, cast(Status, status), workflow_type)
        for kind, run, holder, status, workflow_type in rows
        if kind == "taken"
    }


async def send(
    database: Database, messages: Sequence[NewMessage]
) -> tuple[list[SendResult | TypeNotChecked], list[Notification]]:
    """Add messages to their runs' inboxes. The results are in the order of the messages."""
    batch = columns(
        messages,
        "workflow_id",
        "run",
        "id",
        "body",
        "watcher",
        "most_unread",
        "handler",
        "may_start",
    )
    payloads = any(message.has_payload for message in messages)
    closings = [closing_event(m.body) if m.most_unread is None else None for m in messages]
    types = [message.types for message in messages]
    checks = None if types.count(None) == len(types) else types
    entries = [message.log_entry for message in messages]
    logged = entries if any(entries) else None
    rows, notifications = await call(
        database, _SEND, *batch, closings, checks, logged, may_split=True, payloads=payloads
    )
    results: dict[int, SendResult | TypeNotChecked] = {}
    for kind, run, position, handler, _ in rows:
        match kind:
            case "accepted" | "duplicate":
                results[int(position)] = MessageAccepted(run, duplicate=kind == "duplicate")
            case "conflict":
                results[int(position)] = MessageIdConflict(handler)
            case "unchecked":
                results[int(position)] = TypeNotChecked(handler)
            case _:
                results[int(position)] = MessageRefused(kind)
    return [results[position] for position in sorted(results)], notifications


def handler_label(message: Message) -> str | None:
    """Return the label that is stored with a message's id.

    It tells a repeat of the message apart from another message that reuses the id.
    """
    if isinstance(message, CancelRequested):
        return None
    return f"{'signal' if isinstance(message, SignalReceived) else 'update'} {message.name}"


def closing_event(cancel: str) -> str | None:
    """Return the event with which this cancel closes a delayed run, or None if it is encoded."""
    try:
        request = decode_delivery(cancel)
    except DecodeError:
        return None
    assert isinstance(request, CancelRequested)
    return to_text(WorkflowCancelled(request.reason))


async def watch(database: Database, keys: Sequence[tuple[str, str | None]], watcher: str) -> None:
    """Have the client `watcher` notified when these runs close or block, or reply to an update."""
    runs, message_ids = zip(*keys, strict=True)
    await database.fetch(_WATCH, runs, message_ids, watcher, may_split=True)


async def end(
    database: Database, runs: Sequence[str], event: WorkflowTerminated | WorkflowTimedOut
) -> ChangedRuns:
    """Close those of the runs that are open. An operator's termination is in `actions`."""
    ending = database.envelope.write(event)
    rows, notifications = await call(
        database, _END, runs, status_after(event), ending, may_split=True
    )
    return ChangedRuns(runs_of(rows, "accepted"), notifications)


async def deliver_deferred(database: Database) -> ChangedRuns:
    """Give runs what their parents and children left for them while a transaction held them."""
    rows, notifications = await call(database, _DELIVER_DEFERRED)
    return ChangedRuns(runs_of(rows, "accepted"), notifications)


async def retry(database: Database, runs: Sequence[str], code: str | None = None) -> ChangedRuns:
    """Unblock runs. With a source digest, skip the runs that this build has already refused."""
    rows, notifications = await call(database, _RETRY, runs, code, may_split=code is not None)
    woken = {each.run for each in notifications if type(each) is RunReady}
    return ChangedRuns(woken | runs_of(rows, "accepted"), notifications)
