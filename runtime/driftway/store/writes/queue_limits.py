"""Fleet-wide limits on a queue's activities, and the permits that workers hold under them."""

from collections.abc import Sequence

from driftway.model.admin import QueueLimits
from driftway.store.database import Database
from driftway.store.reads.task_states import STATE
from driftway.store.results import Notification, call_for_notifications

_SET = "SELECT * FROM driftway.set_limits($1, $2, $3, $4, $5)"
_LIMITS = f"""
SELECT queue, concurrency, per_key, rate, extract(epoch FROM period)::float8, taken.*,
       CASE WHEN taken.full_keys > 0 OR (driftway.free_permits(l.queue, driftway.now())).free = 0
            THEN (SELECT count(*) FROM driftway.tasks t
                  WHERE t.queue = l.queue AND t.worker IS NULL AND {STATE} = 'held by a limit')
            ELSE 0 END,
       CASE WHEN rate IS NOT NULL
            THEN (SELECT coalesce(sum(count), 0) FROM driftway.admissions
                  WHERE queue = l.queue AND at > (SELECT driftway.now()) - l.period) END
FROM driftway.limits l, LATERAL (
    SELECT coalesce(sum(n), 0)::bigint, count(*) FILTER (WHERE limit_key <> '' AND n >= l.per_key)
    FROM (SELECT limit_key, count(*) FROM driftway.places WHERE queue = l.queue
          GROUP BY limit_key) k (limit_key, n)) taken (running, full_keys)
WHERE queue = coalesce($1, queue) ORDER BY queue
"""
_SET_KEYS = "SELECT driftway.set_limit_keys($1, $2)"
_HELD = "SELECT * FROM driftway.held_permits($1)"
_RELEASE = "SELECT * FROM driftway.release_permits($1)"


async def set_limits(
    database: Database,
    queue: str,
    concurrency: int | None,
    per_key: int | None,
    rate: int | None,
    period: float | None,
) -> list[Notification]:
    """Change a queue's limits. None leaves a limit as it is, and `REMOVE_LIMIT` removes it."""
    return await call_for_notifications(database, _SET, queue, concurrency, per_key, rate, period)


async def limits(database: Database, queue: str | None = None) -> list[QueueLimits]:
    return [QueueLimits(*row) for row in await database.fetch(_LIMITS, queue)]


async def key_tasks(transaction: Database, limit_keys: dict[str, str]) -> None:
    """Set limit keys, given by task key, in the transaction that creates the tasks."""
    await transaction.fetch(_SET_KEYS, list(limit_keys), list(limit_keys.values()))


async def held_permits(database: Database, worker: str) -> dict[int, str]:
    """Return the id of each of the worker's permits, and the key of its task."""
    return dict(await database.fetch(_HELD, worker))


async def release_permits(database: Database, permits: Sequence[int]) -> list[Notification]:
    return await call_for_notifications(database, _RELEASE, permits)
