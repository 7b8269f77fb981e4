"""One event loop in a thread, on which blocking callers run the async client."""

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
    carries_context = False
    """Set once there are interceptors, which need the caller's context variables."""

    def __init__(self) -> None:
        self._loop = uvloop.new_event_loop()
        self.thread = threading.Thread(
            target=self._loop.run_forever, name="driftway-client", daemon=True
        )
        self.thread.start()

    def submit(self, work: Coroutine[Any, Any, T]) -> Future[T]:
        # As a rule an empty one, so that the client's own tasks keep no request's variables alive.
        context = copy_context() if self.carries_context else Context()
        return context.run(asyncio.run_coroutine_threadsafe, work, self._loop)

    def call(self, work: Coroutine[Any, Any, T]) -> T:
        future = self.submit(work)
        try:
            return future.result()
        except KeyboardInterrupt:
            future.cancel()
            raise


_portal: LoopThread | None = None
_opening = threading.Lock()


def portal() -> LoopThread:
    """This process's portal. A forked child gets one of its own."""
    global _portal
    if _portal is None:
        with _opening:
            _portal = _portal or LoopThread()
    return _portal


def leave_to_parent(inherited: object) -> None:
    """Never finalise this, even at exit: it would say goodbye on sockets that the parent uses."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(inherited))


def _after_fork() -> None:
    global _portal, _opening
    leave_to_parent(_portal)
    _portal, _opening = None, threading.Lock()


os.register_at_fork(after_in_child=_after_fork)
