"""Rollout policies and their log, and retiring and counting work by compatibility marker."""

from collections.abc import Sequence

from msgspec import Struct

from driftway.model.admin import Change, Policy
from driftway.model.events import WorkflowUpgraded, to_text
from driftway.store.database import Database
from driftway.store.results import ChangedRuns, MarkerRetired, call, has_kind, runs_of


class OpenWork(Struct, frozen=True):
    """The open runs of one type, or the tasks of one activity, on one queue and marker."""

    queue: str
    marker: str
    workflow: str
    activity: str
    open: int
    blocked: int


_LOCK_POLICIES = "LOCK TABLE driftway.rollouts IN EXCLUSIVE MODE"
_POLICIES = """
SELECT queue, current, ramp, percent, earlier, changed_at,
       (SELECT max(id) FROM driftway.rollout_log l WHERE l.queue = p.queue) AS change
FROM driftway.rollouts p ORDER BY queue
"""
_SET_POLICY = """
INSERT INTO driftway.rollouts VALUES ($1, $2, $3, $4, $5, now())
ON CONFLICT (queue) DO UPDATE
SET current = $2, ramp = $3, percent = $4, earlier = $5, changed_at = now()
"""
_RECORD = """
INSERT INTO driftway.rollout_log (operator, action, queue, marker, detail)
VALUES ($1, $2, $3, $4, $5)
"""
_MAY_RECORD = """
SELECT has_table_privilege('driftway.rollout_log', 'INSERT')
       AND NOT current_setting('transaction_read_only')::boolean
"""
_LOG = """
SELECT id, at, operator, action, queue, marker, detail FROM driftway.rollout_log
ORDER BY id DESC LIMIT $1
"""
# The entries of one change share their transaction's time.
_ENTRIES_OF_CHANGE = """
SELECT queue, id FROM driftway.rollout_log
WHERE queue IS NOT NULL AND at = (SELECT at FROM driftway.rollout_log WHERE id = $1::numeric)
"""
_STARTING_QUEUES = """
SELECT driftway.declared_queue(type), array_agg(type) FROM unnest($1::text[]) t (type) GROUP BY 1
"""
_WORKFLOW_QUEUES = "SELECT DISTINCT coalesce(queue, 'default') FROM driftway.definitions"
_RETIRED = "SELECT marker FROM driftway.retired WHERE marker = ANY ($1)"
_LOCK_MARKER = "SELECT driftway.hold_markers($1)"
_BLOCK_STARTS = "SELECT pg_advisory_xact_lock(driftway.marker_lock($1))"
_OPEN_RUNS = """
SELECT count(*) OVER (), workflow_id FROM (
    SELECT workflow_id FROM driftway.runs WHERE marker = $1 AND closed_at IS NULL
    UNION
    SELECT (SELECT workflow_id FROM driftway.runs r WHERE r.id = t.run_id)
    FROM driftway.tasks t WHERE marker = $1 AND other_service) needing
LIMIT 3
"""
_UPGRADE_TASKS = """
UPDATE driftway.tasks SET marker = $2, due_at = driftway.not_before(due_at, driftway.now())
WHERE key = ANY (ARRAY(
    SELECT key FROM driftway.tasks
    WHERE marker = $1 AND other_service AND name = ANY ($3)
      AND (cardinality($4::text[]) = 0 OR driftway.own_queue(queue) = ANY ($4))
      AND driftway.hold_markers(ARRAY[$2]) = '{}'
    FOR UPDATE SKIP LOCKED))
RETURNING true
"""
_RETIRE = "INSERT INTO driftway.retired VALUES ($1) ON CONFLICT DO NOTHING"
_UNRETIRE = "DELETE FROM driftway.retired WHERE marker = $1"
_UPGRADE = "SELECT * FROM driftway.upgrade_runs($1, $2, $3, $4, $5)"
# One statement, so that a run that starts a child or continues as new is always counted.
_OPEN_WORK = """
SELECT driftway.own_queue(queue) AS queue, marker, type AS workflow, '' AS activity,
       count(*) AS open, 0 AS blocked
FROM driftway.runs WHERE closed_at IS NULL GROUP BY queue, marker, type
UNION ALL
SELECT driftway.own_queue(queue), marker, type, '', 0, count(*)
FROM driftway.runs WHERE block IS NOT NULL AND status = 'blocked' GROUP BY queue, marker, type
UNION ALL
SELECT driftway.own_queue(queue), marker, '', name, count(*), 0
FROM driftway.tasks GROUP BY queue, marker, name
"""


async def lock_policies(transaction: Database) -> None:
    """Serialize changes to policies. Starts only read policies, so they do not wait."""
    await transaction.fetch(_LOCK_POLICIES)


async def policies(database: Database) -> list[Policy]:
    return [Policy(**row) for row in await database.fetch(_POLICIES)]


async def set_policy(transaction: Database, new: Policy) -> None:
    await transaction.fetch(_SET_POLICY, new.queue, new.current, new.ramp, new.percent, new.earlier)


async def record(
    database: Database,
    operator: str,
    action: str,
    queue: str | None,
    marker: str | None,
    detail: str,
) -> None:
    """Add an entry to the rollout log."""
    await database.fetch(_RECORD, operator, action, queue, marker, detail)


async def may_record(database: Database) -> bool:
    """Return False for a role that cannot write to the rollout log, and on a read replica."""
    [(allowed,)] = await database.fetch(_MAY_RECORD)
    return bool(allowed)


async def log(database: Database, limit: int) -> list[Change]:
    return [Change(**row) for row in await database.fetch(_LOG, limit)]


async def entries_of_change(database: Database, id: int) -> dict[str, int]:
    """Return, by queue, the ids of the log entries that were written together with this one."""
    return dict(await database.fetch(_ENTRIES_OF_CHANGE, id))


async def starting_queues(database: Database, types: Sequence[str]) -> dict[str, set[str]]:
    """Group workflow types by the queue on which they start if the caller names none."""
    return {queue: set(found) for queue, found in await database.fetch(_STARTING_QUEUES, types)}


async def workflow_queues(database: Database) -> set[str]:
    """Return the queues on which any build's workflows have started by default."""
    return {queue for (queue,) in await database.fetch(_WORKFLOW_QUEUES)}


async def retired_among(database: Database, markers: Sequence[str]) -> set[str]:
    return {marker for (marker,) in await database.fetch(_RETIRED, markers)}


async def lock_marker(transaction: Database, marker: str) -> bool:
    """Prevent retirement of the marker until the commit. Return False if it is already retired."""
    [(retired,)] = await transaction.fetch(_LOCK_MARKER, [marker])
    return not retired


async def retire(transaction: Database, marker: str) -> tuple[int, list[str]]:
    """Retire the marker unless open runs need it. Return their count and a few workflow ids."""
    await transaction.fetch(_BLOCK_STARTS, marker)
    if rows := await transaction.fetch(_OPEN_RUNS, marker):
        return rows[0][0], [id for _, id in rows]
    await transaction.fetch(_RETIRE, marker)
    return 0, []


async def unretire(transaction: Database, marker: str) -> None:
    await transaction.fetch(_UNRETIRE, marker)


async def open_work(database: Database) -> list[OpenWork]:
    return [OpenWork(**row) for row in await database.fetch(_OPEN_WORK)]


async def upgrade(
    database: Database, runs: Sequence[str], seqs: Sequence[int], event: WorkflowUpgraded
) -> ChangedRuns | MarkerRetired:
    """Move runs to another compatibility marker, skipping any that is no longer at its `seq`."""
    args = (runs, seqs, event.previous, event.compatibility, to_text(event))
    rows, notifications = await call(database, _UPGRADE, *args)
    if has_kind(rows, "retired"):
        return MarkerRetired()
    return ChangedRuns(runs_of(rows, "accepted"), notifications)


async def upgrade_tasks_of_other_services(
    database: Database, event: WorkflowUpgraded, activities: Sequence[str], queues: Sequence[str]
) -> int:
    """Move other services' calls of these activities to the new marker, and return how many."""
    args = event.previous, event.compatibility, activities, queues
    return len(await database.fetch(_UPGRADE_TASKS, *args))
