"""Values as JSON, by their annotations. A value that would come back changed is refused."""

from collections.abc import Callable, Sequence
from typing import Any

import msgspec
from msgspec import Raw

from driftway.model.decoders import decoder_for
from driftway.model.errors import DefinitionError, PayloadError
from driftway.model.limits import PAYLOAD_BYTES
from driftway.model.pydantic_models import dump_model, is_model, load_model
from driftway.model.values import (
    HAS_OWN_EQUALITY,
    NOT_CANONICAL,
    TOO_BIG,
    RefusalError,
    canonical,
    difference,
    is_json_value,
    place_of,
    survey,
)

UNRESOLVED = "Define or import the type at module level, outside `if TYPE_CHECKING`."


class _UnknownTypeError(Exception):
    """Carries the object that has no JSON form."""


def _write_custom(value: Any) -> Raw:
    if not is_model(value.__class__):
        raise _UnknownTypeError(value)
    return Raw(dump_model(value))


def _write_checked(value: object) -> Raw:
    """With no annotation to read it back by, a model is read back by its own class."""
    data = _write_custom(value)
    if found := difference(value, load_model(type(value), bytes(data))):
        raise RefusalError(f"at {type(value).__name__}{found[0]} {found[1]}")
    return data


_encode = msgspec.json.Encoder(enc_hook=_write_custom).encode
_encode_checked = msgspec.json.Encoder(enc_hook=_write_checked).encode
_parse = msgspec.json.Decoder().decode


def one_line(error: BaseException) -> str:
    """The text of an error from a library or from a user's validator, fit to quote."""
    text = " ".join(str(error)[:600].split()).rstrip(".") or type(error).__name__
    return text if text.isprintable() else repr(text)[1:-1]


def brief(data: Raw, most: int) -> str:
    """The start of some JSON, to show."""
    text = str(memoryview(data)[:most], "utf-8", "ignore")
    return text if len(data) <= most else f"{text}..."


def check_size(data: bytes, what: str) -> bytes:
    if len(data) > PAYLOAD_BYTES:
        raise PayloadError(f"{what}: {len(data):,} bytes of JSON is {TOO_BIG}")
    return data


def _to_json(value: object, what: str, encode: Callable[[Any], bytes]) -> tuple[bytes, int]:
    """The JSON, and the flags of `survey`."""
    try:
        kind = type(value)
        if kind is int or value is None or (type(value) is str and len(value) < PAYLOAD_BYTES):
            flags = 0
        else:
            flags = survey(value, check_keys=encode is _encode_checked)
        data = encode(canonical(value, encode) if flags & NOT_CANONICAL else value)
    except RefusalError as refusal:
        raise PayloadError(f"{what} {refusal}") from None
    except _UnknownTypeError as error:
        part = error.args[0]
        if is_json_value(part):
            raise PayloadError(
                f"{what} has {type(part).__name__} as the key of a dict, which JSON cannot hold. "
                "Use str, int, UUID, date or enum keys, or a list of pairs."
            ) from None
        raise PayloadError(
            f"{what} has {type(part).__name__} at {place_of(part, value)}, which cannot be "
            "encoded. Convert it to JSON values, a dataclass, a struct or a pydantic model."
        ) from None
    except UnicodeEncodeError as error:
        raise PayloadError(
            f"{what} has the lone surrogate {error.object[error.start]!r} at "
            f"{place_of(error.object, value)}, which is not text. Pass bytes, or replace it."
        ) from None
    except Exception as error:  # A user's serializer may raise anything.
        if "integer string conversion" in str(error):
            raise PayloadError(f"{what} has an integer of too many digits. Pass hex().") from None
        raise PayloadError(
            f"{what} cannot be encoded: {one_line(error)}. Convert that part to a string."
        ) from None
    if len(data) > PAYLOAD_BYTES:
        check_size(data, what)
    return data, flags


def encode_untyped(value: object, what: str) -> bytes:
    """JSON for a receiver whose annotation is not known here."""
    data = _to_json(value, what, _encode_checked)[0]
    try:
        _parse(data)
    except msgspec.DecodeError as error:
        raise PayloadError(
            f"{what} could not be read back: {one_line(error)}. Convert that part to a string."
        ) from None
    return data


def encodes_as(args: Sequence[object], stored: Raw) -> bool:
    """A quick look, with none of the checks. False does not prove that they differ."""
    try:
        return Raw(_encode(args)) == stored
    except Exception:  # A user's serializer may raise anything.
        return False


def encode_untyped_args(args: Sequence[object], what: str) -> Raw:
    parts = [encode_untyped(value, f"Argument {n} of {what}") for n, value in enumerate(args, 1)]
    return join_args(parts, what)


def join_args(parts: Sequence[bytes], what: str) -> Raw:
    data = b"[%b]" % b",".join(parts)
    if len(data) > PAYLOAD_BYTES:
        check_size(data, f"The arguments of {what}")
    return Raw(data)


class Codec:
    """Encodes and decodes the values of one annotation. `what` starts each of its errors."""

    __slots__ = ("_decode", "what")

    def __init__(self, annotation: Any, what: str) -> None:
        self.what = what
        try:
            self._decode = decoder_for(annotation)
        except NameError as error:
            raise DefinitionError(
                f"{what} has a type that cannot be resolved: {one_line(error)}. {UNRESOLVED}"
            ) from None
        except Exception as error:  # An annotation that is a string is code, and is run.
            raise DefinitionError(
                f"{what} has a type that cannot be stored: {one_line(error)}. Change the type."
            ) from None

    def encode(self, value: object) -> bytes:
        """The value's JSON, once it has been read back and found equal."""
        data, flags = _to_json(value, self.what, _encode)
        back = self.decode(data)
        try:
            if not flags & HAS_OWN_EQUALITY and back == value:
                return data
        except ArithmeticError:  # A signalling Decimal refuses to be compared.
            pass
        if found := difference(value, back):
            raise PayloadError(f"{self.what} at ${found[0]} {found[1]}")
        return data

    def decode(self, data: bytes | Raw) -> Any:
        try:
            return self._decode(data)
        except RefusalError as refusal:
            raise PayloadError(f"{self.what} {refusal}") from None
        except Exception as error:  # A user's __post_init__ or validator may raise anything.
            raise PayloadError(
                f"{self.what} does not fit its annotation: {one_line(error)}. "
                "Change the value or the annotation."
            ) from None


UNTYPED = Codec(Any, "The value")
