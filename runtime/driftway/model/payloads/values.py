"""Inspecting a value: finding what JSON cannot hold, and how a decoded copy differs from it."""

import copy
import dataclasses
import functools
import inspect
from collections import deque
from collections.abc import Collection, Iterator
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
    is_pydantic_dataclass,
    model_state,
    unset_fields,
)
from driftway.model.payloads.zones import has_unstorable_zone, zone_of

TOO_BIG: Final = (
    f"over the limit of {PAYLOAD_BYTES // MIB} MiB. Split the data, and pass a Blob for each part."
)

_WIDE_LEVEL: Final = 1_000_000

# The flags that `survey` returns.
NOT_CANONICAL: Final = 1
"""The value must go through `canonical` before it is encoded."""
HAS_OWN_EQUALITY: Final = 2
"""`==` could miss a change, so the decoded copy must be compared with `difference`."""
NEEDS_NOTES: Final = 4
HAS_MODEL: Final = 8

SCALARS: Final = frozenset({str, int, float, bool, type(None)})

_SETS = (set, frozenset)
_COLLECTIONS = (list, tuple, deque, *_SETS)
_MINUTE = timedelta(minutes=1)
_INFINITY = float("inf")
_UNSTORABLE_ZONE = "a time zone that cannot be stored by name. Convert it to a zoneinfo.ZoneInfo."


class RefusalError(Exception):
    """A value cannot be stored. The message continues a sentence that starts with its name."""


class UnknownTypeError(Exception):
    """An object has no JSON form. The object is the error's only argument."""


def _write_custom(value: Any) -> Any:
    if is_model(value.__class__):
        return Raw(dump_model(value, lambda part: msgspec.json.decode(to_json(part))))
    if converter := converter_for(type(value)):
        return canonical(converter.encode(value))
    raise UnknownTypeError(value)


def _write_anything(value: Any) -> Any:
    """Encode any object for a sort key. A model may hold types that only pydantic can write."""
    known = is_model(value.__class__) or converter_for(type(value))
    return _write_custom(value) if known else str(value)


to_json = msgspec.json.Encoder(enc_hook=_write_custom).encode
_any_to_json = msgspec.json.Encoder(enc_hook=_write_anything).encode


def sort_key(member: Any) -> bytes:
    """Return JSON for the value that is the same in every process."""
    return _any_to_json(member if type(member) is str else canonical(member, sort_sets=True))


@functools.lru_cache(maxsize=4096)
def _layout(cls: Any) -> tuple[tuple[str, ...], int, bool] | None:
    """Return a record's field names, its class's flags, and whether `vars()` holds the fields."""
    bases = cls.__mro__
    if issubclass(cls, Struct):
        return cls.__struct_fields__, HAS_OWN_EQUALITY * inspect.isfunction(cls.__eq__), False
    if dataclasses.is_dataclass(cls):
        fields = dataclasses.fields(cls)
        code = getattr(vars(cls).get("__eq__"), "__code__", None)
        generated = code is not None and code.co_qualname.startswith("__create_fn__")
        compares_all = generated and all(f.compare for f in fields)
        return (
            tuple(f.name for f in fields),
            (0 if compares_all else HAS_OWN_EQUALITY)
            | (NEEDS_NOTES if post_init_reads_clock(bases[0]) else 0),
            any("__dict__" in vars(base) for base in bases),
        )
    if hasattr(cls, "__attrs_attrs__"):
        return tuple(f.name for f in cls.__attrs_attrs__), HAS_OWN_EQUALITY, False
    return None


def fields_of(value: Any) -> dict[str, Any] | None:
    """Return the fields of a dataclass, struct, attrs class or model, or None for other values."""
    if layout := _layout(value.__class__):
        return {name: getattr(value, name, UNSET) for name in layout[0]}
    return model_state(value) if is_model(value.__class__) else None


def members_of(value: Any) -> Iterator[tuple[str, Any]]:
    """Yield each direct part of a value, with the step that leads to it in a path."""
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
    """Return whether the encoder accepts this as a value, and so must have refused it as a key."""
    return (
        part is None
        or isinstance(part, (bool, list, tuple, *_SETS))
        or bool(_layout(part.__class__))
    )


def path_to(part: object, root: object) -> str:
    """Return the path to a part. Searching breadth first, like `survey`, is safe with cycles."""
    waiting = deque([("$", root)])
    while waiting:
        path, value = waiting.popleft()
        if value is part:
            return path
        waiting.extend((path + step, member) for step, member in members_of(value))
    return "$"


def survey(root: object, *, untyped: bool = False) -> int:
    """Raise `RefusalError` for a value that must not reach the encoder, or return its flags.

    msgspec writes NaN as null, and has no size limit: a list that holds one object many times can
    be small in memory and gigabytes as JSON. This runs for every payload, so it walks level by
    level and makes no function call for the common types.
    """
    level: list[Any] = [root]
    kind: Any
    bytes_left, flags, widest = PAYLOAD_BYTES, 0, _WIDE_LEVEL
    for _ in range(PAYLOAD_DEPTH + 1):
        next_level: list[Any] = []
        for value in level:
            kind = type(value)
            if kind is str:
                bytes_left -= len(value)
                continue
            if kind is int or value is None or kind is bool:
                continue
            if kind is float:
                if -_INFINITY < value < _INFINITY:
                    continue
                raise RefusalError(
                    f"has {value} at {path_to(value, root)}, which JSON cannot hold. "
                    "Use None, a string or a Decimal."
                )
            if kind is list:
                next_level += value
            elif isinstance(value, dict):
                try:
                    bytes_left -= len("".join(value))  # The keys are nearly always strings.
                except TypeError:
                    next_level += value
                next_level += value.values()
                if untyped and len(set(map(type, value))) > 1:
                    _check_keys(value, root)
            elif layout := _layout(kind):
                names, implied, in_vars = layout
                flags |= implied
                for name in names:
                    next_level.append(getattr(value, name, None))
                    if in_vars and name not in value.__dict__:
                        flags |= NOT_CANONICAL
                if in_vars and len(value.__dict__) > len(names):
                    flags |= HAS_OWN_EQUALITY
            elif isinstance(value, _COLLECTIONS):
                next_level += value
                if isinstance(value, set | frozenset):
                    flags |= NOT_CANONICAL
            elif isinstance(value, datetime | time):
                if value.fold or (value.tzinfo is not UTC and value.tzinfo is not None):
                    flags |= _survey_zone(value, root, untyped)
            elif isinstance(value, bytes | bytearray | memoryview):
                bytes_left -= len(value)
                if value is not root:
                    flags |= NEEDS_NOTES
            elif kind is Raw:
                next_level.append(msgspec.json.decode(value))
            elif is_model(kind):
                next_level += model_state(value).values()
                flags |= HAS_OWN_EQUALITY | HAS_MODEL
                if clock_checks_of(kind) or unset_fields(value):
                    flags |= NEEDS_NOTES
            elif converter := converter_for(kind):
                next_level.append(converter.encode(value))
                flags |= HAS_OWN_EQUALITY
            if len(next_level) > widest:
                if len(next_level) > bytes_left:
                    break
                _refuse_unfolding(root)
                widest = bytes_left
        bytes_left -= len(next_level)
        if bytes_left < 0:
            raise RefusalError(f"is {TOO_BIG}")
        if not next_level:
            return flags
        level = next_level
    raise RefusalError(
        f"is nested more than {PAYLOAD_DEPTH} levels deep, or contains itself. Flatten it."
    )


def _refuse_unfolding(root: object) -> None:
    """Count a value's items, visiting an object once on each level however often it occurs there.

    `survey` would take gigabytes to find out that such a value is too large.
    """
    level: dict[int, tuple[Any, int]] = {id(root): (root, 1)}
    items = 0
    for _ in range(PAYLOAD_DEPTH + 1):
        next_level: dict[int, tuple[object, int]] = {}
        for value, times in level.values():
            parts: Collection[object] = ()
            if isinstance(value, dict):
                parts = value.values()
            elif isinstance(value, _COLLECTIONS):
                parts = value
            elif layout := _layout(value.__class__):
                parts = [getattr(value, name, None) for name in layout[0]]
            elif is_model(value.__class__):
                parts = model_state(value).values()
            items += times * len(parts)
            for part in parts:
                if type(part) not in SCALARS:
                    next_level[id(part)] = part, times + next_level.get(id(part), (part, 0))[1]
        if 2 * items > PAYLOAD_BYTES:  # An item takes a comma too.
            raise RefusalError(f"is {TOO_BIG}")
        level = next_level


def _survey_zone(value: datetime | time, root: object, untyped: bool) -> int:
    if (offset := value.utcoffset()) and offset % _MINUTE:
        raise RefusalError(
            f"has a UTC offset at {path_to(value, root)} that is not whole minutes. "
            "Convert it to UTC."
        )
    if has_unstorable_zone(value):
        if untyped:  # Otherwise it is read back, and a validator may give it its zone again.
            raise RefusalError(f"at {path_to(value, root)} has {_UNSTORABLE_ZONE}")
        return HAS_OWN_EQUALITY
    if zone_of(value):
        return NEEDS_NOTES | HAS_OWN_EQUALITY
    # In the hour that clocks repeat, `==` is false between a changing zone and a fixed offset.
    return 0 if type(value.tzinfo) is timezone else HAS_OWN_EQUALITY


def _check_keys(value: dict[Any, Any], root: object) -> None:
    if len(msgspec.to_builtins(dict.fromkeys(value), str_keys=True)) < len(value):
        raise RefusalError(
            f"has two keys at {path_to(value, root)} that are the same in JSON, "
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
    """Return where and how the decoded copy differs from the value, or None if it is equal.

    The result is a path without its leading `$`, and a sentence. It never quotes a value, which may
    be a secret.
    """
    kind = type(value)
    if kind is type(back) and kind in (str, int, float, bool) and value == back:
        return None
    pairs: Iterator[tuple[Any, Any, Any]]
    if isinstance(value, dict) and isinstance(back, dict):
        if value.keys() != back.keys():
            return "", _describe_key_change(value, back)
        for key, decoded_key in zip(value, back, strict=True):
            if (
                isinstance(key, datetime | time)
                and key == decoded_key
                and not _same(key, decoded_key)
            ):
                return f"[{key}]", _describe_change(key)
        step, pairs = "[{!r:.40}]", ((key, member, back[key]) for key, member in value.items())
    elif any(isinstance(value, row) and isinstance(back, row) for row in (list, tuple, deque)):
        if len(value) != len(back) or (kind is deque and value.maxlen != back.maxlen):
            return "", _describe_change(value)
        step, pairs = "[{}]", zip(range(len(value)), value, back, strict=True)
    elif _keeps_class(kind, type(back)) and (original_fields := fields_of(value)) is not None:
        decoded_fields = fields_of(back) or {}
        if found := _hidden_change(value, back):
            return found
        step = ".{}"
        pairs = (
            (name, original_fields.get(name, UNSET), decoded_fields.get(name, UNSET))
            for name in original_fields | decoded_fields
        )
    elif isinstance(value, set | frozenset) and value == back:
        decoded_members = {member: member for member in back}
        step, pairs = "[...]", ((None, member, decoded_members[member]) for member in value)
    elif kind is type(back) and (converter := converter_for(kind)):
        # `==` may compare identities, or give an array. Trust it only if it returns False.
        if _is_unequal(value, back):
            return "", _describe_change(value)
        step, pairs = "", iter([(None, converter.encode(value), converter.encode(back))])
    elif _same(value, back):
        return None
    elif kind is type(back) or (isinstance(value, _SETS) and isinstance(back, _SETS)):
        return "", _describe_change(value)
    else:
        was, now = _type_name(value), _type_name(back)
        return "", f"is {was}, and would come back as {now}. Annotate it as {was}, or pass {now}."
    for name, member, other in pairs:
        if found := difference(member, other):
            return step.format(name) + found[0], found[1]
    return None


def _keeps_class(was: type, now: type) -> bool:
    # A validator may narrow a pydantic dataclass to a subclass, as pydantic itself would.
    return was is now or (issubclass(now, was) and is_pydantic_dataclass(was))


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
    """Compare what a record holds besides its fields: unset fields and extra attributes."""
    if is_model(value.__class__):
        return (
            ("", _describe_change(value))
            if set(unset_fields(value)) - set(unset_fields(back))
            else None
        )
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


def _describe_change(value: object) -> str:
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
        "would come back changed. Annotate its exact type, and see that no upcast, validator, "
        "__post_init__ or excluded field alters it."
    )


def _describe_key_change(value: dict[Any, Any], back: dict[Any, Any]) -> str:
    for key in value:
        if key not in back:
            if type(key) is str:
                return f"would lose the key {key!r:.40}. Add the key to its type, or remove it."
            name = type(key).__name__
            return f"has {name} keys that would come back changed. Annotate it dict[{name}, ...]."
    return _describe_change(value)
