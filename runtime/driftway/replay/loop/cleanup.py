"""Tracks the tasks that are cleaning up: waiting in an `except` or `finally` after a cancel.

A run stays open for those, but not for a task that caught its cancel and carried on. asyncio itself
cannot tell the two apart.
"""

import asyncio
import sys
from traceback import walk_stack
from typing import Any

CleaningUp = dict[asyncio.Task[Any], tuple[BaseException, int] | None]
"""For each task, the `CancelledError` that it is handling and the line that the handling frame has
reached. None if the task has been cancelled and has not waited since."""


def update_cleaning_up(
    tasks: CleaningUp, task: asyncio.Task[Any] | None, error: BaseException | None
) -> None:
    """Add or remove a task that is about to wait. `error` is the exception that it is handling."""
    if task is None:
        return
    known = tasks.pop(task, None)
    if known is not None and _is_still_handling(*known, error):
        error = known[0]
    if isinstance(error, asyncio.CancelledError) and error.__traceback__:
        tasks[task] = error, error.__traceback__.tb_frame.f_lineno


def _is_still_handling(cancel: BaseException, line: int, error: BaseException | None) -> bool:
    while error is not None:
        if error is cancel:
            return True
        error = error.__context__
    # A coroutine that was woken by an exception cannot see what its callers are handling.
    caught = cancel.__traceback__
    return caught is not None and (caught.tb_frame, line) in walk_stack(sys._getframe())
