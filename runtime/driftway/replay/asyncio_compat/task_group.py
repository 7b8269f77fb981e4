"""`asyncio.TaskGroup` for workflow code."""

import asyncio
from types import TracebackType
from typing import Any, Self

from driftway.model.failures import is_failure
from driftway.replay.asyncio_compat.waiting import AnyFuture, wake
from driftway.replay.loop.event_loop import Future, running_loop
from driftway.workflow.logs import logger


class TaskGroup(asyncio.TaskGroup):
    """Like the standard class, except that a cancel is not lost while the group is failing."""

    def __init__(self) -> None:
        self._members: dict[int, AnyFuture] = {}
        self._failures: list[BaseException] = []
        self._owner: asyncio.Task[Any] | None = None
        self._emptied: AnyFuture | None = None
        self._cancelling = self._exiting = self._cancelled_owner = False

    def __repr__(self) -> str:
        return f"<TaskGroup tasks={len(self._members)}>"

    async def __aenter__(self) -> Self:
        if self._owner is not None:
            raise RuntimeError("This TaskGroup has already been entered.")
        self._owner = asyncio.current_task()
        assert self._owner is not None
        self._cancels_before = self._owner.cancelling()
        return self

    def create_task(self, coro: Any, **options: Any) -> Any:
        if self._owner is None or self._cancelling or (self._exiting and not self._members):
            if isinstance(coro, Future):
                coro.cancel()  # Calling an activity has already scheduled it.
            else:
                coro.close()
            raise RuntimeError("This TaskGroup is not open, so it cannot start a task.")
        task = running_loop().create_task(coro, **options)
        if id(task) not in self._members:
            self._members[id(task)] = task
            task.add_done_callback(self._member_done)
        return task

    def _cancel_members(self) -> None:
        if not self._cancelling:
            self._cancelling = True
            for member in self._members.values():
                member.cancel()

    def _member_done(self, member: AnyFuture) -> None:
        del self._members[id(member)]
        if not member.cancelled() and (error := member.exception()) is not None:
            self._failures.append(error)
            if not self._cancelling and not self._exiting and self._owner is not None:
                self._cancelled_owner = self._owner.cancel()
            self._cancel_members()
        if not self._members and self._emptied is not None:
            wake(self._emptied)

    async def _join(self) -> None:
        while self._members:
            self._emptied = running_loop().create_future()
            await self._emptied

    async def _cancel_and_join(self) -> None:
        """Cancel the members and wait for them, ignoring further cancels."""
        self._cancel_members()
        while self._members:
            try:
                await self._join()
            except asyncio.CancelledError:
                continue

    async def __aexit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        owner = self._owner
        assert owner is not None
        self._exiting = True
        if self._cancelled_owner:
            owner.uncancel()
        cancelled = isinstance(error, asyncio.CancelledError)
        if error is not None and not cancelled:
            if not isinstance(error, Exception | BaseExceptionGroup):
                await self._cancel_and_join()
                return  # Such as continue-as-new, which must not be wrapped in a group.
            self._failures.append(error)
        failed_first = bool(self._failures)
        if error is not None:
            await self._cancel_and_join()
        else:
            try:
                await self._join()
            except asyncio.CancelledError:
                cancelled, failed_first = True, bool(self._failures)
                await self._cancel_and_join()
        if not self._failures:
            if cancelled and error is None:
                raise asyncio.CancelledError
            return
        group = BaseExceptionGroup("unhandled errors in a TaskGroup", self._failures)
        if failed_first and owner.cancelling() > self._cancels_before and is_failure(group):
            logger.warning("A TaskGroup was cancelled while it was failing with %r", self._failures)
            raise asyncio.CancelledError from group
        raise group from None
