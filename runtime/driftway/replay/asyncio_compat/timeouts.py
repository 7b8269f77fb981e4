"""`asyncio.timeout` and `wait_for` for workflow code.

Before Python 3.12 `wait_for` ran its coroutine as a task, and before 3.11.3 a timeout in the
clean-up after a cancel raised `CancelledError`.
"""

import asyncio
from collections.abc import Awaitable
from types import TracebackType
from typing import Any, Self

from driftway.replay.commands.timers import timer_purpose
from driftway.replay.loop.event_loop import Callback, running_loop


class Timeout(asyncio.Timeout):  # type: ignore[misc]
    def __init__(self, when: float | None) -> None:
        self._deadline = when
        self.owner: asyncio.Task[Any] | None = None
        self._timer: Callback | None = None
        self._inside = self._expired = False

    def __repr__(self) -> str:
        return f"<Timeout when={self._deadline}>"

    def when(self) -> float | None:
        return self._deadline

    def expired(self) -> bool:
        return self._expired

    def reschedule(self, when: float | None) -> None:
        if not self._inside or self._expired:
            raise RuntimeError("A timeout can only be moved inside its block, before it expires.")
        loop, self._deadline = running_loop(), when
        self._stop_timer()
        if when is None:
            return
        if when <= loop.time():
            self._timer = loop.call_soon(self._expire)
        else:
            self._timer = loop.call_at(when, self._expire)

    def _stop_timer(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
            self._timer = None

    @timer_purpose("timeout")
    def _expire(self) -> None:
        assert self.owner is not None
        self._expired, self._timer = True, None
        self.owner.cancel()

    async def __aenter__(self) -> Self:
        if self.owner is not None:
            raise RuntimeError("This timeout has already been entered.")
        self.owner, self._inside = asyncio.current_task(), True
        assert self.owner is not None
        self._cancels_before = self.owner.cancelling()
        self.reschedule(self._deadline)
        return self

    async def __aexit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        assert self.owner is not None
        self._inside = False
        self._stop_timer()
        only_timed_out = self._expired and self.owner.uncancel() <= self._cancels_before
        if only_timed_out and isinstance(error, asyncio.CancelledError):
            raise TimeoutError from error


class ConditionTimeout(Timeout):  # type: ignore[misc]
    """The timeout of `wait_condition`."""

    @timer_purpose("condition")
    def _expire(self) -> None:
        super()._expire()


async def wait_for(fut: Awaitable[Any], timeout: float | None) -> Any:
    async with asyncio.timeout(timeout):
        return await fut
