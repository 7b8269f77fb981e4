"""asyncio's `gather`, `wait`, `as_completed` and `all_tasks` for workflow code."""

import asyncio
import inspect
from collections.abc import Awaitable, Coroutine, Iterable, Iterator
from contextvars import Context
from typing import Any, Self

from driftway.replay.commands.timers import timer_purpose
from driftway.replay.loop.event_loop import Future, running_loop

AnyFuture = asyncio.Future[Any]


def _futures(awaitables: Iterable[Awaitable[Any]]) -> dict[int, AnyFuture]:
    """Return a future for each distinct awaitable, in order, keyed by its `id`."""
    loop = running_loop()
    distinct = {id(given): given for given in awaitables}
    return {
        key: given if isinstance(given, Future) else asyncio.ensure_future(given, loop=loop)
        for key, given in distinct.items()
    }


def _error_of(future: AnyFuture) -> BaseException | None:
    return asyncio.CancelledError() if future.cancelled() else future.exception()


@timer_purpose("timeout")
def wake(waiter: AnyFuture) -> None:
    if not waiter.done():
        waiter.set_result(None)


class Gathering(Future):
    """The future that `gather` returns."""

    __slots__ = ("cancelling", "left", "members", "return_exceptions", "waits_for_all")

    def __init__(self, members: list[AnyFuture], distinct: int, return_exceptions: bool) -> None:
        super().__init__(loop=running_loop())
        self.members = members
        self.left = distinct
        self.return_exceptions = return_exceptions
        self.cancelling = False
        self.waits_for_all = False
        """Whether a cancel waits for every member, instead of only the first."""

    def cancel(self, msg: Any = None) -> bool:
        if self.done():
            return False
        reached = [member.cancel(msg) for member in self.members]
        if not any(reached):
            return False
        self.cancelling = True
        # The run's clean-up comes next, and must not overtake that of any member.
        self.waits_for_all = self.waits_for_all or running_loop().cancelling_run
        return True

    def member_done(self, member: AnyFuture) -> None:
        self.left -= 1
        error = _error_of(member)
        if self.done():
            return
        expected = self.return_exceptions or (self.waits_for_all and member.cancelled())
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
    running_loop().note_wait()
    futures = _futures(awaitables)
    members = [futures[id(given)] for given in awaitables]
    outer = Gathering(members, len(futures), return_exceptions)
    member_done, context = outer.member_done, Context()
    for future in futures.values():
        future.add_done_callback(member_done, context=context)
    if not futures:
        outer.set_result([])
    return outer


class _InOrder(set[AnyFuture]):
    """A set that iterates and pops in the order of `ranks`."""

    def __init__(
        self, members: Iterable[AnyFuture] = (), ranks: dict[AnyFuture, int] | None = None
    ) -> None:
        super().__init__(members)
        self.ranks = ranks or {}
        self._to_pop: list[AnyFuture] = []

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
    """Return the run's unfinished tasks, oldest first."""
    running = running_loop()
    if loop is not None and loop is not running:
        return set(inspect.unwrap(asyncio.all_tasks)(loop))
    others = running.tasks.values() if running.tasks and running.state.uses_scheduling(2) else ()
    tasks = [task for task in (running.state.main, *others) if task and not task.done()]
    return _InOrder(tasks, {task: rank for rank, task in enumerate(tasks)})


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
            wake(waiter)

    timer = None if timeout is None else loop.call_later(timeout, wake, waiter)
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
    done, pending = _InOrder((), ranks), _InOrder((), ranks)
    for future in ranks:
        (done if future.done() else pending).add(future)
    return done, pending


class AsCompleted:
    """`as_completed`. `for` yields awaitables of results, and `async for` yields done futures."""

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

    @timer_purpose("timeout")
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
