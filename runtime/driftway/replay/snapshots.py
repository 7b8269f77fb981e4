"""Undoes what a validator or a query changes in a workflow's state.

Replay runs neither, so a lasting change would make a cached run differ from a replayed one. Even
reading can change state: a `defaultdict` gains the key, and a `cached_property` keeps its value.
"""

import asyncio
import contextlib
import gc
import inspect
import io
import itertools
import sys
import threading
from array import array
from collections import deque
from collections.abc import Callable, Collection, Iterator
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from enum import Enum
from functools import lru_cache, partial
from itertools import accumulate, chain, pairwise
from operator import eq, is_, length_hint, methodcaller
from random import Random
from types import (
    CellType,
    CoroutineType,
    FrameType,
    FunctionType,
    GeneratorType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
)
from typing import Any, NamedTuple
from uuid import UUID

from driftway.replay.attribute_use import attributes_at_risk
from driftway.replay.state import ExecutionState
from driftway.workflow.activities import Activity

_values = methodcaller("values")
_CONSTANTS = frozenset(
    (type(None), bool, int, float, str, bytes, Decimal, UUID, date, datetime, time, timedelta)
)
_LOCKS = frozenset((type(threading.Lock()), type(threading.RLock())))
_NOT_STATE = (type, ModuleType, Enum, asyncio.AbstractEventLoop)
_PROCESS_WIDE = ("logging", "structlog", "loguru", "driftway.replay.", Activity.__module__)
_PARTS_OF_RUNS = (
    ExecutionState,
    asyncio.AbstractEventLoop,
    asyncio.Future,
    CoroutineType,
    FrameType,
)

_MAX_SHARED = 1024
_shared: dict[int, object] = {}
"""Lock-holding objects that are known to belong to the process, by id."""


class _Aspect(NamedTuple):
    """How to read and write one part of an object's state, such as its attributes or its items."""

    read: Callable[[Any], Collection[Any]]
    write: Callable[[Any, list[Any]], None] | None = None
    """None if a change cannot be undone exactly."""
    by_value: bool = False
    """Compare what `read` returns by equality, and do not follow it to other objects."""
    mapping: bool = False
    """`read` returns a dict, and `write` takes its keys followed by its values."""


class _Saved:
    """One aspect of many objects of one type, kept in flat lists so that the loops run in C."""

    def __init__(self, aspect: _Aspect, items: list[Any]) -> None:
        self.aspect, self.items = aspect, items
        states = list(map(aspect.read, items))
        self.sizes = list(map(len, states))
        self.members = list(chain.from_iterable(states))
        self.values = list(chain.from_iterable(map(_values, states))) if aspect.mapping else []

    def same_as(self, other: "_Saved") -> bool:
        same = eq if self.aspect.by_value else is_
        return (
            self.sizes == other.sizes
            and all(map(same, self.members, other.members))
            and all(map(is_, self.values, other.values))
        )

    def has_changed(self) -> bool:
        return not self.same_as(_Saved(self.aspect, self.items))

    def states(self) -> Iterator[list[Any]]:
        for start, end in pairwise(accumulate(self.sizes, initial=0)):
            yield self.members[start:end] + self.values[start:end]

    def restore(self) -> bool:
        """Write the saved state back. Return False if a change cannot be undone."""
        now = _Saved(self.aspect, self.items)
        if self.same_as(now):
            return True
        if self.aspect.write is None:
            return False
        for item, before, after in zip(self.items, self.states(), now.states(), strict=True):
            if len(before) != len(after) or not all(map(is_, before, after)):
                self.aspect.write(item, before)
        return True


class Snapshot:
    """A shallow copy of every object that a handler can reach through `self`.

    An object that holds a thread lock, such as a metric, may belong to the whole process, and then
    its changes must stay. So it is saved apart, and its owner is looked up only if it changes.
    `owned` caches the run's own such objects, by id, between snapshots.
    """

    def __init__(
        self, instance: object, handler: Callable[..., object], owned: dict[int, object]
    ) -> None:
        self._instance = instance
        self._owned = owned
        self._seen = {id(instance)}
        self._saved: list[_Saved] = []
        self._lock_holders: list[tuple[object, list[_Saved]]] = []
        level = self._save(self._saved, type(instance), [instance], check_locks=False)
        if (at_risk := attributes_at_risk(instance, handler)) is not None:
            slots = [part for saved in self._saved[1:] for part in saved.members]
            level = at_risk + slots
        self._save_reachable(self._saved, level)
        for holder, into in self._lock_holders:  # The list grows as nested holders are found.
            self._save_reachable(into, self._save(into, type(holder), [holder], check_locks=False))

    def _save_reachable(self, into: list[_Saved], level: list[Any]) -> None:
        while level:
            by_type: dict[type, list[Any]] = {}
            for item in level:
                if (key := id(item)) not in self._seen:
                    self._seen.add(key)
                    by_type.setdefault(type(item), []).append(item)
            level = [p for kind, items in by_type.items() for p in self._save(into, kind, items)]

    def _save(
        self, into: list[_Saved], kind: type, items: list[Any], check_locks: bool = True
    ) -> list[Any]:
        """Save objects of one type, and return the objects that they refer to."""
        parts: list[Any] = []
        for aspect in _aspects(kind):
            saved = _Saved(aspect, items)
            kinds = set(map(type, saved.values))
            if aspect is _ATTRIBUTES and check_locks and not kinds.isdisjoint(_LOCKS):
                plain = []
                for item in items:
                    if _LOCKS.isdisjoint(map(type, vars(item).values())):
                        plain.append(item)
                    elif id(item) not in _shared:
                        self._lock_holders.append((item, []))
                return self._save(into, kind, plain, check_locks=False)
            into.append(saved)
            if not kinds <= _CONSTANTS:
                parts += saved.values
            named = aspect is _ATTRIBUTES or aspect.by_value
            if not named and not _CONSTANTS.issuperset(map(type, saved.members)):
                parts += saved.members
        return parts

    def restore(self) -> str | None:
        """Undo every change. Return the type of an object that could not be restored, if any."""
        to_restore = list(self._saved)
        for holder, parts in self._lock_holders:
            if any(part.has_changed() for part in parts) and self._belongs_to_run(holder):
                to_restore += parts
        changed = [saved.items[0] for saved in to_restore if not saved.restore()]
        return type(changed[0]).__name__ if changed else None

    def _belongs_to_run(self, holder: object) -> bool:
        if id(holder) not in self._owned:
            if not _is_global(holder, self._instance):
                self._owned[id(holder)] = holder
            else:
                if len(_shared) >= _MAX_SHARED:
                    _shared.clear()
                _shared[id(holder)] = holder
        return id(holder) in self._owned


def _is_global(target: object, instance: object) -> bool:
    """Whether a module refers to the target, other than through a run. It scans the heap."""
    level: list[object] = [sys.modules]
    seen: dict[int, object] = {id(instance): instance}
    while level and id(target) not in seen:
        found = list(filter(gc.is_tracked, gc.get_referents(*level)))
        new = dict(zip(map(id, found), found, strict=True))
        fresh = [new[key] for key in new.keys() - seen.keys()]
        seen |= new
        level = [item for item in fresh if not issubclass(type(item), _PARTS_OF_RUNS)]
    return id(target) in seen


def _itself(item: Any) -> Any:
    return item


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


_ATTRIBUTES = _Aspect(vars, lambda item, state: _write_dict(vars(item), state), mapping=True)
_BUILT_IN: tuple[tuple[Any, _Aspect], ...] = (
    (dict, _Aspect(_itself, _write_dict, mapping=True)),
    (list | deque, _Aspect(_itself, _write_sequence)),
    # A set's order depends on all that it has ever held, so it cannot be put back.
    (set | frozenset | tuple, _Aspect(_itself)),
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
    if (
        kind in _CONSTANTS
        or issubclass(kind, _NOT_STATE)
        or (str(kind.__module__).startswith(_PROCESS_WIDE) and not issubclass(kind, set | Random))
    ):
        return ()
    aspects = [_ATTRIBUTES] if kind.__dictoffset__ else []
    aspects += [aspect for base, aspect in _BUILT_IN if issubclass(kind, base)]
    if issubclass(kind, bytearray | array) or hasattr(kind, "__array_interface__"):
        aspects.append(_value(_bytes_of))
    for base in kind.__mro__:
        if "__slots__" in vars(base):
            aspects += [_slot(v) for v in vars(base).values() if type(v) is MemberDescriptorType]
    return tuple(aspects)
