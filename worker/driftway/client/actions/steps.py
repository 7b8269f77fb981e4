"""Retry an activity that is waiting, or give its outcome."""

from collections.abc import Callable

from msgspec import Raw
from msgspec.structs import replace

from driftway.client.actions.performing import Effect, Target
from driftway.model.events import ActivityCompleted, ActivityFailed
from driftway.model.failures import Failure
from driftway.model.ids import new_id
from driftway.model.payloads.serializer import brief
from driftway.store.blobs import writing
from driftway.store.reads import run_rows
from driftway.store.results import Notification
from driftway.store.writes import actions, async_completion
from driftway.store.writes.actions import LockedTask

_STEPS_NAMED = 10
_LOGGED_BYTES = 2000


async def retry(step: str, args: Raw | None, keywords: Raw | None, target: Target) -> Effect:
    changed = args is not None or keywords is not None
    tasks = await _waiting(target, step, only_one=changed)
    call, given = None, ""
    if changed:
        old = await actions.call_of(target.transaction, tasks[0])
        call = replace(old, args=args or old.args, keywords=keywords or old.keywords)
        await target.connection.known_builds.check_call(target.run.type, call)
        given = " ".join(brief(part, _LOGGED_BYTES) for part in (args, keywords) if part)
    notifications: list[Notification] = []
    for task in tasks:
        notifications += await actions.retry_task(target.transaction, target.run.chain, task, call)
    how = ", with other arguments" if changed else ""
    when = "when the run is resumed" if target.run.paused else "now"
    return Effect(f"Made {_named(tasks)} due {when}{how}.", notifications, given)


async def complete(step: str, result: Raw, target: Target) -> Effect:
    [task] = await _waiting(target, step, only_one=True)
    await target.connection.known_builds.check_result(target.run.type, task.name, result)
    notifications = await _settle(
        target, [task], lambda t: ActivityCompleted(t.step, result, t.attempt, outside=True)
    )
    return Effect(f"Completed {_named([task])}.", notifications, brief(result, _LOGGED_BYTES))


async def fail(step: str, failure: Failure, target: Target) -> Effect:
    tasks = await _waiting(target, step, only_one=False)
    notifications = await _settle(
        target, tasks, lambda t: ActivityFailed(t.step, failure, t.attempt)
    )
    return Effect(f"Failed {_named(tasks)}.", notifications, str(failure))


async def _waiting(target: Target, step: str, *, only_one: bool) -> list[LockedTask]:
    """Lock the tasks with this number or name that no worker is running.

    A worker may commit a running attempt's result straight into a turn, without looking at its
    task. An operator's outcome for that attempt could therefore be overridden.
    """
    target.require_open()
    tasks = await actions.lock_tasks(target.transaction, target.run.chain, step)
    if not tasks:
        pending = await run_rows.tasks(target.transaction, target.run, _STEPS_NAMED)
        names = ", ".join(f"{task.step} ({task.name})" for task in pending) or "none"
        raise target.refusal(f"No unfinished activity matches {step!r}. It has: {names}.")
    if only_one and len(tasks) > 1:
        raise target.refusal(f"The name matches {_named(tasks)}. Give one step's number.")
    if not (waiting := [task for task in tasks if not task.running]):
        raise target.refusal(
            f"A worker is running {_named(tasks)}. Wait for the attempt to end. "
            "Pausing the run keeps the next one from starting."
        )
    return waiting


async def _settle(
    target: Target,
    tasks: list[LockedTask],
    outcome_of: Callable[[LockedTask], ActivityCompleted | ActivityFailed],
) -> list[Notification]:
    transaction = target.transaction
    notifications: list[Notification] = []
    for task in tasks:
        body = await writing.write(transaction, outcome_of(task))
        notifications += await async_completion.settle(transaction, task.key, new_id(), body) or ()
    return notifications


def _named(tasks: list[LockedTask]) -> str:
    numbers = ", ".join(str(task.step) for task in tasks[:_STEPS_NAMED])
    more = f" and {len(tasks) - _STEPS_NAMED:,} more" if tasks[_STEPS_NAMED:] else ""
    return f"step{'s' * (len(tasks) > 1)} {numbers}{more} ({tasks[0].name})"
