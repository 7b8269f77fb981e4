"""Moving a namespace's clock, for the test kit."""

from collections.abc import Sequence

from msgspec import Struct

from driftway.store.database import Database


class Horizon(Struct, frozen=True):
    now: float
    due: float | None
    """When the next timer, retry, tick or timeout is due. Not after `now` if work is waiting."""
    queues: list[str]
    """The queues that have open runs or tasks."""


_HORIZON = """
WITH work (queue, due) AS (
    SELECT queue, CASE WHEN start IS NOT NULL OR sent > read THEN started_at ELSE due_at END
    FROM driftway.runs
    WHERE status = 'running' AND type = ANY ($1) AND NOT driftway.is_paused(queue)
      AND NOT (driftway.awaits_admission(queue, limit_key, start IS NOT NULL, generation, admitted)
               AND driftway.room_for_runs(queue, limit_key) = 0)
    UNION ALL
    SELECT queue, CASE WHEN worker IS NOT NULL THEN 'epoch'
                       WHEN lapses_at IS NOT NULL THEN lapses_at
                       ELSE greatest(CASE WHEN failure IS NULL THEN 'epoch' ELSE due_at END,
                                     opens_at, key_opens_at) END
    FROM driftway.tasks LEFT JOIN (
        SELECT queue, opens_at FROM driftway.limits, driftway.free_permits(queue, driftway.now())
    ) rates USING (queue) LEFT JOIN (
        SELECT queue AS key_queue, limit_key AS rated_key, min(expires_at) AS key_opens_at
        FROM driftway.key_admissions
        WHERE expires_at > driftway.now() GROUP BY queue, limit_key
        HAVING driftway.free_key_rate(queue, limit_key) <= 0
    ) key_rates ON key_queue = queue AND rated_key = driftway.base_key(limit_key)
    WHERE name = ANY ($2) AND (worker IS NOT NULL OR NOT driftway.is_paused(queue))
)
SELECT driftway.epoch_seconds(driftway.now()) AS now,
       driftway.epoch_seconds(least(
           (SELECT min(due) FROM work),
           (SELECT min(due_at) FROM driftway.schedules
            WHERE type = ANY ($1) AND NOT (overlap = 'wait' AND driftway.any_open(runs))),
           (SELECT min(deadline) FROM driftway.runs WHERE closed_at IS NULL),
           (SELECT min(deadline) FROM driftway.tasks))) AS due,
       ARRAY(SELECT DISTINCT driftway.own_queue(queue) FROM work) AS queues
"""
_SKIP_TO = """
UPDATE driftway.clock SET skew = greatest(skew, make_interval(
    secs => $1 - driftway.epoch_seconds(clock_timestamp())))
"""


async def horizon(database: Database, types: Sequence[str], activities: Sequence[str]) -> Horizon:
    """Return what is due next for workers with this code, under any compatibility marker."""
    [row] = await database.fetch(_HORIZON, types, activities)
    return Horizon(**row)


async def skip_to(database: Database, moment: float) -> None:
    """Move the clock forward to `moment`. It never moves back."""
    await database.fetch(_SKIP_TO, moment)
