"""Facts that can be read from a run's history without running its code."""

from collections.abc import Iterable
from typing import Any, get_args

from driftway.model.events import Outcome, StepCommand, Turn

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
