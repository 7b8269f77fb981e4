"""Fleet-wide limits on a queue's activities, and the permits that workers hold under them."""

from collections.abc import Sequence

from driftway.model.admin import KeyLimits, QueueLimits
from driftway.store.database import Database
from driftway.store.reads.task_states import STATE
from driftway.store.results import Notification, call_for_notifications

_SET = "SELECT * FROM driftway.set_limits($1, $2, $3, $4, $5, $6)"
_SET_FOR_KEY = "SELECT * FROM driftway.set_key_limits($1, $2, $3, $4, $5, $6, $7)"
_LIMITS = f"""
SELECT queue, concurrency, per_key, rate, extract(epoch FROM period)::float8, taken.*,
       CASE WHEN taken.full_keys > 0 OR (driftway.free_permits(l.queue, driftway.now())).free = 0
                 OR EXISTS (SELECT FROM driftway.key_limits k WHERE k.queue = l.queue)
            THEN (SELECT count(*) FROM driftway.tasks t
                  WHERE t.queue = l.queue AND t.worker IS NULL AND {STATE} = 'held by a limit')
            ELSE 0 END,
       CASE WHEN rate IS NOT NULL
            THEN (SELECT coalesce(sum(count), 0) FROM driftway.admissions
                  WHERE queue = l.queue AND at > (SELECT driftway.now()) - l.period) END,
       open_runs
FROM driftway.limits l, LATERAL (
    SELECT coalesce(sum(n), 0)::bigint,
           count(*) FILTER (WHERE limit_key <> ''
                              AND n >= driftway.key_concurrency(l.queue, limit_key))
    FROM (SELECT limit_key, count(*) FROM driftway.places WHERE queue = l.queue
          GROUP BY limit_key) k (limit_key, n)) taken (running, full_keys)
WHERE queue = coalesce($1, queue) ORDER BY queue
"""
_KEY_LIMITS = """
SELECT queue, limit_key, weight, concurrency, rate, extract(epoch FROM period)::float8, open_runs
FROM driftway.key_limits WHERE queue = coalesce($1, queue) ORDER BY queue, limit_key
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
    open_runs: int | None = None,
) -> list[Notification]:
    """Change a queue's limits. None leaves a limit as it is, and `REMOVE_LIMIT` removes it."""
    return await call_for_notifications(
        database, _SET, queue, concurrency, per_key, rate, period, open_runs
    )


async def set_key_limits(
    database: Database,
    queue: str,
    key: str,
    concurrency: int | None,
    rate: int | None,
    period: float | None,
    open_runs: int | None,
    weight: int | None,
) -> list[Notification]:
    """Like `set_limits`, for one limit key."""
    return await call_for_notifications(
        database, _SET_FOR_KEY, queue, key, concurrency, rate, period, open_runs, weight
    )


async def limits(database: Database, queue: str | None = None) -> list[QueueLimits]:
    found = {row[0]: QueueLimits(*row) for row in await database.fetch(_LIMITS, queue)}
    for of_queue, *row in await database.fetch(_KEY_LIMITS, queue):
        if of_queue in found:
            found[of_queue].keys.append(KeyLimits(*row))
    return list(found.values())


async def key_tasks(transaction: Database, limit_keys: dict[str, str]) -> None:
    """Set limit keys, given by task key, in the transaction that creates the tasks."""
    await transaction.fetch(_SET_KEYS, list(limit_keys), list(limit_keys.values()))


async def held_permits(database: Database, worker: str) -> dict[int, str]:
    """Return the id of each of the worker's permits, and the key of its task."""
    return dict(await database.fetch(_HELD, worker))


async def release_permits(database: Database, permits: Sequence[int]) -> list[Notification]:
    return await call_for_notifications(database, _RELEASE, permits)
