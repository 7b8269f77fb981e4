"""Ending the coroutines of a copy that is no longer wanted.

Left to the garbage collector, their `finally` blocks would run outside any workflow, where calling
an activity runs it. So they are unwound here, on a halted loop, where every call does nothing.
"""

import asyncio
import ctypes
from collections.abc import Iterable
from typing import Any

from driftway.replay.loop import Loop

_THROWS = 100


class Discarded(BaseException):
    """Thrown into the code of a copy that is no longer wanted."""


def unwind(loop: Loop, tasks: "Iterable[asyncio.Task[Any]]") -> None:
    for task in tasks:
        _end(task.get_coro())
    for _ in range(_THROWS):  # Their clean-up may have started more.
        if not loop.tasks:
            break
        newer, loop.tasks = loop.tasks, {}
        for task in newer:
            _end(task.get_coro())


def _end(coroutine: Any) -> None:
    for _ in range(_THROWS):
        try:
            coroutine.throw(Discarded())
        except BaseException:
            return
    # It swallows everything. Finalizing it could spin for ever, so it is never finalized.
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(coroutine))
