"""Fields in a call's arguments that the receiver's classes do not have, and so would not read.

History records them. Replay leaves them out, even after a later build has added them to the class.
"""

from collections.abc import Iterable, Sequence
from typing import Any

import msgspec
from msgspec import Raw

from driftway.model.payloads import shapes as s
from driftway.model.payloads.fitting import Fitter
from driftway.model.payloads.notes import attach, detach, without_notes
from driftway.model.payloads.values import to_json

Path = tuple[int | str, ...]
"""An argument's position, followed by the keys and indexes that lead to a field."""

_Seen = dict[tuple[int, int], list[Path]]

_parse = msgspec.json.Decoder().decode
_split = msgspec.json.Decoder(list[Raw] | dict[str, Raw]).decode


class FieldFinder:
    """Finds the unknown fields in arguments, by the shapes of one contract. No user code runs."""

    def __init__(self, types: s.Types) -> None:
        self._types = types
        self._records = {
            name: (
                frozenset(key for field in named.fields for key in (field.name, *field.aliases))
                | frozenset(named.tag[:1] if named.tag else ()),
                [field for field in named.fields if self._may_hold_records(field.shape)],
            )
            for name, named in types.items()
            if isinstance(named, s.Record) and not (named.custom or named.array)
        }
        """The keys of each record, and those of its fields that need a search of their own."""

    def find(self, shapes: Iterable[s.Shape], args: Raw) -> tuple[Path, ...]:
        """Return the unknown fields in a JSON array of arguments that have these shapes."""
        if not self._records:
            return ()
        try:
            values = _parse(without_notes(args))
        except (msgspec.DecodeError, RecursionError):
            return ()  # Decoding the arguments reports this.
        found: list[Path] = []
        if type(values) is list:
            seen: _Seen = {}
            for position, (shape, value) in enumerate(zip(shapes, values, strict=False)):
                for path in self._search(shape, value, seen, in_model=False):
                    found.append((position, *path))
        return tuple(found)

    def _may_hold_records(self, shape: s.Shape) -> bool:
        match shape:
            case s.ListOf(inner) | s.DictOf(_, inner):
                return self._may_hold_records(inner)
            case s.TupleOf(parts) | s.OneOf(parts):
                return any(map(self._may_hold_records, parts))
            case s.Named(name):
                return not isinstance(self._types[name], s.Enumeration)
            case _:
                return False

    def _search(self, shape: s.Shape, data: Any, seen: _Seen, in_model: bool) -> list[Path]:
        found: list[Path] = []
        parts: Iterable[tuple[int | str, s.Shape, Any]] = ()
        if type(shape) is s.Named:
            named = self._types[shape.name]
            if type(data) is dict and (record := self._records.get(shape.name)):
                assert type(named) is s.Record
                if in_model and not named.pydantic:
                    return found  # The model's config may give this record aliases or extra keys.
                in_model = named.pydantic
                keys, nested = record
                if not keys.issuperset(data) and named.unknown_fields == "ignore":
                    found = [(key,) for key in data if key not in keys]
                if not nested:
                    return found
                parts = [(f.name, f.shape, data[f.name]) for f in nested if f.name in data]
            elif type(named) is s.Alias and not named.custom:
                return self._search(named.shape, data, seen, in_model or named.pydantic)
        elif type(data) not in (dict, list):
            return found
        elif type(shape) is s.OneOf:
            # Without `seen`, the time would double with each level of nested unions.
            if (key := (id(shape), id(data))) not in seen:
                seen[key] = self._search_union(shape, data, seen, in_model)
            return seen[key]
        elif not self._may_hold_records(shape):
            return found
        elif type(shape) is s.ListOf and type(data) is list:
            parts = ((n, shape.item, part) for n, part in enumerate(data))
        elif type(shape) is s.TupleOf and type(data) is list:
            parts = zip(range(len(data)), shape.items, data, strict=False)
        elif type(shape) is s.DictOf and type(data) is dict:
            parts = ((name, shape.value, part) for name, part in data.items())
        for step, inner, part in parts:
            for path in self._search(inner, part, seen, in_model):
                found.append((step, *path))
        return found

    def _search_union(self, union: s.OneOf, data: Any, seen: _Seen, in_model: bool) -> list[Path]:
        """Return the fields that are unknown whichever member the decoder picks."""
        members = [member for member in union.members if member != "none"]
        if len(members) > 1:
            fitter = Fitter(self._types)
            members = [m for m in members if fitter.misfit(m, data, lax=True) is None]
        each = [self._search(member, data, seen, in_model) for member in members]
        common = set(each[0]).intersection(*each) if each else ()
        return [path for path in each[0] if path in common] if common else []


def without_fields(args: Raw, paths: Sequence[Path]) -> Raw:
    """Return the arguments with these fields removed. All other JSON is kept as it was written."""
    return _remove(args, paths, is_call=True) if paths else args


def _remove(data: Raw, paths: Sequence[Path], *, is_call: bool = False) -> Raw:
    parts: Any = _split(data)
    inside: dict[int | str, list[Path]] = {}
    for step, *rest in paths:
        if rest:
            inside.setdefault(step, []).append(tuple(rest))
        else:
            del parts[step]
    for step, inner in inside.items():
        if is_call:
            notes, plain = detach(parts[step])
            parts[step] = Raw(attach(notes, bytes(_remove(Raw(plain), inner))))
        else:
            parts[step] = _remove(parts[step], inner)
    return Raw(to_json(parts))
