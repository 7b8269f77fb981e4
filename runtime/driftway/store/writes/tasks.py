"""Leasing activities, and ending their attempts."""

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


class LeasedTask(Struct, frozen=True, gc=False):
    key: str
    run: str
    workflow_id: str
    attempt: int
    call: str
    deadline: float | None
    progress: str | None


class FinishedAttempt(Struct, frozen=True, gc=False):
    run: str
    key: str
    attempt: int
    outcome: str
    delay: float | None
    """Seconds until the next attempt. None if this outcome is the activity's."""
    progress: str | None
    spent: bool = True
    """False if the code never ran, so that the next attempt has the same number."""


class ClaimedTask(Struct, frozen=True, gc=False):
    key: str
    permit: int | None
    """The permit that it took, if its queue or its limit key has a limit."""


class TaskClaim(Struct, frozen=True):
    tasks: list[ClaimedTask]
    limited: bool
    """Some of the offered tasks are under a limit, and only a sweep can claim those."""
    next_due: float | None
    """Seconds until another task is due, if a sweep saw one."""


_CLAIM = "SELECT * FROM driftway.claim_tasks($1, $2)"
_LOAD = "SELECT * FROM driftway.load_tasks($1)"
_FINISH = "SELECT * FROM driftway.finish_tasks($1, $2, $3, $4, $5, $6, $7, $8)"
_RELEASE = "SELECT * FROM driftway.release_tasks($1, $2, false)"
_SAVE_PROGRESS = "SELECT * FROM driftway.save_progress($1, $2, $3)"
_EXPIRE = "SELECT * FROM driftway.expire_tasks($1)"
_SWEEP = "SELECT * FROM driftway.sweep_tasks($1, $2, $3, $4, $5)"
_LANE = "SELECT queue, name FROM driftway.tasks WHERE key = $1"
_HELD = "SELECT * FROM driftway.held_tasks($1)"


async def claim(database: Database, worker: str, keys: Sequence[str]) -> TaskClaim | LeaseLost:
    rows, _ = await call(database, _CLAIM, worker, keys)
    return _claim_of(rows)


async def sweep(
    database: Database,
    worker: str,
    queues: Sequence[str],
    markers: Sequence[str],
    names: Sequence[str],
    room: int,
) -> TaskClaim | LeaseLost:
    rows, _ = await call(database, _SWEEP, worker, queues, markers, names, room)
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


async def lane_of(database: Database, key: str) -> tuple[str, str] | None:
    """The task's queue and activity."""
    return next(((queue, name) for queue, name in await database.fetch(_LANE, key)), None)


async def finish(
    database: Database, worker: str, ends: Sequence[FinishedAttempt]
) -> list[Notification]:
    batch = columns(ends, "run", "key", "attempt", "outcome", "delay", "progress", "spent")
    return await call_for_notifications(database, _FINISH, worker, *batch, may_split=True)


async def release(database: Database, worker: str, keys: Sequence[str]) -> list[Notification]:
    return await call_for_notifications(database, _RELEASE, worker, keys)


async def save_progress(database: Database, worker: str, saved: Mapping[str, str]) -> list[str]:
    """The keys whose progress was saved."""
    rows, _ = await call(database, _SAVE_PROGRESS, worker, list(saved), list(saved.values()))
    return [key for _, _, key, *_ in rows]


async def expire(database: Database, keys: Sequence[str]) -> list[Notification]:
    return await call_for_notifications(database, _EXPIRE, keys, may_split=True)


async def held(database: Database, worker: str) -> dict[str, bool]:
    """The keys that are leased to the worker, and whether each is cancelled."""
    return dict(await database.fetch(_HELD, worker))
