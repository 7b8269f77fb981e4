"""Ending the coroutines of a copy that is no longer wanted.

Left to the garbage collector, their `finally` blocks would run without their task and its context
variables. So they are unwound here, on a halted loop, where every call does nothing.
"""

import asyncio
import ctypes
import sys
from collections.abc import Iterable
from types import FrameType
from typing import Any, NoReturn

from driftway.replay.faults import stack_in_turn
from driftway.replay.loop import Loop, Task

_THROWS = 100


class Discarded(BaseException):
    """Thrown into the code of a copy that is no longer wanted."""


def stop_code(loop: Loop) -> NoReturn:
    """Answer a call that a halted loop can neither make nor leave waiting."""
    loop.refusals += 1
    if loop.refusals > _THROWS:
        # The code catches this and calls again. Only an error in its `except` clause gets out.
        for frame, _ in stack_in_turn():
            if not str(frame.f_globals.get("__name__")).startswith("driftway."):
                frame.f_trace = _raise_at_next_line
        sys.settrace(lambda frame, event, argument: None)  # Python unsets it when a trace raises.
    raise Discarded


def _raise_at_next_line(frame: FrameType, event: str, argument: object) -> Any:
    if event == "line":
        raise Discarded
    return _raise_at_next_line


def unwind(loop: Loop, tasks: Iterable[Task]) -> None:
    for task in tasks:
        _end(loop, task)
    for _ in range(_THROWS):  # Their clean-up may have started more.
        if not loop.tasks:
            return
        newer, loop.tasks = loop.tasks, {}
        for task in newer.values():
            _end(loop, task)
    for task in loop.tasks.values():
        _keep_for_ever(task.get_coro())


def _end(loop: Loop, task: Task) -> None:
    coroutine: Any = task.get_coro()
    # As the current task, or `asyncio.timeout` would raise at once, and a retry loop would spin.
    asyncio._enter_task(loop, task)
    try:
        for _ in range(_THROWS):
            task.context.run(coroutine.throw, Discarded())
    except BaseException:
        return
    finally:
        asyncio._leave_task(loop, task)
    _keep_for_ever(coroutine)


def _keep_for_ever(coroutine: object) -> None:
    """It swallows everything. Finalizing it could spin for ever, so it is never finalized."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(coroutine))
