"""Compare what stored JSON meant under an old contract with what it means under this build's.

JSON that no longer decodes is not reported here: the real decoder explains that better.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import msgspec
from msgspec import Struct

from driftway.model.contracts import Function
from driftway.model.payloads import shapes as s
from driftway.model.payloads.fitting import Fitter, key_of, stored_fields
from driftway.model.payloads.shape_reader import hashed
from driftway.model.payloads.upcasting import Upcaster

_SHOWN_CHARACTERS = 200


class Change(Struct, frozen=True):
    """One way in which stored JSON would be dropped or would mean something else."""

    cause: str
    cure: str
    history: str = ""
    code: str = ""
    default_of: tuple[str, str] | None = None
    """The class and the field, if it is a field's default that has changed."""


class _Slot(Struct, frozen=True):
    """A parameter or a field, with the part of the stored JSON that fills it."""

    name: str
    shape: s.Shape
    default: s.Default | None
    source: str | int | None
    """The key or the position from which it is read. None if it takes its default."""
    value: Any


class _Owner(Struct, frozen=True):
    """The function or class to which slots belong."""

    name: str
    is_class: bool
    migrated: Callable[[str], bool] = lambda key: False
    """Whether the user's own code converts the stored key."""


class Meanings:
    """Compares two readings of one payload. `ContractChecker` makes one for each payload.

    `still_read(name)` says whether the build's code still reads a field with that name, and
    `converts(type, key)` whether that class's own validators handle the stored key.
    """

    def __init__(
        self,
        old: s.Types,
        new: s.Types,
        upcaster: Upcaster,
        still_read: Callable[[str], bool],
        converts: Callable[[str, str], bool],
    ) -> None:
        self._old, self._new = Fitter(old), Fitter(new)
        self._upcaster = upcaster
        self._still_read = still_read
        self._converts = converts

    def of_call(
        self, name: str, old: Function, new: Function, args: list[Any], keywords: dict[str, Any]
    ) -> Iterator[Change]:
        now = [
            msgspec.structs.replace(slot, value=self._upcaster.parsed(slot.shape, slot.value))
            if slot.source is not None
            else slot
            for slot in _arguments(new, args, keywords)
        ]
        return self._slots(_Owner(name, False), _arguments(old, args, keywords), now, False)

    def of_value(self, what: str, old: s.Shape, new: s.Shape, data: Any) -> Iterator[Change]:
        return self._value(what, old, new, data, self._upcaster.parsed(new, data), False)

    def _value(
        self, what: str, old: s.Shape, new: s.Shape, stored: Any, upcast: Any, lax: bool
    ) -> Iterator[Change]:
        """Compare one value. `upcast` is `stored` after this build's upcasts."""
        was, now = self._old.member(old, stored, True), self._new.member(new, upcast, lax)
        if stored is None or isinstance(was, s.OneOf) or isinstance(now, s.OneOf):
            return
        if was != now and self._is_another_member(old, new, was, now) and stored == upcast:
            cure = "Tell the members apart by a field such as `kind: Literal[...]`, with @upcast."
            cause = f"{what} was read as {s.show(was)}, and would now be read as {s.show(now)}."
            yield Change(cause, cure, s.show(was), s.show(now))
            return
        before = self._old.types[was.name] if isinstance(was, s.Named) else was
        after = self._new.types[now.name] if isinstance(now, s.Named) else now
        if isinstance(after, s.Record):
            yield from self._record(before, s.show(now), after, stored, upcast, lax)
        elif isinstance(before, s.Enumeration) and isinstance(after, s.Enumeration):
            yield from _member_change(s.show(now), before, after, stored, upcast)
        elif isinstance(stored, dict) and isinstance(upcast, dict):
            if isinstance(before, s.DictOf) and isinstance(after, s.DictOf):
                for (key, part), (new_key, new_part) in zip(
                    stored.items(), upcast.items(), strict=False
                ):
                    keys = self._key(before.key, key), self._key(before.key, new_key)
                    yield from self._value(what, before.key, after.key, keys[0], keys[1], lax)
                    yield from self._value(what, before.value, after.value, part, new_part, lax)
        elif isinstance(stored, list) and isinstance(upcast, list):
            if _is_set(after) and not _is_set(before) and _has_repeats(upcast):
                cause = f"{what} is now a set, and would lose its repeated items."
                yield Change(cause, "Keep it a list.", _brief(stored), s.show(now))
            for index, (part, new_part) in enumerate(zip(stored, upcast, strict=False)):
                items = _item(before, index), _item(after, index)
                yield from self._value(what, *items, part, new_part, lax)
        elif stored == upcast and _converts_scalar(was, now, stored, lax):
            cause = f"{what} was stored as {s.show(was)}, and would be converted to {s.show(now)}."
            cure = "Keep the type, or add a field of the new type and fill it with @upcast."
            yield Change(cause, cure, _brief(stored), s.show(now))

    def _key(self, shape: s.Shape, key: Any) -> Any:
        """Return a dict's key as the enum value that it spells, if it is one."""
        named = self._old.types[shape.name] if isinstance(shape, s.Named) else None
        values = named.members.values() if isinstance(named, s.Enumeration) else ()
        return next((value for value in values if str(value) == key), key)

    def _is_another_member(self, old: s.Shape, new: s.Shape, was: s.Shape, now: s.Shape) -> bool:
        """Whether a union picks another class, as opposed to the same class under a new name."""
        if not isinstance(was, s.Named) and not isinstance(now, s.Named):
            return isinstance(was, str) and was in _members(self._new.types, new)
        return was in _members(self._new.types, new) or now in _members(self._old.types, old)

    def _record(
        self, before: object, name: str, after: s.Record, stored: Any, upcast: Any, lax: bool
    ) -> Iterator[Change]:
        if isinstance(before, s.Record):
            was = _fields(before, stored)
        elif isinstance(stored, dict):  # It was a plain dict, so each key counts as a field.
            was = [_Slot(key, "any", None, key, part) for key, part in stored.items()]
        else:
            return
        now = _fields(after, upcast)
        if was is None or now is None:
            return

        def migrated(key: str) -> bool:
            if isinstance(stored, dict) and isinstance(upcast, dict):
                return (key in stored) != (key in upcast) or self._converts(name, key)
            return bool(stored != upcast)

        yield from self._slots(_Owner(name, True, migrated), was, now, lax or after.pydantic)

    def _slots(
        self, owner: _Owner, was: Sequence[_Slot], now: Sequence[_Slot], lax: bool
    ) -> Iterator[Change]:
        by_name, old_names = {slot.name: slot for slot in now}, {slot.name for slot in was}
        added = [slot for slot in now if slot.name not in old_names]
        renamed: dict[object, _Slot] = {
            slot.source: slot for slot in added if slot.source is not None
        }
        unfilled = [slot for slot in added if slot.source is None]
        for old in was:
            what = f"{owner.name}.{old.name}"
            if not owner.is_class:
                what = f"The parameter {old.name} of {owner.name}"
            new = by_name.get(old.name) or renamed.get(old.source)
            if owner.migrated(old.source if isinstance(old.source, str) else old.name):
                continue
            if new is None:
                yield from self._removed(owner, what, old, unfilled)
            elif old.source is None and new.source is None:
                yield from self._default(owner, what, old, new, lax)
            elif old.source == new.source:
                yield from self._value(what, old.shape, new.shape, old.value, new.value, lax)
            elif (had := _held(old)) != (gets := _held(new)):
                cure = "Put the parameters back in their order, and add new ones at the end."
                if owner.is_class:
                    cure = f"Store it as before, or move the stored value with {_upcast(owner)}."
                cause = f"{what} would be read from another place, and get another value."
                yield Change(cause, cure, f"{old.name}={had}", f"{old.name}={gets}")

    def _removed(
        self, owner: _Owner, what: str, old: _Slot, unfilled: Sequence[_Slot]
    ) -> Iterator[Change]:
        """Judge a slot that is gone. A new slot that nothing fills may be its new name."""
        if old.source is None:
            unfilled = [slot for slot in unfilled if slot.shape == old.shape]
            if isinstance(old.default, s.Absent):
                return
        had = _held(old)
        if any(_held(slot) == had for slot in unfilled):
            return
        if unfilled:
            new = next((slot for slot in unfilled if slot.shape == old.shape), unfilled[0])
            cause = f"{what} is gone, and {new.name} would take its default, not that value."
            cure = f"Keep the name {old.name}, with its default."
            if owner.is_class:
                cure = f"Move {old.name} to {new.name} with {_upcast(owner)}, or keep both fields."
            yield Change(cause, cure, f"{old.name}={had}", f"{new.name}={_held(new)}")
        elif owner.is_class and self._still_read(old.name):
            cause = f"{what} is gone, but the code still reads {old.name}."
            cure = f"Put the field back, or move its value with {_upcast(owner)}."
            yield Change(cause, cure, f"{old.name}={had}", "nothing")

    def _default(
        self, owner: _Owner, what: str, old: _Slot, new: _Slot, lax: bool
    ) -> Iterator[Change]:
        before, after = old.default, new.default
        if before is None or after is None or s.Absent() in (before, after):
            return
        if s.Setting() in (before, after):
            return
        if isinstance(before, s.Constant) and isinstance(after, s.Constant):
            had = _explain(self._old, old.shape, before.value)
            if _agree(had, _explain(self._new, new.shape, after.value)):
                return
            if before == after and isinstance(had, _Member) and self._is_renamed(had, new.shape):
                return
        elif _comparable(before) == _comparable(after):
            return
        cure = "Keep the old default, and have new callers pass the new value."
        if owner.is_class:
            cure = f"Keep the old default, or write it into stored JSON with {_upcast(owner)}."
        cause = f"{what} was left out, and its default has changed."
        sides = f"{old.name}={_held(old)}", f"{new.name}={_held(new)}"
        yield Change(cause, cure, *sides, (owner.name, new.name) if owner.is_class else None)

    def _is_renamed(self, member: "_Member", shape: s.Shape) -> bool:
        named = (m.name for m in _members(self._new.types, shape) if isinstance(m, s.Named))
        enums = (self._new.types[name] for name in named)
        return not any(isinstance(e, s.Enumeration) and member.name in e.members for e in enums)


class _Member(Struct, frozen=True):
    name: str
    value: Any


class _Fields(dict[str, Any]):
    """A record's values by field, with its defaults filled in."""


def _explain(fitter: Fitter, shape: s.Shape, data: Any) -> Any:
    """Return a default as code sees it: enum members by name, and records with their defaults."""
    shape = fitter.member(shape, data)
    named = fitter.types[shape.name] if isinstance(shape, s.Named) else None
    if isinstance(named, s.Enumeration):
        return next((_Member(n, v) for n, v in named.members.items() if v == data), data)
    if isinstance(named, s.Record) and (slots := _fields(named, data)) is not None:
        fields = _Fields()
        for slot in slots:
            if slot.source is not None:
                fields[slot.name] = _explain(fitter, slot.shape, slot.value)
            elif isinstance(slot.default, s.Constant):
                fields[slot.name] = _explain(fitter, slot.shape, slot.default.value)
        return fields
    return data


def _agree(one: Any, other: Any) -> bool:
    if isinstance(one, _Fields) and isinstance(other, _Fields):
        return all(_agree(one[name], other[name]) for name in one.keys() & other.keys())
    if isinstance(one, _Member) and isinstance(other, _Member):
        return one.name == other.name
    plain = (part.value if isinstance(part, _Member) else part for part in (one, other))
    return bool(next(plain) == next(plain))


def _comparable(default: s.Default) -> s.Default:
    return hashed(default.value) if isinstance(default, s.Constant) else default


def _arguments(function: Function, args: list[Any], keywords: dict[str, Any]) -> list[_Slot]:
    slots = []
    named = {parameter.name for parameter in function.parameters}
    for position, parameter in enumerate(function.parameters):
        name, shape, default = parameter.name, parameter.shape, parameter.default
        if parameter.kind == "*args":
            rest = enumerate(args[position:], position)
            slots += [_Slot(f"{name}[{n - position}]", shape, None, n, part) for n, part in rest]
        elif parameter.kind == "**kwargs":
            slots += [_Slot(k, shape, None, k, v) for k, v in keywords.items() if k not in named]
        elif parameter.kind == "positional" and position < len(args):
            slots.append(_Slot(name, shape, default, position, args[position]))
        else:
            source = name if name in keywords else None
            slots.append(_Slot(name, shape, default, source, keywords.get(name)))
    return slots


def _fields(record: s.Record, data: Any) -> list[_Slot] | None:
    if (stored := stored_fields(record, data)) is None:
        return None
    slots = []
    for position, field in enumerate(record.fields):
        key = key_of(field, stored)
        source = position if record.array and key is not None else key
        value = None if key is None else stored[key]
        slots.append(
            _Slot(field.attribute or field.name, field.shape, field.default, source, value)
        )
    if record.unknown_fields == "keep":
        read = {slot.source for slot in slots}
        slots += [_Slot(k, "any", None, k, part) for k, part in stored.items() if k not in read]
    return slots


def _member_change(
    name: str, before: s.Enumeration, after: s.Enumeration, stored: Any, upcast: Any
) -> Iterator[Change]:
    def names(enumeration: s.Enumeration, data: Any) -> list[str]:
        members = enumeration.members.items()
        if enumeration.flags and isinstance(data, int):
            return [name for name, value in members if value & data and value.bit_count() == 1]
        return [name for name, value in members if value == data]

    was, now = names(before, stored), names(after, upcast)
    same = set(was) == set(now) if before.flags else not set(was).isdisjoint(now)
    gone, new = set(was) - set(now), set(now) - set(was)
    renamed = gone.isdisjoint(after.members) and new.isdisjoint(before.members)
    if was and now and not same and not renamed and stored == upcast:
        had, gets = (f"{name}.{'|'.join(members)}" for members in (was, now))
        cause = f"The stored value {_brief(stored)} meant {had}, and would now mean {gets}."
        cure = "Give each member its old value explicitly, and give new members new values."
        yield Change(cause, cure, had, gets)


def _converts_scalar(was: s.Shape, now: s.Shape, stored: Any, lax: bool) -> bool:
    if was == now or not isinstance(now, str) or now == "any":
        return False
    if "bytes" in (was, now):
        return bool(stored)
    if now == "float" and isinstance(stored, int):
        return abs(stored) > 2**53
    # pydantic reads "007" as 7, and 1 as True.
    return lax and Fitter({}).misfit(now, stored) is not None and not isinstance(stored, float)


def _members(types: s.Types, shape: s.Shape) -> list[s.Shape]:
    if isinstance(shape, s.Named) and isinstance(alias := types[shape.name], s.Alias):
        return _members(types, alias.shape)
    if isinstance(shape, s.OneOf):
        return [inner for member in shape.members for inner in _members(types, member)]
    return [shape]


def _item(shape: object, index: int) -> s.Shape:
    if isinstance(shape, s.TupleOf) and index < len(shape.items):
        return shape.items[index]
    return shape.item if isinstance(shape, s.ListOf) else "any"


def _is_set(shape: object) -> bool:
    return isinstance(shape, s.ListOf) and shape.unique


def _has_repeats(items: list[Any]) -> bool:
    return len(set(map(msgspec.json.encode, items))) < len(items)


def _held(slot: _Slot) -> str:
    """Return the value that the code would get for a slot, as text."""
    match slot.default:
        case _ if slot.source is not None:
            return msgspec.json.encode(slot.value).decode()
        case s.Constant(value):
            return msgspec.json.encode(value).decode()
        case s.Hashed(digest):
            return f"(a value with the hash {digest})"
        case s.Setting():
            return "(a value from the environment)"
        case s.Computed(source):
            return f"{source}()"
        case _:
            return "(nothing)"


def _brief(data: Any) -> str:
    return msgspec.json.encode(data).decode()[:_SHOWN_CHARACTERS]


def _upcast(owner: _Owner) -> str:
    name = owner.name.partition("[")[0].rstrip("'")
    return f"@upcast({name})"
