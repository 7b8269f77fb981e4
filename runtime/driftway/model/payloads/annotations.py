"""Examining a type annotation once: whether it can be stored, and what its values may contain."""

import enum
import sys
from collections.abc import Iterable, Iterator
from typing import Any, get_origin, get_type_hints

import msgspec.inspect as info

from driftway.model.payloads.clock_checks import post_init_reads_clock
from driftway.model.payloads.converters import converter_for
from driftway.model.payloads.pydantic_models import (
    arbitrary_types,
    clock_checks_of,
    is_model,
    may_hold_sets,
    may_pick_subclass,
)
from driftway.model.payloads.typed_references import TypedReference

_INVALID_KEY_TYPES = (
    info.BoolType,
    info.NoneType,
    info.CollectionType,
    info.TupleType,
    info.NamedTupleType,
    info.DataclassType,
    info.StructType,
)


class UnstorableError(TypeError):
    """The type has no JSON form. The message ends with advice on what to use."""


class Contents(enum.Flag):
    """What the values of an annotation may contain that needs extra work when they are read."""

    NOTHING = 0
    SETS = enum.auto()
    CLOCK_CHECKS = enum.auto()


def _types(annotation: Any) -> Iterator[info.Type]:
    """Yield every type inside an annotation that msgspec accepts."""
    seen: set[int] = set()
    root = info.type_info(annotation)
    waiting: list[Any] = [root]
    while waiting:
        part = waiting.pop()
        if isinstance(part, tuple):
            waiting += part
        elif isinstance(part, info.Field):
            waiting.append(part.type)
        elif isinstance(part, info.Type) and id(part) not in seen:
            seen.add(id(part))
            yield part
            waiting += [getattr(part, name) for name in part.__struct_fields__]


def _unstorable(cls: Any, where: str = "") -> UnstorableError:
    name = getattr(cls, "__name__", str(cls))
    if isinstance(cls, type) and issubclass(cls, dict | list | tuple | set):
        advice = "Annotate the built-in collection that it extends"
    elif cls is Iterable:
        advice = "Use a list, as pydantic makes it an iterator that can be read only once"
    else:
        advice = "Use another type, or call register_converter for it"
    return UnstorableError(f"{name}{where} has no JSON form. {advice}")


def examine(annotation: Any, known: type, *, validated: bool = False) -> Contents:
    """Return what the annotation's values may contain, or raise `UnstorableError`.

    Classes whose metaclass is `known` have been examined already. If the payloads are `validated`
    already, a dataclass with a clock check raises `TypeError`: msgspec would let the check reject
    them, so the caller must use a stand-in for that class. So does a type whose validator may
    pick a subclass, which msgspec would not call.
    """
    if may_pick_subclass(annotation):
        raise TypeError("it needs its validator")
    contents = Contents.NOTHING
    for part in _types(annotation):
        if isinstance(part, info.SetType | info.FrozenSetType):
            contents |= Contents.SETS
        elif isinstance(part, info.StructType):
            if issubclass(get_origin(part.cls) or part.cls, TypedReference):
                raise TypeError("it must be told its type argument")
        elif isinstance(part, info.DataclassType):
            if "pydantic.dataclasses" in sys.modules:
                hints = get_type_hints(get_origin(part.cls) or part.cls, include_extras=True)
                if any(map(may_pick_subclass, hints.values())):
                    raise TypeError("a field needs its validator")
            if post_init_reads_clock(get_origin(part.cls) or part.cls):
                contents |= Contents.CLOCK_CHECKS
                if validated:
                    raise TypeError("__post_init__ reads the clock")
        elif isinstance(part, info.DictType) and isinstance(part.key_type, _INVALID_KEY_TYPES):
            raise UnstorableError(
                "the keys of a dict must be text in JSON. Use str, int, UUID, date or enum keys, "
                "or a list of pairs"
            )
        elif isinstance(part, info.CustomType):
            cls = get_origin(part.cls) or part.cls
            if is_model(cls):
                for inner in arbitrary_types(cls):
                    if not converter_for(inner):
                        raise _unstorable(inner, f" in {cls.__name__}")
                if may_hold_sets(cls):
                    contents |= Contents.SETS
                if clock_checks_of(cls):
                    contents |= Contents.CLOCK_CHECKS
            elif not (cls is object or isinstance(cls, known) or converter_for(cls)):
                raise _unstorable(cls)
    return contents
