"""Which tasks are cleaning up: waiting inside an `except` or `finally` that a cancel led to.

A task that has caught its cancel and gone on is not. asyncio cannot tell the two apart.
"""

import asyncio
import sys
from traceback import walk_stack
from typing import Any

# The cancel that a task is handling, and the line that the handling frame has reached.
Handling = tuple[BaseException, int] | None


def note_wait(
    cleaning: "dict[asyncio.Task[Any], Handling]", error: BaseException | None, task: Any
) -> None:
    """The task is about to wait, while handling `error`."""
    known = cleaning.pop(task, None)
    if known is not None and _still_handling(*known, error):
        error = known[0]
    if isinstance(error, asyncio.CancelledError) and error.__traceback__ and task is not None:
        cleaning[task] = error, error.__traceback__.tb_frame.f_lineno


def _still_handling(cancel: BaseException, line: int, error: BaseException | None) -> bool:
    while error is not None:
        if error is cancel:
            return True
        error = error.__context__
    # A coroutine that is woken by an error cannot see what its callers are handling.
    caught = cancel.__traceback__
    return caught is not None and (caught.tb_frame, line) in walk_stack(sys._getframe())
