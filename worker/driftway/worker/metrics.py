"""One worker's counters and histograms. A worker collects them only if they are exported.

They are plain dicts, which need no lock and can be sent to the process that serves `/metrics`.
"""

from bisect import bisect_left
from collections import defaultdict
from typing import Final

from msgspec import Struct

BUCKET_SECONDS: Final = (0.001, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10, 60, 600, 3600)
"""The upper bounds of the histograms' buckets."""


class Histogram(Struct):
    counts: list[int]
    """One count for each bucket, and a last one for longer durations. Not cumulative."""
    seconds: float


class Slots(Struct, frozen=True):
    """How many of one pool's activity slots are in use."""

    pool: str
    size: int
    used: int
    hung: int = 0
    """How many of those in use run code that has not stopped since its attempt ended."""

    @property
    def exhausted(self) -> bool:
        """Whether no more spare slots can be added, so that the worker needs a restart."""
        return self.hung >= self.size


class MetricsSnapshot(Struct, frozen=True):
    """A worker's metrics at one moment. Counts are totals since its process started."""

    ready: bool
    slots: list[Slots] = []
    turns: dict[str, Histogram] = {}
    attempts: dict[str, Histogram] = {}
    counts: list[tuple[str, tuple[str, ...], int]] = []
    """Each counter's name, label values and total."""
    locked_out: bool = False
    """Whether Postgres refuses the worker's login, as after a change of password."""


def _empty_histogram() -> Histogram:
    return Histogram([0] * (len(BUCKET_SECONDS) + 1), 0.0)


def _copy(histograms: dict[str, Histogram]) -> dict[str, Histogram]:
    return {name: Histogram(list(t.counts), t.seconds) for name, t in histograms.items()}


class Meter:
    """Accumulates the metrics that the workflow processor and the activity executor record."""

    def __init__(self) -> None:
        self._turns: defaultdict[str, Histogram] = defaultdict(_empty_histogram)
        self._attempts: defaultdict[str, Histogram] = defaultdict(_empty_histogram)
        self._counts: defaultdict[tuple[str, ...], int] = defaultdict(int)

    def turn(self, workflow: str, seconds: float) -> None:
        histogram = self._turns[workflow]
        histogram.counts[bisect_left(BUCKET_SECONDS, seconds)] += 1
        histogram.seconds += seconds

    def attempt(self, activity: str, seconds: float) -> None:
        histogram = self._attempts[activity]
        histogram.counts[bisect_left(BUCKET_SECONDS, seconds)] += 1
        histogram.seconds += seconds

    def count(self, *key: str, by: int = 1) -> None:
        self._counts[key] += by

    def read(self, ready: bool, slots: list[Slots]) -> MetricsSnapshot:
        counts = [(key[0], key[1:], n) for key, n in self._counts.items()]
        return MetricsSnapshot(ready, slots, _copy(self._turns), _copy(self._attempts), counts)
