"""asyncio's ways to wait for several things, as they work in a workflow.

The standard ones take another number of loop steps from one Python to the next, or follow memory
addresses. Either would reorder a run's commands. What these do is part of the stored format.
"""

import asyncio
import inspect
from collections.abc import Awaitable, Coroutine, Iterable, Iterator
from contextvars import Context
from types import TracebackType
from typing import Any, Self

from driftway.model.failures import is_failure
from driftway.replay.loop import Future, running_loop
from driftway.workflow.logs import logger

AnyFuture = asyncio.Future[Any]


def _futures(awaitables: Iterable[Awaitable[Any]]) -> dict[int, AnyFuture]:
    """A future for each, in order, by the `id` of what was given."""
    loop = running_loop()
    distinct = {id(given): given for given in awaitables}
    return {
        key: given if isinstance(given, Future) else asyncio.ensure_future(given, loop=loop)
        for key, given in distinct.items()
    }


def _error_of(future: AnyFuture) -> BaseException | None:
    return asyncio.CancelledError() if future.cancelled() else future.exception()


def _wake(waiter: AnyFuture) -> None:
    if not waiter.done():
        waiter.set_result(None)


class _Gathering(Future):
    __slots__ = ("cancelling", "left", "members", "patient", "return_exceptions")
    members: list[AnyFuture]
    left: int
    return_exceptions: bool
    cancelling: bool
    patient: bool

    def cancel(self, msg: Any = None) -> bool:
        if self.done():
            return False
        reached = [member.cancel(msg) for member in self.members]
        if not any(reached):
            return False
        self.cancelling = True
        # The run's clean-up comes next, and must not overtake that of any member.
        self.patient = self.patient or running_loop().runtime.steps.holding
        return True

    def member_done(self, member: AnyFuture) -> None:
        self.left -= 1
        error = _error_of(member)
        if self.done():
            return
        expected = self.return_exceptions or (self.patient and member.cancelled())
        if error is not None and not expected:
            self.set_exception(error)
            return
        if self.left:
            return
        if self.cancelling:
            self.set_exception(asyncio.CancelledError())
        else:
            self.set_result([_error_of(each) or each.result() for each in self.members])


def gather(*awaitables: Awaitable[Any], return_exceptions: bool = False) -> AnyFuture:
    loop = running_loop()
    loop.note_wait()
    futures = _futures(awaitables)
    outer = _Gathering(loop=loop)
    outer.members, outer.left = [futures[id(given)] for given in awaitables], len(futures)
    outer.return_exceptions, outer.cancelling, outer.patient = return_exceptions, False, False
    member_done, context = outer.member_done, Context()
    for future in futures.values():
        future.add_done_callback(member_done, context=context)
    if not futures:
        outer.set_result([])
    return outer


class _InOrder(set[AnyFuture]):
    """A set that gives its members in the order of their `ranks`."""

    ranks: dict[AnyFuture, int]
    _to_pop: list[AnyFuture] | None = None

    def _rank(self, future: AnyFuture) -> int:
        return self.ranks.get(future, len(self.ranks))

    def __iter__(self) -> Iterator[AnyFuture]:
        return iter(sorted(super().__iter__(), key=self._rank))

    def pop(self) -> AnyFuture:
        if not self:
            return super().pop()
        while True:
            self._to_pop = self._to_pop or list(self)[::-1]
            if (first := self._to_pop.pop()) in self:
                self.remove(first)
                return first


def all_tasks(loop: asyncio.AbstractEventLoop | None = None) -> set[AnyFuture]:
    """The run's unfinished tasks, oldest first."""
    ours = running_loop()
    if loop is not None and loop is not ours:
        return set(inspect.unwrap(asyncio.all_tasks)(loop))
    others = ours.tasks.values() if ours.tasks and ours.runtime.follows(2) else ()
    tasks = [task for task in (ours.runtime.main, *others) if task and not task.done()]
    found = _InOrder(tasks)
    found.ranks = {task: rank for rank, task in enumerate(tasks)}
    return found


async def wait(
    fs: Iterable[AnyFuture], *, timeout: float | None = None, return_when: str = "ALL_COMPLETED"
) -> tuple[set[AnyFuture], set[AnyFuture]]:
    if return_when not in (asyncio.ALL_COMPLETED, asyncio.FIRST_COMPLETED, asyncio.FIRST_EXCEPTION):
        raise ValueError(f"Invalid return_when value: {return_when}")
    if asyncio.isfuture(fs) or not all(map(asyncio.isfuture, given := list(fs))):
        raise TypeError("asyncio.wait takes a list of tasks and steps. Use asyncio.create_task().")
    if not given:
        raise ValueError("asyncio.wait was given nothing to wait for.")
    loop = running_loop()
    ranks = {future: rank for rank, future in enumerate(given)}
    waiter, left = loop.create_future(), len(ranks)

    def on_done(future: AnyFuture) -> None:
        nonlocal left
        left -= 1
        if (
            not left
            or return_when == asyncio.FIRST_COMPLETED
            or (
                return_when == asyncio.FIRST_EXCEPTION
                and not future.cancelled()
                and future.exception() is not None
            )
        ):
            _wake(waiter)

    timer = None if timeout is None else loop.call_later(timeout, _wake, waiter)
    context = Context()
    for future in ranks:
        future.add_done_callback(on_done, context=context)
    try:
        await waiter
    finally:
        if timer is not None:
            timer.cancel()
        for future in ranks:
            future.remove_done_callback(on_done)
    done, pending = _InOrder(), _InOrder()
    done.ranks = pending.ranks = ranks
    for future in ranks:
        (done if future.done() else pending).add(future)
    return done, pending


class AsCompleted:
    """`for` gives awaitables of the results. `async for` gives the finished futures."""

    def __init__(self, fs: Iterable[Awaitable[Any]], *, timeout: float | None = None) -> None:
        if asyncio.isfuture(fs) or asyncio.iscoroutine(fs):
            raise TypeError("asyncio.as_completed takes a list of things to await, not one.")
        if isinstance(fs, set | frozenset) and not all(map(asyncio.isfuture, fs)):
            raise TypeError("A set of coroutines has no repeatable order. Pass a list.")
        futures = _futures(fs).values()
        self._untaken = self._unfinished = len(futures)
        self._finished: asyncio.Queue[AnyFuture | None] = asyncio.Queue()
        self._timer = None
        if futures and timeout is not None:
            self._timer = running_loop().call_later(timeout, self._expire)
        for future in futures:
            future.add_done_callback(self._on_done)

    def _on_done(self, future: AnyFuture) -> None:
        if self._unfinished:
            self._unfinished -= 1
            self._finished.put_nowait(future)
            if not self._unfinished and self._timer is not None:
                self._timer.cancel()

    def _expire(self) -> None:
        for _ in range(self._unfinished):
            self._finished.put_nowait(None)
        self._unfinished = 0

    async def _next_future(self) -> AnyFuture:
        future = await self._finished.get()
        if future is None:
            raise TimeoutError
        return future

    async def _next_result(self) -> Any:
        return (await self._next_future()).result()

    def __iter__(self) -> Self:
        return self

    def __aiter__(self) -> Self:
        return self

    def __next__(self) -> Coroutine[Any, Any, Any]:
        if not self._untaken:
            raise StopIteration
        self._untaken -= 1
        return self._next_result()

    async def __anext__(self) -> AnyFuture:
        if not self._untaken:
            raise StopAsyncIteration
        self._untaken -= 1
        return await self._next_future()


class TaskGroup(asyncio.TaskGroup):
    """As the standard one, except that a cancel which comes while it is failing is not lost."""

    def __init__(self) -> None:
        self._members: dict[int, AnyFuture] = {}
        self._raised: list[BaseException] = []
        self._owner: asyncio.Task[Any] | None = None
        self._emptied: AnyFuture | None = None
        self._stopping = self._leaving = self._cancelled_owner = False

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
        if self._owner is None or self._stopping or (self._leaving and not self._members):
            if isinstance(coro, Future):
                coro.cancel()  # A step has been scheduled by now.
            else:
                coro.close()
            raise RuntimeError("This TaskGroup is not open, so it cannot start a task.")
        task = running_loop().create_task(coro, **options)
        if id(task) not in self._members:
            self._members[id(task)] = task
            task.add_done_callback(self._member_done)
        return task

    def _stop(self) -> None:
        if not self._stopping:
            self._stopping = True
            for member in self._members.values():
                member.cancel()

    def _member_done(self, member: AnyFuture) -> None:
        del self._members[id(member)]
        if not member.cancelled() and (error := member.exception()) is not None:
            self._raised.append(error)
            if not self._stopping and not self._leaving and self._owner is not None:
                self._cancelled_owner = self._owner.cancel()
            self._stop()
        if not self._members and self._emptied is not None:
            _wake(self._emptied)

    async def _join(self) -> None:
        while self._members:
            self._emptied = running_loop().create_future()
            await self._emptied

    async def _join_whatever_comes(self) -> None:
        self._stop()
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
        self._leaving = True
        if self._cancelled_owner:
            owner.uncancel()
        cancelled = isinstance(error, asyncio.CancelledError)
        if error is not None and not cancelled:
            if not isinstance(error, Exception | BaseExceptionGroup):
                await self._join_whatever_comes()
                return  # Such as continue-as-new, which is no error to be grouped.
            self._raised.append(error)
        failed_first = bool(self._raised)
        if error is not None:
            await self._join_whatever_comes()
        else:
            try:
                await self._join()
            except asyncio.CancelledError:
                cancelled, failed_first = True, bool(self._raised)
                await self._join_whatever_comes()
        if not self._raised:
            if cancelled and error is None:
                raise asyncio.CancelledError
            return
        group = BaseExceptionGroup("unhandled errors in a TaskGroup", self._raised)
        if failed_first and owner.cancelling() > self._cancels_before and is_failure(group):
            logger.warning("A TaskGroup was cancelled while it was failing with %r", self._raised)
            raise asyncio.CancelledError from group
        raise group from None
