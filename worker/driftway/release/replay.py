"""Replay one run against a candidate build, and list every way in which the code differs."""

from collections.abc import Callable
from functools import partial
from typing import Any

from msgspec import Raw, Struct

from driftway.definition import Definition
from driftway.model import events as e
from driftway.model.changes import ChangePoint
from driftway.model.errors import NondeterminismError, PayloadError
from driftway.model.exports import Export
from driftway.model.payloads.serializer import brief
from driftway.model.status import OPEN, Block
from driftway.release.findings import Kind, Problem
from driftway.release.guards import guard_for
from driftway.release.past_values import PastValues, has_past_values
from driftway.release.reachability import out_of_reach
from driftway.release.statements import location_of
from driftway.replay import Blocked, Deployment, Difference, Execution, show_call
from driftway.replay.versions import Question, resolve
from driftway.worker.workflows.watchdog import WATCHDOG
from driftway.workflow.declare import HandlerKind

_SHOWN_CHARACTERS = 200
_KINDS: dict[str, Kind] = {
    "NondeterminismError": "divergence",
    "VersionNotSupportedError": "unsupported version",
    "PayloadError": "does not decode",
    "DefinitionError": "misused change id",
}
_DEPLOYMENT = Deployment()

Observer = Callable[[Export, Execution], None]
"""Is shown each run that has replayed, before its execution is discarded."""


class Replayed(Struct, frozen=True):
    complete: bool
    """Whether the whole history replayed."""
    answers: dict[str, int]
    """The version that the run got at each change point that it has reached."""
    problems: list[Problem]
    out_of_reach: frozenset[str] = frozenset()
    """The change points that the run can no longer reach."""


def predict_version(
    run: Export, point: ChangePoint, fingerprint: str, worker_marker: str | None
) -> int:
    """Return the version that the run would get at `point` from a worker with that definition."""
    question = Question(
        min_supported=point.min_supported,
        max_supported=point.max_supported,
        recorded=None,
        replaying=False,
        in_flight=point.in_flight or point.kind == "deprecate_patch",
        run_marker=run.compatibility,
        worker_marker=worker_marker,
        run_fingerprint=run.fingerprint or (None if run.turns else fingerprint),
        loaded_fingerprint=fingerprint,
        born_with=run.change_points.get(point.change_id),
        in_run_build=run.build_change_points.get(point.change_id),
    )
    return resolve(question)[0]


def replay_run(
    run: Export, definition: Definition, *, compare: bool = True, observer: Observer | None = None
) -> Replayed:
    """Replay a run. Call this inside `with WATCHDOG`.

    With `compare`, changed arguments, timers, update results and random values are reported too.
    """
    problems: list[Problem] = []

    def note(difference: Difference) -> None:
        problems.append(_changed(difference, definition))

    execution = Execution(definition, _DEPLOYMENT, note if compare else None)

    try:
        turns = WATCHDOG.each(run.turns, execution)
        if compare and has_past_values(run.turns):
            past = PastValues(execution)
            execution.replay_all(past.watch(turns), past.on_result)
            problems += past.problems()
        else:
            execution.replay_all(turns)
        if run.status in OPEN:
            problems += _inbox_problems(run, execution)
        if observer is not None:
            observer(run, execution)
    except Blocked as blocked:
        problems.append(blocked_problem(run, blocked.block, execution.error, definition))
    finally:
        complete = execution.block is None
        answers = execution.version_answers if definition.change_points else {}
        undecided = complete and len(answers) < len(definition.change_points)
        passed = out_of_reach(definition, execution.waiting_line) if undecided else frozenset()
        execution.discard()
        WATCHDOG.watch(None)
    return Replayed(complete, answers, problems, passed)


def split_cure(message: str) -> tuple[str, str]:
    """Split an error message into its cause and its last sentence, which says what to do."""
    cause, stop, cure = message.rpartition(". ")
    return (f"{cause}.", cure) if stop else (message, "Fix the code, or go back to the last build.")


def blocked_problem(
    run: Export, block: Block, error: BaseException | None, definition: Definition
) -> Problem:
    kind = _KINDS.get(block.error, "error in workflow code")
    if isinstance(error, NondeterminismError) and error.sides is not None:
        history, code, cure = error.sides
        cause = block.message.removesuffix(cure).rstrip()
        unguarded = "the change with patched()" in cure
        guard = guard_for(run, definition, error, block.location) if unguarded else ""
        return Problem(kind, run.type, block.location, cause, cure, history, code, guard)
    cause, cure = split_cure(block.message)
    if block.error not in _KINDS:
        cause = f"{block.error}: {cause}"
    return Problem(kind, run.type, block.location, cause, cure)


def _changed(difference: Difference, definition: Definition) -> Problem:
    kind: Kind
    if difference.kind == "timer":
        kind, cause = "changed timer", "A timer has another length."
    else:
        kind, cause = "changed arguments", f"{difference.name} is called with other arguments."
    where = difference.location
    cure = "These runs keep what history has. If that matters, guard the change with patched()."
    return Problem(kind, definition.name, where, cause, cure, difference.history, difference.code)


def decode_problems(
    workflow: str, what: str, fn: Any, data: Raw, read: Callable[[], object]
) -> list[Problem]:
    """Return a problem if `read` cannot decode a stored payload for the function `fn`."""
    try:
        read()
    except PayloadError as error:
        cause, cure = split_cure(f"{what}: {error}")
        return [
            Problem(
                "does not decode",
                workflow,
                location_of(fn),
                cause,
                cure,
                brief(data, _SHOWN_CHARACTERS),
            )
        ]
    return []


def _inbox_problems(run: Export, execution: Execution) -> list[Problem]:
    """Check that the run's unread inbox still decodes.

    This does not execute the next turn, because that would run side effects.
    """
    interface, problems = execution.definition.interface, []
    waiting: list[e.Delivery] = list(run.unread)
    if (start := run.start) is not None:
        waiting += start.carried
        read: Callable[[], object] = partial(interface.signature.decode, start.args)
        problems += decode_problems(
            run.type, "The input of an unstarted run", interface.body, start.args, read
        )
    for entry in waiting:
        if isinstance(entry, e.SignalReceived | e.UpdateReceived):
            kind: HandlerKind = "signal" if isinstance(entry, e.SignalReceived) else "update"
            if (handler := interface.handlers.get((kind, entry.name))) is None:
                cause = f"An unread {kind} has no handler. {interface.missing(kind, entry.name)}"
                cure = (
                    f'If it was renamed, give it name="{entry.name}" or aliases=["{entry.name}"]. '
                    "Otherwise keep it until such messages have been read."
                )
                where, history = (
                    location_of(interface.body),
                    show_call(entry.name, (entry.args, Raw())),
                )
                problems.append(Problem("does not decode", run.type, where, cause, cure, history))
            else:
                read = partial(handler.signature.decode, entry.args)
                problems += decode_problems(
                    run.type, f"An unread {kind}", handler.fn, entry.args, read
                )
        elif not isinstance(entry, e.CancelRequested) and entry.step in execution.open_steps:
            outcome = entry.outcome if isinstance(entry, e.ChildClosed) else entry
            if isinstance(outcome, e.ActivityCompleted | e.WorkflowCompleted):
                read = partial(execution.decode_result, entry.step, outcome.result)
                problems += decode_problems(
                    run.type, "An unread result", interface.body, outcome.result, read
                )
    return problems
