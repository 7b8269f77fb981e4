"""Undoing what a validator or a query changes in a workflow's state.

Replay runs neither, so a change that stayed would make this copy differ from a replayed one. Even
reading can change state: a `defaultdict` gains the key, and a `cached_property` keeps its value.
"""

import asyncio
import contextlib
import dis
import gc
import inspect
import io
import itertools
import threading
from array import array
from collections import deque
from collections.abc import Callable, Iterator
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from enum import Enum
from functools import lru_cache, partial
from itertools import chain, pairwise
from operator import is_, length_hint
from random import Random
from types import (
    CellType,
    CodeType,
    FunctionType,
    GeneratorType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
)
from typing import Any, NamedTuple
from uuid import UUID

from driftway.workflow.activities import Activity

_UNSET = object()
_CONSTANTS = frozenset(
    (type(None), bool, int, float, str, bytes, Decimal, UUID, date, datetime, time, timedelta)
)
_LOCKS = frozenset((type(threading.Lock()), type(threading.RLock())))
_NOT_STATE = (type, ModuleType, Enum, asyncio.AbstractEventLoop)
_PROCESS_WIDE = ("logging", "structlog", "loguru", "driftway.replay.", Activity.__module__)


class _Aspect(NamedTuple):
    """One part of an object's state."""

    read: Callable[[Any], list[Any]]
    write: Callable[[Any, list[Any]], None] | None = None
    """None if a change cannot be undone exactly."""
    by_value: bool = False
    """It is read as plain values, not as the objects that it refers to."""


class Snapshot:
    """Every object that a handler can reach through `self`, one level deep each."""

    def __init__(self, instance: object, handler: Callable[..., object]) -> None:
        self._saved: list[tuple[object, _Aspect, list[Any]]] = []
        attributes = getattr(instance, "__dict__", {})
        level = self._save(instance)
        names = _attributes_used(type(instance), handler)  # type: ignore[arg-type]
        if names is not None:
            level = [attributes[name] for name in names if name in attributes]
        seen = {id(instance)}
        while level:
            following: list[object] = []
            for item in level:
                if type(item) not in _CONSTANTS and id(item) not in seen:
                    seen.add(id(item))
                    following += self._save(item)
            level = following

    def _save(self, item: object) -> list[Any]:
        parts: list[Any] = []
        for aspect in _aspects(type(item)):  # type: ignore[arg-type]
            state = aspect.read(item)
            kinds = set(map(type, state))
            if aspect is _ATTRIBUTES and not kinds.isdisjoint(_LOCKS):
                return []  # Threads share it, as they do a metric. Their changes must stay.
            self._saved.append((item, aspect, state))
            if not aspect.by_value and not kinds <= _CONSTANTS:
                parts += state
        return parts

    def restore(self) -> str | None:
        """Undo every change. Returns the type of an object for which that was not possible."""
        spoiled = None
        for item, aspect, before in self._saved:
            after = aspect.read(item)
            if len(before) == len(after) and (
                before == after if aspect.by_value else all(map(is_, before, after))
            ):
                continue
            if aspect.write is None:
                spoiled = type(item).__name__
            else:
                aspect.write(item, before)
        return spoiled


def _read_dict(mapping: dict[Any, Any]) -> list[Any]:
    return [*mapping.keys(), *mapping.values()]


def _write_dict(mapping: dict[Any, Any], state: list[Any]) -> None:
    mapping.clear()
    for key, value in zip(state, state[len(state) // 2 :], strict=False):
        mapping[key] = value


def _write_sequence(sequence: Any, state: list[Any]) -> None:
    sequence.clear()
    sequence.extend(state)


def _read_slot(slot: Any, item: object) -> list[Any]:
    try:
        return [slot.__get__(item)]
    except (AttributeError, ValueError):
        return []


def _write_slot(slot: Any, item: object, state: list[Any]) -> None:
    if state:
        slot.__set__(item, state[0])
    else:
        slot.__delete__(item)


def _slot(slot: Any) -> _Aspect:
    return _Aspect(partial(_read_slot, slot), partial(_write_slot, slot))


def _value(read: Callable[[Any], object]) -> _Aspect:
    return _Aspect(lambda item: [read(item)], by_value=True)


def _bytes_of(item: Any) -> bytes | None:
    with contextlib.suppress(TypeError, ValueError):  # It holds objects, or is closed.
        return memoryview(item).tobytes()
    return None


_ATTRIBUTES = _Aspect(
    lambda item: _read_dict(vars(item)), lambda item, state: _write_dict(vars(item), state)
)
_BUILT_IN: tuple[tuple[Any, _Aspect], ...] = (
    (dict, _Aspect(_read_dict, _write_dict)),
    (list | deque, _Aspect(list, _write_sequence)),
    # A set's order depends on all that it has ever held, so it cannot be put back.
    (set | frozenset | tuple, _Aspect(list)),
    (CellType, _slot(vars(CellType)["cell_contents"])),
    (FunctionType, _Aspect(lambda function: list(function.__closure__ or ()))),
    (MethodType | partial, _Aspect(gc.get_referents)),
    (
        Random,
        _Aspect(lambda r: [Random.getstate(r)], lambda r, state: r.setstate(state[0]), True),
    ),
    (io.StringIO | io.BytesIO, _value(lambda f: f.closed or (f.tell(), f.getvalue()))),
    (itertools.count, _value(repr)),
    (GeneratorType, _value(lambda g: g.gi_frame and g.gi_frame.f_lasti)),
    (GeneratorType, _Aspect(lambda g: list(inspect.getgeneratorlocals(g).values()))),
    (Iterator, _value(length_hint)),
)


@lru_cache(maxsize=1024)
def _aspects(kind: type) -> tuple[_Aspect, ...]:
    if issubclass(kind, asyncio.Future):
        return (_value(kind.done),)
    if issubclass(kind, _NOT_STATE) or (
        str(kind.__module__).startswith(_PROCESS_WIDE) and not issubclass(kind, set | Random)
    ):
        return ()
    aspects = [aspect for base, aspect in _BUILT_IN if issubclass(kind, base)]
    if issubclass(kind, bytearray | array) or hasattr(kind, "__array_interface__"):
        aspects.append(_value(_bytes_of))
    if kind.__dictoffset__:
        aspects.append(_ATTRIBUTES)
    for base in kind.__mro__:
        if "__slots__" in vars(base):
            aspects += [_slot(v) for v in vars(base).values() if type(v) is MemberDescriptorType]
    return tuple(aspects)


@lru_cache(maxsize=1024)
def _attributes_used(cls: type, handler: Callable[..., object]) -> frozenset[str] | None:
    """The attributes of `self` that a method may read. None if it could be any of them.

    This is only to save time: a query of one small attribute need not copy a large one.
    """
    names: set[str] = set()
    pending: list[object] = [handler]
    while pending:
        method = pending.pop()
        if not isinstance(method, FunctionType) or not method.__code__.co_argcount:
            return None
        for name in _attributes_in(method.__code__, method.__code__.co_varnames[0]):
            if name is None or name.startswith("__"):
                return None
            if name not in names:
                names.add(name)
                member = inspect.getattr_static(cls, name, _UNSET)
                if hasattr(type(member), "__get__"):
                    pending.append(member.fget if type(member) is property else member)
    return None if hasattr(cls, "__getattr__") else frozenset(names)


def _attributes_in(code: CodeType, variable: str) -> Iterator[str | None]:
    """The attribute in each `variable.attribute`, and None for any other use of the variable."""
    if not {"super", "locals", "vars"}.isdisjoint(code.co_names):
        yield None
    for this, following in pairwise(dis.get_instructions(code)):
        loaded = this.argval if type(this.argval) is tuple else (this.argval,)
        if ("LOAD_FAST" in this.opname or this.opname == "LOAD_DEREF") and variable in loaded:
            plain = len(loaded) == 1 and following.opname in ("LOAD_ATTR", "LOAD_METHOD")
            yield following.argval if plain else None
    inner = (constant for constant in code.co_consts if isinstance(constant, CodeType))
    yield from chain.from_iterable(_attributes_in(each, variable) for each in inner)
