"""When to take more work: once there is room, and once something is due."""

import asyncio
import contextlib
import math
import time


class Room:
    """A count of places. It may go below zero, when work was asked for from two sides at once."""

    __slots__ = ("_opened", "free")

    def __init__(self, places: int) -> None:
        self.free = places
        self._opened = asyncio.Event()

    def give_back(self) -> None:
        self.free += 1
        if self.free == 1:
            self._opened.set()

    async def wait(self) -> int:
        while self.free <= 0:
            self._opened.clear()
            await self._opened.wait()
        return self.free


class Alarm:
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
