"""Building the decoder for a type annotation.

It is msgspec's decoder, with a stand-in class for each type that msgspec cannot read. Those are
pydantic models, unions whose members look alike in JSON (two dataclasses, or `UUID | str`), enums
with mixed values or in a `Literal`, and any class that has one of these in a field.
"""

import contextlib
import copy
import dataclasses
import enum
import functools
import sys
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
from driftway.model.payloads.pydantic_models import is_model, load_model, subclass_pickers
from driftway.model.payloads.typed_references import TypedReference
from driftway.model.payloads.values import RefusalError, canonical, difference, to_json

Decode = Callable[[bytes | Raw], Any]
Read = Callable[[Any, "_DecodePass"], Any]


class _StandIn(type):
    """The metaclass of stand-ins. msgspec does not know them, so it passes their JSON to `read`."""

    read: Read

    def __instancecheck__(cls, instance: object) -> bool:
        return True


class _StandIns(dict[Any, _StandIn]):
    """The stand-ins of one annotation, and what was learned about it while building them."""

    def __init__(self, validated: bool) -> None:
        self.validated = validated
        self.contents = Contents.NOTHING


class _DecodePass:
    """One pass over parsed JSON, which caches the result of reading each part as each type.

    Every member of a union is tried, so without the cache the time would double with each level of
    nested unions.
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
        return cls.read(parsed, _DecodePass())
    if is_model(cls):
        return load_model(cls, to_json(parsed), _read_custom)
    if converter := converter_for(get_origin(cls) or cls):
        stored = _cached_decoder(converter.stored_as)(to_json(parsed))
        try:
            return converter.decode(stored)
        except Exception as error:  # In a union, this only rules out one member.
            raise ValueError(f"The converter of {_name(cls)} raised {error!r}") from None
    return parsed  # The annotation is `object`.


@functools.cache
def _cached_decoder(annotation: Any) -> Decode:
    return decoder_for(annotation)[0]


def decoder_for(annotation: Any, *, validated: bool = False) -> tuple[Decode, Contents]:
    """Return the annotation's decoder, and what its values may contain.

    With `validated`, the decoder is for payloads that have already passed their `__post_init__`
    clock checks. Raises `TypeError` for a type that cannot be read, and `NameError` for an
    undefined type.
    """
    stand_ins = _StandIns(validated)
    readable = _with_stand_ins(annotation, stand_ins)
    if isinstance(annotation, type) and is_model(annotation):
        return lambda data: load_model(annotation, bytes(data), _read_custom), stand_ins.contents
    return msgspec.json.Decoder(readable, dec_hook=_read_custom).decode, stand_ins.contents


def _with_stand_ins(annotation: Any, stand_ins: _StandIns) -> Any:
    """Return the annotation with each part that msgspec cannot read replaced by a stand-in."""
    try:
        msgspec.json.Decoder(annotation)
        stand_ins.contents |= examine(annotation, _StandIn, validated=stand_ins.validated)
    except (TypeError, RecursionError):  # A recursive `type` alias raises RecursionError.
        origin, args = get_origin(annotation), get_args(annotation)
        cls = origin or annotation
        if subclass_pickers(annotation):
            return _subclass_stand_in(annotation, stand_ins)
        if origin in (Annotated, Required, NotRequired, typing.Final):
            inner = _with_stand_ins(args[0], stand_ins)
            return Annotated[inner, *args[1:]] if origin is Annotated else inner
        if hasattr(annotation, "__supertype__"):
            return _with_stand_ins(annotation.__supertype__, stand_ins)
        if cls is Iterable:
            return _with_stand_ins(types.GenericAlias(list, args or Any), stand_ins)
        if annotation in stand_ins:
            return stand_ins[annotation]
        if origin in (typing.Union, types.UnionType):
            build = _union_reader
        elif origin is typing.Literal or isinstance(cls, enum.EnumType):
            build = _choice_reader
        elif hasattr(cls, "__value__"):
            build = _alias_reader
        elif isinstance(cls, type) and is_record(cls):
            build = _record_reader
        elif isinstance(origin, type) and origin.__module__ in ("builtins", "collections.abc"):
            examine(origin, _StandIn)
            collection = types.GenericAlias(
                origin,
                tuple(arg if arg is ... else _with_stand_ins(arg, stand_ins) for arg in args),
            )
            stand_ins.contents |= examine(collection, _StandIn)
            return collection
        else:
            raise
        # Register it before building it, because a type may contain itself.
        stand_in = stand_ins[annotation] = _StandIn(_name(annotation), (), {})
        stand_in.read = build(annotation, stand_ins)
        return stand_in
    return annotation


def _subclass_stand_in(annotation: Any, stand_ins: _StandIns) -> _StandIn:
    base, pickers = _with_stand_ins(_bare(annotation), stand_ins), subclass_pickers(annotation)

    def read(parsed: Any, decoding: _DecodePass) -> Any:
        value = decoding.convert(parsed, base)
        for pick in pickers:
            # Only the class is taken from it: a stored value is neither refused nor changed.
            with contextlib.suppress(Exception):
                picked = pick(copy.copy(value))
                if type(picked) is not type(value) and not difference(value, picked):
                    value = picked
        return value

    stand_in = _StandIn(_name(annotation), (), {})
    stand_in.read = read
    return stand_in


def _bare(annotation: Any) -> Any:
    return get_args(annotation)[0] if get_origin(annotation) is Annotated else annotation


def _name(annotation: Any) -> str:
    return getattr(_bare(annotation), "__name__", None) or "union"


def substitute(hint: Any, generic: Any) -> Any:
    """Return the hint with its type variables replaced by the type arguments of `generic`."""
    variables = getattr(get_origin(generic), "__parameters__", ())
    given = dict(zip(variables, get_args(generic), strict=False))
    if isinstance(hint, TypeVar):
        return given.get(hint, hint)
    if given and get_origin(hint) and (free := getattr(hint, "__parameters__", ())):
        return hint[tuple(given.get(variable, variable) for variable in free)]
    return hint


def _choice_reader(annotation: Any, stand_ins: _StandIns) -> Read:
    choices = {to_json(choice): choice for choice in get_args(annotation) or annotation}

    def read(parsed: Any, decoding: _DecodePass) -> Any:
        try:
            return choices[to_json(parsed)]
        except KeyError:
            raise ValueError(f"Expected one of {b', '.join(choices).decode()}") from None

    return read


def alias_target(annotation: Any) -> Any:
    """Return the type that a named alias stands for. A recursive one may name itself in quotes."""
    alias = get_origin(annotation) or annotation
    module = vars(sys.modules[alias.__module__]) if alias.__module__ in sys.modules else {}
    holder = types.SimpleNamespace(__annotations__={"value": alias.__value__})
    hints = typing.get_type_hints(holder, module, {alias.__name__: alias}, include_extras=True)
    return substitute(hints["value"], annotation)


def _alias_reader(annotation: Any, stand_ins: _StandIns) -> Read:
    target = _with_stand_ins(alias_target(annotation), stand_ins)
    return lambda parsed, decoding: decoding.convert(parsed, target)


def is_record(cls: type) -> bool:
    return (
        dataclasses.is_dataclass(cls)
        or issubclass(cls, Struct)
        or hasattr(cls, "__required_keys__")
        or (issubclass(cls, tuple) and hasattr(cls, "_fields"))
    )


def required_fields(cls: Any, hints: dict[str, Any]) -> dict[str, bool]:
    """Return a record's fields in order, and whether each is required."""
    if issubclass(cls, Struct):
        return {field.name: field.required for field in msgspec.structs.fields(cls)}
    if issubclass(cls, dict):
        # __required_keys__ cannot see into annotations that are strings.
        keys = vars(cls)["__required_keys__"]
        return {
            name: get_origin(hint) is Required
            or (name in keys and get_origin(hint) is not NotRequired)
            for name, hint in hints.items()
        }
    if issubclass(cls, tuple):
        row: Any = cls
        return {name: name not in row._field_defaults for name in row._fields}
    return {
        field.name: field.default is field.default_factory is dataclasses.MISSING
        for field in dataclasses.fields(cls)
    }


def _record_reader(annotation: Any, stand_ins: _StandIns) -> Read:
    """Return a reader that decodes into a struct with the same JSON, then builds the real class."""
    cls: Any = get_origin(annotation) or annotation
    hints = typing.get_type_hints(cls, include_extras=True)
    options: dict[str, Any] = {}
    not_in_init: list[str] = []
    if issubclass(cls, Struct):
        for option in ("tag", "tag_field", "array_like", "forbid_unknown_fields"):
            options[option] = getattr(cls.__struct_config__, option)
        options["rename"] = {field.name: field.encode_name for field in msgspec.structs.fields(cls)}
    elif issubclass(cls, tuple):
        options["array_like"] = True
    elif not issubclass(cls, dict):
        # One with a default is left out. A value that this would change is refused when written.
        if any(isinstance(hints[n], dataclasses.InitVar) and not hasattr(cls, n) for n in hints):
            raise TypeError(
                f"{cls.__name__} has an InitVar with no default, which is not kept. Make it a field"
            )
        not_in_init = [field.name for field in dataclasses.fields(cls) if not field.init]
    struct_fields = [
        (
            name,
            _with_stand_ins(substitute(hints.get(name, Any), annotation), stand_ins),
            NODEFAULT if needed else UNSET,
        )
        for name, needed in required_fields(cls, hints).items()
    ]
    struct = msgspec.defstruct(cls.__name__, struct_fields, kw_only=True, **options)
    if post_init_reads_clock(cls):
        stand_ins.contents |= Contents.CLOCK_CHECKS
    trusted = stand_ins.validated and post_init_reads_clock(cls)

    def read(parsed: Any, decoding: _DecodePass) -> Any:
        held = msgspec.structs.asdict(decoding.convert(parsed, struct))
        found = {name: value for name, value in held.items() if value is not UNSET}
        if issubclass(cls, dict):
            return {name: found[name] for name in parsed if name in found}
        given = {name: value for name, value in found.items() if name not in not_in_init}
        if trusted:
            record = cls.__new__(cls)
            # `__post_init__` may build things, but cannot refuse or alter what it once accepted.
            with contextlib.suppress(Exception):
                record.__init__(**given)
        else:
            record = cls(**given)
        for name in found if trusted else found.keys() & not_in_init:
            object.__setattr__(record, name, found[name])
        return record.typed_as(annotation) if isinstance(record, TypedReference) else record

    return read


class _Member(Struct, frozen=True):
    """One member of a union."""

    name: str
    readable: Any
    tags: dict[str, tuple[str, ...]]
    """The allowed values of each field that is a `Literal` of strings."""

    def may_fit(self, stored: dict[str, Any]) -> bool:
        return all(key not in stored or stored[key] in tag for key, tag in self.tags.items())


def _tags_of(member: Any) -> dict[str, tuple[str, ...]]:
    cls = get_origin(_bare(member)) or _bare(member)
    if not (isinstance(cls, type) and dataclasses.is_dataclass(cls)):
        return {}
    hints = typing.get_type_hints(cls)
    return {
        field.name: get_args(hint)
        for field in dataclasses.fields(cls)
        if get_origin(hint := hints[field.name]) is typing.Literal
        and all(type(choice) is str for choice in get_args(hint))
    }


def _union_reader(annotation: Any, stand_ins: _StandIns) -> Read:
    members = [
        _Member(_name(member), _with_stand_ins(member, stand_ins), _tags_of(member))
        for member in get_args(annotation)
        if member is not msgspec.UnsetType
    ]
    return functools.partial(_read_union, members)


def _read_union(members: list[_Member], stored: Any, decoding: _DecodePass) -> Any:
    """Return the value of the member that fits best.

    The order of the members is ignored, because `typing` does not always preserve it.
    """
    if decoding.unions == UNION_DEPTH:
        raise RefusalError(f"has unions nested more than {UNION_DEPTH} levels deep. Flatten it.")
    fits, problems = [], []
    decoding.unions += 1
    if type(stored) is dict:  # Skip the members that a discriminator rules out.
        members = [member for member in members if member.may_fit(stored)] or members
    for member in members:
        try:
            fits.append((member, decoding.convert(stored, member.readable)))
        except msgspec.ValidationError as error:
            problems.append(f"{member.name} ({error!s:.200})")
    decoding.unions -= 1
    if not fits:
        raise ValueError(f"It is none of {', '.join(problems)}")
    if len(fits) == 1:
        return fits[0][1]
    # `Any` fits everything, so it loses a tie.
    ranked = sorted(
        (((_mismatch(stored, v), member.readable is Any), member.name, v) for member, v in fits),
        key=lambda fit: fit[:2],
    )
    mismatch, name, best = ranked[0]
    for other_mismatch, other_name, other in ranked[1:]:
        if other_mismatch == mismatch and difference(best, other):
            raise ValueError(
                f"{name} and {other_name} look the same in JSON. Tell them apart with a "
                "field such as `kind: Literal[...]`, or with tagged structs"
            )
    return best


def _mismatch(stored: Any, value: Any) -> tuple[int, bool, int, bool]:
    """Rank a union member's value: lower is better.

    In order, it counts the fields lost, whether the value is bare JSON (which fits anything), the
    fields added, and any other difference.
    """
    again = msgspec.json.decode(to_json(canonical(value)))
    bare = type(value) in (str, dict, list, float)
    if isinstance(stored, dict) and isinstance(again, dict):
        lost, added = stored.keys() - again.keys(), again.keys() - stored.keys()
        return len(lost), bare, len(added), stored != again
    return stored != again, bare, 0, False
