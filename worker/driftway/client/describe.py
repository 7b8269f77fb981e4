"""Putting together all that is known of one run, without its code."""

from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

from msgspec import Raw, Struct
from msgspec.structs import asdict

from driftway.client.timeline import timeline
from driftway.client.views import (
    Description,
    HistoryEvent,
    MessageView,
    PendingActivity,
    PendingChild,
    PendingTimer,
    TimelineEntry,
    moment,
    summary_of,
)
from driftway.model import events as e
from driftway.model.envelopes import PayloadEnvelope
from driftway.model.exports import FORMAT, Export
from driftway.model.payloads.serializer import decode_shown
from driftway.model.status import OPEN, decode_block, failure_in
from driftway.routing.fleet import capable
from driftway.store.database import Database
from driftway.store.reads import run_rows
from driftway.store.reads.run_rows import RunRow, TaskRow
from driftway.store.writes import rollouts, workers
from driftway.store.writes.workers import WorkerInfo

_UNREAD_SHOWN = 1000
_WAITS_SHOWN = 10


class Gathered(Struct, frozen=True, kw_only=True):
    """The parts of a description that grow with the run, whole or cut short."""

    first: e.Event | None
    tasks: list[TaskRow]
    inbox: list[str]
    timers: list[PendingTimer]
    children: list[PendingChild]
    rejected: list[e.MessageRejected]
    timeline: list[TimelineEntry]


async def history_of(database: Database, run: RunRow) -> list[HistoryEvent]:
    found: list[HistoryEvent] = []
    for number, turn in enumerate(await run_rows.history(database, run, for_people=True), 1):
        at = moment(turn.at)
        found += [HistoryEvent(number, at, event) for event in turn.events]
    return found


async def export_of(database: Database, run: RunRow) -> Export:
    start = (await run_rows.bodies(database, run)).start if run.seq == run.base_seq else None
    read = database.seals.read
    return Export(
        format=FORMAT,
        workflow_id=run.workflow_id,
        run_id=run.run_id,
        type=run.type,
        queue=run.queue,
        compatibility=run.marker or None,
        status=run.status,
        fingerprint=run.fingerprint,
        change_points=await workers.change_points(database, run.type, run.fingerprint or ""),
        start=None if start is None else read(e.decode_start, start),
        unread=[
            read(e.decode_delivery, body) for body in await run_rows.unread(database, run, None)
        ],
        turns=await run_rows.history(database, run),
    )


async def _current_fingerprint(
    database: Database, run: RunRow, members: Sequence[WorkerInfo], marker: str | None
) -> str | None:
    """That of the newest worker which would take a new run, or else the last that was loaded."""
    policies = await rollouts.policies(database)
    marker = next((p.current for p in policies if p.queue == run.queue), None) or marker
    knowing = [m for m in members if run.type in m.workflows and run.queue in m.queues]
    if chosen := [m for m in knowing if m.marker == marker] or knowing:
        return chosen[0].fingerprints[chosen[0].workflows.index(run.type)]
    return await run_rows.last_loaded(database, run.type)


def _activity(
    task: TaskRow, run: RunRow, members: Sequence[WorkerInfo], seals: PayloadEnvelope
) -> PendingActivity:
    failed = None if task.failure is None else seals.show(e.decode_delivery, task.failure)
    failure = failed.failure if isinstance(failed, e.ActivityFailed) else None
    served = capable(members, task.queue, run.marker, activity=task.name)
    return PendingActivity(
        step=task.step,
        name=task.name,
        queue=task.queue,
        state=("cancelling" if task.cancelled else "running")
        if task.due_at is None
        else "set aside"
        if task.set_aside
        else "to be completed from outside"
        if task.outside
        else ("held by a limit" if task.limited else "retrying" if failure else "queued")
        if served
        else "waiting for a compatible worker",
        attempt=task.attempt,
        worker=task.worker,
        retry_at=task.due_at if failure and not (task.set_aside or task.outside) else None,
        last_failure=failure,
        limit_key=task.limit_key,
        times_out_at=task.times_out_at,
    )


def _open_steps(history: Sequence[HistoryEvent]) -> tuple[list[PendingTimer], list[PendingChild]]:
    timers: dict[int, PendingTimer] = {}
    children: dict[int, PendingChild] = {}
    for item in history:
        match item.event:
            case e.TimerStarted(step=step, seconds=seconds):
                timers[step] = PendingTimer(step, item.at + timedelta(seconds=seconds))
            case e.TimerFired(step=step) | e.TimerCancelled(step=step):
                del timers[step]
            case e.ChildStarted(step=step, name=name, workflow_id=id):
                children[step] = PendingChild(step, name, id)
            case e.ChildClosed(step=step):
                del children[step]
    return list(timers.values()), list(children.values())


def _message(event: e.Delivery | e.MessageRejected, decode: Callable[[Raw], Any]) -> MessageView:
    if isinstance(event, e.MessageRejected):
        return MessageView(event.kind, event.name, decode(event.args), event.reason)
    if isinstance(event, e.SignalReceived):
        return MessageView("signal", event.name, decode(event.args))
    if isinstance(event, e.UpdateReceived):
        return MessageView("update", event.name, decode(event.args))
    return MessageView("cancel", "", [getattr(event, "reason", "")])


def _in_words(
    run: RunRow,
    served: bool,
    activities: Sequence[PendingActivity],
    timers: Sequence[PendingTimer],
    children: Sequence[PendingChild],
) -> list[str]:
    waits = [f"the activity {a.name} on queue {a.queue}: {a.state}" for a in activities]
    waits += [f"the child {child.id}" for child in children]
    waits += [f"a timer, due {timer.fires_at:%Y-%m-%d %H:%M:%S} UTC" for timer in timers]
    if len(waits) > _WAITS_SHOWN:
        waits[_WAITS_SHOWN:] = [f"{len(waits) - _WAITS_SHOWN:,} more"]
    if run.delayed:
        waits.insert(0, f"its start, due {run.started_at:%Y-%m-%d %H:%M:%S} UTC")
    if run.status == "blocked":
        waits.insert(0, "code that can move it")
    if not served:
        marker = f", marker {run.marker}" if run.marker else ""
        waits.insert(0, f"a compatible worker: type {run.type}, queue {run.queue}{marker}")
    return waits or ["its first turn" if run.seq == run.base_seq else "a message"]


async def describe(database: Database, run: RunRow, own_marker: str | None) -> Description:
    is_open = run.status in OPEN
    history = await history_of(database, run)
    timers, children = _open_steps(history) if is_open else ([], [])
    gathered = Gathered(
        first=history[0].event if history else None,
        tasks=await run_rows.tasks(database, run) if is_open else [],
        inbox=await run_rows.unread(database, run, _UNREAD_SHOWN),
        timers=timers,
        children=children,
        rejected=[item.event for item in history if isinstance(item.event, e.MessageRejected)],
        timeline=timeline(history),
    )
    return await assemble(database, run, own_marker, gathered, decode_shown)


async def assemble(
    database: Database,
    run: RunRow,
    own_marker: str | None,
    gathered: Gathered,
    decode: Callable[[Raw], Any],
) -> Description:
    is_open = run.status in OPEN
    bodies = await run_rows.bodies(database, run)
    members = await workers.live(database)
    current = await _current_fingerprint(database, run, members, own_marker)

    show = database.seals.show
    # The row was read first, and may have moved on since.
    outcome = None if is_open or bodies.outcome is None else show(e.decode_closing, bodies.outcome)
    start = None if bodies.start is None else show(e.decode_start, bodies.start)
    begun = gathered.first if isinstance(gathered.first, e.WorkflowStarted) else start
    unread: list[e.Delivery] = list(start.carried if start else ())
    unread += [show(e.decode_delivery, body) for body in gathered.inbox]
    activities = [_activity(task, run, members, database.seals) for task in gathered.tasks]
    timers, children = gathered.timers, gathered.children
    served = not is_open or bool(capable(members, run.queue, run.marker, workflow=run.type))
    unserved = any(a.state == "waiting for a compatible worker" for a in activities)
    failed = not isinstance(outcome, e.WorkflowCompleted | e.WorkflowContinuedAsNew | None)
    block = bodies.block if run.status == "blocked" else None
    return Description(
        **asdict(summary_of(run)),
        workflow_definition_current_fingerprint=current,
        workflow_definition_matches_current=(
            run.fingerprint == current if run.fingerprint and current else None
        ),
        waiting_for_compatible_worker=not served or unserved,
        waiting_for=_in_words(run, served, activities, timers, children) if is_open else [],
        deadline=run.deadline,
        args=None if begun is None else decode(begun.args),
        result=decode(outcome.result) if isinstance(outcome, e.WorkflowCompleted) else None,
        failure=failure_in(outcome) if failed and outcome is not None else None,
        undo_failures=list(getattr(outcome, "undo_failures", ())),
        block=None if block is None else show(decode_block, block),
        pending_activities=activities,
        pending_timers=timers,
        pending_children=children,
        unread_messages=[_message(event, decode) for event in unread],
        rejected_messages=[_message(event, decode) for event in gathered.rejected],
        timeline=gathered.timeline,
    )
