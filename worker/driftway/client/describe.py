"""Describe one run from what Postgres holds, without the run's code."""

import asyncio
import heapq
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from msgspec import Raw, Struct
from msgspec.structs import asdict

from driftway.client.handlers import contract_of, handlers_in
from driftway.client.history import history_of
from driftway.client.history_pages import FIRST, LAST, json_prefix, read_events, with_step_starts
from driftway.client.timeline import timeline
from driftway.client.views import (
    ActivityState,
    Description,
    LoggedAction,
    MessageView,
    PendingActivity,
    PendingChild,
    PendingTimer,
    TimelineEntry,
    check_limit,
    summary_of,
    utc_time,
)
from driftway.model import events as e
from driftway.model.envelopes import PayloadEnvelope
from driftway.model.payloads.notes import without_notes
from driftway.model.payloads.serializer import decode_shown
from driftway.model.status import OPEN, decode_block, failure_in
from driftway.routing.fleet import capable
from driftway.store.blobs import whole_runs
from driftway.store.database import Database
from driftway.store.reads import run_rows
from driftway.store.reads.history_pages import HistoryReader
from driftway.store.reads.run_rows import RunRow, TaskRow
from driftway.store.writes import action_log, actions, rollouts, workers
from driftway.store.writes.workers import WorkerInfo

_MAX_UNREAD = 1000
_MAX_WAITS = 10
_TIMER_TURNS = 2000
"""With a limit, only this many of the latest turns that have a timer event are read."""


class _HistoryFacts(Struct, frozen=True, kw_only=True):
    """What a description needs from history. A list may have one item more than the limit."""

    first_event: e.Event | None
    timers: list[PendingTimer]
    children: list[PendingChild]
    rejected: list[e.MessageRejected]
    """The newest first."""
    timeline: list[TimelineEntry]
    timers_searched_from: int | None = None
    truncated: frozenset[str] = frozenset()
    """The fields for which the search stopped early, however few items it had found."""


async def describe(
    reader: HistoryReader,
    own_marker: str | None,
    limit: int | None,
    *,
    with_timeline: bool = True,
    raw_payloads: bool = False,
) -> Description:
    """Describe the reader's run. `limit` bounds each list, and how much history is fetched."""
    database, run = reader.database, reader.run
    is_open = run.status in OPEN
    if limit is None:
        reading = _read_whole_history(database, run, with_timeline)
    else:
        limit = check_limit(limit, "items")
        reading = _search_history(reader, limit, with_timeline)
    # Read one item more than is returned, to learn whether the list is truncated.
    max_unread = min(limit or _MAX_UNREAD, _MAX_UNREAD)
    task_limit = (limit and limit + 1) if is_open else 0
    facts, tasks = await asyncio.gather(reading, run_rows.tasks(database, run, task_limit))
    inbox = await run_rows.unread(database, run, max_unread + 1)
    bodies = await run_rows.bodies(database, run)
    logged = await action_log.of_run(database, run.chain, max_unread + 1)
    kept = await actions.kept_signals(database, run.key, max_unread + 1, redact=True)
    live = await workers.live(database)
    current = await _current_fingerprint(database, run, live, own_marker)

    show = database.envelope.show
    decode: Callable[[Raw], Any] = without_notes if raw_payloads else decode_shown
    # The run may have closed or unblocked since its row was read. Stay consistent with the row.
    outcome = None if is_open or bodies.outcome is None else show(e.decode_closing, bodies.outcome)
    block = bodies.block if run.status == "blocked" else None
    start = None if bodies.start is None else show(e.decode_start, bodies.start)
    started = facts.first_event if isinstance(facts.first_event, e.WorkflowStarted) else start
    unread: list[e.Delivery] = list(start.carried if start else ())
    unread += [show(e.decode_delivery, body) for body in inbox]
    started, outcome, unread, rejected, kept = await whole_runs.reveal(
        database, run.chain, (started, outcome, unread, facts.rejected, kept)
    )
    failed = not isinstance(outcome, e.WorkflowCompleted | e.WorkflowContinuedAsNew | None)

    too_long = {
        "pending_activities": limit and tasks[limit:],
        "pending_timers": limit and facts.timers[limit:],
        "pending_children": limit and facts.children[limit:],
        "rejected_messages": limit and facts.rejected[limit:],
        "unread_messages": unread[max_unread:],
        "set_aside_messages": kept[max_unread:],
        "actions": logged[max_unread:],
    }
    truncated = facts.truncated | {field for field, rest in too_long.items() if rest}
    activities = [
        _pending_activity(task, live, database.envelope, decode) for task in tasks[:limit]
    ]
    timers, children = facts.timers[:limit], facts.children[:limit]
    served = not is_open or bool(capable(live, run.queue, run.marker, workflow=run.type))
    activity_unserved = any(a.state == "waiting for a compatible worker" for a in activities)
    if "pending_activities" in truncated and not activity_unserved:
        queued = await run_rows.queued_activities(database, run)
        activity_unserved = not all(
            capable(live, queue, marker, activity=name) for queue, marker, name in queued
        )
    all_steps = not any(field.startswith("pending") for field in truncated)
    waits = _step_waits(activities, timers, children, complete=all_steps)
    task = None if started is None else started.task
    return Description(
        **asdict(summary_of(run)),
        workflow_definition_current_fingerprint=current,
        workflow_definition_matches_current=(
            run.fingerprint == current if run.fingerprint and current else None
        ),
        waiting_for_compatible_worker=not served or activity_unserved,
        waiting_for=_waiting_for(run, served, waits, facts) if is_open else [],
        deadline=run.deadline,
        args=None if started is None else decode(started.args),
        kwargs=decode(task.keywords) if task and task.keywords else {},
        result=decode(outcome.result) if isinstance(outcome, e.WorkflowCompleted) else None,
        failure=failure_in(outcome) if failed and outcome is not None else None,
        undo_failures=list(getattr(outcome, "undo_failures", ())),
        block=None if block is None else show(decode_block, block),
        pending_activities=activities,
        pending_timers=timers,
        pending_children=children,
        unread_messages=[_message(event, decode) for event in unread[:max_unread]],
        rejected_messages=[_message(event, decode) for event in reversed(rejected[:limit])],
        set_aside_messages=[_message(signal, decode) for signal in kept[:max_unread]],
        actions=[_logged_action(entry) for entry in logged[:max_unread]],
        timeline=facts.timeline,
        truncated=sorted(truncated),
        timers_searched_from=facts.timers_searched_from,
        handlers=handlers_in(await contract_of(database, run, live), is_open),
    )


async def _read_whole_history(
    database: Database, run: RunRow, with_timeline: bool
) -> _HistoryFacts:
    history = await history_of(database, run)
    timers: dict[int, PendingTimer] = {}
    children: dict[int, PendingChild] = {}
    for item in history if run.status in OPEN else ():
        match item.event:
            case e.ChildStarted(step=step, name=name, workflow_id=id):
                children[step] = PendingChild(step, name, id)
            case e.ChildClosed(step=step):
                del children[step]
            case event:
                _track_timers(timers, item.at.timestamp(), (event,))
    delivered = {x.event.id for x in history if isinstance(x.event, e.SignalReceived)}
    rejected = [x.event for x in reversed(history) if isinstance(x.event, e.MessageRejected)]
    withdrawn = {event.id for event in rejected if event.withdrawn}
    rejected = [x for x in rejected if not (x.set_aside and x.id in withdrawn)]
    return _HistoryFacts(
        first_event=history[0].event if history else None,
        timers=list(timers.values()),
        children=list(children.values()),
        rejected=[event for event in rejected if event.id not in delivered],
        timeline=timeline(history) if with_timeline else [],
    )


async def _search_history(reader: HistoryReader, limit: int, with_timeline: bool) -> _HistoryFacts:
    """Have Postgres find the few turns that matter, with the searches running concurrently."""
    run, is_open = reader.run, reader.run.status in OPEN
    (timers, timers_searched_from), children, first, rejected = await asyncio.gather(
        _search_timers(reader, limit + 1),
        run_rows.children(reader.database, run, limit + 1 if is_open else 0),
        read_events(reader, FIRST, 1, backwards=False),
        read_events(reader, LAST, limit, backwards=True, type="MessageRejected"),
    )
    latest = await read_events(reader, LAST, limit, backwards=True) if with_timeline else None
    stopped_early = {"rejected_messages": rejected.earlier, "timeline": latest and latest.earlier}
    return _HistoryFacts(
        first_event=first.events[0].item.event if first.events else None,
        timers=timers,
        children=[
            PendingChild(child.parent_step or 0, child.type, child.workflow_id)
            for child in children
            if child.status in OPEN
        ],
        rejected=[
            paged.item.event
            for paged in reversed(rejected.events)
            if isinstance(paged.item.event, e.MessageRejected)
            and not await _was_delivered(reader, paged.item.event, paged.item.turn)
        ],
        timeline=(await with_step_starts(reader, latest)).timeline() if latest else [],
        timers_searched_from=timers_searched_from,
        truncated=frozenset(field for field, rest in stopped_early.items() if rest),
    )


async def _was_delivered(reader: HistoryReader, message: e.MessageRejected, turn: int) -> bool:
    """Whether a later build has handled, or an operator withdrawn, a signal set aside here."""
    if not message.set_aside:
        return False
    id = f'"id":{e.to_text(message.id)}'
    received = f'{json_prefix("SignalReceived")}",{id}'
    withdrawn = f'{json_prefix("MessageRejected")}","kind":"signal",{id}'
    for since, text in ((turn, received), (turn + 1, withdrawn)):
        if (await reader.read(since, 1, backwards=False, containing=text)).turns:
            return True
    return False


async def _search_timers(
    reader: HistoryReader, limit: int
) -> tuple[list[PendingTimer], int | None]:
    """Return the timers that fire soonest, and the turn at which the search stopped, if it did."""
    if reader.run.status not in OPEN:
        return [], None
    text = json_prefix("Timer")
    batch = await reader.read(LAST.turn, _TIMER_TURNS, backwards=True, containing=text)
    timers: dict[int, PendingTimer] = {}
    for turn in reversed(batch.turns):
        _track_timers(timers, turn.at.timestamp(), e.decode_events(turn.events))
    pending = heapq.nsmallest(limit, timers.values(), key=lambda timer: timer.fires_at)
    return pending, batch.turns[-1].number if batch.truncated else None


def _track_timers(timers: dict[int, PendingTimer], at: float, events: Iterable[e.Event]) -> None:
    """Apply one turn's events to the open timers, which are keyed by step."""
    for event in events:
        if type(event) is e.TimerStarted:
            timers[event.step] = PendingTimer(
                event.step, utc_time(at + event.seconds), event.purpose
            )
        elif type(event) is e.TimerFired or type(event) is e.TimerCancelled:
            timers.pop(event.step, None)


async def _current_fingerprint(
    database: Database, run: RunRow, live: Sequence[WorkerInfo], marker: str | None
) -> str | None:
    """Return the fingerprint on the newest worker that would take a new run of this type.

    With no such worker, return that of the definition which was loaded last.
    """
    policies = await rollouts.policies(database)
    marker = next((p.current for p in policies if p.queue == run.queue), None) or marker
    serving = [w for w in live if run.type in w.workflows and run.queue in w.queues]
    if chosen := [w for w in serving if w.marker == marker] or serving:
        return chosen[0].fingerprints[chosen[0].workflows.index(run.type)]
    return await run_rows.last_loaded_fingerprint(database, run.type)


def _activity_state(task: TaskRow, *, served: bool, has_failed: bool) -> ActivityState:
    if task.due_at is None:
        return "cancelling" if task.cancelled else "running"
    if task.quarantined:
        return "set aside"
    if task.completes_async:
        return "to be completed from outside"
    if task.paused:
        return "paused"
    if not served:
        return "waiting for a compatible worker"
    if task.limited:
        return "held by a limit"
    return "retrying" if has_failed else "queued"


def _pending_activity(
    task: TaskRow,
    live: Sequence[WorkerInfo],
    envelope: PayloadEnvelope,
    decode: Callable[[Raw], Any],
) -> PendingActivity:
    failed = None if task.failure is None else envelope.show(e.decode_delivery, task.failure)
    failure = failed.failure if isinstance(failed, e.ActivityFailed) else None
    served = bool(capable(live, task.queue, task.marker, activity=task.name))
    will_retry = failure and not (task.quarantined or task.completes_async or task.paused)
    return PendingActivity(
        step=task.step,
        name=task.name,
        queue=task.queue,
        state=_activity_state(task, served=served, has_failed=failure is not None),
        attempt=task.attempt,
        worker=task.worker,
        retry_at=task.due_at if will_retry else None,
        last_failure=failure,
        limit_key=task.limit_key,
        priority=task.priority,
        times_out_at=task.times_out_at,
        progress=None if task.progress is None else decode(envelope.show_value(task.progress)),
    )


def _logged_action(entry: action_log.Entry) -> LoggedAction:
    return LoggedAction(
        at=entry.at,
        generation=entry.generation,
        operator=entry.operator,
        action=entry.action,
        summary=entry.summary,
        reason=entry.note.reason,
        given=entry.note.message,
    )


def _message(event: e.Delivery | e.MessageRejected, decode: Callable[[Raw], Any]) -> MessageView:
    if isinstance(event, e.MessageRejected):
        return MessageView(
            event.kind, event.name, decode(event.args), event.reason, event.set_aside, event.id
        )
    if isinstance(event, e.SignalReceived):
        return MessageView("signal", event.name, decode(event.args), id=event.id)
    if isinstance(event, e.UpdateReceived):
        return MessageView("update", event.name, decode(event.args), id=event.id)
    return MessageView("cancel", "", [getattr(event, "reason", "")])


def _step_waits(
    activities: Sequence[PendingActivity],
    timers: Sequence[PendingTimer],
    children: Sequence[PendingChild],
    *,
    complete: bool,
) -> list[str]:
    """Name the first few pending steps. `complete` says that the lists were not truncated."""
    waits = [f"the activity {a.name} on queue {a.queue}: {a.state}" for a in activities]
    waits += [f"the child {child.id}" for child in children]
    if not waits and {timer.purpose for timer in timers} == {"timeout"}:
        waits.append("a message")  # Nothing else could end the wait before its timeout.
    waits += [f"{timer.label} {timer.fires_at:%Y-%m-%d %H:%M:%S} UTC" for timer in timers]
    if not complete:
        waits[_MAX_WAITS:] = ["more"]
    elif len(waits) > _MAX_WAITS:
        waits[_MAX_WAITS:] = [f"{len(waits) - _MAX_WAITS:,} more"]
    return waits


def _waiting_for(
    run: RunRow, served: bool, step_waits: list[str], facts: _HistoryFacts
) -> list[str]:
    waits = ["an operator to resume it"] if run.paused else []
    if not served:
        marker = f", marker {run.marker}" if run.marker else ""
        waits.append(f"a compatible worker: type {run.type}, queue {run.queue}{marker}")
    if run.status == "blocked":
        waits.append("code that can move it")
    if run.delayed:
        waits.append(f"its start, due {run.started_at:%Y-%m-%d %H:%M:%S} UTC")
    elif run.held:
        waits.append(f"another run of the limit key {run.limit_key} to close")
    if waits or step_waits:
        return waits + step_waits
    if run.seq == run.base_seq:
        return ["its first turn"]
    return ["a message, or an older timer" if facts.timers_searched_from else "a message"]
