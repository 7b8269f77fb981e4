"""How stored text refers to blobs. This is a stored format.

A large payload is replaced by a placeholder, and its envelope lists the blob's id and size. A
`Blob` inside a payload is listed by its id alone, since readers do not load it.
"""

import re
from collections.abc import Callable, Container, Iterator, Mapping
from typing import Any, Final, TypeVar

from msgspec import Raw, Struct
from msgspec.structs import replace

from driftway.model.errors import DriftwayError
from driftway.model.failures import Failure

T = TypeVar("T")

BLOB_PREFIX: Final = "driftway-blob:"
"""Starts the id in the JSON of a `Blob`."""

_MENTION = re.compile(rb'"%b([0-9a-f]{32})"' % BLOB_PREFIX.encode())
MENTION_BYTES: Final = len(BLOB_PREFIX) + 34
_PLACEHOLDER = re.compile(
    rb'(?:\[|\{"\*\*":)?"\(blob ([0-9a-f]{32}), ([0-9][0-9,]{0,14}) bytes\)"[]}]?'
)


class BlobError(DriftwayError):
    """A large value is missing from its store, or has been altered there.

    ```python
    try:
        report = await run.result()
    except BlobError:
        print("Restore the blob from a backup.")
    ```
    """


class Value(Struct, frozen=True):
    """The JSON of a payload that has a blob."""

    id: str
    data: bytes
    depth: int = 0
    base: str | None = None
    encoder: str = ""
    """The `PayloadEnvelope.encoder` that stored it."""


def mentions(data: bytes | memoryview) -> set[str]:
    """Return the id of each `Blob` in this JSON."""
    return {id.decode() for id in _MENTION.findall(data)}


def payloads_in(value: Any) -> Iterator[tuple[Struct, Raw]]:
    """Yield each payload in an event, a start or a list of them, with the struct that has it."""
    if isinstance(value, (list, tuple)):
        for item in value:
            yield from payloads_in(item)
    elif isinstance(value, Struct) and not isinstance(value, Failure):
        for name in _payload_fields(type(value)):
            field = getattr(value, name)
            if type(field) is Raw:
                yield value, field
            elif field:
                yield from payloads_in(field)


def _payload_fields(kind: type[Struct]) -> list[str]:
    if kind not in _FIELDS:
        _FIELDS[kind] = [name for name in kind.__struct_fields__ if name in _PAYLOAD_FIELDS]
    return _FIELDS[kind]


_PAYLOAD_FIELDS = frozenset(
    ("args", "keywords", "result", "carried", "task", "outcome", "finished")
)
"""The fields of events that are a payload, or that lead to one."""
_FIELDS: dict[type, list[str]] = {}


def _map_payloads(value: Any, change: Callable[[Raw, str], Raw], field: str = "") -> Any:
    if type(value) is Raw:
        return change(value, field)
    if isinstance(value, list | tuple):
        return type(value)(_map_payloads(item, change) for item in value)
    if isinstance(value, Struct) and (names := _payload_fields(type(value))):
        return replace(value, **{n: _map_payloads(getattr(value, n), change, n) for n in names})
    return value


def with_placeholders(value: T, blob_of: Callable[[Raw], str | None]) -> tuple[T, dict[str, int]]:
    """Replace each payload that has a blob. Also return the size of each of those, by blob id."""
    sizes: dict[str, int] = {}

    def change(payload: Raw, field: str) -> Raw:
        if (id := blob_of(payload)) is None:
            return _escaped(payload)
        sizes[id] = len(payload)
        text = f'"(blob {id}, {len(payload):,} bytes)"'
        # It keeps the payload's shape, so that it can be displayed like one.
        return Raw({"args": f"[{text}]", "keywords": f'{{"**":{text}}}'}.get(field, text))

    return _map_payloads(value, change), sizes


def _escaped(payload: Raw) -> Raw:
    """Return the same JSON, written so that it cannot be taken for a placeholder."""
    return Raw(bytes(payload).replace(b"(", b"\\u0028")) if placeholder_id(payload) else payload


def without_lookalikes(value: T, ids: Container[str]) -> T:
    """Escape each payload that reads like a placeholder, except those of these blobs."""
    changed: T = _map_payloads(value, lambda p, _: p if placeholder_id(p) in ids else _escaped(p))
    return changed


def placeholders_in(value: object) -> dict[str, int]:
    """Return the size of each payload that a placeholder stands for, by blob id."""
    found = (_PLACEHOLDER.fullmatch(payload) for _, payload in payloads_in(value))
    return {each[1].decode(): int(each[2].replace(b",", b"")) for each in found if each}


def placeholder_id(payload: Raw) -> str | None:
    """Return the id of the blob that a payload stands for, if it is a placeholder."""
    found = _PLACEHOLDER.fullmatch(payload)
    return found[1].decode() if found else None


def with_values(value: T, data: Mapping[str, bytes]) -> T:
    """Replace each placeholder by its blob's JSON, which is not copied."""

    def change(payload: Raw, _: str) -> Raw:
        id = placeholder_id(payload)
        return Raw(data[id]) if id is not None and id in data else payload

    changed: T = _map_payloads(value, change)
    return changed
