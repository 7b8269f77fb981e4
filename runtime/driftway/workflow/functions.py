"""Calls an activity's function, which may be async although it does not look it.

A plain decorator around an `async def` may return the coroutine, or may block until it is done.
Only calling it shows which, so the call is made in a thread, and an awaitable result is awaited.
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
    """Whether calling the function only creates a coroutine, and so cannot block."""
    inner = _without_partials(fn)
    return any(map(inspect.iscoroutinefunction, (inner, type(inner).__call__)))


class Unfinished:
    """An awaitable that a call in a thread returned, and that must finish on the event loop."""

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
"""Functions that must be called on the event loop. Keyed by id, as some are not hashable."""


def call_in_thread(fn: Callable[..., Any], args: Any, keywords: Any) -> Any:
    """Call the function from a worker thread. Return its result, or an `Unfinished`."""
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
