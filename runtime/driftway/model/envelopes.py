"""What a payload codec does to the JSON that is stored. The envelope is a stored format.

    {"outline": {"type": "SignalReceived", "id": "7", "name": "pay", "args": ["(sealed)"]},
     "sealed": "<the whole event, through the codec, in base64>"}

An envelope fits no decoder, so code that does not open it fails and never misreads it. The outline
is for SQL, and for people who have no key.
"""

import hashlib
import re
from base64 import b64decode, b64encode
from collections.abc import Callable
from typing import Any, Final, Protocol, TypeVar, runtime_checkable

import msgspec
from msgspec import Raw, Struct
from msgspec.structs import replace

from driftway.model.errors import UsageError
from driftway.model.events import to_text
from driftway.model.failures import Failure
from driftway.model.payloads.serializer import one_line

T = TypeVar("T")

SEALED: Final = "(sealed)"
"""Stands for a payload that this process cannot open."""

_VALUE = Raw(to_text(SEALED))
_ARGUMENTS = Raw(to_text([SEALED]))
_TEXTS = frozenset(("reason", "message", "traceback"))
_HEAD, _MIDDLE, _TAIL = '{"outline":', ',"sealed":"', '"}'
# SQL makes a turn of one event, and a parent's news of a child's outcome, by wrapping the text.
_OPENING = re.compile(r'(\[|\{"type":"ChildClosed","step":\d+,"outcome":)?\{"outline":')
_BARE = "sealed "
"""A user's value may be any JSON, so only what is not JSON can mark one."""
_PROBE = b'{"probe":"\xc3\xa9"}'


@runtime_checkable
class PayloadCodec(Protocol):
    """Turns bytes into other bytes and back, quickly and with no I/O.

    `decode` must raise on bytes that it cannot read. A codec may also have an `identity`: a string
    that differs whenever two instances can read different data, such as the ids of its keys.
    """

    def encode(self, data: bytes, /) -> bytes: ...
    def decode(self, data: bytes, /) -> bytes: ...


class SealedError(UsageError):
    """A payload went through a codec, and this process has none or cannot open it."""


def redact(value: Any, field: str = "") -> Any:
    """The value with none of the user's data."""
    if isinstance(value, Raw):
        return value and (_ARGUMENTS if field == "args" else _VALUE)
    if isinstance(value, Failure):
        return Failure(value.type, SEALED, retryable=value.retryable)
    if isinstance(value, Struct):
        names = value.__struct_fields__
        return replace(value, **{name: redact(getattr(value, name), name) for name in names})
    if isinstance(value, list | tuple):
        return value and type(value)(map(redact, value))
    if field == "headers":
        return None
    return SEALED if value and field in _TEXTS else value


class PayloadEnvelope:
    """Writes and reads stored JSON through a codec, or with none."""

    __slots__ = ("codec", "write")

    def __init__(self, codec: PayloadCodec | None = None) -> None:
        self.codec = codec
        self.write: Callable[[Any], str] = to_text if codec is None else self._wrap
        """The text to store for an event, a list of them, a start or a block."""
        if codec is not None and self._decode(self._encode(_PROBE)) != _PROBE:
            raise UsageError("The payload codec does not decode what it encodes. Mend it.")

    def digest_with_codec(self, code: str) -> str:
        """A digest of code with this codec, so that a run is left to workers with other keys."""
        if (codec := self.codec) is None:
            return code
        identity = getattr(codec, "identity", type(codec).__qualname__)
        return hashlib.sha256(f"{code} {identity}".encode()).hexdigest()[: len(code)]

    def read(self, decoder: Callable[[str], T], text: str) -> T:
        """Raises `SealedError` if the text is sealed and cannot be opened."""
        try:
            return decoder(text)
        except msgspec.DecodeError:
            if not _OPENING.match(text):
                raise
        return decoder(self.open(text))

    def show(self, decoder: Callable[[str], T], text: str) -> T:
        """For people: what cannot be opened comes as its outline."""
        try:
            return self.read(decoder, text)
        except SealedError:
            before, visible, _, after = _parts(text)
            return decoder(before + visible + after)

    def open(self, text: str) -> str:
        if not _OPENING.match(text):
            return text
        before, _, sealed, after = _parts(text)
        return before + self._decode(sealed).decode() + after

    def write_value(self, data: bytes) -> str:
        """The text to store for a payload that stands alone."""
        return data.decode() if self.codec is None else _BARE + self._encode(data)

    def read_value(self, text: str) -> bytes:
        return self._decode(text[len(_BARE) :]) if text.startswith(_BARE) else text.encode()

    def _wrap(self, value: object) -> str:
        text, visible = to_text(value), to_text(redact(value))
        if text == visible:
            return text
        return f"{_HEAD}{visible}{_MIDDLE}{self._encode(text.encode())}{_TAIL}"

    def _encode(self, data: bytes) -> str:
        assert self.codec is not None
        try:
            return b64encode(self.codec.encode(data)).decode()
        except Exception as error:
            # Only its class: this is stored unsealed, and its message may quote the payload.
            raise SealedError(
                f"The payload codec raised {type(error).__name__} as it encoded. Mend the codec."
            ) from error

    def _decode(self, sealed: str) -> bytes:
        if self.codec is None:
            raise SealedError(
                "A payload is sealed, and this process has no codec. Set DW_PAYLOAD_CODEC."
            )
        try:
            data = self.codec.decode(b64decode(sealed))
            msgspec.json.decode(data.decode(), type=Raw)  # A wrong key may give noise.
        except Exception as error:
            raise SealedError(
                f"A payload is sealed, and this codec cannot open it: {one_line(error)}. "
                "Give this process the codec and the key that sealed it."
            ) from error
        return data


def _parts(text: str) -> tuple[str, str, str, str]:
    """What is before an envelope, its outline, its sealed part, and what is after it."""
    before, _, rest = text.partition(_HEAD)
    visible, _, rest = rest.rpartition(_MIDDLE)
    sealed, _, after = rest.partition(_TAIL)
    return before, visible, sealed, after


NO_CODEC: Final = PayloadEnvelope()
