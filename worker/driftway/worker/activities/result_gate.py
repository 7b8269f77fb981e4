"""Backpressure on running activities whose results arrive faster than Postgres stores them."""

import asyncio
import time
import types
from collections.abc import Awaitable, Callable, Coroutine, Generator, Iterator
from contextlib import contextmanager
from typing import Any

_LARGE_RESULT_BYTES = 16_384


class ResultGate:
    """Counts a pool's uncommitted results, and closes for large ones while they are over a limit.

    Admission alone cannot bound them: a result's size is unknown until it exists, and a thousand
    running activities can all return in one pass of the event loop.
    """

    def __init__(self, max_bytes: int) -> None:
        self._free = max_bytes
        self._large: set[str] = set()
        """The activities that have returned a large result. No others are held back."""
        self.opened = asyncio.Event()

    def add(self, activity: str, size: int) -> None:
        self._free -= size
        if size >= _LARGE_RESULT_BYTES:
            self._large.add(activity)
        if self._free <= 0:
            self.opened.clear()

    def remove(self, size: int) -> None:
        self._free += size
        if 0 < self._free <= size:
            self.opened.set()

    def closed_for(self, activity: str) -> bool:
        return self._free <= 0 and activity in self._large


class GatedCall:
    """Runs one attempt's async code, and does not resume it while the gate is closed for it."""

    __slots__ = ("_activity", "_gate", "_held_seconds", "_held_since", "_transfers", "paused_for")

    def __init__(self, gate: ResultGate, activity: str) -> None:
        self._gate = gate
        self._activity = activity
        self._held_seconds = 0.0
        self._held_since: float | None = None
        self._transfers = 0
        self.paused_for: Awaitable[None] | None = None
        """Something else that the code must wait for, once, before it is resumed."""

    def held_seconds(self) -> float:
        """Return how long the code has been held back. That time extends its timeouts."""
        since = self._held_since
        return self._held_seconds + (0 if since is None else time.monotonic() - since)

    @contextmanager
    def holding(self, size: int) -> Iterator[None]:
        """Count a value that is being stored like a result. The code goes on, so as to free it."""
        self._transfers += 1
        self._gate.add(self._activity, size)
        try:
            yield
        finally:
            self._transfers -= 1
            self._gate.remove(size)

    @types.coroutine
    def run(
        self, code: Coroutine[Any, Any, Any] | Generator[Any, Any, Any]
    ) -> Generator[Any, Any, Any]:
        error: BaseException | None = None
        while True:
            step: Callable[[Any], Any] = code.send
            if error is None and (
                self.paused_for or (self._gate.closed_for(self._activity) and not self._transfers)
            ):
                try:
                    yield from self._wait().__await__()
                except BaseException as interruption:
                    error = interruption
            if error is not None:
                step = code.throw  # A cancellation is never held back.
            try:
                awaited = step(error)
            except StopIteration as end:
                return end.value
            finally:
                error = None
            try:
                yield awaited
            except BaseException as thrown:
                error = thrown

    async def _wait(self) -> None:
        self._held_since = time.monotonic()
        paused_for, self.paused_for = self.paused_for, None
        try:
            if paused_for is not None:
                await paused_for
            while self._gate.closed_for(self._activity) and not self._transfers:
                await self._gate.opened.wait()
        finally:
            self._held_seconds, self._held_since = self.held_seconds(), None
