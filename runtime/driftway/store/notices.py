"""What a routine tells its caller: verdicts on what it was asked, and whom to wake."""

from collections.abc import Iterable, Sequence
from typing import Any, Literal

from msgspec import Struct

from driftway.store.database import Database

Kind = Literal[
    # To be passed on through Redis.
    "wake",  # `run` has something to do, on the queue `target` and `marker`.
    "offer",  # The task `item`, of the activity named in `run`, is free on `target` and `marker`.
    "tell",  # The client `target` waits for `run`, or for the reply to its message `item`.
    "poke",  # The worker `target` holds a task that is cancelled or gone.
    "hand",  # The worker `target` may be able to move `run`.
    # On a turn.
    "lost",  # The run had moved on.
    "unread",  # It may not close over unread messages.
    "more",  # It was committed, and the inbox has more.
    "withheld",  # The task `item` was not leased to the worker, as its queue has limits.
    "blocked",
    "dead",  # The worker's lease has ended.
    "retired",  # No new run may get the marker.
    # On a start.
    "taken",  # The run `item`, with the status `target` and the type `marker`, has its id.
    # On a message, whose place in its batch is `item`.
    "accepted",
    "duplicate",
    "conflict",  # Its id was used for another handler, `target`.
    "closed",
    "missing",
    "gated",
    "full",
    # From sweeps.
    "run",
    "task",  # The task `item` is leased, with the place `target` if it is limited.
    "limited",  # Of the tasks that were offered, some may have to be claimed by a sweep.
    "next",
    "expired worker",
    "expired run",
    "expired task",
    "unmovable",
    "suspect",
    "tick",  # A schedule is due in `item` seconds.
    "skipped",  # A tick of the schedule `target` started no run, because `item`.
    "retention",  # Closed runs are kept for `item` seconds.
    "oldest reader",  # Code that is older than the schema version `item` must stop.
    "set aside",  # Work of the workflow id `target`, for the reason `item`.
]


class Notice(Struct, frozen=True, gc=False):
    """Fields that a kind does not use are None."""

    kind: Kind
    run: str
    item: str
    target: str
    marker: str


async def call(
    database: Database, statement: str, *args: Any, may_split: bool = False, payloads: bool = False
) -> list[Notice]:
    rows = await database.fetch(statement, *args, may_split=may_split, payloads=payloads)
    return [Notice(*row) for row in rows]


def columns(rows: Iterable[Sequence[Any]], width: int) -> list[Sequence[Any]]:
    """Rows as one array for each column, which is how a batch reaches a routine."""
    return list(zip(*rows, strict=True)) or [()] * width
