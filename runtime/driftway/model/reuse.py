"""The outcomes that a retried run reuses, so that it repeats no step that had finished."""

import hashlib
from collections import deque
from collections.abc import Iterable

from msgspec.structs import replace

from driftway.model import events as e


class FinishedSteps:
    """Matches the steps of a retried run with those that finished in the turns it went back over.

    A step matches if it makes the same call from the same statements. Each outcome is used once.
    `Execution` feeds it every turn after the `WorkflowReset`, so replay arrives at the same state.
    """

    def __init__(self, steps: Iterable[e.FinishedStep]) -> None:
        self._by_call: dict[str, deque[e.FinishedStep]] = {}
        for step in steps:
            self._by_call.setdefault(step.call, deque()).append(step)

    def take(self, events: Iterable[e.Event]) -> dict[int, e.Outcome]:
        """Use up and return, by step number, the outcomes for the steps that a turn starts."""
        outcomes: dict[int, e.Outcome] = {}
        for event in events:
            if isinstance(event, e.StepCommand) and (same := self._by_call.get(digest_of(event))):
                outcomes[event.step] = replace(same.popleft().outcome, step=event.step, draws="")
        return outcomes

    def unused(self) -> list[e.FinishedStep]:
        return [step for same in self._by_call.values() for step in same]


def digest_of(command: e.StepCommand) -> str:
    """Return `FinishedStep.call` for a command. Histories store it, so it may never change."""
    # An origin begins with the build's revision, which changes if the fault was fixed in the code.
    call: list[object] = [type(command).__name__, command.name, command.origin.partition(" ")[2]]
    if not isinstance(command, e.CancelSent):
        call.append(command.args)
    if isinstance(command, e.ActivityScheduled) and command.keywords:
        call.append(command.keywords)
    if isinstance(command, e.Send):
        call.append(command.workflow_id)
    return hashlib.sha256(e.to_text(call).encode()).hexdigest()[:32]
