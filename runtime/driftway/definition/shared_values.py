"""The values that `shared_state` follows through the source, and what lies inside them.

Besides live shared objects it follows stand-ins for the run's own objects that hold shared ones,
such as a shallow copy: a tuple for a list, a mapping proxy for a dict, and `OwnRecord` for an
instance. Changing a stand-in is harmless, but changing what it holds is not.
"""

import ast
import dataclasses
import itertools
from collections import defaultdict, deque
from collections.abc import Mapping
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any, Final

from driftway.definition.live_objects import attributes, is_a
from driftway.definition.resolver import MISSING

CONTAINERS: Final = (list, dict, set, deque, bytearray)
UNKNOWN_KEY: Final = object()

_SAMPLE_SIZE: Final = 100


@dataclass(frozen=True)
class OwnRecord:
    """An instance that the run has made, with the shared objects that it holds."""

    cls: type
    shared: Mapping[str, object]


def is_any(value: object, kinds: tuple[type, ...]) -> bool:
    return issubclass(type(value), kinds)


def is_mapping(value: object) -> bool:
    return is_any(value, (dict, MappingProxyType))


def holds_nothing_shared(value: Any) -> bool:
    """Return whether the value is a constant, or a stand-in for a collection of constants."""
    if type(value) is OwnRecord:
        return all(map(holds_nothing_shared, value.shared.values()))
    if type(value) in (tuple, MappingProxyType):
        return all(map(holds_nothing_shared, items_of([value])))
    return value is MISSING or type(value) in (str, bytes, int, float, bool, type(None), frozenset)


def _entries(mapping: Any) -> dict[Any, Any]:
    pairs = dict.items(mapping) if is_a(mapping, dict) else mapping.items()
    return dict(itertools.islice(pairs, _SAMPLE_SIZE))


def items_of(containers: list[Any], key: ast.expr | None = None) -> list[Any]:
    """Return a sample of what is in the containers, or what is under `key` if it is a literal."""
    found: list[Any] = []
    for container in containers:
        if is_mapping(container):
            entries = _entries(container)
            if isinstance(key, ast.Constant) and key.value in entries:
                found.append(entries[key.value])
            elif isinstance(key, ast.Constant) and len(entries) < _SAMPLE_SIZE:
                found.append(entries.get(UNKNOWN_KEY))
            else:
                found += entries.values()
            if is_a(container, defaultdict) and container.default_factory in CONTAINERS:
                found.append(container.default_factory())
        elif type(container) in (list, tuple, deque):
            found += itertools.islice(container, _SAMPLE_SIZE)
    return found[:_SAMPLE_SIZE]


def member_of(value: Any, name: str) -> object:
    """Return an attribute without running any of the object's code, or `MISSING`."""
    if type(value) is OwnRecord:
        member = value.shared.get(name, MISSING)
        method = member_of(value.cls, name)
        return method if member is MISSING and callable(method) else member
    classes: Any = value.__mro__ if is_a(value, type) else type(value).__mro__
    for namespace in (attributes(value), *map(vars, classes)):
        if name in namespace:
            return namespace[name]
    return MISSING


def shallow_copy(value: Any, replaced: set[Any]) -> object:
    """Return a stand-in for a copy of the value in which these keys or fields have new values."""
    if is_mapping(value):
        return MappingProxyType(_entries(value) | dict.fromkeys(replaced))
    if type(value) is OwnRecord:
        return OwnRecord(value.cls, {**value.shared, **dict.fromkeys(replaced)})
    if dataclasses.is_dataclass(type(value)) or hasattr(type(value), "__pydantic_fields__"):
        return OwnRecord(type(value), attributes(value) | dict.fromkeys(replaced))
    return tuple(items_of([value]))


def is_stand_in(value: object) -> bool:
    return type(value) in (OwnRecord, MappingProxyType, tuple)
