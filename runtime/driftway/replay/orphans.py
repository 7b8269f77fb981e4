"""Tasks that raised, and whose error nothing has looked at.

A bug in one always blocks the run: at once if the code can no longer reach the task, and otherwise
when the run would close without having awaited it.
"""

import asyncio
import gc
from collections.abc import Iterable
from types import FunctionType, ModuleType
from typing import Any

from driftway.replay.closing import exit_for
from driftway.replay.faults import bug_in
from driftway.workflow.logs import logger

AnyTask = asyncio.Task[Any]


def unseen_error(task: AnyTask) -> BaseException | None:
    # `task.exception()` would count as looking at it.
    return getattr(task, "_exception", None) if getattr(task, "_log_traceback", False) else None


class Orphans:
    def __init__(self) -> None:
        self.new: list[AnyTask] = []
        """Those of this turn."""
        self._held: list[AnyTask] = []
        """Those with a bug, which the code may yet await."""

    def carry_over(self) -> None:
        """End a turn. The errors that are still unseen are checked again when the run closes."""
        self._held = [task for task in (*self._held, *self.new) if _has_bug(task)]
        self.new = []

    def lost_bug(self, roots: Iterable[object], closed: bool) -> BaseException | None:
        """A bug that nothing can await any more. Other unseen errors are logged."""
        tasks = [task for task in self.new if unseen_error(task) is not None]
        if closed:
            tasks = lost = [*filter(_has_bug, self._held), *tasks]
        else:
            lost = _unreachable(tasks, roots)
        lost_ids = set(map(id, lost))
        for task in tasks:
            error = unseen_error(task)
            assert error is not None
            if id(task) in lost_ids and _has_bug(task):
                return error
            if id(task) in lost_ids or _has_bug(task):
                logger.warning("A task that nothing awaits has raised %r", bug_in(error))
        return None


def _has_bug(task: AnyTask) -> bool:
    error = unseen_error(task)
    return error is not None and exit_for(error, None) is None


def _unreachable(tasks: list[AnyTask], roots: Iterable[object]) -> list[AnyTask]:
    """Those that no chain of references from the run's own objects leads to."""
    missing = {id(task): task for task in tasks}
    seen: dict[int, object] = {}
    level = list(roots)
    while level and missing:
        following: list[object] = []
        for item in level:
            if id(item) in seen or not gc.is_tracked(item):
                continue
            seen[id(item)] = item
            missing.pop(id(item), None)
            if type(item) is FunctionType:  # Not its globals, which lead to the whole process.
                following += (item.__closure__, item.__defaults__, item.__kwdefaults__)
            elif not _leads_out(type(item)):
                following += gc.get_referents(item)
        level = following
    return list(missing.values())


def _leads_out(kind: type) -> bool:
    shared = issubclass(kind, type | ModuleType | asyncio.AbstractEventLoop)
    return shared or str(kind.__module__).startswith(("logging", "driftway.replay.execution"))
