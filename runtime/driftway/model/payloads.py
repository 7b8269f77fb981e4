"""Values as JSON, by their annotations. A value that would come back changed is refused."""

import dataclasses
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import msgspec
from msgspec import Raw

from driftway.model.errors import DefinitionError, PayloadError
from driftway.model.limits import MIB, PAYLOAD_BYTES

_encode = msgspec.json.Encoder().encode


def check_size(data: bytes, what: str) -> bytes:
    if len(data) > PAYLOAD_BYTES:
        raise PayloadError(
            f"{what}: {len(data):,} bytes of JSON is over the limit of {PAYLOAD_BYTES // MIB} MiB. "
            "Store the data elsewhere and pass a reference to it."
        )
    return data


def _to_json(value: object, what: str) -> bytes:
    try:
        return check_size(_encode(value), what)
    except PayloadError:
        raise
    except RecursionError:
        raise PayloadError(f"{what} is nested too deeply, or contains itself.") from None
    except (TypeError, ValueError, OverflowError) as error:
        raise PayloadError(
            f"{what} cannot be encoded: {error}. Use JSON values, dataclasses or msgspec structs."
        ) from None


def _members(value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, Mapping):
        return ((f"[{key!r}]", member) for key, member in value.items())
    if isinstance(value, list | tuple | set | frozenset):
        return ((f"[{index}]", member) for index, member in enumerate(value))
    if isinstance(value, msgspec.Struct):
        return ((f".{name}", getattr(value, name)) for name in value.__struct_fields__)
    if dataclasses.is_dataclass(value):
        return ((f".{f.name}", getattr(value, f.name)) for f in dataclasses.fields(value))
    return iter(())


def _refuse_nan(value: object, what: str, path: str = "$") -> None:
    """msgspec writes NaN and infinity as null, without a word."""
    if isinstance(value, float) and not math.isfinite(value):
        raise PayloadError(
            f"{what} has {value} at {path}, which JSON cannot hold. Use None or a string."
        )
    for step, member in _members(value):
        _refuse_nan(member, what, path + step)


def _change(value: Any, back: Any, path: str = "$") -> str | None:
    """Where and how `back` differs from `value`, other than as its annotation asked."""
    if value == back:
        return None
    if type(value) is not type(back):
        if type(value) in (dict, list, str, int):
            return None  # JSON handed in for a richer type, such as a dict for a dataclass.
        return f"the {type(value).__name__} at {path} would come back as {type(back).__name__}"
    ours, theirs = dict(_members(value)), dict(_members(back))
    if not ours or ours.keys() != theirs.keys():
        return f"{value!r:.60} at {path} would come back as {back!r:.60}"
    changes = (_change(member, theirs[step], path + step) for step, member in ours.items())
    return next(filter(None, changes), None)


def encode_untyped(value: object, what: str) -> bytes:
    """JSON for a receiver whose annotation is not known here."""
    data = _to_json(value, what)
    if b"null" in data:
        _refuse_nan(value, what)
    return data


def encode_untyped_args(args: Sequence[object], what: str) -> Raw:
    parts = [encode_untyped(value, f"Argument {n} of {what}") for n, value in enumerate(args, 1)]
    return join_args(parts, what)


def join_args(parts: Sequence[bytes], what: str) -> Raw:
    return Raw(check_size(b"[%b]" % b",".join(parts), f"The arguments of {what}"))


class Codec:
    """Encodes and decodes the values of one annotation. `what` starts each of its errors."""

    __slots__ = ("_decode", "what")

    def __init__(self, annotation: Any, what: str) -> None:
        self.what = what
        try:
            self._decode = msgspec.json.Decoder(annotation).decode
        except (TypeError, NameError) as error:
            raise DefinitionError(f"{what} has a type that cannot be stored: {error}") from None

    def encode(self, value: object) -> bytes:
        data = _to_json(value, self.what)
        try:
            back = self.decode(data)
        except PayloadError:
            _refuse_nan(value, self.what)
            raise
        if back != value:
            _refuse_nan(value, self.what)
            if change := _change(value, back):
                raise PayloadError(f"{self.what}: {change}. Annotate it with its exact type.")
        return data

    def decode(self, data: bytes | Raw) -> Any:
        try:
            return self._decode(data)
        except (msgspec.DecodeError, RecursionError) as error:
            raise PayloadError(f"{self.what} does not fit its annotation: {error}") from None


UNTYPED = Codec(Any, "The value")
