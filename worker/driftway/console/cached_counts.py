"""Counts that may take seconds, kept so that no page waits for them."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from datetime import UTC, datetime
from typing import Generic, TypeVar

from msgspec import Struct

T = TypeVar("T")

_PATIENCE_SECONDS = 0.08
# However often pages are loaded, a count keeps Postgres busy for a twentieth of the time at most.
_REST_PER_SECOND = 20


class Reading(Struct, Generic[T], frozen=True):
    value: T | None
    """None until the first count has ended."""
    at: datetime | None
    counting: bool


class CachedCount(Generic[T]):
    """A small database is counted for each page. A large one is counted behind the page."""

    def __init__(self, count: Callable[[], Awaitable[T]], turn: asyncio.Lock) -> None:
        self._count = count
        self._turn = turn
        self._value: T | None = None
        self._at: datetime | None = None
        self._error: Exception | None = None
        self._took = 0.0
        self._rest_until = 0.0
        self._outdated = False
        self._task: asyncio.Task[None] | None = None

    async def read(self) -> Reading[T]:
        if self._task is None and (self._outdated or time.monotonic() >= self._rest_until):
            self._task = asyncio.create_task(self._refresh())
        if self._task is not None and self._took < _PATIENCE_SECONDS:
            await asyncio.wait([self._task], timeout=_PATIENCE_SECONDS)
        if self._error is not None:
            raise self._error.with_traceback(None)
        return Reading(self._value, self._at, self._task is not None)

    def outdate(self) -> None:
        """After a change, which a count that is under way may have missed."""
        self._outdated = True

    async def close(self) -> None:
        if self._task is not None:
            self._task.cancel()
            await asyncio.wait([self._task])

    async def _refresh(self) -> None:
        try:
            async with self._turn:
                self._outdated = True
                while self._outdated:
                    self._outdated = False
                    at, began = datetime.now(UTC), time.monotonic()
                    self._value, self._at, self._error = await self._count(), at, None
                    self._took = time.monotonic() - began
                self._rest_until = time.monotonic() + self._took * _REST_PER_SECOND
        except Exception as error:
            self._error, self._took = error, 0.0
        finally:
            self._task = None
