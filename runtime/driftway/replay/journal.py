"""One turn's events: written on a live turn, and checked against the code on a replayed one."""

from collections import deque
from collections.abc import Callable
from typing import Any, TypeVar, get_args

from driftway.model.errors import NondeterminismError
from driftway.model.events import (
    ActivityCancelRequested,
    ActivityScheduled,
    ChildCancelRequested,
    ChildStarted,
    Command,
    Event,
    SideEffectRecorded,
    TimerCancelled,
    TimerStarted,
    WorkflowCancelled,
    WorkflowCompleted,
    WorkflowContinuedAsNew,
    WorkflowFailed,
)

C = TypeVar("C", bound=Command)

COMMANDS = frozenset(get_args(Command))

_WORDS: dict[type, str] = {
    ActivityScheduled: "{name}",
    ActivityCancelRequested: "the cancel of the activity at step {step}",
    TimerStarted: "a timer",
    TimerCancelled: "the cancel of the timer at step {step}",
    ChildStarted: "the child workflow {name}",
    ChildCancelRequested: "the cancel of the child at step {step}",
    SideEffectRecorded: "a side effect",
    WorkflowCompleted: "the run's completion",
    WorkflowFailed: "the run's failure",
    WorkflowCancelled: "the run's cancellation",
    WorkflowContinuedAsNew: "continue-as-new",
}


class Journal:
    __slots__ = ("cure", "events", "expected", "fail", "reader", "replaying", "steps")

    def __init__(self, fail: Callable[[Any], Any], cure: Callable[[], str]) -> None:
        self.fail = fail
        """Blocks the run with an error, whether or not the code goes on to catch it."""
        self.cure = cure
        self.replaying = False
        self.events: list[Event] = []
        self.expected: deque[Any] = deque()
        self.steps = 0
        self.reader: str | None = None
        """What is running, when it is code that may only read, such as a query."""

    def record(self, event: Event) -> None:
        if not self.replaying:
            self.events.append(event)

    def writable(self, call: str) -> None:
        if self.reader is not None:
            raise RuntimeError(f"{call} cannot be used in {self.reader}, which may only read.")

    def next_step(self, call: str) -> int:
        self.writable(call)
        self.steps += 1
        return self.steps

    def match(self, kind: type[C], step: int | None = None, name: str | None = None) -> C:
        """The command that history has next, provided that the code has just asked for it."""
        recorded = self.expected[0] if self.expected else None
        if (
            type(recorded) is not kind
            or (step is not None and getattr(recorded, "step", None) != step)
            or (name is not None and getattr(recorded, "name", None) != name)
        ):
            raise self._diverged(recorded, _WORDS[kind].format(step=step, name=name), step)
        self.expected.popleft()
        return recorded

    def issue(self, command: Command) -> None:
        """Write or check a command that costs nothing to build."""
        if self.replaying:
            self.match(type(command), getattr(command, "step", None))
        else:
            self.events.append(command)

    def check_all_issued(self) -> None:
        if self.expected:
            self._diverged(self.expected[0], "nothing", None)

    def _diverged(self, recorded: Any, asked: str, step: int | None) -> NondeterminismError:
        had = "nothing more in that turn"
        if recorded is not None:
            fields = {key: getattr(recorded, key, None) for key in ("step", "name")}
            had, step = _WORDS[type(recorded)].format(**fields), step or fields["step"]
        return self.diverge(step or self.steps + 1, had, asked, self.cure())

    def diverge(
        self, step: int, had: str, asked: str, cure: str, cause: str = ""
    ) -> NondeterminismError:
        """Block the run, because the code has not done what history has."""
        difference = f"Step {step}: history has {had}, the code asked for {asked}."
        error = NondeterminismError(" ".join(filter(None, (difference, cause, cure))))
        error.sides = had, asked, cure
        self.fail(error)
        return error
