"""Patches asyncio to use this package in workflow code, and its own code everywhere else.

Each function's code object is replaced, rather than the module's attribute, because the application
may have run `from asyncio import wait_for` long before.
"""

import asyncio
import inspect
from collections.abc import Callable
from types import FunctionType
from typing import Any

from driftway.replay.asyncio_compat import locks, task_group, timeouts, waiting
from driftway.replay.loop.event_loop import NATIVE_TASK_LIST, Loop
from driftway.replay.patching import register_replacement

_get_running_loop = asyncio._get_running_loop
_standard_all_tasks = asyncio.all_tasks


def patch_asyncio() -> None:
    _patch_function(asyncio.tasks.wait_for, timeouts.wait_for, _await)
    _patch_function(asyncio.tasks.gather, waiting.gather, _call)
    _patch_function(asyncio.tasks.wait, waiting.wait, _await)
    _patch_function(asyncio.tasks.as_completed, waiting.AsCompleted, _call)
    if NATIVE_TASK_LIST:  # A function written in C has no code object to replace.
        asyncio.all_tasks = asyncio.tasks.all_tasks = _all_tasks
        register_replacement(_standard_all_tasks, _all_tasks)
    _patch_function(asyncio.all_tasks, waiting.all_tasks, _call)
    _patch_function(asyncio.Semaphore.acquire, locks.acquire, _acquire)
    _patch_function(asyncio.Condition.wait, locks.wait, _await)
    _patch_class(asyncio.TaskGroup, task_group.TaskGroup)
    _patch_class(asyncio.Timeout, timeouts.Timeout)


# The code of these three dispatchers runs with asyncio's globals, so `_choose` comes as a default.


def _call(*args: Any, _choose: Any, **keywords: Any) -> Any:
    return _choose()(*args, **keywords)


async def _await(*args: Any, _choose: Any, **keywords: Any) -> Any:
    return await _choose()(*args, **keywords)


async def _acquire(self: Any, *, _choose: Any) -> Any:
    # Every Python takes a free semaphore like this, so only callers that wait pay for the dispatch.
    if not self.locked():
        self._value -= 1
        return True
    return await _choose()(self)


def _all_tasks(loop: asyncio.AbstractEventLoop | None = None) -> set[asyncio.Task[Any]]:
    return _standard_all_tasks(loop)


def _patch_function(
    function: Any, in_workflow: Callable[..., Any], dispatcher: Callable[..., Any]
) -> None:
    function = inspect.unwrap(function)
    code = function.__code__
    standard = FunctionType(code, function.__globals__, None, function.__defaults__)
    standard.__kwdefaults__ = function.__kwdefaults__
    function.__kwdefaults__ = {
        **(function.__kwdefaults__ or {}),
        "_choose": lambda: in_workflow if type(_get_running_loop()) is Loop else standard,
    }
    function.__code__ = dispatcher.__code__.replace(
        co_name=code.co_name, co_qualname=code.co_qualname
    )
    function.__wrapped__ = standard


def _patch_class(standard: type, in_workflow: type) -> None:
    def new(cls: type, *args: object, **keywords: object) -> object:
        swap = cls is standard and type(_get_running_loop()) is Loop
        return object.__new__(in_workflow if swap else cls)

    setattr(standard, "__new__", staticmethod(new))  # noqa: B010
