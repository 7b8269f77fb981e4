"""Postgres's time, between the moments at which it is read."""

import time


class Clock:
    def __init__(self) -> None:
        self._offset = time.time() - time.monotonic()

    def now(self) -> float:
        """In whole microseconds, so that history gives back the very same number."""
        return round(time.monotonic() + self._offset, 6)

    def observe(self, reading: float, asked_at: float) -> None:
        """Postgres read its clock between `asked_at` and now. Move no further than that demands."""
        self._offset = max(reading - time.monotonic(), min(self._offset, reading - asked_at))
