"""Gives each activity the care for database connections that Django gives each request.

Django keeps a connection for each thread, and closes or returns it only when a request ends. A
worker's threads would otherwise keep broken connections for ever, and empty Django's pool. Nothing
here imports Django, or does anything, unless the application has set Django up.
"""

import asyncio
import sys
from collections.abc import Callable
from concurrent.futures import Executor, Future
from contextlib import suppress
from contextvars import copy_context
from typing import Any, ClassVar, TypeVar

import anyio

T = TypeVar("T")


class TestThread:
    executor: ClassVar[Executor | None] = None
    """Set by the Django test kit. Only the test's thread can see the test's uncommitted rows."""


def _is_set_up() -> bool:
    if "django.apps" not in sys.modules:
        return False
    registry = getattr(sys.modules["django.apps"], "apps", None)
    return registry is not None and registry.ready


def _close_old_connections() -> None:
    from django import db

    for connection in db.connections.all(initialized_only=True):
        with suppress(db.Error):  # A failure to close must not replace the activity's outcome.
            connection.close_if_unusable_or_obsolete()
        # If it is kept, check it at its next use. One outage breaks every thread's connection,
        # and a task could use up its attempts by trying one after another.
        connection.health_check_enabled = True
        connection.queries_log.clear()


def _close_broken_connections() -> None:
    from django import db

    for connection in db.connections.all(initialized_only=True):
        if connection.connection is not None and not connection.is_usable():
            connection.close()


def _with_cleanup(fn: Callable[[], T]) -> T:
    _close_old_connections()
    try:
        return fn()
    finally:
        _close_old_connections()


def run_here(fn: Callable[[], T]) -> T:
    """Run an activity's code on this thread, as an activity process does."""
    return _with_cleanup(fn) if _is_set_up() else fn()


async def run_in_thread(fn: Callable[[], T], limiter: anyio.CapacityLimiter) -> T:
    """Run a plain `def` activity's code in a thread."""
    if not _is_set_up():
        return await anyio.to_thread.run_sync(fn, limiter=limiter)
    if TestThread.executor is not None:
        return await asyncio.wrap_future(TestThread.executor.submit(copy_context().run, fn))
    return await anyio.to_thread.run_sync(_with_cleanup, fn, limiter=limiter)


class AsyncOrmCalls(Executor):
    """Passes one attempt's `sync_to_async` calls, which the async ORM makes, to asgiref's thread.

    All async activities share that thread and its connections. An attempt that makes no such call
    costs the thread nothing.
    """

    _users: ClassVar[set["AsyncOrmCalls"]] = set()
    """The open attempts that have used the thread. Only that thread touches this."""

    def __init__(self, thread: Executor) -> None:
        self._thread = thread
        self._used = False
        self._ended = False

    @classmethod
    def for_current_task(cls) -> "AsyncOrmCalls | None":
        """Take over the calls of the current asyncio task. Call `end` when the attempt is over."""
        if not _is_set_up():
            return None
        from asgiref.sync import SyncToAsync, ThreadSensitiveContext

        calls, context = cls(SyncToAsync.single_thread_executor), ThreadSensitiveContext()
        executors: Any = SyncToAsync.context_to_thread_executor
        executors[context] = TestThread.executor or calls
        SyncToAsync.thread_sensitive_context.set(context)
        return calls

    def submit(self, fn: Callable[..., T], /, *args: Any, **keywords: Any) -> Future[T]:
        if not self._used and not self._ended:
            self._used = True
            self._thread.submit(self._enter)
        return self._thread.submit(fn, *args, **keywords)

    def end(self) -> None:
        self._ended = True
        if self._used:
            self._thread.submit(self._leave)

    def _enter(self) -> None:
        self._users.add(self)
        _close_broken_connections()

    def _leave(self) -> None:
        self._users.discard(self)
        if not self._users:  # Another attempt may be reading from a server-side cursor.
            _close_old_connections()
