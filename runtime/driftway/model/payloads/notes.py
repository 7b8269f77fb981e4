"""Notes: stored details of a value that code can observe but plain JSON cannot express.

They record time zones, unset pydantic fields, the encoding of bytes and passed clock checks. A
payload that needs notes has them under a first key, `$driftway`, and is otherwise plain JSON. They
are applied to the decoded value, so the sender needs no annotation, and a receiver that reads a
part as another type ignores that part's notes.

```json
{"$driftway": {"unset": ["phone"]}, "name": "Ada", "phone": null}
{"$driftway": {"zone": {"key": "Europe/Berlin"}}, "$value": "2025-03-29T09:00:00+01:00"}
```
"""

import base64
import binascii
import itertools
import operator
import re
from collections import deque
from collections.abc import Iterator
from datetime import datetime, time
from typing import Any, Literal

import msgspec
from msgspec import Raw, Struct
from msgspec.structs import force_setattr

from driftway.model.payloads import sets
from driftway.model.payloads.clock_checks import POST_INIT, post_init_reads_clock
from driftway.model.payloads.current_run import current_run
from driftway.model.payloads.pydantic_models import (
    clock_checks_of,
    field_alias,
    is_model,
    unset_fields,
)
from driftway.model.payloads.values import SCALARS, fields_of, sort_key, to_json
from driftway.model.payloads.zones import Zone, in_zone, zone_of


class Notes(Struct, omit_defaults=True):
    zone: Zone | None = None
    unset: list[str] = []
    """The fields of a pydantic model that were not set."""
    encoding: Literal["base64", "utf8"] | None = None
    """How bytes were written. pydantic uses UTF-8 and msgspec base64, and either may read them."""
    key: Zone | None = None
    """The time zone of the dict key under which this part is stored."""
    parts: dict[str, "Notes"] = {}
    """The notes of the value's parts, by JSON key or array index."""
    validated: tuple[str, ...] = ()
    """The names of the clock checks that the payload passed at its sender."""


class _NotesHeader(Struct):
    notes: Raw = msgspec.field(name="$driftway")


NO_NOTES = Notes()
starts_with_notes = re.compile(rb'\s*\{\s*"\$driftway"\s*:\s*').match
_mentions_notes = re.compile(rb'"\$driftway"').search
_after_notes = re.compile(rb'\s*,?\s*("\$value"\s*:\s*)?').match
_head = msgspec.json.Decoder(_NotesHeader).decode
_notes = msgspec.json.Decoder(Notes).decode
_split = msgspec.json.Decoder(list[Raw] | dict[str, Raw]).decode


def attach(notes: Notes, data: bytes) -> bytes:
    """Add notes to JSON.

    A user's object that starts with a reserved key is wrapped to escape it.
    """
    if notes == NO_NOTES and not starts_with_notes(data):
        return data
    head = b'{"$driftway":' + msgspec.json.encode(notes)
    if data.startswith(b'{"') and not data.startswith((b'{"$driftway"', b'{"$value"')):
        return b"%b,%b" % (head, data[1:])
    return b'%b,"$value":%b}' % (head, data)


def detach(payload: bytes | Raw) -> tuple[Notes, bytes]:
    """Split a payload into its notes and its plain JSON."""
    data = bytes(payload)
    if not (start := starts_with_notes(data)):
        return NO_NOTES, data
    notes = _head(data).notes
    rest = _after_notes(data, start.end() + len(notes))
    assert rest is not None, "every part of the pattern is optional"
    tail = data[rest.end() :]
    return _notes(notes), tail.rstrip()[:-1] if rest[1] else b"{" + tail


def without_notes(data: Raw) -> Raw:
    """Return the plain JSON of a payload or of a call's arguments, for display or comparison."""
    if not _mentions_notes(data):
        return data
    try:
        if starts_with_notes(data):
            return Raw(detach(data)[1])
        parts = _split(data)
        if isinstance(parts, list):
            return Raw(to_json([Raw(detach(part)[1]) for part in parts]))
        return Raw(to_json({name: Raw(detach(part)[1]) for name, part in parts.items()}))
    except msgspec.DecodeError:  # The key is the user's own.
        return data


def _parts(value: Any, stored: Any) -> Iterator[tuple[Any, str, Any, Any]]:
    """Yield each part of a value as (key or field, name in the notes, part, parsed JSON).

    The JSON is None where it does not line up with the value, as with a custom serializer.
    """
    keyed = stored if isinstance(stored, dict) else {}
    if isinstance(value, dict):
        texts = list(keyed) if len(keyed) == len(value) else range(len(value))
        for (key, part), text in zip(value.items(), texts, strict=True):
            name = key if type(key) is str else str(text)
            yield key, name, part, keyed.get(name)
    elif isinstance(value, list | tuple | deque):
        row = stored if isinstance(stored, list) else []
        for index, part in enumerate(value):
            yield index, str(index), part, row[index] if index < len(row) else None
    elif isinstance(value, Struct):
        names: Any = value.__struct_encode_fields__
        if isinstance(stored, list):
            row = stored[value.__struct_config__.tag is not None :]
            keyed = dict(zip(names, row, strict=False))
        for field, name in zip(value.__struct_fields__, names, strict=True):
            yield field, name, getattr(value, field), keyed.get(name)
    elif getattr(value, "__pydantic_root_model__", False):
        yield "root", "root", value.root, stored
    elif fields := fields_of(value):
        for field, part in fields.items():
            name = field if field in keyed else field_alias(value, field)
            yield field, name if name in keyed else field, part, keyed.get(name)


def _positions(members: Any, stored: Any) -> dict[Any, int]:
    """Return each set member's index in the stored array, unless a validator has changed it."""
    if not isinstance(stored, list):
        return {}
    if all(type(member) is str for member in members):
        texts = reversed(list(enumerate(stored)))  # Of two that are equal, the first counts.
        return {text: n for n, text in texts if type(text) is str and text in members}
    encoded = [msgspec.json.decode(sort_key(member)) for member in members]
    # A class may have gained or lost fields since, so only those on both sides are compared.
    objects = [part for part in (*encoded, *stored) if isinstance(part, dict)]
    shared = sorted(set(objects[0]).intersection(*objects)) if objects else []

    def identity(part: Any, fields: list[str] | None, unordered: bool) -> bytes:
        if fields and isinstance(part, dict):
            part = {field: part[field] for field in fields}
        return msgspec.json.encode(_sort_arrays(part) if unordered else part, order="sorted")

    found: dict[Any, int] = {}
    # From the strictest comparison to the loosest. A set inside a member may have another order.
    for unordered, fields in itertools.product((False, True), (None, shared)):
        taken = set(found.values())
        free: dict[bytes, list[int]] = {}
        for index in reversed(range(len(stored))):
            if index not in taken:
                free.setdefault(identity(stored[index], fields, unordered), []).append(index)
        for member, part in zip(members, encoded, strict=True):
            if member not in found and (indexes := free.get(identity(part, fields, unordered))):
                found[member] = indexes.pop()
        if len(found) == len(members):
            break
    return found


def _sort_arrays(part: Any) -> Any:
    if isinstance(part, dict):
        return {key: _sort_arrays(inner) for key, inner in sorted(part.items())}
    if isinstance(part, list):
        return sorted(map(_sort_arrays, part), key=msgspec.json.encode)
    return part


def _decodings(text: str) -> dict[str, bytes]:
    """Return the bytes that the text decodes to, for each encoding in which it is valid."""
    try:
        return {"utf8": text.encode(), "base64": base64.b64decode(text, validate=True)}
    except (binascii.Error, ValueError):
        return {"utf8": text.encode()}


def take_notes(value: Any, stored: Any) -> Notes:
    """Return the notes for a value, whose parsed JSON is `stored`."""
    validated: set[str] = set()

    def take(value: Any, stored: Any, in_field: bool) -> Notes:
        notes = Notes()
        if isinstance(value, datetime | time):
            notes.zone = zone_of(value)
        elif isinstance(value, bytes | bytearray):
            if in_field and value and isinstance(stored, str):
                notes.encoding = "utf8" if stored.encode() == value else None
                if _decodings(stored).get("base64") == value:
                    notes.encoding = "base64"
        elif isinstance(value, set | frozenset):
            if isinstance(stored, list) and len(stored) == len(value):
                for index, (member, text) in enumerate(zip(value, stored, strict=True)):
                    if (
                        type(member) not in SCALARS
                        and (inner := take(member, text, in_field)) != NO_NOTES
                    ):
                        notes.parts[str(index)] = inner
        else:
            if is_model(value.__class__):
                notes.unset = unset_fields(value)
                validated.update(clock_checks_of(value.__class__))
            elif post_init_reads_clock(value.__class__):
                validated.add(POST_INIT)
            in_field = in_field or not isinstance(value, list | tuple)
            for key_or_field, name, part, text in _parts(value, stored):
                key = zone_of(key_or_field) if isinstance(key_or_field, datetime | time) else None
                if key or type(part) not in SCALARS:
                    inner = take(part, text, in_field)
                    inner.key = key
                    if inner != NO_NOTES:
                        notes.parts[name] = inner
        return notes

    notes = take(value, stored, False)
    notes.validated = tuple(sorted(validated))
    return notes


def as_base64(stored: Any, notes: Notes) -> Any:
    """Re-encode the bytes that pydantic wrote as UTF-8, so that msgspec can read them."""
    if notes.encoding == "utf8" and isinstance(stored, str):
        notes.encoding = "base64"
        return base64.b64encode(stored.encode()).decode()
    for name, inner in notes.parts.items():
        if isinstance(stored, dict) and name in stored:
            stored[name] = as_base64(stored[name], inner)
        elif isinstance(stored, list) and name.isdigit():
            stored[int(name)] = as_base64(stored[int(name)], inner)
    return stored


def restore(value: Any, stored: Any, notes: Notes, *, has_sets: bool) -> Any:
    """Apply the notes to a value that was just decoded, and put its sets in their stored order."""
    if type(value) in SCALARS or not (has_sets or notes is not NO_NOTES):
        return value
    if isinstance(value, datetime | time):
        # If a validator has converted it to another zone, keep that zone.
        if notes.zone and (not isinstance(stored, str) or msgspec.to_builtins(value) == stored):
            return in_zone(value, notes.zone)
        return value
    if isinstance(value, bytes | bytearray):
        decodings = _decodings(stored) if notes.encoding and isinstance(stored, str) else {}
        if notes.encoding in decodings and value in decodings.values():
            return type(value)(decodings[notes.encoding])
        return value
    if isinstance(value, set | frozenset):
        return _restore_set(value, stored, notes)
    changed, keys = {}, {}
    for key_or_field, name, part, text in _parts(value, stored):
        inner = notes.parts.get(name, NO_NOTES)
        if (restored := restore(part, text, inner, has_sets=has_sets)) is not part:
            changed[key_or_field] = restored
        if inner.key and isinstance(key_or_field, datetime | time):
            keys[key_or_field] = in_zone(key_or_field, inner.key)
    if notes.unset and is_model(value.__class__):
        value.__pydantic_fields_set__.difference_update(notes.unset)
    value = _with_parts_replaced(value, changed) if changed else value
    if keys:
        items = [(keys.get(key, key), part) for key, part in value.items()]
        value.clear()
        for key, part in items:
            value[key] = part
    return value


def _restore_set(value: Any, stored: Any, notes: Notes) -> Any:
    unseeded = all(map(sets.hashes_alike_everywhere, value))
    depends_on_seed = len(value) > 1 and not unseeded
    run = current_run()
    if run is not None and not notes.parts and run.keeps_builtin_set_order(depends_on_seed):
        return value
    positions = _positions(value, stored)
    unplaced = sorted((member for member in value if member not in positions), key=sort_key)
    if unplaced and notes.parts:
        raise ValueError("The members of a set no longer match the stored ones")
    members = [
        restore(member, stored[n], notes.parts.get(str(n), NO_NOTES), has_sets=True)
        for member, n in sorted(positions.items(), key=lambda pair: (pair[1], sort_key(pair[0])))
    ]
    members += [restore(member, None, NO_NOTES, has_sets=True) for member in unplaced]
    if members and unseeded and all(map(operator.is_, members, value)):
        return value  # The built-in order is the stored one, and is the same in every process.
    return sets.like(value, members)


def _with_parts_replaced(value: Any, changed: dict[Any, Any]) -> Any:
    if isinstance(value, tuple):
        return tuple.__new__(type(value), (changed.get(n, part) for n, part in enumerate(value)))
    for key_or_field, part in changed.items():
        if isinstance(value, dict | list | deque):
            value[key_or_field] = part
        elif isinstance(value, Struct):
            force_setattr(value, key_or_field, part)
        elif is_model(value.__class__):
            for held in (vars(value), value.__pydantic_extra__, value.__pydantic_private__):
                if held and key_or_field in held:
                    held[key_or_field] = part
        else:
            object.__setattr__(value, key_or_field, part)
    return value
