"""What a worker keeps about a run while it is moving it."""

from driftway.store.writes.turns import Commit
from driftway.worker.activities.attempt import ActivityTask
from driftway.worker.workflows.cache import CachedRun


class InFlightRun:
    """A run that is being loaded or committed. It is in one batch at a time."""

    __slots__ = (
        "began",
        "cancel_first",
        "commit",
        "copy",
        "events",
        "forced",
        "fresh",
        "id",
        "leased",
        "results",
        "riding",
        "tried",
        "weight",
        "whole",
        "woken",
    )
    began: float
    """When its turn did. Only set for a meter."""

    def __init__(self, id: str, copy: CachedRun | None) -> None:
        self.id = id
        self.copy = copy
        self.woken = False
        """Postgres may have something new for it."""
        self.forced = False
        """It needs a turn even if its inbox is empty."""
        self.whole = False
        """It wants to close, and must first read all of its inbox."""
        self.cancel_first = False
        self.fresh = False
        """It has just been loaded, to the end of its inbox."""
        self.tried = False
        """It is a suspect, and on trial."""
        self.weight = 0
        self.events = 0
        """How many `commit` has."""
        self.results: list[ActivityTask] = []
        self.commit: Commit | None = None
        self.riding: list[ActivityTask] = []
        """The results that are in `commit`."""
        self.leased: list[ActivityTask] = []

    def drop_copy(self) -> None:
        if self.copy is not None:
            self.copy.discard()
            self.copy = None
