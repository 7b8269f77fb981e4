"""Hold concurrent starts for a moment, so that they share one commit."""

import asyncio

GAP_SECONDS = 0.001
"""A group stops waiting when no start has arrived for this long."""
_MOST_GAPS = 5


class StartGroups:
    """Releases starts together, like Postgres's `commit_delay`. `Api` passes each start through it.

    A client commits a start at once, and batches only those that arrive meanwhile. Requests arrive
    one at a time, so they would make many small commits, each of which costs as much as ten starts.
    A group waits for as many starts as were lately in flight together, so one caller never waits.
    """

    _loop: asyncio.AbstractEventLoop

    def __init__(self) -> None:
        self._in_flight = 0
        self._expected = 1
        self._peak = 0
        """The most starts that were in flight since the last group was released."""
        self._waiting: list[asyncio.Future[None]] = []
        self._timer: asyncio.TimerHandle | None = None

    def enter(self) -> "asyncio.Future[None] | None":
        """Count a start until `leave`. Return what it must wait for, if anything."""
        self._in_flight += 1
        if self._in_flight > self._peak:
            self._peak = self._in_flight
        if len(self._waiting) + 1 >= max(self._expected, self._peak):
            self._release()
            return None
        if self._timer is None:
            self._loop = asyncio.get_running_loop()
            self._timer = self._loop.call_later(GAP_SECONDS, self._check, 1, 1)
        self._waiting.append(released := self._loop.create_future())
        return released

    def leave(self) -> None:
        self._in_flight -= 1

    def _check(self, gaps: int, size_before: int) -> None:
        size = len(self._waiting)
        if size == size_before or gaps == _MOST_GAPS:
            self._release()
        else:
            self._timer = self._loop.call_later(GAP_SECONDS, self._check, gaps + 1, size)

    def _release(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
        for released in self._waiting:
            if not released.done():
                released.set_result(None)
        self._expected, self._peak = self._peak, 0
        self._waiting, self._timer = [], None
