"""Reset a run to an earlier turn, and work out what the new run inherits."""

from collections.abc import Sequence

from msgspec.structs import replace

from driftway.client import errors
from driftway.model import events as e
from driftway.model.attributes import changed
from driftway.model.changes import DEFAULT_VERSION, Points
from driftway.model.errors import DriftwayError, UsageError
from driftway.model.histories import open_steps
from driftway.model.ids import run_id_of
from driftway.model.status import OPEN
from driftway.store.database import Database
from driftway.store.reads import builds, run_rows
from driftway.store.reads.run_rows import RunRow
from driftway.store.results import Notification
from driftway.store.writes import actions, resets, rollouts, workers


class IdTakenError(DriftwayError):
    """A later run has the workflow id, so this one cannot be opened again."""

    id: str


def _id_taken(run: RunRow) -> IdTakenError:
    error = IdTakenError(
        f"A later run has the id {run.workflow_id!r}. Only the latest can be reset or retried."
    )
    error.id = run.workflow_id
    return error


async def require_latest(database: Database, run: RunRow) -> None:
    latest = await run_rows.find(database, run.workflow_id, None)
    if latest is None or latest.chain != run.chain:
        raise _id_taken(run)


async def plan(
    database: Database,
    run: RunRow,
    turns: Sequence[e.Turn],
    turn: int,
    reason: str,
    outcomes: Sequence[e.Outcome] | None = None,
) -> resets.ResetPlan:
    """Plan a reset to `turn`, or refuse it. Steps that have one of `outcomes` do not run again."""
    if not await rollouts.lock_marker(database, run.marker):
        raise errors.retired(run.marker)
    if turn == 0 and outcomes is not None:  # A retried run may have closed before its first turn.
        turns = await _with_start(database, run, turns)
    if outcomes is None:
        outcomes = await _send_outcomes(database, run, turns, turn)
    restart = _plan_restart(run, turns, turn, reason, outcomes)
    await _require_supported_versions(database, run, turns[:turn])
    present = await resets.existing_children(database, run, restart.children)
    if len(present) < len(restart.children):
        raise UsageError(
            f"At turn {turn}, {run.workflow_id} waits for a child that never began or has been "
            "pruned. Reset it to a turn before the child, or after its outcome."
        )
    if taken := await resets.one_open(database, _conflicting_children(turns, turn)):
        raise UsageError(
            f"The child {taken} began after turn {turn} and is still open, so the new run "
            "could not start it again. Cancel it and let it close, or choose a later turn."
        )
    return restart


async def apply(transaction: Database, run: RunRow, new: resets.ResetPlan) -> list[Notification]:
    """Reset a locked run. One that was paused stays paused."""
    await actions.resume(transaction, run.chain)
    notifications = await resets.reset(transaction, run, new)
    if notifications is None:
        raise _id_taken(run)
    if run.paused:
        await actions.pause(transaction, run.chain)
    return notifications


async def _with_start(database: Database, run: RunRow, turns: Sequence[e.Turn]) -> Sequence[e.Turn]:
    """If the run never had a turn, return a history with the first turn that it would have had."""
    if (text := (await run_rows.bodies(database, run)).start) is None:
        return turns
    start = database.envelope.read_references(e.decode_start, text)
    started = e.WorkflowStarted(
        run.workflow_id,
        run.run_id,
        run.type,
        run.queue,
        start.args,
        run.marker or None,
        None,
        e.SCHEDULING,
        headers=start.headers,
        attributes=start.attributes,
        task=start.task,
    )
    return [e.Turn(0, [started, *start.carried])]


async def _send_outcomes(
    database: Database, run: RunRow, turns: Sequence[e.Turn], keep: int
) -> list[e.SendOutcome]:
    """Return the outcomes that the kept turns lack for the messages that they sent.

    A message commits with its turn, so its outcome is in a later turn or still in the inbox.
    """
    waiting = {step.step for step in open_steps(turns[:keep]) if isinstance(step, e.Send)}
    if not waiting:
        return []
    later = [event for turn in turns[keep:] for event in turn.events]
    for body in await resets.unread_outcomes(database, run):
        later.append(database.envelope.show(e.decode_delivery, body))
    return [x for x in later if isinstance(x, e.SendOutcome) and x.step in waiting]


async def _require_supported_versions(
    database: Database, run: RunRow, kept: Sequence[e.Turn]
) -> None:
    """Refuse the reset if the new run would block on a version in every build that serves it."""
    stored = await builds.definitions(database, [run.type])
    live = await workers.live(database)
    serving = {id for w in live if w.serves(run.queue, run.marker) for id in w.fingerprints}
    born = next((d.change_points for d in stored if d.fingerprint == run.fingerprint), {})
    markers = [x for turn in kept for x in turn.events if isinstance(x, e.VersionMarkerRecorded)]
    causes = [
        _unsupported(d.change_points, born, markers) for d in stored if d.fingerprint in serving
    ]
    if causes and all(causes):
        raise errors.ResetRefusedError(
            f"After this reset, {run.workflow_id} would block: {causes[0]}. Start a worker that "
            "supports that version, or start a new run instead."
        )


def _unsupported(
    points: Points, born: Points, markers: Sequence[e.VersionMarkerRecorded]
) -> str | None:
    """Describe a version that the new run would have, and that code with `points` cannot run."""
    versions = {
        id: DEFAULT_VERSION
        for id, point in points.items()
        if id not in born and not point.in_flight and point.kind != "deprecate_patch"
    }
    versions |= {
        marker.change_id: marker.version
        for marker in markers
        if marker.change_id in points or marker.min_supported != marker.max_supported
    }
    for id, version in versions.items():
        point = points.get(id)
        if point is None or not point.min_supported <= version <= point.max_supported:
            return f"it is on version {version} of the change {id!r}, which no live worker supports"
    return None


def _conflicting_children(turns: Sequence[e.Turn], keep: int) -> list[str]:
    """Return the children, started after turn `keep`, whose ids the new run would use again.

    Those are the ones with an explicit id, unless the reset terminates them.
    """
    events = [event for turn in turns for event in turn.events]
    runs = [x.run_id for x in events if isinstance(x, e.WorkflowStarted | e.WorkflowReset)]
    return [
        child.run_id
        for child in open_steps(turns[keep:])
        if isinstance(child, e.ChildStarted)
        and child.on_parent_close != "terminate"
        and not any(child.workflow_id.endswith(f"{run}-{child.step}") for run in runs)
    ]


def _plan_restart(
    run: RunRow, turns: Sequence[e.Turn], keep: int, reason: str, outcomes: Sequence[e.Outcome]
) -> resets.ResetPlan:
    started = turns[0].events[0] if turns else None
    if not isinstance(started, e.WorkflowStarted):
        raise UsageError(f"Run {run.workflow_id} has had no turn, so there is none to go back to.")
    last = len(turns) - (run.status not in OPEN)
    if not 0 <= keep <= last:
        raise UsageError(
            f"Run {run.workflow_id} can be reset to a turn from 0 to {last}, not to {keep}. "
            "`dw workflow:history` shows its turns."
        )
    kept = [event for turn in turns[:keep] for event in turn.events]
    stopping = {event.step for event in kept if isinstance(event, e.ActivityCancelRequested)}
    settled = {outcome.step for outcome in outcomes}
    steps = [step for step in open_steps(turns[:keep]) if step.step not in settled]
    activities = [step for step in steps if isinstance(step, e.ActivityScheduled)]
    run_id = run_id_of(run.chain, run.generation + 1)
    attributes = started.attributes or {}
    for event in kept:
        if isinstance(event, e.AttributesSet):
            attributes = changed(attributes, event.attributes)
    return resets.ResetPlan(
        turns=keep,
        ending=e.WorkflowTerminated(f"Reset to turn {keep}{reason and ': '}{reason}"),
        event=e.WorkflowReset(run_id, run.run_id, run.marker or None, reason),
        start=None
        if keep
        else e.Start(started.args, (), started.headers, started.attributes, started.task),
        versions={m.change_id: m.version for m in kept if isinstance(m, e.VersionMarkerRecorded)},
        attributes=attributes,
        outcomes=outcomes,
        messages=_messages_to_redeliver(turns, keep),
        children=[step.run_id for step in steps if isinstance(step, e.ChildStarted)],
        cancelled=[step.step for step in activities if step.step in stopping],
        activities=[
            replace(step, headers=started.headers)
            for step in activities
            if step.step not in stopping
        ],
    )


def _messages_to_redeliver(turns: Sequence[e.Turn], keep: int) -> list[e.Message]:
    """Return the updates and signals, even rejected signals, that first arrived after turn `keep`.

    A signal that a kept turn set aside is left out, because replay sets it aside again. So is
    one that an operator has withdrawn.
    """
    withdrawn = {
        event.id: number
        for number, turn in enumerate(turns)
        for event in turn.events
        if isinstance(event, e.MessageRejected) and event.withdrawn
    }
    seen: set[str] = set()
    messages: list[e.Message] = []
    for number, turn in enumerate(turns):
        for event in turn.events:
            if isinstance(event, e.MessageRejected) and event.kind == "signal":
                if event.id in withdrawn and not number < keep <= withdrawn[event.id]:
                    continue
                if event.set_aside:
                    seen.add(event.id)
                event = e.SignalReceived(event.id, event.name, event.args)
            elif not isinstance(event, e.SignalReceived | e.UpdateReceived) or event.id in seen:
                continue
            if number >= keep:
                messages.append(event)
    return messages
