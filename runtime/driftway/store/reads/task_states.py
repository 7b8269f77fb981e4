"""SQL conditions on the state of a task, whose table must have the alias `t`.

Their subqueries do not depend on the task, so Postgres runs each once for a statement.
"""

from typing import Final

HELD: Final = """(t.due_at <= (SELECT driftway.now()) AND (
    t.queue IN (SELECT queue FROM driftway.limits
                WHERE (driftway.free_permits(queue, driftway.now())).free = 0)
    OR (t.limit_key <> '' AND (t.queue, driftway.base_key(t.limit_key)) IN (
        SELECT * FROM (SELECT queue, limit_key FROM driftway.places
                       UNION SELECT queue, limit_key FROM driftway.key_limits) k
        WHERE driftway.free_key_permits(queue, limit_key, '{}') = 0)))) IS TRUE"""
"""It is due, but its queue's limits have no free permit for it."""


def served(table: str, column: str, names: str) -> str:
    """Return the condition that a live worker can take this run or task.

    `names` is the array in `workers` that must have the value of `column`.
    """
    offered = f"""
        FROM (SELECT DISTINCT queues, markers, {names} AS names FROM driftway.workers
              WHERE expires_at > statement_timestamp() AND NOT draining) w,
             unnest(queues) q, unnest(markers) m, unnest(names) n"""
    work = f"driftway.own_queue({table}.queue), {table}.{column}"
    return f"""(({work}, {table}.marker) IN (SELECT q, n, m {offered})
                OR ({work}) IN (SELECT q, n {offered} WHERE m = '*')) IS TRUE"""


SERVED: Final = served("t", "name", "activities")
STATE: Final = f"""CASE
    WHEN t.worker IS NOT NULL THEN CASE WHEN t.cancelled THEN 'cancelling' ELSE 'running' END
    WHEN t.fatal IS NOT NULL THEN 'set aside'
    WHEN t.lapses_at IS NOT NULL THEN 'to be completed from outside'
    WHEN driftway.is_paused(t.queue) THEN 'paused'
    WHEN NOT {SERVED} THEN 'waiting for a compatible worker'
    WHEN {HELD} THEN 'held by a limit'
    WHEN t.failure IS NOT NULL THEN 'retrying' ELSE 'queued' END"""
"""The state that a run's description shows for it."""
