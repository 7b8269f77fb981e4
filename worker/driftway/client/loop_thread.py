"""Run the async client on a background event loop, for callers that block."""

import asyncio
import ctypes
import os
import threading
from collections.abc import Coroutine
from concurrent.futures import Future
from contextvars import Context, copy_context
from typing import Any, TypeVar

import uvloop

T = TypeVar("T")


class LoopThread:
    """Owns an event loop in a daemon thread. All `SyncClient`s of a process share one."""

    _copies_context = False

    @classmethod
    def copy_callers_context(cls) -> None:
        """Run all later calls with their caller's context variables, which interceptors need."""
        cls._copies_context = True

    def __init__(self) -> None:
        self._loop = uvloop.new_event_loop()
        self.thread = threading.Thread(
            target=self._loop.run_forever, name="driftway-client", daemon=True
        )
        self.thread.start()

    def submit(self, work: Coroutine[Any, Any, T]) -> Future[T]:
        # Prefer an empty context: the client's background tasks would keep a copied one alive.
        context = copy_context() if self._copies_context else Context()
        return context.run(asyncio.run_coroutine_threadsafe, work, self._loop)

    def call(self, work: Coroutine[Any, Any, T]) -> T:
        future = self.submit(work)
        try:
            return future.result()
        except KeyboardInterrupt:
            future.cancel()
            raise


_current: LoopThread | None = None
_creation_lock = threading.Lock()


def loop_thread() -> LoopThread:
    """Return this process's loop thread, starting it if needed. A forked child gets its own."""
    global _current
    if _current is None:
        with _creation_lock:
            _current = _current or LoopThread()
    return _current


def leave_to_parent(inherited: object) -> None:
    """Leak an object after a fork. Finalizing it would close connections that the parent uses."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(inherited))


def _after_fork() -> None:
    global _current, _creation_lock
    leave_to_parent(_current)
    _current, _creation_lock = None, threading.Lock()


os.register_at_fork(after_in_child=_after_fork)
