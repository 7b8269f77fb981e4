"""Matches the commands that replayed code issues against those in history, in order."""

from collections import deque
from typing import Any, TypeVar

from driftway.model.errors import NondeterminismError
from driftway.model.events import (
    ActivityCancelRequested,
    ActivityScheduled,
    CancelSent,
    ChildCancelRequested,
    ChildStarted,
    Command,
    SideEffectRecorded,
    SignalSent,
    TimerCancelled,
    TimerStarted,
    WorkflowCancelled,
    WorkflowCompleted,
    WorkflowContinuedAsNew,
    WorkflowFailed,
)
from driftway.replay.commands.advice import GUARD, rename_advice
from driftway.replay.state import ExecutionState

C = TypeVar("C", bound=Command)

_DESCRIPTIONS: dict[type, str] = {
    ActivityScheduled: "{name}",
    ActivityCancelRequested: "the cancel of the activity at step {step}",
    TimerStarted: "a timer",
    TimerCancelled: "the cancel of the timer at step {step}",
    ChildStarted: "the child workflow {name}",
    ChildCancelRequested: "the cancel of the child at step {step}",
    SignalSent: "the signal {name} to another run",
    CancelSent: "the cancel of another run",
    SideEffectRecorded: "a side effect",
    WorkflowCompleted: "the run's completion",
    WorkflowFailed: "the run's failure",
    WorkflowCancelled: "the run's cancellation",
    WorkflowContinuedAsNew: "continue-as-new",
}


def describe(command: object) -> str:
    """Name a recorded command as errors do."""
    fields = {key: getattr(command, key, None) for key in ("step", "name")}
    return _DESCRIPTIONS[type(command)].format(**fields)


class Journal:
    """Owns the recorded commands of the turn that is being replayed.

    `Execution` fills `expected`, and each command that the code issues must be the next one in it.
    """

    __slots__ = ("_state", "expected")

    def __init__(self, state: ExecutionState) -> None:
        self._state = state
        self.expected: deque[Any] = deque()

    def match(
        self,
        kind: type[C],
        step: int | None = None,
        name: str | None = None,
        aliases: tuple[str, ...] = (),
    ) -> C:
        """Return history's next command. Block the run if the code has issued a different one."""
        recorded = self.expected[0] if self.expected else None
        if (
            type(recorded) is not kind
            or (step is not None and getattr(recorded, "step", None) != step)
            or (
                name is not None
                and (had := getattr(recorded, "name", None)) != name
                and had not in aliases
            )
        ):
            asked = _DESCRIPTIONS[kind].format(step=step, name=name)
            renamed = rename_advice(recorded, kind, name, self._state.definition)
            raise self._wrong_command(recorded, asked, step, renamed)
        self.expected.popleft()
        return recorded

    def issue(self, command: Command) -> None:
        """Record a command in a live turn, or match it in a replayed one."""
        if self._state.replaying:
            self.match(type(command), getattr(command, "step", None))
        else:
            self._state.events.append(command)

    def missing_command(self) -> NondeterminismError:
        """Block the run, because the turn has ended and history has more commands."""
        return self._wrong_command(self.expected[0], "nothing", None)

    def _wrong_command(
        self, recorded: Any, asked: str, step: int | None, renamed: str = ""
    ) -> NondeterminismError:
        had = "nothing more in that turn"
        if recorded is not None:
            had, step = describe(recorded), step or getattr(recorded, "step", None)
        return self.diverge(step or self._state.steps + 1, had, asked, fallback=renamed)

    def diverge(
        self, step: int, had: str, asked: str, cause: str = "", advice: str = "", fallback: str = ""
    ) -> NondeterminismError:
        """Block the run, because the code and history differ at this step."""
        versions = self._state.versions
        advice = advice or (versions and versions.divergence_advice()) or fallback or GUARD
        difference = f"Step {step}: history has {had}, the code asked for {asked}."
        error = NondeterminismError(" ".join(filter(None, (difference, cause, advice))))
        error.sides, error.step = (had, asked, advice), step
        return self._state.fail(error)
