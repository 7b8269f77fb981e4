"""Run the async client on a background event loop, for callers that block."""

import asyncio
import ctypes
import os
import threading
from collections.abc import Callable, Coroutine
from concurrent.futures import Executor, Future
from contextvars import Context, copy_context
from functools import partial
from queue import SimpleQueue
from typing import Any, ClassVar, TypeVar

import uvloop

T = TypeVar("T")


class CallerThread(Executor):
    """Runs functions on a thread while that thread waits in `LoopThread.call`.

    A blocking database connection may be used only by the thread that owns it.
    """

    while_waiting: ClassVar[dict[int, "CallerThread"]] = {}
    """By thread id, what to serve in `LoopThread.wait`. The Django test kit adds its thread."""

    def __init__(self) -> None:
        self._calls: SimpleQueue[tuple[Future[Any], Callable[[], Any]] | None] = SimpleQueue()
        self._serving = False

    def submit(self, fn: Callable[..., T], /, *args: Any, **keywords: Any) -> Future[T]:
        future: Future[T] = Future()
        self._calls.put((future, partial(fn, *args, **keywords)))
        return future

    async def run(self, fn: Callable[[], T]) -> T:
        return await asyncio.wrap_future(self.submit(fn))

    def serve_until(self, done: Future[Any]) -> None:
        if self._serving:  # One of the functions is calling a client. Do not start another in it.
            return
        self._serving = True
        done.add_done_callback(lambda _: self._calls.put(None))
        try:
            while not done.done():
                if (call := self._calls.get()) is not None:
                    self._run(*call)
        except BaseException:
            done.cancel()
            raise
        finally:
            self._serving = False

    @staticmethod
    def _run(future: Future[T], fn: Callable[[], T]) -> None:
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(fn())
            except Exception as error:
                future.set_exception(error)
            except BaseException as error:
                future.set_exception(InterruptedError(f"The thread was stopped by {error!r}."))
                raise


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

    def call(self, work: Coroutine[Any, Any, T], caller: "CallerThread | None" = None) -> T:
        """Wait for the work's result. Meanwhile, run whatever is submitted to `caller`."""
        future = self.submit(work)
        try:
            if caller is not None:
                caller.serve_until(future)
            return future.result()
        except KeyboardInterrupt:
            future.cancel()
            raise

    def wait(self, work: Coroutine[Any, Any, T]) -> T:
        """Like `call`, for work that waits for a run to make progress."""
        return self.call(work, CallerThread.while_waiting.get(threading.get_ident()))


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
