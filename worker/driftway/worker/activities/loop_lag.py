"""Measure how long the event loop is blocked, so that other activities do not time out for it."""

import asyncio
import time
import types
from collections.abc import Callable, Coroutine, Generator
from typing import Any

_TICK_SECONDS = 0.05
_MAX_CREDIT_SECONDS = 300.0
"""An activity may block the loop from a task that it spawned, which looks like another activity's
doing. This cap makes sure that it still times out."""


class LoopLag:
    """Adds up how late a periodic timer fires. The timer runs only while it has subscribers."""

    def __init__(self) -> None:
        self._subscribers = 0
        self._total = 0.0
        self._next_tick: float | None = None

    def subscribe(self) -> None:
        self._subscribers += 1

    def unsubscribe(self) -> None:
        self._subscribers -= 1

    def total(self) -> float:
        """Return the seconds of lag so far. Only the difference between two readings is useful."""
        if self._next_tick is None:
            self._schedule_tick()
            return self._total
        late = time.monotonic() - self._next_tick
        return self._total + (late if late > _TICK_SECONDS else 0)

    def _schedule_tick(self) -> None:
        self._next_tick = time.monotonic() + _TICK_SECONDS
        asyncio.get_running_loop().call_later(_TICK_SECONDS, self._tick)

    def _tick(self) -> None:
        self._total, self._next_tick = self.total(), None
        if self._subscribers:
            self._schedule_tick()


class TimeoutCredit:
    """The time for which other code blocked the loop during an attempt. It extends timeouts."""

    def __init__(self, loop_lag: LoopLag) -> None:
        self._loop_lag = loop_lag
        self._uncredited = loop_lag.total()
        """Lag from before the attempt, plus lag that the attempt caused."""
        loop_lag.subscribe()

    def seconds(self) -> float:
        return min(max(self._loop_lag.total() - self._uncredited, 0), _MAX_CREDIT_SECONDS)

    def close(self) -> None:
        self._loop_lag.unsubscribe()

    @types.coroutine
    def run(self, code: Coroutine[Any, Any, Any]) -> Generator[Any, Any, Any]:
        """Await the activity. Time for which it blocks the loop itself earns no credit."""
        step: Callable[[Any], Any] = code.send
        value = None
        while True:
            before = self._loop_lag.total()
            try:
                awaited = step(value)
            except StopIteration as end:
                return end.value
            finally:
                self._uncredited += self._loop_lag.total() - before
            try:
                step, value = code.send, (yield awaited)
            except BaseException as error:
                step, value = code.throw, error
