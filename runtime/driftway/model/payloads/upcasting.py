"""Applying upcasts to a payload before it is decoded.

This follows the annotation's shape and not its decoder, so it works alike for every kind of class.
"""

from typing import Any

import msgspec
from msgspec import Raw

from driftway.model.payloads import shapes as s
from driftway.model.payloads.fitting import Fitter, key_of
from driftway.model.payloads.notes import Notes, attach, detach
from driftway.model.payloads.shape_reader import ShapeReader
from driftway.model.payloads.upcasts import UPCASTS
from driftway.model.payloads.values import RefusalError, to_json


class Upcaster:
    """Applies the upcasts of the classes that one `ShapeReader` has read."""

    def __init__(self, reader: ShapeReader) -> None:
        self._types = reader.types
        self._upcasts = {
            name: UPCASTS[cls] for name, cls in reader.classes.items() if cls in UPCASTS
        }

    def payload(self, shape: s.Shape, payload: bytes | Raw) -> bytes | Raw:
        """Return the payload in its current shape. One that needs no change is returned as is."""
        if not self._upcasts:
            return payload
        stored_notes, data = detach(payload)
        notes = msgspec.json.decode(msgspec.json.encode(stored_notes), type=Notes)  # Own copy.
        stored = msgspec.json.decode(data)
        current = self._walk(shape, stored, notes)
        return payload if current == stored else attach(notes, to_json(current))

    def parsed(self, shape: s.Shape, data: Any) -> Any:
        """Return parsed JSON in its current shape, without changing the argument."""
        return self._walk(shape, data, Notes()) if self._upcasts else data

    def _walk(self, shape: s.Shape, data: Any, notes: Notes) -> Any:
        def part(shape: s.Shape, key: Any) -> Any:
            return self._walk(shape, data[key], notes.parts.get(str(key)) or Notes())

        match shape:
            case s.OneOf(members) if data is not None or "none" not in members:
                return self._walk(self._member(members, data), data, notes)
            case s.ListOf(item) if isinstance(data, list):
                return [part(item, index) for index in range(len(data))]
            case s.TupleOf(items) if isinstance(data, list) and len(data) == len(items):
                return [part(item, index) for index, item in enumerate(items)]
            case s.DictOf(key, value) if isinstance(data, dict):
                return {self._walk(key, name, Notes()): part(value, name) for name in data}
            case s.Named(name):
                data, named = self._apply(name, data, notes), self._types[name]
                if isinstance(named, s.Alias):
                    return self._walk(named.shape, data, notes)
                if isinstance(named, s.Record) and isinstance(data, dict):
                    shapes = {key_of(field, data): field.shape for field in named.fields}
                    return {key: part(shapes.get(key, "any"), key) for key in data}
                if isinstance(named, s.Record) and isinstance(data, list):
                    row = ["any"] * (named.tag is not None) + [f.shape for f in named.fields]
                    by_index: dict[int, Any] = dict(enumerate(row))
                    return [part(by_index.get(index, "any"), index) for index in range(len(data))]
        return data

    def _member(self, members: tuple[s.Shape, ...], data: Any) -> s.Shape:
        """Return the member that fits best after its own upcasts, or that needs none."""
        if len(others := [member for member in members if member != "none"]) == 1:
            return others[0]
        fitter = Fitter(self._types)
        ranked: list[tuple[tuple[Any, ...], s.Shape]] = []
        for member in others:
            if isinstance(member, s.Named) and member.name in self._upcasts:
                try:
                    current = self._apply(member.name, data, Notes())
                except RefusalError:  # The JSON is that of another member.
                    continue
                misfit = fitter.declared_misfit(member.name, current, lax=False)
            else:
                current, misfit = data, fitter.misfit(member, data)
            if misfit is None:
                ranked.append(((*fitter.mismatch(member, current), current != data), member))
        return min(ranked, key=lambda pair: pair[0])[1] if ranked else "any"

    def _apply(self, name: str, stored: Any, notes: Notes) -> Any:
        data = stored
        for fn in self._upcasts.get(name, ()):
            what = f"the upcast {getattr(fn, '__name__', fn)} of {name}"
            try:
                data = fn(_copy(data))
            except Exception as error:  # It is the user's code.
                raise RefusalError(f"made {what} raise {error!r:.200}. Fix the upcast.") from None
            if data is None and stored is not None:
                raise RefusalError(f"got None from {what}. Make the upcast return the JSON.")
        if data is not stored and notes.parts and isinstance(stored, dict):
            by_value = {id(stored[key]): note for key, note in notes.parts.items() if key in stored}
            notes.parts |= _follow(data, by_value).parts
        return data


def _copy(data: Any) -> Any:
    """Copy JSON's containers, keeping the identity of its strings, which `_follow` relies on."""
    if isinstance(data, dict):
        return {key: _copy(part) for key, part in data.items()}
    return [_copy(part) for part in data] if isinstance(data, list) else data


def _follow(data: Any, by_value: dict[int, Notes]) -> Notes:
    """Return notes for the values that an upcast has moved, such as a renamed field's time zone."""
    if id(data) in by_value:
        return by_value[id(data)]
    parts = data.items() if isinstance(data, dict) else ()
    found = {key: _follow(part, by_value) for key, part in parts}
    return Notes(parts={key: notes for key, notes in found.items() if notes != Notes()})
