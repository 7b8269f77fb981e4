"""Looking inside a value: what JSON cannot hold, and how a copy differs from its original."""

import copy
import dataclasses
import functools
import inspect
from collections import deque
from collections.abc import Callable, Iterator
from datetime import datetime, time, timedelta
from decimal import Decimal
from typing import Any, Final

import msgspec
from msgspec import UNSET, Raw, Struct
from msgspec.structs import force_setattr

from driftway.model.limits import MIB, PAYLOAD_BYTES, PAYLOAD_DEPTH
from driftway.model.pydantic_models import is_model, model_state

TOO_BIG: Final = (
    f"over the limit of {PAYLOAD_BYTES // MIB} MiB. "
    "Store the data elsewhere and pass a reference to it."
)

NOT_CANONICAL: Final = 1
HAS_OWN_EQUALITY: Final = 2

_COLLECTIONS = (list, tuple, set, frozenset)
_MINUTE = timedelta(minutes=1)
_INFINITY = float("inf")


class RefusalError(Exception):
    """The rest of a sentence that begins with the name of the payload."""


@functools.lru_cache(maxsize=4096)
def _layout(cls: Any) -> tuple[tuple[str, ...], bool, bool] | None:
    """A record's fields, whether `==` is known to compare them all, and if `vars()` holds them."""
    bases = cls.__mro__
    if issubclass(cls, Struct):
        return cls.__struct_fields__, not inspect.isfunction(cls.__eq__), False
    if dataclasses.is_dataclass(cls):
        fields = dataclasses.fields(cls)
        code = getattr(vars(cls).get("__eq__"), "__code__", None)
        generated = code is not None and code.co_qualname.startswith("__create_fn__")
        thorough = generated and all(f.compare for f in fields)
        return (
            tuple(f.name for f in fields),
            thorough,
            any("__dict__" in vars(base) for base in bases),
        )
    if hasattr(cls, "__attrs_attrs__"):
        return tuple(f.name for f in cls.__attrs_attrs__), False, False
    return None


def _fields(value: Any) -> dict[str, Any] | None:
    if layout := _layout(value.__class__):
        return {name: getattr(value, name, UNSET) for name in layout[0]}
    return model_state(value) if is_model(value.__class__) else None


def _members(value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, dict):
        for key, member in value.items():
            yield f"[{key!r:.40}]", key
            yield f"[{key!r:.40}]", member
    elif isinstance(value, _COLLECTIONS):
        yield from ((f"[{index}]", member) for index, member in enumerate(value))
    elif fields := _fields(value):
        yield from ((f".{name}", member) for name, member in fields.items())


def is_json_value(part: Any) -> bool:
    """Whether the encoder would take this as a value, so that it can only have refused a key."""
    return part is None or isinstance(part, (bool, *_COLLECTIONS)) or bool(_layout(part.__class__))


def place_of(part: object, root: object) -> str:
    """Where a part that `survey` has reached is. Breadth first too, so it ends as soon."""
    waiting = deque([("$", root)])
    while waiting:
        path, value = waiting.popleft()
        if value is part:
            return path
        waiting.extend((path + step, member) for step, member in _members(value))
    return "$"


def survey(root: object, *, check_keys: bool = False) -> int:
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
                if check_keys and len(set(map(type, value))) > 1:
                    _check_keys(value, root)
            elif layout := _layout(kind):
                names, thorough, in_vars = layout
                for name in names:
                    below.append(getattr(value, name, None))
                    if in_vars and name not in value.__dict__:
                        flags |= NOT_CANONICAL
                if not thorough:
                    flags |= HAS_OWN_EQUALITY
            elif isinstance(value, _COLLECTIONS):
                below += value
                if isinstance(value, set | frozenset):
                    flags |= NOT_CANONICAL
            elif isinstance(value, datetime | time):
                if (offset := value.utcoffset()) and offset % _MINUTE:
                    raise RefusalError(
                        f"has a UTC offset at {place_of(value, root)} that is not whole minutes. "
                        "Convert it to UTC."
                    )
            elif isinstance(value, bytes | bytearray | memoryview):
                room -= len(value)
            elif kind is Raw:
                below.append(msgspec.json.decode(value))
            elif is_model(kind):
                below += model_state(value).values()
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


def _check_keys(value: dict[Any, Any], root: object) -> None:
    if len(msgspec.to_builtins(dict.fromkeys(value), str_keys=True)) < len(value):
        raise RefusalError(
            f"has two keys at {place_of(value, root)} that are the same in JSON, "
            "as 1 and '1' are. Use keys of one type."
        )


def canonical(value: Any, key: Callable[[Any], bytes]) -> Any:
    """A copy whose JSON is the same wherever the value came from.

    Sets become sorted lists, as their own order differs between processes. Dataclasses get all
    their fields: msgspec leaves a default on the class when it reads, and then does not write it.
    """
    if isinstance(value, dict):
        return {name: canonical(member, key) for name, member in value.items()}
    if isinstance(value, _COLLECTIONS):
        members = [canonical(member, key) for member in value]
        return sorted(members, key=key) if isinstance(value, set | frozenset) else members
    if layout := _layout(value.__class__):
        value = copy.copy(value)
        assign: Any = force_setattr if isinstance(value, Struct) else object.__setattr__
        for name in layout[0]:
            if hasattr(value, name):
                assign(value, name, canonical(getattr(value, name), key))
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
        step, pairs = "[{!r:.40}]", ((key, member, back[key]) for key, member in value.items())
    elif isinstance(value, list | tuple) and isinstance(
        back, list if isinstance(value, list) else tuple
    ):
        if len(value) != len(back):
            return "", _changed(value)
        step, pairs = "[{}]", zip(range(len(value)), value, back, strict=True)
    elif kind is type(back) and (ours := _fields(value)) is not None:
        theirs = _fields(back) or {}
        step = ".{}"
        pairs = ((name, ours.get(name, UNSET), theirs.get(name, UNSET)) for name in ours | theirs)
    elif _same(value, back):
        return None
    elif kind is type(back):
        return "", _changed(value)
    else:
        was, now = kind.__name__, type(back).__name__
        return "", f"is {was}, and would come back as {now}. Annotate it as {was}, or pass {now}."
    for name, member, other in pairs:
        if found := difference(member, other):
            return step.format(name) + found[0], found[1]
    return None


def _same(value: Any, back: Any) -> bool:
    if isinstance(value, datetime) and isinstance(back, datetime):
        # In the hour that clocks repeat, `==` is false between any two zones.
        return value.isoformat() == back.isoformat()
    if isinstance(value, Decimal) and isinstance(back, Decimal):
        return not value.compare_total(back)
    return _fields(value) is None and bool(value == back)


def _changed(value: object) -> str:
    name = type(value).__name__
    if name.startswith("Secret"):
        return f"is a {name}, and history is not secret. Pass the secret's name instead."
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
