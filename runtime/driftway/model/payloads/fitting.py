"""Deciding, with no user code, whether parsed JSON could be decoded as a shape.

Validators and constraints are not part of a shape, so JSON that fits may still be refused by the
real decoder. JSON that does not fit is always refused.
"""

from collections.abc import Iterable
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from typing import Any, assert_never
from uuid import UUID

import msgspec

from driftway.model.payloads import shapes as s

_CLASSES: dict[s.Scalar, Any] = {
    "any": Any,
    "none": None,
    "bool": bool,
    "int": int,
    "float": float,
    "str": str,
    "bytes": str,  # Either base64 or UTF-8, as the payload's notes say.
    "decimal": Decimal,
    "uuid": UUID,
    "datetime": datetime,
    "date": date,
    "time": time,
    "timedelta": timedelta,
}


class Fitter:
    """Fits JSON to the shapes of one contract. It caches, so use one for each payload."""

    def __init__(self, types: s.Types) -> None:
        self.types = types
        # Every member of a union is tried, so the time would double with each level of nesting.
        self._known: dict[tuple[str, int, bool], tuple[Any, str | None]] = {}

    def misfit(self, shape: s.Shape, data: Any, lax: bool = False) -> str | None:
        """Return why the JSON cannot fit, as a path and a clause, or None if it could.

        `lax` is true inside a pydantic model, which converts between scalar types.
        """
        match shape:
            case str():
                if _is_scalar(shape, data, lax):
                    return None
            case s.OneOf(members):
                misfits = [self.misfit(member, data, lax) for member in members if member != "none"]
                if None in misfits or (data is None and "none" in members):
                    return None
                if len(misfits) == 1:
                    return misfits[0]
            case s.Choice(values):
                if data in values:
                    return None
            case s.ListOf(item):
                if isinstance(data, list):
                    for n, part in enumerate(data):
                        if found := self.misfit(item, part, lax):
                            return f"[{n}]{found}"
                    return None
            case s.TupleOf(items):
                if isinstance(data, list) and len(data) == len(items):
                    return self._first(((f"[{n}]", items[n], v) for n, v in enumerate(data)), lax)
            case s.DictOf(_, value):
                if isinstance(data, dict):
                    for part in data.values():
                        if found := self.misfit(value, part, lax):
                            return f"[...]{found}"
                    return None
            case s.Named(name):
                key = name, id(data), lax
                if key not in self._known:
                    custom = self.types[name].custom
                    self._known[key] = (
                        data,
                        None if custom else self.declared_misfit(name, data, lax),
                    )
                return self._known[key][1]
            case _:
                assert_never(shape)
        return f" is not {s.show(shape)}"

    def _first(self, parts: Iterable[tuple[str, s.Shape, Any]], lax: bool) -> str | None:
        for step, shape, data in parts:
            if found := self.misfit(shape, data, lax):
                return step + found
        return None

    def declared_misfit(self, name: str, data: Any, lax: bool) -> str | None:
        """Like `misfit` for a named type, once its own upcasts and validators have run."""
        named = self.types[name]
        if isinstance(named, s.Alias):
            return self.misfit(named.shape, data, lax or named.pydantic)
        if isinstance(named, s.Enumeration):
            values = list(named.members.values())
            if data in values or (named.flags and isinstance(data, int)):
                return None
            return None if lax and str(data) in map(str, values) else f" is not a member of {name}"
        stored = stored_fields(named, data)
        if stored is None:
            return f" is not {name}"
        for field in named.fields:
            if field.default is None and key_of(field, stored) is None:
                return f" lacks the field {field.name!r} of {name}"
        if named.unknown_fields == "forbid" and (unknown := unknown_keys(named, stored)):
            return f" has the field {unknown[0]!r:.60}, which {name} forbids"
        # An alias may be a path into the value, so only a field's own key is followed.
        present = (field for field in named.fields if field.name in stored)
        parts = ((f".{field.name}", field.shape, stored[field.name]) for field in present)
        return self._first(parts, lax or named.pydantic)

    def member(self, shape: s.Shape, data: Any, lax: bool = False) -> s.Shape:
        """Return the shape that reads this JSON: for a union, the member that the decoder picks."""
        if isinstance(shape, s.Named) and isinstance(alias := self.types[shape.name], s.Alias):
            return self.member(alias.shape, data, lax or alias.pydantic)
        if not isinstance(shape, s.OneOf):
            return shape
        members = [self.member(member, data, lax) for member in shape.members]
        for converting in (False, lax):
            if fits := [m for m in members if self.misfit(m, data, converting) is None]:
                return min(fits, key=lambda member: self.mismatch(member, data))
        return shape

    def mismatch(self, shape: s.Shape, data: Any) -> tuple[int, bool, int]:
        """Rank a union member as the decoder does: by fields lost, bareness and fields added."""
        if isinstance(shape, s.Named) and isinstance(record := self.types[shape.name], s.Record):
            if (stored := stored_fields(record, data)) is None:
                return 1, True, 0
            lost = 0 if record.unknown_fields == "keep" else len(unknown_keys(record, stored))
            return lost, False, sum(key_of(field, stored) is None for field in record.fields)
        bare = shape in ("any", "str", "float") or isinstance(shape, s.ListOf | s.DictOf)
        return 0, bare, 0


def _is_scalar(scalar: s.Scalar, data: Any, lax: bool) -> bool:
    if type(data) is _CLASSES[scalar]:
        return True
    if lax and scalar not in ("any", "none"):
        return not isinstance(data, dict | list | None)
    try:
        msgspec.convert(data, _CLASSES[scalar])
    except msgspec.ValidationError:
        return False
    return True


def stored_fields(record: s.Record, data: Any) -> dict[str, Any] | None:
    """Return a record's JSON by key and without its tag, or None if it is not such a record."""
    if record.array and isinstance(data, list):
        names = [*(record.tag or ())[:1], *(field.name for field in record.fields)]
        data = {str(names[n] if n < len(names) else n): part for n, part in enumerate(data)}
    elif record.array or not isinstance(data, dict):
        return None
    if record.tag is None:
        return dict(data)
    key, tag = record.tag
    return {k: part for k, part in data.items() if k != key} if data.get(key, tag) == tag else None


def key_of(field: s.Field, stored: dict[str, Any]) -> str | None:
    """Return the key from which the field is read, or None if it takes its default."""
    return next((key for key in (*field.aliases, field.name) if key in stored), None)


def unknown_keys(record: s.Record, stored: dict[str, Any]) -> list[str]:
    known = {key for field in record.fields for key in (field.name, *field.aliases)}
    return [key for key in stored if key not in known]
