"""Calling an activity's function, which may be async without looking it.

A plain decorator around an `async def` may return its coroutine, or may block until it is done.
Only the call tells which, so it is made in a thread, and what it returns is awaited if it can be.
"""

import functools
import inspect
import re
from collections.abc import Awaitable, Callable
from contextvars import copy_context
from typing import Any

_NO_LOOP = re.compile("no (running|current) event loop")


def _without_partials(fn: Callable[..., Any]) -> Callable[..., Any]:
    return _without_partials(fn.func) if isinstance(fn, functools.partial) else fn


def name_of(fn: Callable[..., Any]) -> str:
    inner = _without_partials(fn)
    return getattr(fn, "__name__", None) or getattr(inner, "__name__", type(inner).__name__)


def is_async(fn: Callable[..., Any]) -> bool:
    """Whether a call is sure to give a coroutine, and to do nothing else."""
    inner = _without_partials(fn)
    return any(map(inspect.iscoroutinefunction, (inner, type(inner).__call__)))


class Unfinished:
    """The part of a call that its thread has left for the event loop."""

    def __init__(self, awaitable: Awaitable[Any]) -> None:
        self._awaitable = awaitable
        self._context = copy_context()

    async def finish(self) -> Any:
        for variable, value in self._context.items():  # The decorator may have set some.
            variable.set(value)
        return await self._awaitable

    def discard(self) -> None:
        if inspect.iscoroutine(self._awaitable):
            self._awaitable.close()


_need_the_loop: dict[int, object] = {}
"""By id, as a callable object may have no hash."""


def call_in_thread(fn: Callable[..., Any], args: Any, keywords: Any) -> Any:
    """The function's result, or else an `Unfinished`."""
    if id(fn) in _need_the_loop:
        return Unfinished(_call_on_loop(fn, args, keywords))
    try:
        result = fn(*args, **keywords)
    except RuntimeError as error:
        # The decorator makes a task or a future, which it can do only on the loop.
        if _NO_LOOP.search(str(error)) and is_async(
            inspect.unwrap(_without_partials(fn), stop=is_async)
        ):
            return Unfinished(_call_on_loop(fn, args, keywords))
        raise
    return Unfinished(result) if inspect.isawaitable(result) else result


async def _call_on_loop(fn: Callable[..., Any], args: Any, keywords: Any) -> Any:
    awaitable = fn(*args, **keywords)
    _need_the_loop[id(fn)] = fn
    return await awaitable
