"""Finds tasks that raised an exception which no code has retrieved.

If the exception is a bug, it blocks the run: at once if the code can no longer reach the task, and
otherwise when the run would close without having awaited it.
"""

import asyncio
import gc
from collections.abc import Iterable
from types import FunctionType, ModuleType
from typing import Any

from driftway.replay.blocks import bug_in
from driftway.replay.exits import exit_for
from driftway.workflow.logs import logger

AnyTask = asyncio.Task[Any]


def unretrieved_error(task: AnyTask) -> BaseException | None:
    # `task.exception()` would mark the exception as retrieved.
    return getattr(task, "_exception", None) if getattr(task, "_log_traceback", False) else None


class TaskErrors:
    """One run's failed tasks. The loop adds them, and `Execution` checks them after each turn."""

    def __init__(self) -> None:
        self.new: list[AnyTask] = []
        """Tasks that failed in this turn."""
        self._earlier: list[AnyTask] = []
        """Tasks that hit a bug in an earlier turn, and that the code may still await."""

    def end_turn(self, *, recheck_at_close: bool) -> None:
        if recheck_at_close:
            self._earlier = [task for task in (*self._earlier, *self.new) if _has_bug(task)]
        self.new = []

    def find_lost_bug(
        self, roots: Iterable[object], engine: tuple[type, ...], closed: bool
    ) -> BaseException | None:
        """Return a bug that no code can await any more, and log other unretrieved errors.

        The code can reach whatever `roots` refer to, except through objects of the `engine` types.
        """
        tasks = [task for task in self.new if unretrieved_error(task) is not None]
        if closed:
            tasks = lost = [*filter(_has_bug, self._earlier), *tasks]
        else:
            lost = _unreachable(tasks, roots, engine)
        lost_ids = set(map(id, lost))
        for task in tasks:
            error = unretrieved_error(task)
            assert error is not None
            if id(task) in lost_ids and _has_bug(task):
                return error
            if id(task) in lost_ids or _has_bug(task):
                logger.warning("A task that nothing awaits has raised %r", bug_in(error))
        return None


def _has_bug(task: AnyTask) -> bool:
    error = unretrieved_error(task)
    return error is not None and exit_for(error, None) is None


def _unreachable(
    tasks: list[AnyTask], roots: Iterable[object], engine: tuple[type, ...]
) -> list[AnyTask]:
    """Return the tasks that no chain of references from the roots leads to."""
    missing = {id(task): task for task in tasks}
    # These lead out of the run, to the whole process.
    opaque = (type, ModuleType, asyncio.AbstractEventLoop, *engine)
    seen: dict[int, object] = {}
    level = list(roots)
    while level and missing:
        following: list[object] = []
        for item in level:
            if id(item) in seen or not gc.is_tracked(item):
                continue
            seen[id(item)] = item
            missing.pop(id(item), None)
            kind = type(item)
            if type(item) is FunctionType:  # Not its globals, for the same reason.
                following += (item.__closure__, item.__defaults__, item.__kwdefaults__)
            elif not (issubclass(kind, opaque) or str(kind.__module__).startswith("logging")):
                following += gc.get_referents(item)
        level = following
    return list(missing.values())
