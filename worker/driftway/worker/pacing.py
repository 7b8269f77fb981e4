"""When to take more work: once there is room, and once something is due."""

import asyncio
import contextlib
import math
import time
from collections.abc import Iterator

_ALL = 2**30


class Capacity:
    """A count of places. It may go below zero, when work was asked for from two sides at once."""

    __slots__ = ("_opened", "free")

    def __init__(self, places: int, opened: asyncio.Event | None = None) -> None:
        self.free = places
        self._opened = opened or asyncio.Event()

    def give_back(self, places: int = 1) -> None:
        self.free += places
        if 0 < self.free <= places:
            self._opened.set()

    @contextlib.contextmanager
    def shut(self) -> Iterator[None]:
        self.free -= _ALL
        try:
            yield
        finally:
            self.give_back(_ALL)

    async def wait(self) -> int:
        while self.free <= 0:
            self._opened.clear()
            await self._opened.wait()
        return self.free


class Wakeup:
    """A sleep that others can cut short."""

    def __init__(self) -> None:
        self._due = math.inf
        self._moved = asyncio.Event()

    def expect(self, seconds: float) -> None:
        if (due := time.monotonic() + seconds) < self._due:
            self._due = due
            self._moved.set()

    async def sleep(self, longest: float) -> None:
        self.expect(longest)
        while (left := self._due - time.monotonic()) > 0:
            self._moved.clear()
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(max(left, 0.001)):
                    await self._moved.wait()
        self._due = math.inf
