"""Two primitives that pace polling: wait for spare capacity, and wait until work is due."""

import asyncio
import contextlib
import math
import time
from collections.abc import Iterator

MIN_POLL_SECONDS = 0.002
"""The shortest pause between two polls of Postgres, so that no loop spins."""
FULL_SWEEP_SECONDS = 0.05
"""How soon a worker sweeps once it is full. Work may be waiting that should get the next slot."""
_PAUSED = 2**30
"""Subtracted from the free count during a pause, so that callers need only test `free > 0`."""


class Capacity:
    """A count of free units, such as slots or bytes.

    Unlike a semaphore, it may go below zero: two sources can each fetch work for the same free
    units, and work that has been fetched is never refused.
    """

    __slots__ = ("_available", "free")

    def __init__(self, units: int, available: asyncio.Event | None = None) -> None:
        """`available` is set whenever `free` rises above zero. Several counts may share one."""
        self.free = units
        self._available = available or asyncio.Event()

    def take(self, units: int = 1) -> None:
        self.free -= units

    def give_back(self, units: int = 1) -> None:
        self.free += units
        if 0 < self.free <= units:
            self._available.set()

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Report no free units inside the block."""
        self.free -= _PAUSED
        try:
            yield
        finally:
            self.give_back(_PAUSED)

    async def wait(self) -> int:
        """Wait until some units are free, and return how many."""
        while self.free <= 0:
            self._available.clear()
            await self._available.wait()
        return self.free


class Wakeup:
    """A polling loop's sleep, which other tasks can shorten when they know that work is due."""

    def __init__(self) -> None:
        self._due = math.inf
        self._moved = asyncio.Event()

    def expect(self, seconds: float) -> None:
        """End the current or next sleep no later than `seconds` from now."""
        if (due := time.monotonic() + seconds) < self._due:
            self._due = due
            self._moved.set()

    async def sleep(self, longest: float) -> None:
        """Sleep for `longest` seconds, or until the earliest time given to `expect`."""
        self.expect(longest)
        while (left := self._due - time.monotonic()) > 0:
            self._moved.clear()
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(max(left, 0.001)):
                    await self._moved.wait()
        self._due = math.inf
