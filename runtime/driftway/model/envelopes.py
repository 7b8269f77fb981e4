"""The payload boundary: events to stored text and back, through the user's codec if there is one.

Workers, queries, clients and release tools all go through `PayloadEnvelope`. With a codec, the text
is an envelope. This is a stored format:

    {"outline": {"type": "SignalReceived", "id": "7", "name": "pay", "args": ["(sealed)"]},
     "sealed": "<the whole event, through the codec, in base64>"}

No event decoder accepts an envelope, so code that forgets to open one fails and cannot misread it.
The `outline` is the event with the user's data redacted, for readers that have no key.

Text that refers to blobs is an envelope too. Its `sealed` starts with a list of them, in which a
blob that stands for a payload has its size. With no codec, the `outline` is the event itself:

    {"outline": {...}, "sealed": "blobs <id>:<size>,<id>;<base64, if there is a codec>"}

`read` fails unless it is given those blobs, so code that forgets to load them cannot misread it.

A payload outside any event, such as progress or a stream's items, has no envelope. If it has a
`Blob`, the same list comes before it.
"""

import hashlib
import re
from base64 import b64encode
from binascii import a2b_base64
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, Final, Protocol, TypeVar, runtime_checkable

import msgspec
from msgspec import Raw, Struct
from msgspec.structs import replace

from driftway.model.blob_references import (
    BLOB_PREFIX,
    BlobError,
    Value,
    mentions,
    placeholders_in,
    with_placeholders,
    with_values,
    without_lookalikes,
)
from driftway.model.errors import UsageError
from driftway.model.events import to_text
from driftway.model.failures import Failure
from driftway.model.payloads.serializer import one_line

T = TypeVar("T")

SEALED: Final = "(sealed)"
"""Shown in place of a payload that this process cannot decode."""

_REDACTED_VALUE = Raw(to_text(SEALED))
_REDACTED_ARGS = Raw(to_text([SEALED]))
_USER_TEXT_FIELDS = frozenset(("reason", "message", "traceback", "call"))
_HEAD, _MIDDLE, _TAIL = '{"outline":', ',"sealed":"', '"}'
_BLOBS = "blobs "
# An envelope can be nested: SQL wraps one event as a turn, and a child's outcome as `ChildClosed`.
_ENVELOPE_START = re.compile(r'(\[|\{"type":"ChildClosed","step":\d+,"outcome":)?\{"outline":')
SQL_PATTERNS: Final = f"^{_ENVELOPE_START.pattern}", _MIDDLE, _BLOBS
"""What the routines need to find an envelope's list of blobs."""
_VALUE_PREFIX = "sealed "
"""Marks an encoded standalone value. It is not JSON, so no user's value can be mistaken for it."""
_PROBE = b'{"probe":"\xc3\xa9"}'


@runtime_checkable
class PayloadCodec(Protocol):
    """Encodes payloads before they are stored and decodes them after, quickly and with no I/O.

    `decode` must raise on bytes that it cannot read. A codec may also have an `identity`: a string
    that differs whenever two instances can read different data, such as the ids of its keys. If it
    has several keys, its `encoding_identity` names the one that encodes.

    ```python
    class Compressed:
        def encode(self, data: bytes) -> bytes:
            return zlib.compress(data)

        def decode(self, data: bytes) -> bytes:
            return zlib.decompress(data)


    client = Client(payload_codec=Compressed())
    ```
    """

    def encode(self, data: bytes, /) -> bytes: ...
    def decode(self, data: bytes, /) -> bytes: ...


class SealedError(UsageError):
    """A payload needs a codec, and this process has none, lacks the key, or its codec failed.

    ```python
    try:
        result = await run.result()
    except SealedError:
        print("Set DW_PAYLOAD_CODEC and its keys to read this result.")
    ```
    """


def redact(value: Any, field: str = "") -> Any:
    """Return the value with all of the user's data replaced by placeholders."""
    if isinstance(value, Raw):
        return value and (_REDACTED_ARGS if field == "args" else _REDACTED_VALUE)
    if isinstance(value, Failure):
        return Failure(value.type, SEALED, retryable=value.retryable)
    if isinstance(value, Struct):
        names = value.__struct_fields__
        return replace(value, **{name: redact(getattr(value, name), name) for name in names})
    if field == "ignored":  # The paths may hold the keys of the user's dicts.
        return ()
    if isinstance(value, list | tuple):
        return value and type(value)(map(redact, value))
    if field == "headers":
        return None
    return SEALED if value and field in _USER_TEXT_FIELDS else value


class PayloadEnvelope:
    """Converts between events and stored text. With no codec, the text is plain JSON."""

    __slots__ = ("codec", "encoder", "write")

    def __init__(self, codec: PayloadCodec | None = None) -> None:
        self.codec = codec
        self.encoder = ""
        """A short digest of the codec and the key that encode here. Empty if there is no codec."""
        if codec is not None:
            name = getattr(codec, "encoding_identity", None) or _identity(codec)
            self.encoder = hashlib.sha256(f"{name}".encode()).hexdigest()[:8]
        self.write: Callable[[Any], str] = _plain if codec is None else self._wrap
        """Return the text to store for an event, a list of them, a start or a block.

        Its payloads stay in the text. `store.blobs.writing` moves large ones out.
        """
        if codec is not None and self._decode(self._encode(_PROBE)) != _PROBE:
            raise UsageError("The payload codec does not decode what it encodes. Fix the codec.")

    def digest_with_codec(self, code: str) -> str:
        """Mix the codec into a source digest, so that workers with other keys get to try a run."""
        if (codec := self.codec) is None:
            return code
        return hashlib.sha256(f"{code} {_identity(codec)}".encode()).hexdigest()[: len(code)]

    def write_with_blobs(self, value: object, blob_of: Callable[[Raw], str | None]) -> str:
        """Like `write`, with a placeholder for each payload that `blob_of` has a blob's id for."""
        return self._write_listing(*with_placeholders(value, blob_of))

    def read(self, decoder: Callable[[str], T], text: str, values: Mapping[str, Value] = {}) -> T:
        """Decode stored text. Raises `SealedError` if it is an envelope that cannot be opened.

        `values` must have each of `blobs_of(text)`. `store.blobs.loading` provides them.
        """
        try:
            return decoder(text)
        except msgspec.DecodeError:
            if not _ENVELOPE_START.match(text):
                raise
        decoded, ids = decoder(self.open(text)), blobs_of(text)
        if missing := ids.keys() - values.keys():
            raise BlobError(f"A payload is in the blob {min(missing)}, which was not loaded.")
        return with_values(decoded, {id: values[id].data for id in ids}) if ids else decoded

    def read_references(self, decoder: Callable[[str], T], text: str) -> T:
        """Like `read`, but payloads in blobs stay placeholders, for `write_references` to store."""
        return without_lookalikes(decoder(self.open(text)), blobs_of(text))

    def write_references(self, value: object) -> str:
        """Like `write`, for a value whose payloads all come from `read_references`."""
        return self._write_listing(value, placeholders_in(value))

    def _write_listing(self, value: object, sizes: Mapping[str, int]) -> str:
        return _plain(value, sizes) if self.codec is None else self._wrap(value, sizes)

    def show(self, decoder: Callable[[str], T], text: str) -> T:
        """Decode stored text for display. An envelope that cannot be opened comes back redacted.

        A payload that is in a blob comes back as its placeholder.
        """
        try:
            return decoder(self.open(text))
        except SealedError:
            before, redacted, _, after = _split(text)
            return decoder(before + redacted + after)

    def open(self, text: str) -> str:
        """Return the plain JSON in an envelope, with placeholders for payloads that are in blobs.

        Any other text is returned unchanged.
        """
        if not _ENVELOPE_START.match(text):
            return text
        before, outline, sealed, after = _split(text)
        sealed = sealed.rpartition(";")[2]
        return f"{before}{self._decode(sealed).decode() if sealed else outline}{after}"

    def unseal(self, text: str) -> str:
        """Return the text as it would be stored with no codec."""
        if not blobs_of(text):
            return self.open(text)
        before, outline, sealed, after = _split(text)
        listed, _, sealed = sealed.rpartition(";")
        plain = self._decode(sealed).decode() if sealed else outline
        return f"{before}{_HEAD}{plain}{_MIDDLE}{listed};{_TAIL}{after}"

    def write_value(self, data: bytes) -> str:
        """Return the text to store for a payload outside any event, such as saved progress."""
        text = data.decode() if self.codec is None else _VALUE_PREFIX + self._encode(data)
        return _list_blobs(data, {}) + text

    def read_value(self, text: str) -> bytes:
        if text.startswith(_BLOBS):
            text = text.partition(";")[2]
        return (
            self._decode(text[len(_VALUE_PREFIX) :])
            if text.startswith(_VALUE_PREFIX)
            else text.encode()
        )

    def show_value(self, text: str) -> Raw:
        """Like `read_value`, for display. A value that cannot be decoded comes back redacted."""
        try:
            return Raw(self.read_value(text))
        except SealedError:
            return _REDACTED_VALUE

    def _wrap(self, value: object, sizes: Mapping[str, int] = {}) -> str:
        data, redacted = to_text(value).encode(), to_text(redact(value))
        if data == redacted.encode():
            return redacted
        sealed = _list_blobs(data, sizes) + self._encode(data)
        del data  # A turn can be hundreds of megabytes, so few copies may exist at once.
        return f"{_HEAD}{redacted}{_MIDDLE}{sealed}{_TAIL}"

    def _encode(self, data: bytes) -> str:
        return b64encode(self.encode_bytes(data)).decode()

    def encode_bytes(self, data: bytes) -> bytes:
        """Pass bytes through the codec, if there is one."""
        try:
            return data if self.codec is None else self.codec.encode(data)
        except Exception as error:
            # Name only the class: this error is stored unencoded, and its text may quote a payload.
            raise SealedError(
                f"The payload codec raised {type(error).__name__} while encoding. Fix the codec."
            ) from error

    def decode_bytes(self, data: bytes) -> bytes:
        """Undo `encode_bytes` of a process that had a codec."""
        with self._decoding() as codec:
            return codec.decode(data)

    def _decode(self, sealed: str) -> bytes:
        with self._decoding() as codec:
            data = codec.decode(a2b_base64(sealed))  # b64decode would copy the text first.
            msgspec.json.decode(data.decode(), type=Raw)  # A wrong key may produce garbage.
        return data

    @contextmanager
    def _decoding(self) -> Iterator[PayloadCodec]:
        if self.codec is None:
            raise SealedError(
                "Cannot decode a payload: this process has no codec. Set DW_PAYLOAD_CODEC."
            )
        try:
            yield self.codec
        except Exception as error:
            raise SealedError(
                f"Cannot decode a payload with this codec: {one_line(error)}. "
                "Give this process the codec and the key that encoded it."
            ) from error


def _identity(codec: PayloadCodec) -> object:
    return getattr(codec, "identity", type(codec).__qualname__)


def _plain(value: object, sizes: Mapping[str, int] = {}) -> str:
    text = to_text(value)
    if (sizes or BLOB_PREFIX in text) and (listed := _list_blobs(text.encode(), sizes)):
        return f"{_HEAD}{text}{_MIDDLE}{listed}{_TAIL}"
    return text


def _list_blobs(data: bytes, sizes: Mapping[str, int]) -> str:
    entries = [f"{id}:{size}" for id, size in sizes.items()]
    if BLOB_PREFIX.encode() in data:
        entries += sorted(mentions(data) - sizes.keys())
    return f"{_BLOBS}{','.join(entries)};" if entries else ""


def _blob_list(text: str) -> str:
    if not _ENVELOPE_START.match(text):
        return ""
    start = text.rfind(_MIDDLE) + len(_MIDDLE)
    if not text.startswith(_BLOBS, start):
        return ""
    return text[start + len(_BLOBS) : text.index(";", start)]


def has_blobs(text: str) -> bool:
    """Whether stored text refers to any blob, be it a payload's or a `Blob` in a payload."""
    return bool(_blob_list(text))


def blobs_of(text: str) -> dict[str, int]:
    """Return the size of each payload that stored text keeps in a blob, by the blob's id."""
    if not (listed := _blob_list(text)):
        return {}
    entries = (entry.partition(":") for entry in listed.split(","))
    return {id: int(size) for id, _, size in entries if size}


def _split(text: str) -> tuple[str, str, str, str]:
    """Return the text before an envelope, its redacted and encoded parts, and the text after."""
    before, _, rest = text.partition(_HEAD)
    redacted, _, rest = rest.rpartition(_MIDDLE)
    sealed, _, after = rest.partition(_TAIL)
    return before, redacted, sealed, after


NO_CODEC: Final = PayloadEnvelope()
