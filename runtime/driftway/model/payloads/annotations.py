"""What an annotation implies for every value: whether it can be stored, and may hold a set."""

import dataclasses
import functools
import re
from collections.abc import Iterable, Iterator
from typing import Any, get_origin

import msgspec.inspect as info

from driftway.model.payloads.converters import converter_for
from driftway.model.payloads.pydantic_models import arbitrary_types, is_model, may_hold_sets

POST_INIT = "__post_init__"

_CLOCK_NAME = re.compile(r"(^|_|utc)(now|today)($|_)|^time(_ns)?$").search
_NOT_KEYS = (
    info.BoolType,
    info.NoneType,
    info.CollectionType,
    info.TupleType,
    info.NamedTupleType,
    info.DataclassType,
    info.StructType,
)


class UnstorableError(TypeError):
    """Its text ends with the cure."""


@functools.lru_cache(maxsize=4096)
def reads_clock(cls: Any) -> bool:
    """Whether a dataclass's `__post_init__` names the clock. Others need no note, and stay fast."""
    codes = (getattr(vars(base).get(POST_INIT), "__code__", None) for base in cls.__mro__)
    return dataclasses.is_dataclass(cls) and any(
        _CLOCK_NAME(name) for code in codes if code for name in code.co_names
    )


def _types(annotation: Any) -> Iterator[info.Type]:
    """Every type inside an annotation that msgspec accepts."""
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


def _refuse(cls: Any, where: str = "") -> UnstorableError:
    name = getattr(cls, "__name__", str(cls))
    if isinstance(cls, type) and issubclass(cls, dict | list | tuple | set):
        cure = "Annotate the built-in collection that it extends"
    elif cls is Iterable:
        cure = "Use a list, as pydantic makes it an iterator that can be read only once"
    else:
        cure = "Use another type, or call register_converter for it"
    return UnstorableError(f"{name}{where} has no JSON form. {cure}")


def examine(annotation: Any, known: type, *, validated: bool = False) -> bool:
    """Whether values may hold sets. Classes whose metaclass is `known` are examined already.

    For payloads that are `validated` already, a dataclass that reads the clock is a `TypeError`:
    msgspec would let it refuse them, so it needs a stand-in.
    """
    has_sets = False
    for part in _types(annotation):
        if isinstance(part, info.SetType | info.FrozenSetType):
            has_sets = True
        elif validated and isinstance(part, info.DataclassType):
            if reads_clock(get_origin(part.cls) or part.cls):
                raise TypeError("__post_init__ reads the clock")
        elif isinstance(part, info.DictType) and isinstance(part.key_type, _NOT_KEYS):
            raise UnstorableError(
                "the keys of a dict must be text in JSON. Use str, int, UUID, date or enum keys, "
                "or a list of pairs"
            )
        elif isinstance(part, info.CustomType):
            cls = get_origin(part.cls) or part.cls
            if is_model(cls):
                for inner in arbitrary_types(cls):
                    if not converter_for(inner):
                        raise _refuse(inner, f" in {cls.__name__}")
                has_sets |= may_hold_sets(cls)
            elif not (cls is object or isinstance(cls, known) or converter_for(cls)):
                raise _refuse(cls)
    return has_sets
