"""A local estimate of Postgres's clock, which is the only clock that runs may see."""

# By name, because a lookup on the `time` module first asks whether workflow code is running.
from time import monotonic, time


class Clock:
    """The monotonic clock plus an offset, which every load of runs corrects."""

    def __init__(self) -> None:
        self._offset = time() - monotonic()

    def now(self) -> float:
        """Return the time in whole microseconds, so that it survives storage in history exactly."""
        return round((monotonic() + self._offset) * 1e6) / 1e6

    def observe(self, reading: float, asked_at: float) -> None:
        """Adjust as little as possible to fit a reading taken between `asked_at` and now."""
        self._offset = max(reading - monotonic(), min(self._offset, reading - asked_at))
