"""Finding the validators and `__post_init__` methods whose verdict depends on the clock.

Only these "clock checks" are overruled when a payload that they once accepted is read again. Any
other validator runs in full on every read.
"""

import dataclasses
import functools
import inspect
import re
import sys
from collections.abc import Iterator
from contextlib import suppress
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any, Final

POST_INIT: Final = "__post_init__"

_is_clock_name = re.compile(r"(^|_|utc)(now|today)($|_)|^time(_ns)?$").search
_NOT_FOLLOWED = sys.stdlib_module_names | {"driftway", "pydantic"}
_CALLABLES = (FunctionType, MethodType, classmethod, staticmethod, property, functools.partial)


@functools.lru_cache(maxsize=4096)
def post_init_reads_clock(cls: Any) -> bool:
    """Return whether `cls` is a dataclass with a clock check. Other dataclasses need no note."""
    methods = [vars(base).get(POST_INIT) for base in cls.__mro__]
    return dataclasses.is_dataclass(cls) and any(reads_clock(method, cls) for method in methods)


def reads_clock(function: object, owner: Any = None) -> bool:
    """Return whether the function, or a helper that it can call, mentions the clock by name."""
    pending = [function]
    seen: set[FunctionType] = set()
    while pending:
        current: Any = pending.pop()
        if isinstance(current, functools.partial):
            pending += [current.func, *current.args, *current.keywords.values()]
        elif isinstance(current, property):
            pending.append(current.fget)
        elif isinstance(current, MethodType | classmethod | staticmethod):
            pending.append(current.__func__)
        elif not isinstance(current, FunctionType):
            pending += filter(inspect.isfunction, [vars(type(current)).get("__call__")])
        elif current not in seen and not _is_skipped(current.__module__):
            seen.add(current)
            names = set(_names_in(current.__code__))
            if any(map(_is_clock_name, names)):
                return True
            pending += _callees(current, names, owner or getattr(function, "__self__", None))
    return False


def _is_skipped(module: str | None) -> bool:
    return (module or "").partition(".")[0] in _NOT_FOLLOWED


def _names_in(code: CodeType) -> Iterator[str]:
    yield from (*code.co_names, *code.co_freevars)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_in(constant)


def _callees(function: FunctionType, names: set[str], owner: object) -> list[object]:
    """Return what these names may refer to: variables, and attributes of modules and classes."""
    variables = [function.__globals__[name] for name in names & function.__globals__.keys()]
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # The variable is not assigned yet.
            variables.append(cell.cell_contents)
    # The type of a field is not known here, so the methods of every class in the module count.
    classes = [
        value for value in list(function.__globals__.values()) if issubclass(type(value), type)
    ]
    namespaces: list[Any] = []
    holder: Any
    for holder in (owner, *variables, *classes):
        kind = type(holder)  # Not isinstance(), which would wake a lazy proxy.
        if issubclass(kind, ModuleType):
            namespaces.append(vars(holder))
        else:
            namespaces += map(vars, (holder if issubclass(kind, type) else kind).__mro__)
    members = [space[name] for space in namespaces for name in names & space.keys()]
    return [value for value in (*variables, *members) if issubclass(type(value), _CALLABLES)]
