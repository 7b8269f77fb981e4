"""What reading a payload needs to know about the workflow run that is executing, if any."""

import asyncio
from typing import Protocol


class CurrentRun(Protocol):
    """Implemented by the workflow runtime in `driftway.replay`, which this layer cannot import."""

    def time(self) -> float:
        """Return the time of the current turn, in seconds since the epoch."""

    def keeps_builtin_set_order(self, depends_on_seed: bool) -> bool:
        """Return whether a set that was just decoded must iterate in Python's own order."""


def current_run() -> CurrentRun | None:
    """Return the run whose turn is executing on this thread, or None outside workflow code."""
    return getattr(asyncio._get_running_loop(), "runtime", None)
