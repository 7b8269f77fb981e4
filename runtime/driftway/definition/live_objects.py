"""Finding the functions and classes inside live objects.

A lazy proxy may connect or raise on any attribute, even on the `__class__` that `isinstance`
reads. So these go by `type()` and instance dictionaries, and run none of the object's code.
"""

from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cached_property, partial, partialmethod, singledispatchmethod
from types import (
    FunctionType,
    MappingProxyType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any, TypeGuard, TypeVar

from driftway.workflow import Activity
from driftway.workflow.declare import is_workflow

T = TypeVar("T")

_PLAIN = frozenset({str, bytes, int, float, bool, type(None)})
_WRAPPERS: dict[type, tuple[str, ...]] = {
    MethodType: ("__func__", "__self__"),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    property: ("fget", "fset", "fdel"),
    cached_property: ("func",),
    partial: ("func", "args", "keywords"),
    partialmethod: ("func", "args", "keywords"),
    singledispatchmethod: ("dispatcher",),
}


def is_a(value: object, kind: type[T]) -> TypeGuard[T]:
    return issubclass(type(value), kind)


def is_served(value: object) -> bool:
    """Whether it is an activity or a workflow, which other code reaches but does not contain."""
    return is_a(value, Activity) or (is_a(value, type) and is_workflow(value))


def attributes(value: object) -> dict[str, Any]:
    try:
        found = object.__getattribute__(value, "__dict__")
    except AttributeError:
        return {}
    return found if isinstance(found, dict) else {}


def cells(function: FunctionType) -> dict[str, object]:
    """The variables that a function closes over."""
    found = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # Not assigned yet.
            found[name] = cell.cell_contents
    found.pop("__class__", None)
    return found


def code_in(root: object, owns: Callable[[type], bool]) -> Iterator[object]:
    """The functions, classes and activities in a value, through containers and wrappers.

    Instances are opened only if `owns` their class: a logger alone leads to half the process.
    """
    for value in _closure(root, lambda value: _contents(value, owns)):
        if is_a(value, FunctionType) or is_a(value, type) or is_a(value, Activity):
            yield value


def methods(cls: type) -> list[FunctionType]:
    """The functions in a class's body, including those that a decorator keeps in a closure."""

    def inside(value: object) -> list[object]:
        closed = cells(value).values() if is_a(value, FunctionType) else ()
        return [*_wrapped(value), *closed]

    return [
        found
        for member in list(vars(cls).values())
        for found in _closure(member, inside)
        if is_a(found, FunctionType)
    ]


def _closure(root: object, expand: Callable[[object], list[object]]) -> Iterator[object]:
    seen: dict[int, object] = {}
    pending = [root]
    while pending:
        value = pending.pop()
        if type(value) not in _PLAIN and id(value) not in seen:
            seen[id(value)] = value
            yield value
            if not (is_a(value, type) or is_a(value, ModuleType) or is_a(value, Activity)):
                pending += expand(value)


def _wrapped(value: object) -> list[object]:
    for kind, names in _WRAPPERS.items():
        if is_a(value, kind):
            return [getattr(value, name) for name in names]
    return [attributes(value).get("__wrapped__")]


def _contents(value: Any, owns: Callable[[type], bool]) -> list[object]:
    kind = type(value)
    found = _wrapped(value)
    if issubclass(kind, dict):
        found += [*dict.keys(value), *dict.values(value)]
    elif kind is MappingProxyType:
        found += [*value.keys(), *value.values()]
    elif kind is FunctionType and "dispatch" in attributes(value):
        found += attributes(value).get("registry", {}).values()  # `singledispatch` overloads
    elif kind is SimpleNamespace:
        found += attributes(value).values()
    for container in (list, tuple, set, frozenset, deque):
        if issubclass(kind, container):
            found += container.__iter__(value)
    if owns(kind):
        found += [kind, *attributes(value).values()]
        for base in kind.__mro__:
            for slot in vars(base).values():
                if type(slot) is MemberDescriptorType:
                    with suppress(AttributeError):
                        found.append(slot.__get__(value))
    return found
