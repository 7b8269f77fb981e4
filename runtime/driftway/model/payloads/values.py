"""Looking inside a value: what JSON cannot hold, and how a copy differs from its original."""

import copy
import dataclasses
import functools
import inspect
from collections import deque
from collections.abc import Iterator
from datetime import UTC, datetime, time, timedelta, timezone
from decimal import Decimal
from typing import Any, Final

import msgspec
from msgspec import UNSET, Raw, Struct
from msgspec.structs import force_setattr

from driftway.model.limits import MIB, PAYLOAD_BYTES, PAYLOAD_DEPTH
from driftway.model.payloads.clock_checks import post_init_reads_clock
from driftway.model.payloads.converters import converter_for
from driftway.model.payloads.pydantic_models import (
    clock_checks_of,
    dump_model,
    is_model,
    model_state,
    unset_fields,
)
from driftway.model.payloads.zones import has_unstorable_zone, zone_of

TOO_BIG: Final = (
    f"over the limit of {PAYLOAD_BYTES // MIB} MiB. "
    "Store the data elsewhere and pass a reference to it."
)

NOT_CANONICAL: Final = 1
HAS_OWN_EQUALITY: Final = 2
NEEDS_NOTES: Final = 4
HAS_MODEL: Final = 8

_SETS = (set, frozenset)
_COLLECTIONS = (list, tuple, deque, *_SETS)
_MINUTE = timedelta(minutes=1)
_INFINITY = float("inf")
_UNSTORABLE_ZONE = "a time zone that cannot be stored by name. Convert it to a zoneinfo.ZoneInfo."


class RefusalError(Exception):
    """The rest of a sentence that begins with the name of the payload."""


class UnknownTypeError(Exception):
    """Carries the object that has no JSON form."""


def _write_custom(value: Any) -> Any:
    if is_model(value.__class__):
        return Raw(dump_model(value, lambda part: msgspec.json.decode(to_json(part))))
    if converter := converter_for(type(value)):
        return canonical(converter.encode(value))
    raise UnknownTypeError(value)


def _write_anything(value: Any) -> Any:
    """A set in a model may hold what only pydantic can write, such as a URL."""
    known = is_model(value.__class__) or converter_for(type(value))
    return _write_custom(value) if known else str(value)


to_json = msgspec.json.Encoder(enc_hook=_write_custom).encode
_any_to_json = msgspec.json.Encoder(enc_hook=_write_anything).encode


def sort_key(member: Any) -> bytes:
    return _any_to_json(member if type(member) is str else canonical(member, sort_sets=True))


@functools.lru_cache(maxsize=4096)
def _layout(cls: Any) -> tuple[tuple[str, ...], int, bool] | None:
    """A record's fields, the flags that its class implies, and whether `vars()` holds them."""
    bases = cls.__mro__
    if issubclass(cls, Struct):
        return cls.__struct_fields__, HAS_OWN_EQUALITY * inspect.isfunction(cls.__eq__), False
    if dataclasses.is_dataclass(cls):
        fields = dataclasses.fields(cls)
        code = getattr(vars(cls).get("__eq__"), "__code__", None)
        generated = code is not None and code.co_qualname.startswith("__create_fn__")
        thorough = generated and all(f.compare for f in fields)
        return (
            tuple(f.name for f in fields),
            (0 if thorough else HAS_OWN_EQUALITY)
            | (NEEDS_NOTES if post_init_reads_clock(bases[0]) else 0),
            any("__dict__" in vars(base) for base in bases),
        )
    if hasattr(cls, "__attrs_attrs__"):
        return tuple(f.name for f in cls.__attrs_attrs__), HAS_OWN_EQUALITY, False
    return None


def fields_of(value: Any) -> dict[str, Any] | None:
    if layout := _layout(value.__class__):
        return {name: getattr(value, name, UNSET) for name in layout[0]}
    return model_state(value) if is_model(value.__class__) else None


def members_of(value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, dict):
        for key, member in value.items():
            yield f"[{key!r:.40}]", key
            yield f"[{key!r:.40}]", member
    elif isinstance(value, _COLLECTIONS):
        yield from ((f"[{index}]", member) for index, member in enumerate(value))
    elif fields := fields_of(value):
        yield from ((f".{name}", member) for name, member in fields.items())


def outermost_models(value: Any) -> Iterator[Any]:
    if is_model(value.__class__):
        yield value
    else:
        for _, member in members_of(value):
            yield from outermost_models(member)


def is_json_value(part: Any) -> bool:
    """Whether the encoder would take this as a value, so that it can only have refused a key."""
    return (
        part is None
        or isinstance(part, (bool, list, tuple, *_SETS))
        or bool(_layout(part.__class__))
    )


def place_of(part: object, root: object) -> str:
    """Where a part that `survey` has reached is. Breadth first too, so it ends as soon."""
    waiting = deque([("$", root)])
    while waiting:
        path, value = waiting.popleft()
        if value is part:
            return path
        waiting.extend((path + step, member) for step, member in members_of(value))
    return "$"


def survey(root: object, *, untyped: bool = False) -> int:
    """Refuse what must not reach the encoder, and return the flags above for the rest.

    msgspec writes NaN as null, and cannot be stopped at a size: a list that holds one object many
    times over can be small in memory and gigabytes as JSON. This runs for every payload, so it
    goes level by level, with no call for the common types.
    """
    level: list[Any] = [root]
    kind: Any
    room, flags = PAYLOAD_BYTES, 0
    for _ in range(PAYLOAD_DEPTH + 1):
        below: list[Any] = []
        for value in level:
            kind = type(value)
            if kind is str:
                room -= len(value)
                continue
            if kind is int or value is None or kind is bool:
                continue
            if kind is float:
                if -_INFINITY < value < _INFINITY:
                    continue
                raise RefusalError(
                    f"has {value} at {place_of(value, root)}, which JSON cannot hold. "
                    "Use None, a string or a Decimal."
                )
            if kind is list:
                below += value
            elif isinstance(value, dict):
                below += value
                below += value.values()
                if untyped and len(set(map(type, value))) > 1:
                    _check_keys(value, root)
            elif layout := _layout(kind):
                names, implied, in_vars = layout
                flags |= implied
                for name in names:
                    below.append(getattr(value, name, None))
                    if in_vars and name not in value.__dict__:
                        flags |= NOT_CANONICAL
                if in_vars and len(value.__dict__) > len(names):
                    flags |= HAS_OWN_EQUALITY
            elif isinstance(value, _COLLECTIONS):
                below += value
                if isinstance(value, set | frozenset):
                    flags |= NOT_CANONICAL
            elif isinstance(value, datetime | time):
                if value.fold or (value.tzinfo is not UTC and value.tzinfo is not None):
                    flags |= _survey_zone(value, root, untyped)
            elif isinstance(value, bytes | bytearray | memoryview):
                room -= len(value)
                if value is not root:
                    flags |= NEEDS_NOTES
            elif kind is Raw:
                below.append(msgspec.json.decode(value))
            elif is_model(kind):
                below += model_state(value).values()
                flags |= HAS_OWN_EQUALITY | HAS_MODEL
                if clock_checks_of(kind) or unset_fields(value):
                    flags |= NEEDS_NOTES
            elif converter := converter_for(kind):
                below.append(converter.encode(value))
                flags |= HAS_OWN_EQUALITY
            if len(below) > room:
                break
        room -= len(below)
        if room < 0:
            raise RefusalError(f"is {TOO_BIG}")
        if not below:
            return flags
        level = below
    raise RefusalError(
        f"is nested more than {PAYLOAD_DEPTH} levels deep, or contains itself. Flatten it."
    )


def _survey_zone(value: datetime | time, root: object, untyped: bool) -> int:
    if (offset := value.utcoffset()) and offset % _MINUTE:
        raise RefusalError(
            f"has a UTC offset at {place_of(value, root)} that is not whole minutes. "
            "Convert it to UTC."
        )
    if has_unstorable_zone(value):
        if untyped:  # Otherwise it is read back, and a validator may give it its zone again.
            raise RefusalError(f"at {place_of(value, root)} has {_UNSTORABLE_ZONE}")
        return HAS_OWN_EQUALITY
    if zone_of(value):
        return NEEDS_NOTES | HAS_OWN_EQUALITY
    # In the hour that clocks repeat, `==` is false between a changing zone and a fixed offset.
    return 0 if type(value.tzinfo) is timezone else HAS_OWN_EQUALITY


def _check_keys(value: dict[Any, Any], root: object) -> None:
    if len(msgspec.to_builtins(dict.fromkeys(value), str_keys=True)) < len(value):
        raise RefusalError(
            f"has two keys at {place_of(value, root)} that are the same in JSON, "
            "as 1 and '1' are. Use keys of one type."
        )


def canonical(value: Any, *, sort_sets: bool = False) -> Any:
    """Return a copy of the value in the form that is encoded.

    A set becomes a list in its iteration order, so that the receiver sees the sender's order.
    Dataclasses get all their fields: when msgspec reads one it leaves a default on the class, and
    it then omits that field when it writes.
    """
    if isinstance(value, dict):
        return {name: canonical(member, sort_sets=sort_sets) for name, member in value.items()}
    if isinstance(value, _COLLECTIONS) and not isinstance(value, deque):
        members = [canonical(member, sort_sets=sort_sets) for member in value]
        if sort_sets and isinstance(value, _SETS):
            members.sort(key=_any_to_json)
        return members
    if layout := _layout(value.__class__):
        value = copy.copy(value)
        assign: Any = force_setattr if isinstance(value, Struct) else object.__setattr__
        for name in layout[0]:
            if hasattr(value, name):
                assign(value, name, canonical(getattr(value, name), sort_sets=sort_sets))
    return value


def difference(value: Any, back: Any) -> tuple[str, str] | None:
    """The path, less its `$`, at which `back` differs, and a sentence on how. It quotes no value,
    as any may be a secret."""
    kind = type(value)
    if kind is type(back) and kind in (str, int, float, bool) and value == back:
        return None
    pairs: Iterator[tuple[Any, Any, Any]]
    if isinstance(value, dict) and isinstance(back, dict):
        if value.keys() != back.keys():
            return "", _key_change(value, back)
        for key, twin in zip(value, back, strict=True):
            if isinstance(key, datetime | time) and key == twin and not _same(key, twin):
                return f"[{key}]", _changed(key)
        step, pairs = "[{!r:.40}]", ((key, member, back[key]) for key, member in value.items())
    elif any(isinstance(value, row) and isinstance(back, row) for row in (list, tuple, deque)):
        if len(value) != len(back) or (kind is deque and value.maxlen != back.maxlen):
            return "", _changed(value)
        step, pairs = "[{}]", zip(range(len(value)), value, back, strict=True)
    elif kind is type(back) and (ours := fields_of(value)) is not None:
        theirs = fields_of(back) or {}
        if found := _hidden_change(value, back):
            return found
        step = ".{}"
        pairs = ((name, ours.get(name, UNSET), theirs.get(name, UNSET)) for name in ours | theirs)
    elif isinstance(value, set | frozenset) and value == back:
        twins = {member: member for member in back}
        step, pairs = "[...]", ((None, member, twins[member]) for member in value)
    elif kind is type(back) and (converter := converter_for(kind)):
        # `==` may compare identities, or give an array. Where it gives a verdict, that counts.
        if _is_unequal(value, back):
            return "", _changed(value)
        step, pairs = "", iter([(None, converter.encode(value), converter.encode(back))])
    elif _same(value, back):
        return None
    elif kind is type(back) or (isinstance(value, _SETS) and isinstance(back, _SETS)):
        return "", _changed(value)
    else:
        was, now = _type_name(value), _type_name(back)
        return "", f"is {was}, and would come back as {now}. Annotate it as {was}, or pass {now}."
    for name, member, other in pairs:
        if found := difference(member, other):
            return step.format(name) + found[0], found[1]
    return None


def _type_name(value: object) -> str:
    if isinstance(value, _SETS):
        return "set" if isinstance(value, set) else "frozenset"
    return type(value).__name__


def _is_unequal(value: Any, back: Any) -> bool:
    if value.__class__.__eq__ is object.__eq__:
        return False
    if hasattr(value, "dtype"):  # An array's `==` overlooks the type of its elements.
        return bool(value.dtype != back.dtype or value.shape != back.shape)
    return (value == back) is False


def _hidden_change(value: Any, back: Any) -> tuple[str, str] | None:
    """What a record has besides the values of its fields."""
    if is_model(value.__class__):
        return ("", _changed(value)) if set(unset_fields(value)) - set(unset_fields(back)) else None
    held, kept = getattr(value, "__dict__", {}), getattr(back, "__dict__", {})
    for name in held.keys() - (fields_of(value) or {}).keys():
        cached = isinstance(getattr(type(value), name, None), functools.cached_property)
        if cached or name.startswith("__"):
            continue
        # What __post_init__ builds, such as a lock, need not be equal to count as rebuilt.
        is_data = held[name] is None or isinstance(held[name], (str, int, float, dict, list, set))
        if name not in kept or (is_data and difference(held[name], kept[name])):
            return f".{name}", "is not a field, and would be lost. Make it a field."
    return None


def _same(value: Any, back: Any) -> bool:
    if isinstance(value, datetime | time) and isinstance(back, datetime | time):
        # `==` overlooks the zone, and in the hour that clocks repeat it is false between zones.
        if has_unstorable_zone(value) and type(value.tzinfo) is not type(back.tzinfo):
            return False
        return value.isoformat() == back.isoformat() and zone_of(value) == zone_of(back)
    if isinstance(value, Decimal) and isinstance(back, Decimal):
        return not value.compare_total(back)
    if converter_for(type(value)) or converter_for(type(back)):
        return False
    return fields_of(value) is None and bool(value == back)


def _changed(value: object) -> str:
    name = type(value).__name__
    if name.startswith("Secret"):
        return f"is a {name}, and history is not secret. Pass the secret's name instead."
    if isinstance(value, datetime | time) and has_unstorable_zone(value):
        return f"has {_UNSTORABLE_ZONE}"
    if converter_for(type(value)):
        return "would come back changed. Make its converter keep all of the value."
    if isinstance(value, set | frozenset):
        return "has members that would come back changed. Annotate their type, as in set[UUID]."
    return (
        "would come back changed. Annotate its exact type, and see that no validator, "
        "__post_init__ or excluded field alters it."
    )


def _key_change(value: dict[Any, Any], back: dict[Any, Any]) -> str:
    for key in value:
        if key not in back:
            if type(key) is str:
                return f"would lose the key {key!r:.40}. Add the key to its type, or remove it."
            name = type(key).__name__
            return f"has {name} keys that would come back changed. Annotate it dict[{name}, ...]."
    return _changed(value)
