"""Read the stored data that is in no history: tasks' progress, and schedules' arguments."""

from collections.abc import Sequence

from msgspec import Struct

from driftway.store.database import Database
from driftway.store.reads.histories import RunScope


class BegunTask(Struct, frozen=True):
    """An unfinished activity that is running, waits for its token's holder, or has progress."""

    key: str
    workflow_id: str
    type: str
    name: str
    marker: str
    run_started_at: float
    result_pending: bool
    """Whether a worker is running it, or it waits for an async completion."""
    progress: str | None


class ScheduledStart(Struct, frozen=True):
    name: str
    type: str
    queue: str
    has_own_queue: bool
    """If not, its runs follow the queue that the workflow declares."""
    created_at: float
    start: str
    was_loaded: bool
    """Whether any worker has ever had its workflow."""
    was_an_activity: bool
    """Whether any worker has ever had an activity of that name."""


_PAGE = 200
_BEGUN_TASKS = f"""
SELECT t.key, r.workflow_id, r.type, t.name, t.marker, driftway.epoch_seconds(r.started_at),
       t.worker IS NOT NULL OR t.lapses_at IS NOT NULL, t.progress
FROM driftway.tasks t JOIN driftway.runs r ON r.id = t.run_id
WHERE t.key > $1 AND t.name = ANY ($2)
  AND (driftway.own_queue(t.queue) = ANY ($3) OR r.type = ANY ($5))
  AND driftway.serves_marker($4, t.marker) AND r.closed_at IS NULL
  AND (t.worker IS NOT NULL OR t.lapses_at IS NOT NULL OR t.progress IS NOT NULL)
ORDER BY t.key LIMIT {_PAGE}
"""
_SCHEDULES = f"""
SELECT name, type, coalesce(queue, driftway.declared_queue(type)), queue IS NOT NULL,
       driftway.epoch_seconds(created_at), start,
       EXISTS (SELECT FROM driftway.definitions d WHERE d.type = s.type),
       EXISTS (SELECT FROM driftway.contracts c WHERE c.kind = 'activity' AND c.name = s.type)
FROM driftway.schedules s WHERE name > $1 ORDER BY name LIMIT {_PAGE}
"""


async def begun_tasks(
    database: Database,
    after: str,
    names: Sequence[str],
    scope: RunScope,
) -> list[BegunTask]:
    """Return a page of tasks, in the order of their keys."""
    rows = await database.fetch(
        _BEGUN_TASKS, after, names, scope.queues, scope.markers, scope.types
    )
    return [BegunTask(*row) for row in rows]


async def scheduled_starts(database: Database, after: str) -> list[ScheduledStart]:
    """Return a page of schedules, paused or not, in the order of their names."""
    return [ScheduledStart(*row) for row in await database.fetch(_SCHEDULES, after)]
