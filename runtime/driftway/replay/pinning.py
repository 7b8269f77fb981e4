"""Makes asyncio's names lead to our versions in workflow code, and to its own everywhere else.

A function's code is replaced, not the module's name for it, because an application may have run
`from asyncio import wait_for` long before this.
"""

import asyncio
import inspect
from collections.abc import Callable
from types import FunctionType
from typing import Any

from driftway.replay import combinators, deadlines, locks
from driftway.replay.loop import NATIVE_TASK_LIST, Loop


def _in_workflow() -> bool:
    return type(asyncio._get_running_loop()) is Loop


# These two run with asyncio's globals, so all that they need comes as a default.


def _call(*args: Any, _choose: Any, **keywords: Any) -> Any:
    return _choose()(*args, **keywords)


async def _await(*args: Any, _choose: Any, **keywords: Any) -> Any:
    return await _choose()(*args, **keywords)


def _divert(function: Any, ours: Callable[..., Any]) -> None:
    function = inspect.unwrap(function)
    code = function.__code__
    standard = FunctionType(code, function.__globals__, None, function.__defaults__)
    standard.__kwdefaults__ = function.__kwdefaults__
    switch = _await if inspect.iscoroutinefunction(function) else _call
    function.__kwdefaults__ = {
        **(function.__kwdefaults__ or {}),
        "_choose": lambda: ours if _in_workflow() else standard,
    }
    function.__code__ = switch.__code__.replace(co_name=code.co_name, co_qualname=code.co_qualname)
    function.__wrapped__ = standard


def _divert_class(standard: type, ours: type) -> None:
    def new(cls: type, *args: object, **keywords: object) -> object:
        return object.__new__(ours if cls is standard and _in_workflow() else cls)

    setattr(standard, "__new__", staticmethod(new))  # noqa: B010


_standard_all_tasks = asyncio.all_tasks


def _all_tasks(loop: asyncio.AbstractEventLoop | None = None) -> set[asyncio.Task[Any]]:
    return _standard_all_tasks(loop)


def pin_asyncio() -> None:
    _divert(asyncio.tasks.wait_for, deadlines.wait_for)
    _divert(asyncio.tasks.gather, combinators.gather)
    _divert(asyncio.tasks.wait, combinators.wait)
    _divert(asyncio.tasks.as_completed, combinators.AsCompleted)
    if NATIVE_TASK_LIST:  # A function in C has no code to replace.
        asyncio.all_tasks = asyncio.tasks.all_tasks = _all_tasks
    _divert(asyncio.all_tasks, combinators.all_tasks)
    _divert(asyncio.Semaphore.acquire, locks.acquire)
    _divert(asyncio.Condition.wait, locks.wait)
    _divert_class(asyncio.TaskGroup, combinators.TaskGroup)
    _divert_class(asyncio.Timeout, deadlines.Timeout)
