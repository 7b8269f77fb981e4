"""Counting what one worker does. A worker has a meter only if somebody reads it.

These are plain dicts: they need no lock, and can be sent to the process that serves them.
"""

from bisect import bisect_left
from collections import defaultdict
from typing import Final

from msgspec import Struct

BUCKET_SECONDS: Final = (0.001, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10, 60, 600, 3600)
"""In seconds."""


class Histogram(Struct):
    counts: list[int]
    """Up to each of `BUCKET_SECONDS`, and beyond the last."""
    seconds: float


class Slots(Struct, frozen=True):
    pool: str
    size: int
    used: int


class MetricsSnapshot(Struct, frozen=True):
    """A worker at one moment. Counts are since its process began."""

    ready: bool
    slots: list[Slots] = []
    turns: dict[str, Histogram] = {}
    attempts: dict[str, Histogram] = {}
    counts: list[tuple[str, tuple[str, ...], int]] = []
    """What is counted, its labels, and how many."""


def _no_times() -> Histogram:
    return Histogram([0] * (len(BUCKET_SECONDS) + 1), 0.0)


def _copy(times: dict[str, Histogram]) -> dict[str, Histogram]:
    return {name: Histogram(list(t.counts), t.seconds) for name, t in times.items()}


class Meter:
    def __init__(self) -> None:
        self._turns: defaultdict[str, Histogram] = defaultdict(_no_times)
        self._attempts: defaultdict[str, Histogram] = defaultdict(_no_times)
        self._counts: defaultdict[tuple[str, ...], int] = defaultdict(int)

    def turn(self, workflow: str, seconds: float) -> None:
        times = self._turns[workflow]
        times.counts[bisect_left(BUCKET_SECONDS, seconds)] += 1
        times.seconds += seconds

    def attempt(self, activity: str, seconds: float) -> None:
        times = self._attempts[activity]
        times.counts[bisect_left(BUCKET_SECONDS, seconds)] += 1
        times.seconds += seconds

    def count(self, *key: str, by: int = 1) -> None:
        self._counts[key] += by

    def read(self, ready: bool, slots: list[Slots]) -> MetricsSnapshot:
        counts = [(key[0], key[1:], n) for key, n in self._counts.items()]
        return MetricsSnapshot(ready, slots, _copy(self._turns), _copy(self._attempts), counts)
