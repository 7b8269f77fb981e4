"""Describing type annotations as shapes."""

import dataclasses
import enum
import hashlib
import inspect
import linecache
import sys
import types
import typing
from collections.abc import Iterable, Iterator, Mapping, Set
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from typing import Annotated, Any, NotRequired, Required, TypeVar, get_args, get_origin
from uuid import UUID

import msgspec
from msgspec import NODEFAULT, UNSET, Struct
from msgspec.structs import replace

from driftway.model.payloads import shapes as s
from driftway.model.payloads.converters import converter_for
from driftway.model.payloads.decoders import alias_target, is_record, required_fields, substitute
from driftway.model.payloads.environment import variables_in
from driftway.model.payloads.pydantic_models import is_model
from driftway.model.payloads.upcasts import UPCASTS
from driftway.model.payloads.values import canonical, to_json

_SCALARS: dict[Any, s.Scalar] = {
    None: "none",
    types.NoneType: "none",
    bool: "bool",
    int: "int",
    float: "float",
    str: "str",
    bytes: "bytes",
    bytearray: "bytes",
    Decimal: "decimal",
    UUID: "uuid",
    datetime: "datetime",
    date: "date",
    time: "time",
    timedelta: "timedelta",
}
_EMPTY_FACTORIES = (list, dict, set, frozenset, tuple, str, bytes, int, float, bool, Decimal)
_COLLECTION_MODULES = ("builtins", "collections", "collections.abc")
_RAW_INPUT_MARKERS = (
    "BeforeValidator",
    "WrapValidator",
    "PlainValidator",
    "Json",
    "SkipValidation",
)
_RAW_INPUT_MODES = ("before", "wrap", "plain")


class ShapeReader:
    """Turns annotations into shapes, and collects the named types that they refer to.

    Describing a default reads source files, which workflow code may not do. Without `defaults`,
    every optional field has the default `Absent`.
    """

    def __init__(self, *, defaults: bool = True) -> None:
        self._defaults = defaults
        self.types: dict[str, s.NamedType] = {}
        self.classes: dict[str, Any] = {}
        """The class behind each entry of `types`."""
        self._names: dict[Any, str] = {}

    def shape(self, annotation: Any) -> s.Shape:
        origin, args = get_origin(annotation), get_args(annotation)
        cls: Any = origin or annotation
        if origin is Annotated and any(map(_reads_raw_input, args[1:])):
            return "any"
        if origin in (Annotated, Required, NotRequired, typing.Final):
            return self.shape(args[0])
        if origin in (typing.Union, types.UnionType):
            # Sorted, because the order of a union's members means nothing.
            given = sorted((arg for arg in args if arg is not msgspec.UnsetType), key=repr)
            members = sorted(map(self.shape, given), key=s.show)
            return members[0] if len(members) == 1 else s.OneOf(tuple(members))
        if origin is typing.Literal:
            return s.Choice(tuple(sorted(map(_as_json, args), key=repr)))
        if isinstance(annotation, TypeVar):
            return self.shape(annotation.__bound__ or Any)
        if hasattr(annotation, "__supertype__"):
            return self.shape(annotation.__supertype__)
        if not _is_class(cls):
            if hasattr(cls, "__value__"):
                return self._named(annotation)
            return "none" if cls is None else "any"
        if cls in _SCALARS:
            return _SCALARS[cls]
        if issubclass(cls, enum.Enum) or is_model(cls) or is_record(cls):
            return self._named(annotation)
        if converter := converter_for(cls):
            return self.shape(converter.stored_as)
        if cls.__module__ not in _COLLECTION_MODULES:
            return "any"  # Such as a URL or an IP network in a pydantic model.
        if issubclass(cls, Mapping):
            key, value = (*args, Any, Any)[:2]
            return s.DictOf(self.shape(key), self.shape(value))
        if cls is tuple and args and args[-1] is not ...:
            return s.TupleOf(tuple(map(self.shape, args)))
        if issubclass(cls, Iterable) and not issubclass(cls, str | bytes):
            return s.ListOf(self.shape(args[0] if args else Any), issubclass(cls, Set))
        return "any"

    def _named(self, annotation: Any) -> s.Named:
        if annotation not in self._names:
            cls = get_origin(annotation) or annotation
            name = cls.__name__
            if args := get_args(annotation):
                name += f"[{', '.join(s.show(self.shape(arg)) for arg in args)}]"
            while name in self.classes:
                name += "'"
            # Name it before reading it, because a type may contain itself.
            self._names[annotation], self.classes[name] = name, cls
            described = self._describe(annotation, cls)
            self.types[name] = replace(described, custom=True) if cls in UPCASTS else described
        return s.Named(self._names[annotation])

    def _describe(self, annotation: Any, cls: Any) -> s.NamedType:
        if not _is_class(cls):
            return s.Alias(self.shape(alias_target(annotation)))
        if issubclass(cls, enum.Enum):
            members = {name: _as_json(member) for name, member in cls.__members__.items()}
            custom = cls._missing_.__module__ != "enum"
            return s.Enumeration(members, issubclass(cls, enum.Flag), custom)
        if is_model(cls):
            return self._model(cls)
        hints = typing.get_type_hints(cls, include_extras=True)
        required = required_fields(cls, hints)
        fields = tuple(
            s.Field(
                key,
                self.shape(substitute(hints.get(name, Any), annotation)),
                None if required[name] else self._default(value, factory, cls),
                attribute="" if key == name else name,
            )
            for name, key, value, factory in _fields_of(cls, required)
        )
        if not issubclass(cls, Struct):
            return s.Record(fields, array=issubclass(cls, tuple))
        config = cls.__struct_config__
        tag = None if config.tag is None else (config.tag_field or "", config.tag)
        unknown: Any = "forbid" if config.forbid_unknown_fields else "ignore"
        return s.Record(fields, config.array_like, tag, unknown)

    def _default(self, value: Any, factory: Any, cls: type) -> s.Default | None:
        return default_of(value, factory, cls) if self._defaults else s.Absent()

    def _model(self, cls: Any) -> s.NamedType:
        if not cls.__pydantic_complete__:
            cls.model_rebuild()
        decorators = cls.__pydantic_decorators__
        custom = bool(decorators.root_validators or cls.__pydantic_custom_init__) or any(
            found.info.mode in _RAW_INPUT_MODES for found in decorators.model_validators.values()
        )
        converted = {
            name
            for found in decorators.field_validators.values()
            if found.info.mode in _RAW_INPUT_MODES
            for name in found.info.fields
        }
        fields = []
        for name, field in cls.__pydantic_fields__.items():
            raw = converted & {name, "*"} or any(map(_reads_raw_input, field.metadata))
            default = None
            if not field.is_required():
                default = self._default(field.default, field.default_factory, cls)
            choices = getattr(field.validation_alias, "choices", [field.validation_alias])
            keys = [getattr(choice, "path", [choice])[0] for choice in choices]
            aliases = tuple(key for key in keys if key not in (None, name))
            shape = "any" if raw else self.shape(field.annotation)
            fields.append(s.Field(name, shape, default, aliases))
        if cls.__pydantic_root_model__:
            return s.Alias(fields[0].shape, pydantic=True, custom=custom)
        extra = cls.model_config.get("extra") or "ignore"
        unknown: Any = "keep" if extra == "allow" else extra
        return s.Record(tuple(fields), unknown_fields=unknown, pydantic=True, custom=custom)


def _reads_raw_input(metadata: object) -> bool:
    return type(metadata).__name__ in _RAW_INPUT_MARKERS


def _fields_of(cls: Any, names: Iterable[str]) -> Iterable[tuple[str, str, Any, Any]]:
    """Return the name, stored key, default and default factory of each field of a record."""
    if issubclass(cls, Struct):
        fields = msgspec.structs.fields(cls)
        return [(f.name, f.encode_name, f.default, f.default_factory) for f in fields]
    if dataclasses.is_dataclass(cls):
        return [(f.name, f.name, f.default, f.default_factory) for f in dataclasses.fields(cls)]
    defaults = getattr(cls, "_field_defaults", {})
    return [(name, name, defaults.get(name, UNSET), None) for name in names]


def default_of(value: Any, factory: Any, owner: Any) -> s.Default | None:
    """Describe a default of the class or function `owner`. Return None if there is none."""
    missing = (NODEFAULT, dataclasses.MISSING, inspect.Parameter.empty)
    if factory is not None and not any(factory is marker for marker in missing):
        code = getattr(factory, "__code__", None)
        if isinstance(factory, type) and (is_model(factory) or is_record(factory)):
            return s.Constant({})  # Every field takes its own default.
        # Any other factory could have side effects, or give another value each time.
        literal = code and not (code.co_names or code.co_freevars or code.co_argcount)
        if not (literal or factory in _EMPTY_FACTORIES):
            return s.Computed(getattr(factory, "__name__", type(factory).__name__))
        value = factory()
    if any(value is marker for marker in missing):
        return None
    if value is UNSET:
        return s.Absent()
    try:
        data = _as_json(value)
    except Exception:  # A user's serializer may raise anything.
        return s.Computed(type(value).__name__)
    module = sys.modules.get(getattr(owner, "__module__", ""))
    if isinstance(value, enum.Enum | bool | date | time | timedelta) or not data:
        return s.Constant(data)
    source = "".join(linecache.getlines(getattr(module, "__file__", None) or ""))
    scalars = list(_scalars(data, keys=True))
    if isinstance(value, bytes):
        scalars.append(value.decode(errors="replace"))
    if any(variables_in(str(scalar), source) for scalar in scalars):
        return s.Setting()
    texts = (text for text in _scalars(data, keys=False) if isinstance(text, str))
    if isinstance(value, Decimal) or all(text in source for text in texts):
        return s.Constant(data)
    return hashed(data)


def hashed(data: Any) -> s.Hashed:
    return s.Hashed(hashlib.sha256(msgspec.json.encode(data, order="sorted")).hexdigest()[:12])


def _scalars(data: Any, *, keys: bool) -> Iterator[Any]:
    if isinstance(data, dict):
        data = [*data.values(), *(data if keys else ())]
    if isinstance(data, list):
        for part in data:
            yield from _scalars(part, keys=keys)
    elif data and data is not True:
        yield data


def _as_json(value: Any) -> Any:
    return msgspec.json.decode(to_json(canonical(value, sort_sets=True)))


def _is_class(annotation: object) -> bool:
    return isinstance(annotation, type)
