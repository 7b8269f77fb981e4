"""The outcomes that a retried run reuses, so that it repeats no step that had finished."""

from collections import deque
from collections.abc import Iterable

from msgspec.structs import replace

from driftway.model import events as e

_Call = tuple[object, ...]


class FinishedSteps:
    """Matches the steps of a retried run with those that finished in the turns it went back over.

    A step matches if it makes the same call from the same statements. Each outcome is used once.
    `Execution` feeds it every turn after the `WorkflowReset`, so replay arrives at the same state.
    """

    def __init__(self, steps: Iterable[e.FinishedStep]) -> None:
        self._by_call: dict[_Call, deque[e.FinishedStep]] = {}
        for step in steps:
            self._by_call.setdefault(_call_of(step.command), deque()).append(step)

    def take(self, events: Iterable[e.Event]) -> dict[int, e.Outcome]:
        """Use up and return, by step number, the outcomes for the steps that a turn starts."""
        outcomes: dict[int, e.Outcome] = {}
        for event in events:
            if isinstance(event, e.StepCommand) and (same := self._by_call.get(_call_of(event))):
                outcomes[event.step] = replace(same.popleft().outcome, step=event.step, draws="")
        return outcomes

    def unused(self) -> list[e.FinishedStep]:
        return [step for same in self._by_call.values() for step in same]


def _call_of(command: e.StepCommand) -> _Call:
    # An origin begins with the build's revision, which changes if the fault was fixed in the code.
    common = type(command), command.name, command.origin.partition(" ")[2]
    match command:
        case e.ActivityScheduled():
            return *common, bytes(command.args), bytes(command.keywords)
        case e.ChildStarted():
            return *common, bytes(command.args)
        case e.SignalSent():
            return *common, bytes(command.args), command.workflow_id
        case e.CancelSent():
            return *common, command.workflow_id
