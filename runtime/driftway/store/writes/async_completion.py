"""Async completion: activities whose outcome is sent later by whoever holds their token."""

from collections.abc import Sequence

from msgspec import Struct

from driftway.store.database import Database
from driftway.store.results import Notification, call, call_for_notifications, columns, has_kind


class DeferredAttempt(Struct, frozen=True, gc=False):
    """An attempt whose code called `complete_later()`, and the timeouts that still apply."""

    run: str
    key: str
    attempt: int
    timeout: float | None
    """The seconds that remain of the attempt's timeout."""
    heartbeat_timeout: float | None
    retry_delay: float | None
    """Seconds until the next attempt if this one times out. None on the last attempt."""
    progress: str | None


class OpenTask(Struct, frozen=True):
    attempt: int
    activity: str
    workflow_type: str


_SECRET = "SELECT secret FROM driftway.secret"
_DEFER = "SELECT * FROM driftway.defer_tasks($1, $2, $3, $4, $5, $6, $7, $8)"
_FIND = """
SELECT attempt, name, (SELECT type FROM driftway.runs r WHERE r.id = t.run_id)
FROM driftway.tasks t WHERE key = $1
"""
_COMPLETE = "SELECT * FROM driftway.complete_async_task($1, $2, $3)"
_HEARTBEAT = "SELECT * FROM driftway.heartbeat_async_task($1, $2)"


async def secret(database: Database) -> bytes:
    """Return the key with which the namespace's activity tokens are signed."""
    [(value,)] = await database.fetch(_SECRET)
    return bytes(value)


async def defer(
    database: Database, worker: str, tasks: Sequence[DeferredAttempt]
) -> list[Notification]:
    """Give up the leases on these attempts, and leave Postgres to time them out."""
    batch = columns(
        tasks, "run", "key", "attempt", "timeout", "heartbeat_timeout", "retry_delay", "progress"
    )
    return await call_for_notifications(database, _DEFER, worker, *batch, may_split=True)


async def find(database: Database, key: str) -> OpenTask | None:
    return next((OpenTask(*row) for row in await database.fetch(_FIND, key)), None)


async def settle(
    database: Database, key: str, message_id: str, outcome: str
) -> list[Notification] | None:
    """Record an activity's outcome. Return None if the activity has already ended."""
    # No signal's or update's id contains a newline, so this receipt cannot collide with theirs.
    rows, notifications = await call(
        database, _COMPLETE, key, f"{key}\n{message_id}", outcome, payloads=True
    )
    return None if has_kind(rows, "closed") else notifications


async def beat(database: Database, key: str, progress: str | None) -> bool:
    """Record a heartbeat. Return False if the activity has already ended."""
    rows, _ = await call(database, _HEARTBEAT, key, progress, payloads=progress is not None)
    return not has_kind(rows, "closed")
