"""Cache counts that may take seconds, so that no page waits for them."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from datetime import UTC, datetime
from typing import Generic, TypeVar

from msgspec import Struct

T = TypeVar("T")

WAIT_SECONDS = 0.08
"""How long a page waits for a count before it shows the previous result."""
_RETRY_WAIT_SECONDS = 3.0
"""The wait after a count has failed. It is longer, so that a mended fault is not shown again."""
PAUSE_FACTOR = 20
"""After a count, pause for this many times its duration. That bounds the load on Postgres, however
often pages are loaded."""


class CountResult(Struct, Generic[T], frozen=True):
    value: T | None
    """None until the first count has finished."""
    at: datetime | None
    counting: bool
    """Whether a newer count is in progress."""


class CachedCount(Generic[T]):
    """One count and its latest result. `Site` keeps one for each count that pages ask for.

    A quick count is taken during the request. A slow one continues in the background, and the page
    gets the previous result.
    """

    def __init__(self, count: Callable[[], Awaitable[T]], lock: asyncio.Lock) -> None:
        self._count = count
        self._lock = lock
        self._value: T | None = None
        self._at: datetime | None = None
        self._error: Exception | None = None
        self._last_duration = 0.0
        self._usual_duration = 0.0
        self._ended_at = 0.0
        self._stale = False
        self._task: asyncio.Task[None] | None = None

    async def read(self, pause_factor: float = PAUSE_FACTOR) -> CountResult[T]:
        due_at = self._ended_at + self._usual_duration * pause_factor
        if self._task is None and (self._stale or time.monotonic() >= due_at):
            self._task = asyncio.create_task(self._refresh())
        if self._task is not None and self._last_duration < WAIT_SECONDS:
            patience = WAIT_SECONDS if self._error is None else _RETRY_WAIT_SECONDS
            await asyncio.wait([self._task], timeout=patience)
        if self._error is not None:
            raise self._error.with_traceback(None)
        return CountResult(self._value, self._at, self._task is not None)

    def invalidate(self) -> None:
        """Count again, because a count in progress may have missed a change."""
        self._stale = True

    async def close(self) -> None:
        if self._task is not None:
            self._task.cancel()
            await asyncio.wait([self._task])

    async def _refresh(self) -> None:
        try:
            async with self._lock:
                self._stale = True
                while self._stale:
                    self._stale = False
                    at, started = datetime.now(UTC), time.monotonic()
                    self._value, self._at, self._error = await self._count(), at, None
                    self._ended_at = time.monotonic()
                    # The quicker of two, so that one stall does not freeze the count for minutes.
                    self._usual_duration = min(self._last_duration, self._ended_at - started)
                    self._last_duration = self._ended_at - started
        except Exception as error:
            self._error, self._last_duration, self._usual_duration = error, 0.0, 0.0
        finally:
            self._task = None
