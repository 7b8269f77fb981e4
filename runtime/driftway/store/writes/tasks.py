"""Leasing activities, and ending their attempts."""

from collections.abc import Mapping, Sequence

from msgspec import Struct
from msgspec.structs import astuple

from driftway.store.database import Database
from driftway.store.notices import Notice, call, columns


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


_CLAIM = "SELECT * FROM driftway.claim_tasks($1, $2)"
_LOAD = "SELECT * FROM driftway.load_tasks($1)"
_FINISH = "SELECT * FROM driftway.finish_tasks($1, $2, $3, $4, $5, $6, $7, $8)"
_RELEASE = "SELECT * FROM driftway.release_tasks($1, $2, false)"
_SAVE_PROGRESS = "SELECT * FROM driftway.save_progress($1, $2, $3)"
_EXPIRE = "SELECT * FROM driftway.expire_tasks($1)"
_SWEEP = "SELECT * FROM driftway.sweep_tasks($1, $2, $3, $4, $5)"
_LANE = "SELECT queue, name FROM driftway.tasks WHERE key = $1"
_HELD = "SELECT * FROM driftway.held_tasks($1)"


async def claim(database: Database, worker: str, keys: Sequence[str]) -> list[Notice]:
    return await call(database, _CLAIM, worker, keys)


async def sweep(
    database: Database,
    worker: str,
    queues: Sequence[str],
    markers: Sequence[str],
    names: Sequence[str],
    room: int,
) -> list[Notice]:
    return await call(database, _SWEEP, worker, queues, markers, names, room)


async def load(database: Database, keys: Sequence[str]) -> list[LeasedTask]:
    return [LeasedTask(*row) for row in await database.fetch(_LOAD, keys)]


async def lane_of(database: Database, key: str) -> tuple[str, str] | None:
    """The task's queue and activity."""
    return next(((queue, name) for queue, name in await database.fetch(_LANE, key)), None)


async def finish(database: Database, worker: str, ends: Sequence[FinishedAttempt]) -> list[Notice]:
    batch = columns(map(astuple, ends), 7)
    return await call(database, _FINISH, worker, *batch, may_split=True)


async def release(database: Database, worker: str, keys: Sequence[str]) -> list[Notice]:
    return await call(database, _RELEASE, worker, keys)


async def save_progress(database: Database, worker: str, saved: Mapping[str, str]) -> list[str]:
    """The keys whose progress was saved."""
    notices = await call(database, _SAVE_PROGRESS, worker, list(saved), list(saved.values()))
    return [notice.item for notice in notices]


async def expire(database: Database, keys: Sequence[str]) -> list[Notice]:
    return await call(database, _EXPIRE, keys, may_split=True)


async def held(database: Database, worker: str) -> dict[str, bool]:
    """The keys that are leased to the worker, and whether each is cancelled."""
    return dict(await database.fetch(_HELD, worker))
