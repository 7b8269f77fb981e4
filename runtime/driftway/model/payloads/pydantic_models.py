"""Encoding and decoding pydantic models.

This module never imports pydantic, which is optional. Any program that has a model has already
imported it.
"""

import functools
import sys
from collections.abc import Callable, Iterable
from contextvars import ContextVar
from typing import Annotated, Any, get_args, get_origin

from driftway.model.payloads import pydantic_schemas as schemas
from driftway.model.payloads.converters import converter_for

_NOT_DATA = {"callable": Callable, "generator": Iterable, "is-subclass": type}

VALIDATED: ContextVar[tuple[str, ...]] = ContextVar("validated", default=())
"""The names of the clock checks that the payload being decoded has passed at its sender."""


@functools.lru_cache(maxsize=4096)
def is_model(cls: Any) -> bool:
    main = sys.modules.get("pydantic.main")
    return isinstance(cls, type) and issubclass(cls, getattr(main, "BaseModel", ()))


def is_pydantic_dataclass(cls: Any) -> bool:
    return isinstance(cls, type) and hasattr(cls, "__pydantic_fields__") and not is_model(cls)


def subclass_pickers(annotation: Any) -> list[Callable[[Any], Any]]:
    """Return the validators of `Annotated[PydanticDataclass, AfterValidator(...)]`.

    A library uses one to turn a value into a subclass, which JSON does not record.
    """
    if get_origin(annotation) is not Annotated:
        return []
    cls, *metadata = get_args(annotation)
    validators = [each.func for each in metadata if type(each).__name__ == "AfterValidator"]
    return validators if is_pydantic_dataclass(cls) else []


def may_pick_subclass(annotation: Any) -> bool:
    return bool(subclass_pickers(annotation)) or any(map(may_pick_subclass, get_args(annotation)))


def model_state(model: Any) -> dict[str, Any]:
    """Return a model's fields, extra fields and private attributes."""
    held = vars(model)
    state = {name: held[name] for name in type(model).__pydantic_fields__ if name in held}
    state.update(model.__pydantic_extra__ or ())
    state.update(model.__pydantic_private__ or ())
    return state


def unset_fields(model: Any) -> list[str]:
    given = model.__pydantic_fields_set__
    return [name for name in type(model).__pydantic_fields__ if name not in given]


def field_alias(record: Any, name: str) -> str:
    field = getattr(type(record), "__pydantic_fields__", {}).get(name)
    return field.validation_alias if field and isinstance(field.validation_alias, str) else name


def _schema(cls: Any) -> schemas.Schema:
    if not cls.__pydantic_complete__:
        cls.model_rebuild()
    return dict(cls.__pydantic_core_schema__)


@functools.lru_cache(maxsize=4096)
def clock_checks_of(cls: Any) -> frozenset[str]:
    """Return the names of the clock checks in a model, including those of nested types."""
    return frozenset(filter(None, map(schemas.clock_check_name, schemas.nodes(_schema(cls)))))


def may_hold_sets(cls: Any) -> bool:
    kinds = ("set", "frozenset", "function-plain")
    return any(node["type"] in kinds for node in schemas.nodes(_schema(cls)))


def arbitrary_types(cls: Any) -> list[type]:
    """Return the classes in a model that pydantic cannot read from JSON."""
    nodes = list(schemas.nodes(_schema(cls)))
    # A validator that runs first may build the instance, and a lax schema may stand in for it.
    builders = ("function-before", "function-wrap", "chain", "lax-or-strict")
    built = {id(inner) for n in nodes if n["type"] in builders for inner in schemas.nodes(n)}
    unread = [node for node in nodes if id(node) not in built]
    found: list[Any] = [node["cls"] for node in unread if node["type"] == "is-instance"]
    return found + [_NOT_DATA[node["type"]] for node in unread if node["type"] in _NOT_DATA]


def _adapted(kind: str, cls: Any, change: Callable[[schemas.Schema], schemas.Schema]) -> Any:
    """Build a pydantic-core validator or serializer, applying `change` to each schema node."""
    schema = _schema(cls)
    config = next((n.get("config") for n in schemas.nodes(schema) if n.get("cls") is cls), None)
    make = getattr(sys.modules["pydantic_core"], kind)
    # Without `_use_prebuilt=False`, each model would reuse its class's unchanged validator.
    return make(schemas.rewritten(schema, change), config, _use_prebuilt=False)


@functools.lru_cache(maxsize=4096)
def _binary_serializer(cls: Any) -> Any:
    return _adapted("SchemaSerializer", cls, schemas.with_any_bytes)


def dump_model(model: Any, convert: Callable[[Any], Any]) -> bytes:
    # By field name, as the alias for writing need not be the alias for reading.
    options = {"by_alias": False, "round_trip": True, "warnings": False, "fallback": convert}
    try:
        data: bytes = model.model_dump_json(**options).encode()
    except ValueError as error:
        if "utf-8" not in str(error):
            raise
        data = bytes(_binary_serializer(model.__class__).to_json(model, **options))
    return data


@functools.lru_cache(maxsize=4096)
def _validator(cls: Any, validated: tuple[str, ...], convert: Callable[[type, Any], Any]) -> Any:
    """Return the function that parses the model: its own, unless the schema needs adapting."""

    def converts(node: schemas.Schema) -> bool:
        return node["type"] == "is-instance" and converter_for(node["cls"]) is not None

    def change(node: schemas.Schema) -> schemas.Schema:
        if converts(node):
            kind = node["cls"]
            return schemas.after(
                {"type": "any"}, lambda v: v if isinstance(v, kind) else convert(kind, v)
            )
        if schemas.clock_check_name(node) in validated:
            return schemas.already_validated(node)
        return schemas.by_turn_time(node)

    if not any(
        converts(node) or "now_op" in node or schemas.clock_check_name(node) in validated
        for node in schemas.nodes(_schema(cls))
    ):
        return cls.model_validate_json
    return _adapted("SchemaValidator", cls, change).validate_json


def load_model(cls: Any, data: bytes, convert: Callable[[type, Any], Any]) -> Any:
    try:
        return _validator(cls, VALIDATED.get(), convert)(data, by_alias=True, by_name=True)
    except sys.modules["pydantic_core"].ValidationError as error:
        # pydantic's own text has many lines, and quotes the input.
        first = error.errors()[0]
        place = ".".join(map(str, (cls.__name__, *first["loc"])))
        raise ValueError(f"{place}: {first['msg']}") from None
