"""Lease activity tasks, and record how their attempts end."""

from collections.abc import Mapping, Sequence

from msgspec import Struct

from driftway.store.database import Database
from driftway.store.results import (
    LeaseLost,
    Notification,
    Row,
    call,
    call_for_notifications,
    columns,
    has_kind,
)
from driftway.store.scan_cursor import ScanCursor, scan


class LeasedTask(Struct, frozen=True, gc=False):
    """What a worker needs to run a task. `call` and `progress` are as stored."""

    key: str
    run: str
    workflow_id: str
    attempt: int
    call: str
    deadline: float | None
    progress: str | None
    priority: int = 0
    has_run_key: bool = False
    """It takes turns with other tasks by its run's limit key."""


class FinishedAttempt(Struct, frozen=True, gc=False):
    """The end of one attempt. `outcome` and `progress` are as they will be stored."""

    run: str
    key: str
    attempt: int
    outcome: str
    retry_delay: float | None
    """Seconds until the next attempt. None if this is the activity's final outcome."""
    progress: str | None
    uses_attempt: bool = True
    """False if the code never ran, so that the next attempt has the same number."""


class ClaimedTask(Struct, frozen=True, gc=False):
    key: str
    permit: int | None
    """The permit that it took, if its queue or its limit key has a limit."""


class TaskClaim(Struct, frozen=True):
    """The leases that one claim or sweep took."""

    tasks: list[ClaimedTask]
    needs_sweep: bool
    """Some of the offered tasks are under a limit, and only a sweep can claim those."""
    next_due: float | None
    """Seconds until another task is due, if a sweep saw one."""


_CLAIM = "SELECT * FROM driftway.lease_tasks($1, $2, $3, 'stream')"
_LOAD = "SELECT * FROM driftway.load_tasks($1)"
_FINISH = "SELECT * FROM driftway.finish_tasks($1, $2, $3, $4, $5, $6, $7, $8)"
_RELEASE = "SELECT * FROM driftway.release_tasks($1, $2)"
_SAVE_PROGRESS = "SELECT * FROM driftway.save_progress($1, $2, $3)"
_EXPIRE = "SELECT * FROM driftway.expire_tasks($1)"
_SWEEP = "SELECT * FROM driftway.sweep_tasks($1, $2, $3, $4, $5, $6, $7)"
_HELD = "SELECT * FROM driftway.held_tasks($1, $2, $3)"


async def claim(database: Database, worker: str, keys: Sequence[str]) -> TaskClaim | LeaseLost:
    """Lease those of these tasks, offered by a stream, that the worker may run now."""
    rows, _ = await call(database, _CLAIM, worker, keys, len(keys))
    return _claim_of(rows)


async def sweep(
    database: Database,
    worker: str,
    queues: Sequence[str],
    markers: Sequence[str],
    names: Sequence[str],
    count: int,
    cursor: ScanCursor | None = None,
) -> TaskClaim | LeaseLost:
    """Lease up to `count` due tasks, including those that need a permit."""
    cursor = cursor or ScanCursor()
    rows = await scan(
        database, cursor, _SWEEP, worker, queues, markers, names, count, cursor.turns, scope=markers
    )
    return _claim_of(rows)


def _claim_of(rows: list[Row]) -> TaskClaim | LeaseLost:
    if has_kind(rows, "dead"):
        return LeaseLost()
    claimed = [
        ClaimedTask(key, int(permit) if permit else None)
        for kind, _, key, permit, _ in rows
        if kind == "task"
    ]
    delays = [float(seconds) for kind, _, seconds, *_ in rows if kind == "next"]
    return TaskClaim(claimed, has_kind(rows, "limited"), min(delays, default=None))


async def load(database: Database, keys: Sequence[str]) -> list[LeasedTask]:
    return [LeasedTask(*row) for row in await database.fetch(_LOAD, keys)]


async def finish(
    database: Database, worker: str, finished: Sequence[FinishedAttempt]
) -> list[Notification]:
    """End attempts. One that the worker no longer holds is ignored."""
    batch = columns(
        finished, "run", "key", "attempt", "outcome", "retry_delay", "progress", "uses_attempt"
    )
    return await call_for_notifications(database, _FINISH, worker, *batch, may_split=True)


async def release(database: Database, worker: str, keys: Sequence[str]) -> list[Notification]:
    """Give up leases, so that any worker can run the tasks. No attempt is used."""
    return await call_for_notifications(database, _RELEASE, worker, keys)


async def save_progress(database: Database, worker: str, saved: Mapping[str, str]) -> list[str]:
    """Store heartbeat progress by task key. Return the keys that were updated."""
    rows, _ = await call(database, _SAVE_PROGRESS, worker, list(saved), list(saved.values()))
    return [key for _, _, key, *_ in rows]


async def expire(database: Database, keys: Sequence[str]) -> list[Notification]:
    """Time out tasks that no worker holds. A worker times out its own."""
    return await call_for_notifications(database, _EXPIRE, keys, may_split=True)


async def held(
    database: Database, worker: str, cursor: ScanCursor | None = None, possible: Sequence[str] = ()
) -> dict[str, bool]:
    """Return the key of each task leased to the worker, and whether it is cancelled.

    While `cursor` is bounded, this looks only at the keys in `possible`.
    """
    rows = await scan(
        database, cursor, _HELD, worker, possible if cursor and cursor.bounded else ()
    )
    return {key: cancelled == "true" for kind, _, key, cancelled, _ in rows if kind == "task"}
