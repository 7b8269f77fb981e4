"""Building a turn's inputs from a loaded run, and its commit from the events that it produced."""

from collections.abc import Callable, Sequence

from msgspec import Raw
from msgspec.structs import replace

from driftway.model import events as e
from driftway.model.envelopes import PayloadEnvelope, has_blobs
from driftway.model.errors import LimitError
from driftway.model.failures import Failure
from driftway.model.ids import new_id, new_turn_id, run_id_of, task_key
from driftway.model.limits import (
    BLOB_BYTES,
    HISTORY_EVENTS,
    INLINE_BYTES,
    LONG_HISTORY_BYTES,
    MIB,
    TURN_BLOB_BYTES,
    TURN_BYTES,
    UNREAD_MESSAGES,
)
from driftway.model.reuse import FinishedSteps
from driftway.model.status import status_after
from driftway.store.writes import turns as t
from driftway.store.writes.run_streams import batches_of
from driftway.store.writes.runs import closing_event, handler_label
from driftway.store.writes.workers import WorkerInfo
from driftway.worker.workflows.cache import CachedRun
from driftway.worker.workflows.large_values import all_small

Encode = Callable[[object], str]
"""Turns events into the text to store. This is `write` of `PayloadEnvelope` or `BlobWriter`."""

_HISTORY_ONLY = frozenset(
    (
        e.WorkflowStarted,
        e.ActivityCompleted,
        e.SignalReceived,
        e.TimerStarted,
        e.TimerFired,
        e.TimerCancelled,
        e.WorkflowCompleted,
    )
)
"""Common events that write nothing but history. Skipping them early is only for speed."""


def adopt(row: t.LoadedRun, marker: str) -> bool:
    """Give the worker's compatibility marker to a new run with none. Return whether it did."""
    # Continuations, and children in the parent's service, inherit a marker, even an empty one.
    if row.start is None or row.marker or row.generation:
        return False
    if row.parent_id is not None and not row.other_service:
        return False
    row.marker = marker
    return bool(marker)


def inputs_of(cached: CachedRun, whole_inbox: bool) -> list[e.Input]:
    """Return the start, if the run has had no turn yet, and the loaded part of its inbox.

    A run that needs its `whole_inbox`, and did not get it in one load, reads it over several turns.
    """
    row = cached.row
    inputs: list[e.Input] = []
    if row.start is not None:
        start = cached.decode(e.decode_start, row.start)
        started = e.WorkflowStarted(
            row.workflow_id,
            run_id_of(row.id, row.generation),
            row.type,
            row.queue,
            start.args,
            row.marker or None,
            row.fingerprint or cached.execution.definition.fingerprint,  # A reset keeps its own.
            e.SCHEDULING,
            row.parent_id,
            attributes=start.attributes,
            headers=start.headers,
            task=start.task_for(cached.execution.definition.activity is not None),
        )
        inputs += (started, *start.carried)
    for body in row.inbox or ():
        if body is not None:
            inputs.append(cached.decode(e.decode_delivery, body))
    if cached.execution.reading_inbox or (whole_inbox and not row.inbox_complete):
        inputs.append(e.InboxPageRead(last=row.inbox_complete))
    # Workers of an earlier release could not read the event.
    is_large = cached.bytes_since_start >= LONG_HISTORY_BYTES and not row.plain_keys
    if is_large and not cached.execution.history_is_large:
        inputs.append(e.HistoryGrewLarge())
    return inputs


def payloads_to_store(cached: CachedRun, events: Sequence[e.Event]) -> list[Raw]:
    """Return the payloads of a turn that must be stored as blobs before it is planned."""
    carried = cached.execution.carried if cached.execution.closed else ()
    if not carried and all_small(events):
        return []
    # Workers of an earlier release cannot read blobs, but no more can they read larger payloads.
    smallest = INLINE_BYTES if cached.row.plain_keys else BLOB_BYTES
    payloads = cached.large_values().to_store([*events, *carried], smallest)
    if (size := sum({id(each): len(each) for each in payloads}.values())) > TURN_BLOB_BYTES:
        raise cached.blocked(
            LimitError(
                f"One turn's large values came to {size // MIB} MiB, and the limit is "
                f"{TURN_BLOB_BYTES // MIB}. Start fewer steps at once, or pass them a Blob."
            )
        )
    return payloads


def plan(
    cached: CachedRun,
    events: Sequence[e.Event],
    finished_tasks: Sequence[str],
    adopted: bool,
    encode: Encode,
    worker: WorkerInfo,
) -> tuple[t.Commit, list[tuple[t.NewTask, e.ActivityScheduled]]]:
    """Return the commit, and those of its new tasks that this worker could start at once."""
    row, execution = cached.row, cached.execution
    text = encode(events) if events else None
    if text is not None and len(text) > TURN_BYTES:
        raise cached.blocked(
            LimitError(
                f"One turn came to {len(text) // MIB} MiB, and the limit is {TURN_BYTES // MIB}. "
                "Start fewer steps at once, or pass references in place of large values."
            )
        )
    if cached.events + len(events) > HISTORY_EVENTS and events and not execution.closed:
        _check_length(cached, len(events))
    commit = t.Commit(
        run=row.id,
        seq=cached.seq,
        read_from=row.read,
        read_to=row.read + len(row.inbox) if row.inbox else row.read,
        at=execution.now,
        events=text,
        wake_at=execution.wake_at,
        marker=row.marker,
        fingerprint=execution.definition.fingerprint if row.start is not None else None,
        status=None,
        outcome=None,
        finished_tasks=finished_tasks,
        tasks=[],
        extras=None,
        turn_id=new_turn_id(),
        last_turn=row.last_turn,
        last_entry=row.entry_ids[len(row.inbox) - 1] if row.inbox and row.entry_ids else None,
        adopted=adopted,
    )
    runnable: dict[int, tuple[t.NewTask, e.ActivityScheduled]] = {}
    updates: set[str] = set()
    finished = execution.finished
    for event in events if finished is None else _reuse(commit, row, finished, events, encode):
        if type(event) in _HISTORY_ONLY:
            continue
        if type(event) is e.ActivityScheduled:
            if not execution.closed:
                task, _ = runnable[event.step] = _add_task(commit, cached, event, encode)
                # A step that this worker could take is in its service. Postgres decides the rest.
                if event.stub or task.queue not in worker.queues:
                    del runnable[event.step]
                    _extras(commit).task_routes.append(t.route_of(row, row.id, task.key, event))
                if (limit_key := event.policy.limit_key) is not None:
                    runnable.pop(event.step, None)
                    _extras(commit).limit_keys.append(t.LimitKey(row.id, task.key, limit_key))
        elif type(event) is e.ActivityCancelRequested:
            runnable.pop(event.step, None)
            _extras(commit).task_cancels.append(t.TaskCancel(row.id, event.step))
        elif type(event) is e.ChildStarted:
            _extras(commit).children.append(_child(cached, event, encode))
            is_own = event.queue in worker.queues and event.name in worker.workflows
            if event.given == "stub" or not is_own:
                _extras(commit).child_routes.append(t.route_of(row, row.id, event.run_id, event))
        elif type(event) is e.ChildCancelRequested:
            _extras(commit).child_cancels.append(t.Cancel(row.id, event.run_id))
        elif isinstance(event, e.Send):
            _extras(commit).sends.append(_send(row, event, encode))
        elif type(event) is e.UpdateReceived:
            updates.add(event.id)
        elif type(event) is e.VersionMarkerRecorded:
            if not (versions := _extras(commit).versions):
                versions.append(t.NewVersions(row.id, {}))
            versions[0].versions[event.change_id] = event.version
        elif type(event) is e.AttributesSet:
            _extras(commit).attributes.append(t.NewAttributes(row.id, event.attributes))
    if updates:
        for id in updates.intersection(execution.running_updates):
            _extras(commit).replies.append(t.NewReply(row.id, id, None))
    for reply in execution.replies:
        _extras(commit).replies.append(t.NewReply(row.id, reply.id, encode(reply)))
    if execution.closed:
        _close(commit, cached, events[-1], encode)
    if text is not None and text[0] == "{" and has_blobs(text):
        extras = _extras(commit)
        extras.blobs.append(t.HeldBlobs(row.id, [child.id for child in extras.children]))
    return commit, list(runnable.values())


def add_items(
    commit: t.Commit, row: t.LoadedRun, items: Sequence[bytes], envelope: PayloadEnvelope
) -> int:
    """Add what the turn emitted to its commit, and return the bytes that this adds."""
    batches = [t.NewItems(row.id, row.generation, *each) for each in batches_of(envelope, items)]
    _extras(commit).emitted = batches
    return sum(len(batch.items) for batch in batches)


def _reuse(
    commit: t.Commit,
    row: t.LoadedRun,
    finished: FinishedSteps,
    events: Sequence[e.Event],
    encode: Encode,
) -> list[e.Event]:
    """Give a retried run the outcomes of steps that had finished. Return the other events."""
    outcomes = finished.take(events)
    for outcome in outcomes.values():
        _extras(commit).outcomes.append(t.NewOutcome(row.id, row.generation, encode(outcome)))
    return [x for x in events if not (isinstance(x, e.StepCommand) and x.step in outcomes)]


def _check_length(cached: CachedRun, added: int) -> None:
    # A cancelled run gets a higher limit, because it may need to compensate for every step.
    # So does a run that is reading a large inbox, which may have a cancel at its end.
    execution = cached.execution
    if (
        not (execution.cancelled or execution.reading_inbox)
        or cached.events + added > 3 * HISTORY_EVENTS
    ):
        raise cached.blocked(
            LimitError(
                f"The run's history has reached the limit of {HISTORY_EVENTS:,} events. Cancel the "
                "run, which lets it clean up, or deploy code that calls continue_as_new() here."
            )
        )


def _extras(commit: t.Commit) -> t.Extras:
    if commit.extras is None:
        commit.extras = t.Extras()
    return commit.extras


def _add_task(
    commit: t.Commit, cached: CachedRun, call: e.ActivityScheduled, encode: Encode
) -> tuple[t.NewTask, e.ActivityScheduled]:
    row = cached.row
    if (headers := cached.execution.started.headers) is not None:
        call = replace(call, headers=headers)
    total = call.policy.total_timeout
    task = t.NewTask(
        row.id,
        task_key(row.id, row.generation, call.step, None if row.plain_keys else commit.turn_id),
        row.generation,
        call.step,
        call.queue or row.queue,
        row.marker,
        call.name,
        encode(call),
        None if total is None else commit.at + total,
        False,
        commit.seq == 0,
        row.priority if call.policy.priority is None else call.policy.priority,
        row.limit_key,
    )
    commit.tasks.append(task)
    return task, call


def _child(cached: CachedRun, child: e.ChildStarted, encode: Encode) -> t.NewChild:
    row, headers = cached.row, cached.execution.started.headers
    taken = Failure("AlreadyStartedError", f"An open run already has the id {child.workflow_id!r}.")
    return t.NewChild(
        run=row.id,
        generation=row.generation,
        step=child.step,
        parent_workflow_id=row.workflow_id,
        id=child.run_id,
        workflow_id=child.workflow_id,
        type=child.name,
        queue=child.queue,
        marker=row.marker,
        start=encode(e.Start(child.args, headers=headers)),
        timeout=child.timeout,
        on_parent_close=child.on_parent_close,
        if_taken=e.to_text(e.ChildClosed(child.step, e.WorkflowFailed(taken))),
        priority=row.priority if child.priority is None else child.priority,
        limit_key=row.limit_key,
    )


def _send(row: t.LoadedRun, send: e.Send, encode: Encode) -> t.NewSend:
    id, is_signal = f"{run_id_of(row.id, row.generation)}-{send.step}", type(send) is e.SignalSent
    message = (
        e.SignalReceived(id, send.name, send.args, send.checked)
        if isinstance(send, e.SignalSent)
        else e.CancelRequested(send.reason)
    )
    body = encode(message)
    return t.NewSend(
        run=row.id,
        generation=row.generation,
        step=send.step,
        workflow_id=send.workflow_id,
        target=send.run_id,
        id=id,
        body=body,
        most_unread=UNREAD_MESSAGES if is_signal else None,
        handler=handler_label(message),
        closing=None if is_signal else closing_event(body),
    )


def _close(commit: t.Commit, cached: CachedRun, ending: e.Event, encode: Encode) -> None:
    assert isinstance(ending, e.Ending)
    row, execution = cached.row, cached.execution
    if isinstance(ending, e.WorkflowContinuedAsNew):
        start = encode(
            e.Start(
                ending.args,
                execution.carried,
                headers=execution.started.headers,
                attributes=execution.search_attributes or None,
            )
        )
        continuation = t.Continuation(row.id, new_id(), encode(ending), start)
        _extras(commit).continuations.append(continuation)
    else:
        commit.status, commit.outcome = status_after(ending), encode(ending)
    if execution.open_steps or (commit.status is not None and row.parent_id is not None):
        _extras(commit).needs_finalize.append(row.id)
