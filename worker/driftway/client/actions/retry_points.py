"""Work out from a history, without the workflow's code, where a retry takes the run on."""

import re
from collections.abc import Iterator, Sequence

from msgspec import Struct

from driftway.model import events as e
from driftway.model.failures import Failure
from driftway.model.reuse import FinishedSteps
from driftway.model.status import failure_in

_FRACTION_OF_A_TIME = re.compile(r"(?::\d\d|\b\d{10})(\.\d+)")
"""The fraction of a second in an ISO time or a Unix time."""


class Step(Struct):
    """An activity, a child or a sent message, with the turns that started and ended it."""

    command: e.StepCommand
    started: int
    outcome: e.Outcome | None = None
    ended: int = 0

    @property
    def succeeded(self) -> bool:
        if isinstance(self.outcome, e.ChildClosed):
            return isinstance(self.outcome.outcome, e.WorkflowCompleted)
        return isinstance(self.outcome, e.ActivityCompleted | e.SendCompleted)

    @property
    def failure(self) -> Failure | None:
        if isinstance(self.outcome, e.ChildClosed) and not self.succeeded:
            return failure_in(self.outcome.outcome)
        return self.outcome.failure if isinstance(self.outcome, e.ActivityFailed) else None

    @property
    def is_undo(self) -> bool:
        return isinstance(self.command, e.ActivityScheduled | e.ChildStarted) and self.command.undo

    def __str__(self) -> str:
        return f"step {self.command.step} ({self.command.name})"


class History:
    """One run's turns, numbered from 1, and its steps.

    `unread` are the outcomes that no turn has taken. They count as arriving after the last turn.
    """

    def __init__(self, turns: Sequence[e.Turn], unread: Sequence[e.Delivery]) -> None:
        self.turns = turns
        self.steps: dict[int, Step] = {}
        for number, events in enumerate([*(turn.events for turn in turns), unread], 1):
            for event in events:
                if isinstance(event, e.StepCommand):
                    self.steps[event.step] = Step(event, number)
                elif isinstance(event, e.Outcome):
                    step = self.steps.get(event.step)
                    if step is not None and step.outcome is None:
                        step.outcome, step.ended = event, number

    def failed_steps(self) -> list[Step]:
        """Return the steps whose failure the code saw, the last to fail first."""
        failed = [s for s in self.steps.values() if s.failure and s.ended <= len(self.turns)]
        return sorted((s for s in failed if not s.is_undo), key=lambda s: -s.ended)

    def cause_of(self, failure: Failure) -> Step | None:
        """Return the step whose failure made the run fail with this one, if there is one."""
        chain = {(link.type, link.message) for link in _links(failure)}
        failed = self.failed_steps()
        causes = [s for s in failed if s.failure and (s.failure.type, s.failure.message) in chain]
        # An error raised in an `except` block, with no `from`, has it only in its traceback.
        causes = causes or [s for s in failed if f": {s.failure}\n" in failure.traceback]
        if not causes:
            return None
        # A fan-out that collects its errors may raise just one of them, so take the first to fail.
        siblings = [
            s for s in failed if s.started == causes[0].started and s.ended < causes[0].ended
        ]
        ignored = [s for s in siblings if not self._led_to_steps(s.ended)]
        return ignored[-1] if ignored else causes[0]

    def _led_to_steps(self, turn: int) -> bool:
        return any(step.started == turn for step in self.steps.values())

    def expired_timer(self, failure: Failure) -> int | None:
        """If a timeout in workflow code made the run fail, return the turn that set its timer."""
        if all(link.type != "TimeoutError" for link in _links(failure)):
            return None
        started: dict[int, int] = {}
        last = None
        for number, turn in enumerate(self.turns, 1):
            for event in turn.events:
                if isinstance(event, e.TimerStarted):
                    started[event.step] = number
                elif isinstance(event, e.TimerFired):
                    last = started[event.step]
        return last

    def first_turn_with(self, kind: type) -> int | None:
        turns = enumerate(self.turns, 1)
        return next((n for n, turn in turns if any(type(x) is kind for x in turn.events)), None)

    def clean_up(self, keep: int) -> list[Step]:
        """Return the steps after turn `keep` that may have undone earlier work.

        Those are a saga's undo steps, and what looks like the work of an `except` or `finally`
        block: a step that succeeded in reaction to a failure, from a statement that had not run.
        """
        seen = {step.command.origin for step in self.steps.values() if step.started <= keep}
        reactions: set[int] = set()
        for turn in self.turns[keep:]:
            inputs = [event for event in turn.events if isinstance(event, e.Input)]
            reacts = bool(inputs) and all(self._follows_failure(x, reactions) for x in inputs)
            for event in turn.events:
                if isinstance(event, e.StepCommand) and (
                    self.steps[event.step].is_undo or (reacts and event.origin not in seen)
                ):
                    reactions.add(event.step)
        steps = [self.steps[number] for number in sorted(reactions)]
        return [step for step in steps if step.succeeded or step.is_undo]

    def _follows_failure(self, event: e.Input, reactions: set[int]) -> bool:
        if isinstance(event, e.Outcome):
            return event.step in reactions or not self.steps[event.step].succeeded
        return isinstance(event, e.CancelRequested)

    def started_after(self, keep: int) -> list[Step]:
        """Return the steps that began after turn `keep`.

        Undo steps are left out: if the run fails again, there may be something new to undo.
        """
        return [step for step in self.steps.values() if step.started > keep and not step.is_undo]

    def unused_from_earlier_retry(self) -> list[e.FinishedStep]:
        earlier = None
        for turn in self.turns:
            if turn.events and isinstance(reset := turn.events[0], e.WorkflowReset):
                earlier = FinishedSteps(reset.finished)
            elif earlier is not None:
                earlier.take(turn.events)
        return [] if earlier is None else earlier.unused()


class FreshValues:
    """The values that the turns after `keep` made, and that a retry would make differently.

    A retried run recognizes a finished step by its arguments, so it would repeat a step that was
    given one of these.
    """

    def __init__(self, turns: Sequence[e.Turn], keep: int, run_id: str) -> None:
        self._run_id = run_id
        # History does not say who read the clock. A turn's microseconds identify its time, even in
        # another time zone or with a duration added.
        self._microseconds = {_microseconds(turn.at) for turn in turns[keep:]} - {0}
        drawing = (n for n, turn in enumerate(turns[keep:], keep + 1) if _draws(turn))
        self._first_draw = next(drawing, None)

    def given_to(self, command: e.StepCommand, turn: int) -> str | None:
        """Name the value that may be in the arguments of a command from this turn, if any."""
        if isinstance(command, e.CancelSent):
            return None
        keywords = command.keywords if isinstance(command, e.ActivityScheduled) else None
        text = e.to_text([command.args, keywords])
        if self._run_id in text:
            return "the run id"
        fractions = _FRACTION_OF_A_TIME.findall(text)
        if any(_microseconds(float(each)) in self._microseconds for each in fractions):
            return "the time"
        if self._first_draw is not None and self._first_draw <= turn:
            return "a random value or a side effect's result"
        return None


def _microseconds(seconds: float) -> int:
    return round(seconds % 1 * 1_000_000)


def _draws(turn: e.Turn) -> bool:
    return any(
        isinstance(event, e.SideEffectRecorded) or (isinstance(event, e.Input) and event.draws)
        for event in turn.events
    )


def _links(failure: Failure | None) -> Iterator[Failure]:
    while failure is not None:
        yield failure
        failure = failure.cause
