"""Check the stored data that is in no history: begun tasks, and the arguments of schedules."""

import math
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from functools import partial

from msgspec import Raw
from msgspec.structs import replace

from driftway.definition.contracts import progress_annotation
from driftway.model.blob_references import BlobError
from driftway.model.contracts import misfit
from driftway.model.events import TaskCall, decode_start
from driftway.model.payloads.serializer import Serializer
from driftway.release.contracts.comparison import Comparison
from driftway.release.findings import Problem
from driftway.release.replay import decode_problems
from driftway.release.run_checker import RunChecker
from driftway.release.stored_runs import unreadable
from driftway.store.blobs import loading
from driftway.store.database import Database
from driftway.store.reads import pending_work
from driftway.store.reads.histories import RunScope
from driftway.store.reads.pending_work import BegunTask, ScheduledStart


async def task_problems(
    database: Database, checker: RunChecker, scope: RunScope
) -> AsyncIterator[tuple[str, list[Problem]]]:
    """Yield the problems of activities that have begun, each with its run's workflow id."""
    changed, after = sorted(checker.contracts.changed_activities), ""
    while changed and (page := await pending_work.begun_tasks(database, after, changed, scope)):
        after = page[-1].key
        for task in page:
            if not scope.only or task.type in scope.only:
                yield task.workflow_id, _task_problems(database, checker, task)


def _task_problems(database: Database, checker: RunChecker, task: BegunTask) -> list[Problem]:
    contracts, activity = checker.contracts, checker.app.activities[task.name]
    problems, where = [], "Saved heartbeat progress"
    progress = Raw(database.envelope.read_value(task.progress)) if task.progress else None
    for at in (task.run_started_at, math.inf):
        old = contracts.in_force("activity", task.name, task.marker, at)
        if old and task.result_pending:
            problems += contracts.pending_result(old, task.type, task.name)
        if progress:
            compare = partial(Comparison.progress, data=progress)
            problems += contracts.stored_data(old, task.type, "activity", task.name, where, compare)
    if progress and (annotation := progress_annotation(activity)) is not None:
        read = partial(Serializer(annotation, f"The progress of {task.name}").decode, progress)
        problems += decode_problems(task.type, where, activity.fn, progress, read)
    return problems


async def schedule_problems(
    database: Database, checker: RunChecker, only: Sequence[str], marker: str
) -> AsyncIterator[list[Problem]]:
    """Yield the problems of each schedule whose runs this build would take, even if it has none."""
    after = ""
    while page := await pending_work.scheduled_starts(database, after):
        after = page[-1].name
        for schedule in page:
            if only and schedule.type not in only:
                continue
            if schedule.type in checker.app.workflows:
                yield await _checked(_start_problems, database, checker, schedule, marker)
            elif schedule.was_an_activity and not schedule.was_loaded:
                yield await _checked(_task_schedule_problems, database, checker, schedule, marker)
            elif schedule.was_loaded and _is_own(checker, schedule):
                cause = (
                    f"The schedule {schedule.name} starts {schedule.type}, which this build lacks."
                )
                cure = (
                    f'If it was renamed, keep its old name with name="{schedule.type}" in its '
                    "class statement. Otherwise delete the schedule."
                )
                type = schedule.type
                yield [Problem("missing workflow", type, "", cause, cure, type, "nothing")]


async def _checked(
    check: Callable[[Database, RunChecker, ScheduledStart, str], Awaitable[list[Problem]]],
    database: Database,
    checker: RunChecker,
    schedule: ScheduledStart,
    marker: str,
) -> list[Problem]:
    try:
        return await check(database, checker, schedule, marker)
    except BlobError as error:
        return [replace(unreadable(schedule.type, error), code=f"the schedule {schedule.name}")]


def _is_own(checker: RunChecker, schedule: ScheduledStart) -> bool:
    others = checker.others
    if schedule.type in others.workflows and (
        schedule.queue not in others.own_queues or others.own_markers
    ):
        return False
    served = schedule.queue in (checker.queues or ()) and bool(checker.app.workflows)
    return served or (schedule.type, schedule.queue) in checker.dropped


def _queue_problems(checker: RunChecker, schedule: ScheduledStart) -> list[Problem]:
    type, queue, where = schedule.type, schedule.queue, f"The schedule {schedule.name}"
    if not schedule.has_own_queue or (type, queue) not in checker.dropped:
        return []
    cause = f"{where} starts runs on the queue {queue}, which this build does not serve."
    cure = f"Create it again on the new queue, or add --queue {queue} to workers and this check."
    return [Problem("dropped queue", type, "", cause, cure, queue)]


async def _task_schedule_problems(
    database: Database, checker: RunChecker, schedule: ScheduledStart, marker: str
) -> list[Problem]:
    name, where, others = schedule.type, f"The schedule {schedule.name}", checker.others
    if (activity := checker.app.activities.get(name)) is None:
        elsewhere = (name, schedule.queue) in others.activities and others.own_markers
        if elsewhere or schedule.queue not in (checker.queues or ()):
            return []
        cause = f"{where} starts the activity {name}, which this build lacks."
        cure = f'If it was renamed, give it aliases=["{name}"]. Otherwise delete the schedule.'
        return [Problem("missing activity", name, "", cause, cure, name, "nothing")]
    start = await loading.read(database, decode_start, schedule.start)
    args, keywords = start.args, (start.task or TaskCall()).keywords
    old = checker.contracts.in_force("activity", name, marker, schedule.created_at)
    read = partial(activity.signature.decode_call, args, keywords)
    return [
        *_queue_problems(checker, schedule),
        *checker.contracts.stored_data(
            old, name, "activity", name, where, lambda found: found.arguments(args, keywords)
        ),
        *decode_problems(name, where, activity.fn, args, read),
    ]


async def _start_problems(
    database: Database, checker: RunChecker, schedule: ScheduledStart, marker: str
) -> list[Problem]:
    type, where = schedule.type, f"The schedule {schedule.name}"
    interface, problems = checker.app.workflows[type].interface, _queue_problems(checker, schedule)
    args = (await loading.read(database, decode_start, schedule.start)).args
    old = checker.contracts.in_force("workflow", type, marker, schedule.created_at)
    if old and old.body and misfit(old, old.body, args):
        # It may have been created ahead of the release that it fits.
        old = None
    compare = partial(Comparison.arguments, args=args)
    problems += checker.contracts.stored_data(old, type, "body", type, where, compare)
    read = partial(interface.signature.decode, args)
    return problems + decode_problems(type, where, interface.body, args, read)
