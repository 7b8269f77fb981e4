"""Time for which the event loop was blocked, so that it is not held against the bystanders."""

import asyncio
import time
import types
from collections.abc import Callable, Coroutine, Generator
from typing import Any

_TICK = 0.05
_MOST_EXCUSED = 300.0
"""Tasks that an activity starts may be the ones that block, so it must time out in the end."""


class LoopLag:
    """Ticks only while some attempt has a timeout."""

    def __init__(self) -> None:
        self.users = 0
        self._total = 0.0
        self._due: float | None = None

    def total(self) -> float:
        if self._due is None:
            self._tick_later()
            return self._total
        late = time.monotonic() - self._due
        return self._total + (late if late > _TICK else 0)

    def _tick_later(self) -> None:
        self._due = time.monotonic() + _TICK
        asyncio.get_running_loop().call_later(_TICK, self._tick)

    def _tick(self) -> None:
        self._total, self._due = self.total(), None
        if self.users:
            self._tick_later()


class TimeoutCredit:
    """How long others have kept one attempt from running."""

    def __init__(self, stalls: LoopLag) -> None:
        self._stalls = stalls
        self._before = stalls.total()
        stalls.users += 1

    def seconds(self) -> float:
        return min(max(self._stalls.total() - self._before, 0), _MOST_EXCUSED)

    def close(self) -> None:
        self._stalls.users -= 1

    @types.coroutine
    def timing(self, code: Coroutine[Any, Any, Any]) -> Generator[Any, Any, Any]:
        """Await the code. A stall that it causes itself is no excuse."""
        step: Callable[[Any], Any] = code.send
        value = None
        while True:
            before = self._stalls.total()
            try:
                awaited = step(value)
            except StopIteration as end:
                return end.value
            finally:
                self._before += self._stalls.total() - before
            try:
                step, value = code.send, (yield awaited)
            except BaseException as error:
                step, value = code.throw, error
