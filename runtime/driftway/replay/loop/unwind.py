"""Ends the unfinished coroutines of a run that is being evicted from memory.

Left to the garbage collector, their `finally` blocks would run without their task and its context
variables. So they are unwound here, on the halted loop, where workflow calls have no effect.
"""

import asyncio
import ctypes
from typing import Any, cast

from driftway.replay.loop.event_loop import MAX_THROWS, Discarded, Loop, Task


def unwind(loop: Loop) -> None:
    main = loop.state.main
    if main is not None and not main.done():
        _unwind_task(loop, cast(Task, main))
    for _ in range(MAX_THROWS):  # Clean-up code may start more tasks.
        if not loop.tasks:
            return
        tasks = list(loop.tasks.values())
        loop.tasks.clear()
        for task in tasks:
            _unwind_task(loop, task)
    for task in loop.tasks.values():
        _leak(task.get_coro())


def _unwind_task(loop: Loop, task: Task) -> None:
    coroutine: Any = task.get_coro()
    # With no current task, `asyncio.timeout` would raise at once, and a retry loop would spin.
    asyncio._enter_task(loop, task)
    try:
        for _ in range(MAX_THROWS):
            task.context.run(coroutine.throw, Discarded())
    except BaseException:
        return
    finally:
        asyncio._leave_task(loop, task)
    _leak(coroutine)


def _leak(coroutine: object) -> None:
    """Never free a coroutine that swallows every exception: finalizing it could loop for ever."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(coroutine))
