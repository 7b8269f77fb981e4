"""Shapes: type annotations described as plain data, which can be stored and read with no user code.

They are part of each stored contract, so a new field needs a default.
"""

from collections.abc import Mapping
from typing import Any, Literal, TypeAlias

from msgspec import Struct


class _Tagged(Struct, tag=True, tag_field="is", frozen=True, omit_defaults=True):
    pass


Scalar: TypeAlias = Literal[
    "any",
    "none",
    "bool",
    "int",
    "float",
    "str",
    "bytes",
    "decimal",
    "uuid",
    "datetime",
    "date",
    "time",
    "timedelta",
]


class ListOf(_Tagged, frozen=True):
    item: "Shape"
    unique: bool = False
    """True for a set."""


class TupleOf(_Tagged, frozen=True):
    items: "tuple[Shape, ...]"


class DictOf(_Tagged, frozen=True):
    key: "Shape"
    value: "Shape"


class OneOf(_Tagged, frozen=True):
    """A union."""

    members: "tuple[Shape, ...]"


class Choice(_Tagged, frozen=True):
    """A `Literal`, as JSON values."""

    values: tuple[Any, ...]


class Named(_Tagged, frozen=True):
    """Refers to an entry of `Types`, so that a type is described once and may contain itself."""

    name: str


Shape: TypeAlias = Scalar | ListOf | TupleOf | DictOf | OneOf | Choice | Named


class Constant(_Tagged, frozen=True):
    """A default, as JSON."""

    value: Any


class Hashed(_Tagged, frozen=True):
    """A default with text that is not in the source. It may be a secret, so only a hash is kept."""

    digest: str


class Setting(_Tagged, frozen=True):
    """A default that comes from an environment variable. It is neither stored nor compared."""


class Computed(_Tagged, frozen=True):
    """A default that comes from a factory, or that has no JSON form."""

    source: str


class Absent(_Tagged, frozen=True):
    """The default of a key that a `TypedDict` may lack."""


Default: TypeAlias = Constant | Hashed | Setting | Computed | Absent


class Field(Struct, frozen=True, omit_defaults=True):
    name: str
    """The key under which it is stored."""
    shape: Shape
    default: Default | None = None
    """None if the field is required."""
    aliases: tuple[str, ...] = ()
    """Other keys from which a pydantic model reads it."""
    attribute: str = ""
    """Its name in Python, if that is not `name`."""


class Record(_Tagged, frozen=True):
    """A dataclass, struct, pydantic model, `TypedDict` or `NamedTuple`."""

    fields: tuple[Field, ...]
    array: bool = False
    """It is stored as an array, in the order of its fields."""
    tag: tuple[str, str | int] | None = None
    """The key and the value of a struct's tag."""
    unknown_fields: Literal["ignore", "forbid", "keep"] = "ignore"
    pydantic: bool = False
    """pydantic reads it, and so converts values of other types, such as "3" to 3."""
    custom: bool = False
    """User code, such as an upcast, sees the JSON first, so any JSON might fit."""


class Enumeration(_Tagged, frozen=True):
    members: dict[str, Any]
    """Each member's JSON value, by name."""
    flags: bool = False
    custom: bool = False
    """It has an upcast or a `_missing_` method, so any JSON might fit."""


class Alias(_Tagged, frozen=True):
    """A `type` statement, or a pydantic root model."""

    shape: Shape
    pydantic: bool = False
    custom: bool = False


NamedType: TypeAlias = Record | Enumeration | Alias
Types: TypeAlias = Mapping[str, NamedType]


def show(shape: Shape) -> str:
    """Format a shape as an annotation, for messages."""
    match shape:
        case ListOf(item, unique):
            return f"{'set' if unique else 'list'}[{show(item)}]"
        case TupleOf(items):
            return f"tuple[{', '.join(map(show, items))}]"
        case DictOf(key, value):
            return f"dict[{show(key)}, {show(value)}]"
        case OneOf(members):
            return " | ".join(map(show, members))
        case Choice(values):
            return f"Literal[{', '.join(map(repr, values))}]"
        case Named(name):
            return name
        case _:
            return "None" if shape == "none" else shape
