"""What an annotation implies for every value: whether it can be stored, and may hold a set."""

from collections.abc import Iterator
from typing import Any, get_origin

import msgspec.inspect as info

from driftway.model.converters import converter_for
from driftway.model.pydantic_models import arbitrary_types, is_model, may_hold_sets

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
    else:
        cure = "Use another type, or call register_converter for it"
    return UnstorableError(f"{name}{where} has no JSON form. {cure}")


def examine(annotation: Any, known: type) -> bool:
    """Whether values may hold sets. Classes whose metaclass is `known` are examined already."""
    has_sets = False
    for part in _types(annotation):
        if isinstance(part, info.SetType | info.FrozenSetType):
            has_sets = True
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
