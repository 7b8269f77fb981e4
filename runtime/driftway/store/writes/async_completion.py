"""Activities that are completed from outside."""

from collections.abc import Sequence

from msgspec import Struct

from driftway.store.database import Database
from driftway.store.results import (
    Notification,
    call,
    call_for_notifications,
    columns,
    has_kind,
)


class Deferred(Struct, frozen=True, gc=False):
    run: str
    key: str
    attempt: int
    timeout: float | None
    """What is left of it, in seconds."""
    heartbeat_timeout: float | None
    delay: float | None
    """Seconds until the next attempt if one of those passes. None on the last attempt."""
    progress: str | None


_SECRET = "SELECT secret FROM driftway.secret"
_DEFER = "SELECT * FROM driftway.defer_tasks($1, $2, $3, $4, $5, $6, $7, $8)"
_ATTEMPT = "SELECT attempt FROM driftway.tasks WHERE key = $1"
_SETTLE = "SELECT * FROM driftway.complete_async_task(left($1, 36)::uuid, $1, $2, $3)"
_BEAT = "SELECT * FROM driftway.heartbeat_async_task(left($1, 36)::uuid, $1, $2)"


async def secret(database: Database) -> bytes:
    [(value,)] = await database.fetch(_SECRET)
    return bytes(value)


async def defer(database: Database, worker: str, tasks: Sequence[Deferred]) -> list[Notification]:
    batch = columns(
        tasks, "run", "key", "attempt", "timeout", "heartbeat_timeout", "delay", "progress"
    )
    return await call_for_notifications(database, _DEFER, worker, *batch, may_split=True)


async def attempt(database: Database, key: str) -> int:
    rows = await database.fetch(_ATTEMPT, key)
    return int(rows[0][0]) if rows else 1


async def settle(
    database: Database, key: str, message_id: str, outcome: str
) -> list[Notification] | None:
    """Record an activity's outcome. Return None if the activity has already ended."""
    # A line end, which no message's id can have, keeps these receipts apart from theirs.
    rows, notifications = await call(
        database, _SETTLE, key, f"{key}\n{message_id}", outcome, payloads=True
    )
    return None if has_kind(rows, "closed") else notifications


async def beat(database: Database, key: str, progress: str | None) -> bool:
    """Record a heartbeat. Return False if the activity has already ended."""
    rows, _ = await call(database, _BEAT, key, progress, payloads=progress is not None)
    return not has_kind(rows, "closed")
