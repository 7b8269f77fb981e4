"""Resetting a run: starting it again from one of its earlier turns."""

from collections.abc import Sequence

import asyncpg
from msgspec import Struct
from msgspec.structs import replace

from driftway.model import events as e
from driftway.model.attributes import Value
from driftway.model.ids import new_id, new_turn_id, task_key
from driftway.store.database import Database
from driftway.store.reads.run_rows import RunRow
from driftway.store.results import Notification, TaskReady, call, call_for_notifications
from driftway.store.writes import queue_limits
from driftway.store.writes.turns import route_of


class ResetPlan(Struct, frozen=True, kw_only=True):
    """Its payloads come from `read_references`, so that a reset neither loads nor copies a blob."""

    turns: int
    """How many turns are kept."""
    ending: e.WorkflowTerminated
    """The event that closes the old run, if it is open."""
    event: e.WorkflowReset
    start: e.Start | None
    """The new run's start, if no turn is kept."""
    versions: dict[str, int]
    attributes: dict[str, Value]
    messages: Sequence[e.Message]
    children: Sequence[str]
    cancelled: Sequence[int]
    activities: Sequence[e.ActivityScheduled]
    outcomes: Sequence[e.Outcome] = ()
    """The outcomes of steps that the kept turns leave open, and that must not run again."""


_EXISTING = "SELECT id::text FROM driftway.runs WHERE id = ANY ($1) AND parent = $2"
_OPEN = "SELECT workflow_id FROM driftway.runs WHERE id = ANY ($1) AND closed_at IS NULL LIMIT 1"
_OUTCOMES = "SELECT body FROM driftway.inbox WHERE run_id = $1 AND generation = $2 ORDER BY n"
_ROUTE = "SELECT * FROM driftway.route_tasks($1, $2)"
_ARCHIVE_ATTRIBUTES = "UPDATE driftway.attributes SET run_id = $2 WHERE run_id = $1"
_SET_ATTRIBUTES = "SELECT driftway.set_attributes($1, $2)"
_NEEDS_PLAIN_KEYS = "SELECT FROM driftway.workers WHERE plain_keys LIMIT 1"
_EARLIER_RELEASE = """
SELECT name FROM driftway.workers
WHERE plain_keys AND expires_at > clock_timestamp() AND $1 = ANY (queues) AND $2 = ANY (workflows)
  AND driftway.serves_marker(markers, $3)
LIMIT 1
"""
_RESET = f"SELECT * FROM driftway.reset_run({', '.join(f'${n}' for n in range(1, 19))})"


async def existing_children(transaction: Database, run: RunRow, ids: Sequence[str]) -> set[str]:
    return {id for (id,) in await transaction.fetch(_EXISTING, ids, run.chain)}


async def unread_outcomes(transaction: Database, run: RunRow) -> list[str]:
    return [body for (body,) in await transaction.fetch(_OUTCOMES, run.chain, run.generation)]


async def one_open(transaction: Database, ids: Sequence[str]) -> str | None:
    """Return the workflow id of any one of these runs that is still open."""
    return next((id for (id,) in await transaction.fetch(_OPEN, ids)), None)


async def worker_of_earlier_release(database: Database, run: RunRow) -> str | None:
    """Return the name of a live worker from before schema 11 that could take the run's turns."""
    rows = await database.fetch(_EARLIER_RELEASE, run.queue, run.type, run.marker)
    return next((name for (name,) in rows), None)


async def reset(transaction: Database, run: RunRow, new: ResetPlan) -> list[Notification] | None:
    """Reset a run. Return None, and write nothing, if a new run has just taken its workflow id."""
    try:
        return await _reset(transaction, run, new)
    except asyncpg.UniqueViolationError as error:
        if error.as_dict().get("constraint_name") != "runs_workflow_id":
            raise
        return None


async def _reset(transaction: Database, run: RunRow, new: ResetPlan) -> list[Notification]:
    write = transaction.envelope.write_references
    archived = new_id()
    await transaction.fetch(_ARCHIVE_ATTRIBUTES, run.chain, archived)
    await transaction.fetch(_SET_ATTRIBUTES, run.chain, e.to_text(new.attributes))
    activities = new.activities
    turn_id = None if await transaction.fetch(_NEEDS_PLAIN_KEYS) else new_turn_id()
    keys = {a.step: task_key(run.chain, run.generation + 1, a.step, turn_id) for a in activities}
    notifications = await call_for_notifications(
        transaction,
        _RESET,
        run.chain,
        archived,
        new.turns,
        write(new.ending),
        write(new.event),
        None if new.start is None else write(new.start),
        e.to_text(new.versions) if new.versions else None,
        list(map(write, new.messages)),
        new.children,
        new.cancelled,
        list(map(write, new.outcomes)),
        list(keys.values()),
        [activity.step for activity in activities],
        [activity.queue or run.queue for activity in activities],
        [activity.name for activity in activities],
        [write(activity) for activity in activities],
        [activity.policy.total_timeout for activity in activities],
        [activity.policy.priority for activity in activities],
        payloads=True,
    )
    routes = [route_of(run, run.chain, keys[a.step], a) for a in activities]
    rows, _ = await call(transaction, _ROUTE, [run.chain], e.to_text(routes))
    routed = {key: marker for _, _, key, _, marker in rows}
    notifications = [
        replace(each, marker=routed.get(each.key, each.marker)) if type(each) is TaskReady else each
        for each in notifications
    ]
    keyed = {keys[a.step]: key for a in new.activities if (key := a.policy.limit_key)}
    if keyed:
        await queue_limits.key_tasks(transaction, keyed)
    return notifications
