"""An annotation's decoder: msgspec's own, with stand-ins for the types that msgspec cannot read.

Those are pydantic models, unions whose members look alike in JSON (two dataclasses, or `UUID |
str`), enums of mixed values or in a `Literal`, and any class with one of these in a field.
"""

import contextlib
import dataclasses
import enum
import functools
import types
import typing
from collections.abc import Callable, Iterable
from typing import Annotated, Any, NotRequired, Required, TypeVar, get_args, get_origin

import msgspec
from msgspec import NODEFAULT, UNSET, Raw, Struct

from driftway.model.limits import UNION_DEPTH
from driftway.model.payloads.annotations import Contents, examine
from driftway.model.payloads.clock_checks import post_init_reads_clock
from driftway.model.payloads.converters import converter_for
from driftway.model.payloads.pydantic_models import is_model, load_model
from driftway.model.payloads.values import RefusalError, canonical, difference, to_json

Decode = Callable[[bytes | Raw], Any]
Read = Callable[[Any, "_Reading"], Any]


class _StandIn(type):
    """A class that msgspec does not know, so that it hands the parsed JSON to `read`."""

    read: Read

    def __instancecheck__(cls, instance: object) -> bool:
        return True


class _Seen(dict[Any, _StandIn]):
    """The stand-ins of one annotation, and what was learnt while making them."""

    def __init__(self, validated: bool) -> None:
        self.validated = validated
        self.contents = Contents.NOTHING


class _Reading:
    """One pass over parsed JSON, which reads each part as each type once.

    Every member of a union is tried, so a tree of unions would otherwise take time that doubles
    with each level.
    """

    def __init__(self) -> None:
        self.unions = 0
        self._outcomes: dict[tuple[_StandIn, int], Any] = {}

    def convert(self, parsed: Any, annotation: Any) -> Any:
        return msgspec.convert(parsed, annotation, str_keys=True, dec_hook=self.custom)

    def custom(self, cls: Any, parsed: Any) -> Any:
        if not isinstance(cls, _StandIn):
            return _read_custom(cls, parsed)
        if not isinstance(parsed, dict | list):
            return cls.read(parsed, self)
        key = cls, id(parsed)
        if key not in self._outcomes:
            try:
                self._outcomes[key] = cls.read(parsed, self)
            except ValueError as error:
                self._outcomes[key] = error
        if isinstance(outcome := self._outcomes[key], ValueError):
            raise outcome
        return outcome


def _read_custom(cls: Any, parsed: Any) -> Any:
    if isinstance(cls, _StandIn):
        return cls.read(parsed, _Reading())
    if is_model(cls):
        return load_model(cls, to_json(parsed), _read_custom)
    if converter := converter_for(get_origin(cls) or cls):
        stored = _stored_form(converter.stored_as)(to_json(parsed))
        try:
            return converter.decode(stored)
        except Exception as error:  # In a union, this only rules out one member.
            raise ValueError(f"The converter of {_name(cls)} raised {error!r}") from None
    return parsed  # The annotation is `object`.


@functools.cache
def _stored_form(annotation: Any) -> Decode:
    return decoder_for(annotation)[0]


def decoder_for(annotation: Any, *, validated: bool = False) -> tuple[Decode, Contents]:
    """The decoder, and whether its values may hold sets.

    If `validated`, it is for payloads that the `__post_init__` methods have accepted before.
    Raises `TypeError` for a type that cannot be read, and `NameError` for an undefined one.
    """
    seen = _Seen(validated)
    readable = _readable(annotation, seen)
    if isinstance(annotation, type) and is_model(annotation):
        return lambda data: load_model(annotation, bytes(data), _read_custom), seen.contents
    return msgspec.json.Decoder(readable, dec_hook=_read_custom).decode, seen.contents


def _readable(annotation: Any, seen: _Seen) -> Any:
    try:
        msgspec.json.Decoder(annotation)
        seen.contents |= examine(annotation, _StandIn, validated=seen.validated)
    except (TypeError, RecursionError):  # The second for a `type` alias that contains itself.
        origin, args = get_origin(annotation), get_args(annotation)
        cls = origin or annotation
        if origin in (Annotated, Required, NotRequired, typing.Final):
            inner = _readable(args[0], seen)
            return Annotated[inner, *args[1:]] if origin is Annotated else inner
        if hasattr(annotation, "__supertype__"):
            return _readable(annotation.__supertype__, seen)
        if cls is Iterable:
            return _readable(types.GenericAlias(list, args or Any), seen)
        if annotation in seen:
            return seen[annotation]
        if origin in (typing.Union, types.UnionType):
            build = _union
        elif origin is typing.Literal or isinstance(cls, enum.EnumType):
            build = _choice
        elif hasattr(cls, "__value__"):
            build = _alias
        elif isinstance(cls, type) and _is_record(cls):
            build = _record
        elif isinstance(origin, type) and origin.__module__ in ("builtins", "collections.abc"):
            examine(origin, _StandIn)
            collection = types.GenericAlias(
                origin, tuple(arg if arg is ... else _readable(arg, seen) for arg in args)
            )
            seen.contents |= examine(collection, _StandIn)
            return collection
        else:
            raise
        # Known before it is built, as a type may contain itself.
        stand_in = seen[annotation] = _StandIn(_name(annotation), (), {})
        stand_in.read = build(annotation, seen)
        return stand_in
    return annotation


def _name(annotation: Any) -> str:
    return getattr(annotation, "__name__", None) or "union"


def _applied(hint: Any, generic: Any) -> Any:
    """The hint, with the type arguments of `generic` for its type variables."""
    variables = getattr(get_origin(generic), "__parameters__", ())
    given = dict(zip(variables, get_args(generic), strict=False))
    if isinstance(hint, TypeVar):
        return given.get(hint, hint)
    if given and get_origin(hint) and (free := getattr(hint, "__parameters__", ())):
        return hint[tuple(given.get(variable, variable) for variable in free)]
    return hint


def _choice(annotation: Any, seen: _Seen) -> Read:
    choices = {to_json(choice): choice for choice in get_args(annotation) or annotation}

    def read(parsed: Any, reading: _Reading) -> Any:
        try:
            return choices[to_json(parsed)]
        except KeyError:
            raise ValueError(f"Expected one of {b', '.join(choices).decode()}") from None

    return read


def _alias(annotation: Any, seen: _Seen) -> Read:
    meant = _readable(_applied(annotation.__value__, annotation), seen)
    return lambda parsed, reading: reading.convert(parsed, meant)


def _is_record(cls: type) -> bool:
    return (
        dataclasses.is_dataclass(cls)
        or issubclass(cls, Struct)
        or hasattr(cls, "__required_keys__")
        or (issubclass(cls, tuple) and hasattr(cls, "_fields"))
    )


def _record(annotation: Any, seen: _Seen) -> Read:
    """Reads into a struct with the same JSON, and builds the real class from that."""
    cls: Any = get_origin(annotation) or annotation
    hints = typing.get_type_hints(cls, include_extras=True)
    options: dict[str, Any] = {}
    late: list[str] = []
    if issubclass(cls, Struct):
        fields = msgspec.structs.fields(cls)
        required = {field.name: field.required for field in fields}
        for option in ("tag", "tag_field", "array_like", "forbid_unknown_fields"):
            options[option] = getattr(cls.__struct_config__, option)
        options["rename"] = {field.name: field.encode_name for field in fields}
    elif issubclass(cls, dict):
        # __required_keys__ cannot see into annotations that are strings.
        keys = vars(cls)["__required_keys__"]
        required = {
            name: get_origin(hint) is Required
            or (name in keys and get_origin(hint) is not NotRequired)
            for name, hint in hints.items()
        }
    elif issubclass(cls, tuple):
        row: Any = cls
        required = {name: name not in row._field_defaults for name in row._fields}
        options["array_like"] = True
    else:
        if any(isinstance(hint, dataclasses.InitVar) for hint in hints.values()):
            raise TypeError(f"{cls.__name__} has an InitVar, which is not kept. Make it a field")
        required = {
            field.name: field.default is field.default_factory is dataclasses.MISSING
            for field in dataclasses.fields(cls)
        }
        late = [field.name for field in dataclasses.fields(cls) if not field.init]
    shadow = [
        (
            name,
            _readable(_applied(hints.get(name, Any), annotation), seen),
            NODEFAULT if needed else UNSET,
        )
        for name, needed in required.items()
    ]
    struct = msgspec.defstruct(cls.__name__, shadow, kw_only=True, **options)
    if post_init_reads_clock(cls):
        seen.contents |= Contents.CLOCK_CHECKS
    trusted = seen.validated and post_init_reads_clock(cls)

    def read(parsed: Any, reading: _Reading) -> Any:
        held = msgspec.structs.asdict(reading.convert(parsed, struct))
        found = {name: value for name, value in held.items() if value is not UNSET}
        if issubclass(cls, dict):
            return {name: found[name] for name in parsed if name in found}
        given = {name: value for name, value in found.items() if name not in late}
        if trusted:
            record = cls.__new__(cls)
            # `__post_init__` may build things, but cannot refuse or alter what it once accepted.
            with contextlib.suppress(Exception):
                record.__init__(**given)
        else:
            record = cls(**given)
        for name in found if trusted else found.keys() & late:
            object.__setattr__(record, name, found[name])
        return record

    return read


def _union(annotation: Any, seen: _Seen) -> Read:
    members = [
        (_name(member), _readable(member, seen))
        for member in get_args(annotation)
        if member is not msgspec.UnsetType
    ]
    return functools.partial(_read_union, members)


def _read_union(members: list[tuple[str, Any]], stored: Any, reading: _Reading) -> Any:
    """The member that fits best. Their order never counts: `typing` does not always keep it."""
    if reading.unions == UNION_DEPTH:
        raise RefusalError(f"has unions nested more than {UNION_DEPTH} levels deep. Flatten it.")
    fits, problems = [], []
    reading.unions += 1
    for name, member in members:
        try:
            fits.append((name, reading.convert(stored, member)))
        except msgspec.ValidationError as error:
            problems.append(f"{name} ({error!s:.200})")
    reading.unions -= 1
    if not fits:
        raise ValueError(f"It is none of {', '.join(problems)}")
    if len(fits) == 1:
        return fits[0][1]
    ranked = sorted(((_misfit(stored, v), name, v) for name, v in fits), key=lambda fit: fit[:2])
    misfit, name, best = ranked[0]
    for other_misfit, other_name, other in ranked[1:]:
        if other_misfit == misfit and difference(best, other):
            raise ValueError(
                f"{name} and {other_name} look the same in JSON. Tell them apart with a "
                "field such as `kind: Literal[...]`, or with tagged structs"
            )
    return best


def _misfit(stored: Any, value: Any) -> tuple[int, bool, int, bool]:
    """What a reading loses, whether it is bare JSON (which fits anything), and what it adds."""
    again = msgspec.json.decode(to_json(canonical(value)))
    bare = type(value) in (str, dict, list, float)
    if isinstance(stored, dict) and isinstance(again, dict):
        lost, added = stored.keys() - again.keys(), again.keys() - stored.keys()
        return len(lost), bare, len(added), stored != again
    return stored != again, bare, 0, False
