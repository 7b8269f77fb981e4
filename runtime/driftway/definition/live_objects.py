"""Finding the functions and classes inside live objects, without running their code.

A lazy proxy may connect or raise on any attribute access, even on the `__class__` that `isinstance`
reads. So these functions use only `type()` and instance dictionaries.
"""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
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
    """Like `isinstance`, but never read `value.__class__`."""
    return issubclass(type(value), kind)


def is_served(value: object) -> bool:
    """Return whether the value is an activity or a workflow class.

    A worker serves these separately, so their code is not part of a caller's fingerprint.
    """
    return is_a(value, Activity) or (is_a(value, type) and is_workflow(value))


def activity_methods(value: object) -> dict[str, Activity[..., Any]]:
    """Return the `@activity` methods of a class, or those of an instance, bound to it."""
    cls = value if is_a(value, type) else type(value)
    if cls.__module__ == "builtins":
        return {}
    members = {name: each for base in cls.__mro__[::-1] for name, each in vars(base).items()}
    return {
        name: member.__get__(None if value is cls else value)
        for name, member in members.items()
        if is_a(member, Activity) and member.owner in cls.__mro__
    }


_holders: dict[type, Callable[[Any], Sequence[Activity[..., Any]]]] = {}


def register_holder(kind: type[T], find: Callable[[T], Sequence[Activity[..., Any]]]) -> None:
    """Declare that objects of a library's class, such as an agent, bring their own activities."""
    _holders[kind] = find


def held_activities(value: object) -> Sequence[Activity[..., Any]]:
    """Return the activities that an object brings, if its class is registered as a holder."""
    return next((find(value) for kind, find in _holders.items() if is_a(value, kind)), ())


def attributes(value: object) -> dict[str, Any]:
    """Return the instance dictionary, bypassing any `__getattribute__` of the object's class."""
    try:
        found = object.__getattribute__(value, "__dict__")
    except AttributeError:
        return {}
    return found if isinstance(found, dict) else {}


def cells(function: FunctionType) -> dict[str, object]:
    """Return the variables that a function closes over."""
    found = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # Not assigned yet.
            found[name] = cell.cell_contents
    found.pop("__class__", None)
    return found


def code_in(root: object, owns: Callable[[type], bool]) -> Iterator[object]:
    """Yield the functions, classes and activities in a value, through containers and wrappers.

    An instance is searched only if `owns` accepts its class, because even a logger refers to much
    of the process.
    """
    for value in _reachable(root, lambda value: _contents(value, owns)):
        if is_a(value, FunctionType) or is_a(value, type) or is_a(value, Activity):
            yield value


def methods(cls: type) -> list[FunctionType]:
    """Return the functions in a class's body, including those wrapped in a decorator's closure."""

    def inside(value: object) -> list[object]:
        closed = cells(value).values() if is_a(value, FunctionType) else ()
        return [*_wrapped(value), *closed]

    return [
        found
        for member in list(vars(cls).values())
        for found in _reachable(member, inside)
        if is_a(found, FunctionType)
    ]


def _reachable(root: object, expand: Callable[[object], list[object]]) -> Iterator[object]:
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
    found = [*_wrapped(value), *held_activities(value)]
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
