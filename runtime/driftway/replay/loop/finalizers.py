"""Keeps code that the garbage collector starts from affecting any run.

A collection can begin at any allocation, on any thread, and can run the `__del__` methods, weakref
callbacks and generator `finally` blocks of any run. So for the length of a collection its thread
leaves the current turn, and gets a context in which workflow calls and activities are refused. A
task that a finalizer starts inherits that context.
"""

import asyncio
import ctypes
import gc
from contextvars import Context
from threading import get_ident
from types import FrameType
from typing import Any

from driftway.workflow.runtime import FINALIZING

_FINALIZING = Context()
_FINALIZING.run(FINALIZING.set, True)

# `Context.run` cannot span two callbacks. Setting a variable in place is no alternative: it can
# crash Python 3.11 if the collection began inside another `ContextVar.set`.
_context_call = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.py_object)
_enter_context = _context_call(("PyContext_Enter", ctypes.pythonapi))
_exit_context = _context_call(("PyContext_Exit", ctypes.pythonapi))


def finalizing_context() -> Context:
    return _FINALIZING.copy()


class _Collector:
    """The state of the collection in progress. A process has at most one at a time."""

    _context: Context

    def __init__(self) -> None:
        self.thread: int | None = None
        self._interrupted: Any = None
        """The workflow loop that was running when the collection began."""

    def is_caller(self) -> bool:
        return self.thread == get_ident()

    def on_collection(self, phase: str, info: object) -> None:
        if phase == "start":
            self._context = finalizing_context()
            _enter_context(self._context)
            self.thread = get_ident()
            loop: Any = asyncio._get_running_loop()
            if hasattr(loop, "runtime"):
                self._interrupted = loop
                asyncio._set_running_loop(loop.outer)
        elif self.thread is not None:
            if self._interrupted is not None:
                asyncio._set_running_loop(self._interrupted)
            self.thread = self._interrupted = None
            _exit_context(self._context)


COLLECTOR = _Collector()


def is_collector_callback(frame: FrameType) -> bool:
    """Whether raising in this frame, as from a signal handler, would corrupt the current turn."""
    return frame.f_globals is globals()


def isolate_finalizers() -> None:
    gc.callbacks.append(COLLECTOR.on_collection)
