"""From a loaded run to the inputs of its turn, and from the turn's events to its commit."""

from collections.abc import Sequence

from msgspec.structs import replace

from driftway.model import events as e
from driftway.model.errors import LimitError
from driftway.model.failures import Failure
from driftway.model.ids import new_id, run_id_of, task_key
from driftway.model.limits import HISTORY_EVENTS, MIB, TURN_BYTES
from driftway.model.status import status_after
from driftway.store.writes import turns as t
from driftway.worker.workflows.cache import CachedRun

_WITHOUT_EFFECT = frozenset(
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
"""The commonest events that need nothing but their place in history."""


def adopt(row: t.LoadedRun, marker: str) -> bool:
    """Give a new run that has no marker the worker's own."""
    # Children and continuations inherit, even the lack of one.
    if row.start is None or row.marker or row.generation or row.parent_id is not None:
        return False
    row.marker = marker
    return bool(marker)


def inputs_of(copy: CachedRun) -> list[e.Input]:
    """The start, if the run has had no turn yet, and the loaded part of its inbox."""
    row = copy.row
    inputs: list[e.Input] = []
    if row.start is not None:
        start = copy.decode(e.decode_start, row.start)
        started = e.WorkflowStarted(
            row.workflow_id,
            run_id_of(row.id, row.generation),
            row.type,
            row.queue,
            start.args,
            row.marker or None,
            row.fingerprint or copy.execution.definition.fingerprint,  # A reset keeps its own.
            e.SCHEDULING,
            row.parent_id,
            attributes=start.attributes,
            headers=start.headers,
        )
        inputs += (started, *start.carried)
    for body in row.inbox or ():
        if body is not None:
            inputs.append(copy.decode(e.decode_delivery, body))
    return inputs


def plan(
    copy: CachedRun, events: Sequence[e.Event], done: Sequence[str]
) -> tuple[t.Commit, list[tuple[t.NewTask, e.ActivityScheduled]]]:
    """The commit, and those of its tasks that are ready to run."""
    row, execution = copy.row, copy.execution
    text = copy.seals.write(events) if events else None
    if text is not None and len(text) > TURN_BYTES:
        raise copy.blocked(
            LimitError(
                f"One turn came to {len(text) // MIB} MiB, and the limit is {TURN_BYTES // MIB}. "
                "Start fewer steps at once, or pass references in place of large values."
            )
        )
    if copy.events + len(events) > HISTORY_EVENTS and events and not execution.closed:
        _check_length(copy, len(events))
    commit = t.Commit(
        row.id,
        copy.seq,
        row.read,
        row.read + len(row.inbox or ()),
        execution.now,
        text,
        execution.wake_at,
        row.marker,
        execution.definition.fingerprint if row.start is not None else None,
        None,
        None,
        done,
        [],
        None,
    )
    ready: dict[int, tuple[t.NewTask, e.ActivityScheduled]] = {}
    for event in events:
        if type(event) in _WITHOUT_EFFECT:
            continue
        if type(event) is e.ActivityScheduled:
            if not execution.closed:
                task, _ = ready[event.step] = _add_task(commit, copy, event)
                if (limit_key := event.policy.limit_key) is not None:
                    del ready[event.step]
                    _extras(commit).limit_keys.append(t.LimitKey(row.id, task.key, limit_key))
        elif type(event) is e.ActivityCancelRequested:
            ready.pop(event.step, None)
            key = task_key(run_id_of(row.id, row.generation), event.step)
            _extras(commit).task_cancels.append(t.Cancel(row.id, key))
        elif type(event) is e.ChildStarted:
            _extras(commit).children.append(_child(copy, event))
        elif type(event) is e.ChildCancelRequested:
            _extras(commit).child_cancels.append(t.Cancel(row.id, event.run_id))
        elif type(event) is e.VersionMarkerRecorded:
            if not (versions := _extras(commit).versions):
                versions.append(t.NewVersions(row.id, {}))
            versions[0].versions[event.change_id] = event.version
        elif type(event) is e.AttributesSet:
            _extras(commit).attributes.append(t.NewAttributes(row.id, event.attributes))
    for reply in execution.replies:
        _extras(commit).replies.append(t.NewReply(row.id, reply.id, copy.seals.write(reply)))
    if execution.closed:
        _close(commit, copy, events[-1])
    return commit, list(ready.values())


def _check_length(copy: CachedRun, added: int) -> None:
    # Undoing every step may take as many events again.
    if not copy.execution.cancelled or copy.events + added > 3 * HISTORY_EVENTS:
        raise copy.blocked(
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
    commit: t.Commit, copy: CachedRun, call: e.ActivityScheduled
) -> tuple[t.NewTask, e.ActivityScheduled]:
    row = copy.row
    if (headers := copy.execution.started.headers) is not None:
        call = replace(call, headers=headers)
    total = call.policy.total_timeout
    task = t.NewTask(
        row.id,
        task_key(run_id_of(row.id, row.generation), call.step),
        row.generation,
        call.step,
        call.queue or row.queue,
        row.marker,
        call.name,
        copy.seals.write(call),
        None if total is None else commit.at + total,
        False,
    )
    commit.tasks.append(task)
    return task, call


def _child(copy: CachedRun, child: e.ChildStarted) -> t.NewChild:
    row, headers = copy.row, copy.execution.started.headers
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
        start=copy.seals.write(e.Start(child.args, headers=headers)),
        timeout=child.timeout,
        on_parent_close=child.on_parent_close,
        if_taken=e.to_text(e.ChildClosed(child.step, e.WorkflowFailed(taken))),
    )


def _close(commit: t.Commit, copy: CachedRun, ending: e.Event) -> None:
    assert isinstance(ending, e.Ending)
    row, execution = copy.row, copy.execution
    if isinstance(ending, e.WorkflowContinuedAsNew):
        start = copy.seals.write(
            e.Start(
                ending.args,
                execution.carried,
                headers=execution.started.headers,
                attributes=execution.search_attributes or None,
            )
        )
        continuation = t.Continuation(row.id, new_id(), copy.seals.write(ending), start)
        _extras(commit).continuations.append(continuation)
    else:
        commit.status, commit.outcome = status_after(ending), copy.seals.write(ending)
    if execution.open_steps or (commit.status is not None and row.parent_id is not None):
        _extras(commit).needs_finalize.append(row.id)
