"""Creating, pausing and firing schedules. A schedule's row is due at its next tick."""

from collections.abc import Sequence
from datetime import datetime
from operator import attrgetter

from msgspec import Struct

from driftway.model.ticks import Missed, Overlap, Timing
from driftway.store import plaintext
from driftway.store.database import Database
from driftway.store.results import Notification, call, columns


class NewSchedule(Struct, frozen=True, kw_only=True):
    id: str
    """Distinguishes schedules that have had the same name, and makes `create` safe to resend."""
    name: str
    type: str
    queue: str | None
    timeout: float | None
    attributes: str
    cron: str | None
    time_zone: str | None
    every: float | None
    created_at: datetime
    overlap: Overlap
    missed: Missed
    due_at: datetime | None
    """The next tick. None while it is paused."""
    priority: int = 0
    limit_key: str | None = None

    @property
    def timing(self) -> Timing:
        return Timing(self.cron, self.time_zone, self.every, self.created_at)


class ScheduleRow(NewSchedule, frozen=True, kw_only=True):
    started: int
    last_run: str | None
    last_skip_at: datetime | None
    last_skip: str | None
    now: datetime


class Firing(Struct, frozen=True):
    """What a worker has decided for a schedule that was due."""

    schedule: str
    due_at: datetime
    """The due time that the worker read. It is the fence: only one worker's firing applies."""
    next_at: datetime
    tick: datetime | None
    """The tick that starts a run, if any. Earlier ticks count as missed."""
    run: str
    workflow_id: str


class SkippedTick(Struct, frozen=True):
    schedule: str
    cause: str


class FiredTicks(Struct, frozen=True):
    count: int
    """How many schedules moved on to their next tick."""
    skipped: list[SkippedTick]
    notifications: list[Notification]


_READ = """
SELECT id::text, name, type, queue, timeout, attributes, cron, time_zone, every, created_at,
       overlap, missed, due_at, started, last_run, last_skip_at, last_skip, priority, limit_key,
       (SELECT driftway.now()) AS now
FROM driftway.schedules s
"""
_FIND = _READ + "WHERE name = $1"
_LIST = _READ + "WHERE name > $1 ORDER BY name LIMIT $2"
_DUE = f"""{_READ}
WHERE due_at <= (SELECT driftway.now()) AND id <> ALL ($1)
  AND NOT (overlap = 'wait' AND driftway.any_open(runs))
ORDER BY due_at LIMIT 200
"""
_CREATE = """
INSERT INTO driftway.schedules AS s (id, name, type, queue, timeout, attributes, cron, time_zone,
                                     every, created_at, overlap, missed, due_at, priority,
                                     limit_key, start)
VALUES ($1, $2, $3, $4, $5, $6, $7, $8, $9, $10, $11, $12, $13, $14, $15, $16)
ON CONFLICT (name) DO UPDATE SET id = s.id WHERE s.id = $1
RETURNING driftway.refer_from_text(id, 0, start)
"""
_CREATE_FIELDS = attrgetter(
    "id",
    "name",
    "type",
    "queue",
    "timeout",
    "attributes",
    "cron",
    "time_zone",
    "every",
    "created_at",
    "overlap",
    "missed",
    "due_at",
    "priority",
    "limit_key",
)
_START = "SELECT start FROM driftway.schedules WHERE id = $1"
_PAUSE = "UPDATE driftway.schedules SET due_at = NULL WHERE id = $1"
_RESUME = "UPDATE driftway.schedules SET due_at = $2 WHERE id = $1 AND due_at IS NULL"
_DELETE = """
DELETE FROM driftway.schedules WHERE id = $1 RETURNING driftway.release_schedule_blobs(id, name)
"""
_TRIGGER = "SELECT * FROM driftway.start_scheduled($1, $2, $3, 'never')"
_FIRE = "SELECT * FROM driftway.fire_schedules($1, $2, $3, $4, $5, $6)"


async def create(database: Database, new: NewSchedule, start: str) -> bool:
    """Create a schedule. Return False if the name is taken."""
    await plaintext.check(database)
    return bool(await database.fetch(_CREATE, *_CREATE_FIELDS(new), start))


async def find(database: Database, name: str) -> ScheduleRow | None:
    rows = await database.fetch(_FIND, name)
    return ScheduleRow(**rows[0]) if rows else None


async def page(database: Database, after: str, limit: int | None) -> list[ScheduleRow]:
    return [ScheduleRow(**row) for row in await database.fetch(_LIST, after, limit)]


async def start_of(database: Database, schedule: ScheduleRow) -> str | None:
    rows = await database.fetch(_START, schedule.id)
    return rows[0][0] if rows else None


async def pause(database: Database, schedule: ScheduleRow) -> None:
    await database.fetch(_PAUSE, schedule.id)


async def resume(database: Database, schedule: ScheduleRow, next_at: datetime) -> None:
    await database.fetch(_RESUME, schedule.id, next_at)


async def delete(database: Database, schedule: ScheduleRow) -> None:
    await database.fetch(_DELETE, schedule.id)


async def trigger(
    database: Database, schedule: ScheduleRow, run: str, workflow_id: str
) -> list[Notification] | None:
    """Start one run now. Return None if the schedule is deleted or the workflow id has run."""
    rows, notifications = await call(database, _TRIGGER, schedule.id, run, workflow_id)
    return notifications if rows or notifications else None


async def due(database: Database, exclude: Sequence[str]) -> list[ScheduleRow]:
    """Return a page of due schedules, most overdue first, without the ids in `exclude`."""
    return [ScheduleRow(**row) for row in await database.fetch(_DUE, exclude)]


async def fire(database: Database, firings: Sequence[Firing]) -> FiredTicks:
    batch = columns(firings, "schedule", "due_at", "next_at", "tick", "run", "workflow_id")
    rows, notifications = await call(database, _FIRE, *batch, may_split=True)
    skipped = [SkippedTick(name, cause) for kind, _, cause, name, _ in rows if kind == "skipped"]
    count = len(skipped) + sum(kind == "accepted" for kind, *_ in rows)
    return FiredTicks(count, skipped, notifications)
