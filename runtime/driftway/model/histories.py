"""Facts that can be read from a run's history without running its code."""

from collections.abc import Iterable
from typing import Any, get_args

from driftway.model.events import MessageRejected, Outcome, SignalReceived, StepCommand, Turn

_COMMANDS = frozenset(get_args(StepCommand))
_OUTCOMES = frozenset(get_args(Outcome))


def open_steps(turns: Iterable[Turn]) -> list[StepCommand]:
    """Return the activities, children and sent messages that have no outcome in these turns."""
    steps: dict[int, StepCommand] = {}
    event: Any
    for turn in turns:
        for event in turn.events:
            kind = type(event)
            if kind in _COMMANDS:
                steps[event.step] = event
            elif kind in _OUTCOMES:
                steps.pop(event.step, None)
    return list(steps.values())


def awaiting_a_build(turns: Iterable[Turn]) -> list[SignalReceived]:
    """Return the signals that a worker set aside, and that are still to be delivered."""
    signals: dict[str, SignalReceived] = {}
    for turn in turns:
        for event in turn.events:
            if isinstance(event, MessageRejected) and event.set_aside:
                signals[event.id] = SignalReceived(event.id, event.name, event.args)
            elif isinstance(event, MessageRejected | SignalReceived):
                signals.pop(event.id, None)
    return list(signals.values())
