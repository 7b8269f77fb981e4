"""Facts that can be read from a run's history without running its code."""

from collections.abc import Iterable
from typing import Any, get_args

from driftway.model.events import ActivityScheduled, ChildStarted, Outcome, Turn

_OUTCOMES = frozenset(get_args(Outcome))


def open_steps(turns: Iterable[Turn]) -> list[ActivityScheduled | ChildStarted]:
    """Return the activities and children that have no outcome in these turns."""
    steps: dict[int, ActivityScheduled | ChildStarted] = {}
    event: Any
    for turn in turns:
        for event in turn.events:
            kind = type(event)
            if kind is ActivityScheduled or kind is ChildStarted:
                steps[event.step] = event
            elif kind in _OUTCOMES:
                steps.pop(event.step, None)
    return list(steps.values())
