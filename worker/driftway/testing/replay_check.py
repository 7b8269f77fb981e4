"""Replaying a test's runs from history, to find workflow code that is not deterministic."""

import contextlib
import inspect
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, assert_never

import msgspec

from driftway.definition import Definition
from driftway.model import events as e
from driftway.model.errors import NondeterminismError
from driftway.model.failures import Failure
from driftway.model.payloads.serializer import brief
from driftway.release.statements import location_of
from driftway.replay import Blocked, Deployment, Execution
from driftway.store.database import Database
from driftway.store.reads import run_rows
from driftway.testing.exit_lines import ExitLines
from driftway.worker.workflows.watchdog import WATCHDOG, Overrun

_SHOWN_RUNS = 5
_SHOWN_CHARACTERS = 400
_ADVICE = (
    "Workflow code must do the same on every replay. Read whatever can change (a global, a file, "
    "an object's id) in an activity or with side_effect(). If the test patches something that "
    "workflow code reads, keep the patch until the environment has closed."
)

Result = e.Ending | e.Reply


class ReplayCheck:
    """Owns the replay differences found in one `WorkflowEnvironment`.

    The environment calls `replay_new_turns` each time that it stops a build, so every turn is
    replayed by the code that executed it. It calls `raise_differences` as it closes.
    """

    def __init__(self, database: Database) -> None:
        self._database = database
        self._checked_turns: dict[str, int] = {}
        self._differences: dict[str, str] = {}

    async def replay_new_turns(self, workflows: Mapping[str, Definition]) -> None:
        for run in await run_rows.all_runs(self._database):
            checked, total = self._checked_turns.get(run.run_id, 0), run.seq - run.base_seq
            self._checked_turns[run.run_id] = total
            if run.status == "blocked":
                # The engine has already reported the block, and the test may expect it.
                self._differences.pop(run.run_id, None)
            elif total > checked and run.type in workflows:
                turns = await run_rows.history(self._database, run)
                own = _turns_executed(turns, checked)
                if own and (difference := _difference(workflows[run.type], turns, own)):
                    generation = f", generation {run.generation}" if run.generation else ""
                    name = f"Run {run.workflow_id} ({run.type}{generation})"
                    self._differences.setdefault(run.run_id, f"{name} {difference}")

    def raise_differences(self) -> None:
        if found := list(self._differences.values()):
            if len(found) > _SHOWN_RUNS:
                found[_SHOWN_RUNS:] = [f"{len(found) - _SHOWN_RUNS} more runs differ."]
            raise NondeterminismError("\n".join([*found, _ADVICE]))


def _turns_executed(turns: Sequence[e.Turn], checked: int) -> list[int]:
    """Return the indexes of the unchecked turns in which this build's code ran."""
    own: list[int] = []
    for index, turn in enumerate(turns[checked:], checked):
        if any(isinstance(event, e.WorkflowReset) for event in turn.events):
            own.clear()  # Turns before a reset are copies, which another build may have written.
        elif any(isinstance(event, e.Input) for event in turn.events):
            own.append(index)
    return own


def _difference(definition: Definition, turns: Sequence[e.Turn], own: list[int]) -> str | None:
    """Replay up to the last of the build's own turns, and describe the first difference."""
    execution = Execution(definition, Deployment())
    functions = _functions_by_update(definition, turns)
    exit_lines = ExitLines(functions.values())
    replayed: list[Result] = []
    locations: dict[str | None, str] = {}

    def on_result(result: Result) -> None:
        replayed.append(result)
        # Taken now, because another update may run the same handler later in this turn.
        update = _update_id(result)
        locations[update] = exit_lines.location(functions[update])

    with WATCHDOG:
        try:
            for index, turn in enumerate(turns[: own[-1] + 1]):
                WATCHDOG.watch(execution)
                # An earlier build may rightly have given other results.
                listener = on_result if index >= own[0] else None
                # Recording slows the code, so it covers only the turns with a result to compare.
                has_result = any(isinstance(event, Result) for event in turn.events)
                with exit_lines.recording() if has_result else contextlib.nullcontext():
                    execution.replay(turn, listener)
                if index >= own[0] and (found := next(_compare(turn, replayed), None)):
                    update, first, second = found
                    function = functions[update]
                    return (
                        f"differs on replay, at {locations.get(update) or location_of(function)}, "
                        f"in {inspect.unwrap(function).__name__}():\n"
                        f"  first run: {first}\n"
                        f"  replay:    {second}"
                    )
                replayed.clear()
        except Blocked as blocked:
            return _describe_block(blocked, execution.error)
        finally:
            with contextlib.suppress(Overrun):
                execution.discard()
            WATCHDOG.watch(None)
    return None


def _functions_by_update(definition: Definition, turns: Sequence[e.Turn]) -> dict[str | None, Any]:
    """Map each update's id to its handler, and None to the workflow's main function."""
    interface = definition.interface
    functions: dict[str | None, Any] = defaultdict(lambda: interface.body, {None: interface.body})
    for event in (event for turn in turns for event in turn.events):
        if isinstance(event, e.UpdateReceived) and ("update", event.name) in interface.handlers:
            functions[event.id] = interface.handlers["update", event.name].fn
    return functions


def _update_id(result: Result) -> str | None:
    return result.id if isinstance(result, e.Reply) else None


def _compare(turn: e.Turn, replayed: list[Result]) -> Iterator[tuple[str | None, str, str]]:
    """Yield each result that differs: its update id (or None), the original and the replay."""
    recorded = _by_update([event for event in turn.events if isinstance(event, Result)])
    again = _by_update(replayed)
    for update in recorded | again:
        first, second = recorded.get(update), again.get(update)
        if _comparable(first) != _comparable(second):
            yield update, *_around_difference(_describe_result(first), _describe_result(second))


def _by_update(results: list[Result]) -> dict[str | None, Result]:
    return {_update_id(result): result for result in results}


def _comparable(value: object) -> object:
    """Convert a result to a value that is equal whenever the results mean the same."""
    match value:
        case msgspec.Raw():
            return msgspec.json.decode(value) if value else None
        case Failure():  # Tracebacks differ, because a live turn has other frames than a replay.
            return value.type, value.message, _comparable(value.details), _comparable(value.cause)
        case msgspec.Struct():
            return type(value), _comparable(msgspec.structs.astuple(value))
        case tuple():
            return list(map(_comparable, value))
    return value


def _describe_result(result: Result | None) -> str:
    match result:
        case None:
            return "did not finish in that turn"
        case e.WorkflowCompleted() | e.UpdateCompleted():
            words = f"returned {_text(result.result)}"
        case e.WorkflowFailed() | e.UpdateFailed() | e.UpdateRefused():
            words = f"raised {_describe_failure(result.failure)}"
        case e.WorkflowContinuedAsNew():
            words = f"continued as new with {_text(result.args)}"
        case e.WorkflowCancelled():
            words = "was cancelled"
        case _:
            assert_never(result)
    undos = () if isinstance(result, e.Reply) else result.undo_failures
    return words + "".join(f" (undo failed: {_describe_failure(undo)})" for undo in undos)


def _text(data: msgspec.Raw) -> str:
    return brief(data, len(data))


def _describe_failure(failure: Failure) -> str:
    details = f" with details {_text(failure.details)}" if failure.details else ""
    cause = f", caused by {_describe_failure(failure.cause)}" if failure.cause else ""
    return f"{failure}{details}{cause}"


def _around_difference(first: str, second: str) -> tuple[str, str]:
    """Shorten two long texts, keeping the part where they first differ."""
    pairs = enumerate(zip(first, second, strict=False))
    first_difference = next((at for at, (a, b) in pairs if a != b), min(len(first), len(second)))
    start = max(0, first_difference - _SHOWN_CHARACTERS // 2)
    end = start + _SHOWN_CHARACTERS

    def cut(text: str) -> str:
        return f"{'...' if start else ''}{text[start:end]}{'...' if len(text) > end else ''}"

    return cut(first), cut(second)


def _describe_block(blocked: Blocked, error: BaseException | None) -> str:
    block, message = blocked.block, blocked.block.message
    if not isinstance(error, NondeterminismError):
        message = f"{block.error}: {message}"
    elif error.sides is not None and "patched()" in error.sides[2]:
        # The code has not changed, so advice to use patched() would mislead.
        message = message.removesuffix(error.sides[2]).rstrip()
    return f"differs on replay, at {block.location}:\n  {message}"
