"""A blob's bytes. This is a stored format.

A blob is one line of JSON, its `Header`, and then a zstd frame that has been through the codec. It
is one of three kinds:

- A whole value, or one part of a value, of at most `PART_BYTES`.
- A delta: a value that was compressed against another, its `base`, and so holds only what is new.
- A list of `parts`, with no frame.

Its id is the SHA-256 of those bytes, cut to 128 bits. As that is taken after the codec, the id says
nothing about encrypted content, and a blob can be checked without a key.

These functions are slow for large values, but release the GIL, so callers run them in a thread.
"""

import hashlib
import sys
from typing import Final

import msgspec
from msgspec import Struct

from driftway.model.blob_references import BlobError, Value
from driftway.model.envelopes import PayloadEnvelope, SealedError
from driftway.model.limits import MIB

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

PART_BYTES: Final = 4 * MIB


class Header(Struct, frozen=True, omit_defaults=True):
    base: str | None = None
    depth: int = 0
    """How many deltas lie between this value and a whole one."""
    parts: tuple[str, ...] = ()
    encoder: str = ""
    """The `PayloadEnvelope.encoder` that the frame went through, if any."""

    def value(self, id: str, data: bytes) -> Value:
        return Value(id, data, self.depth, self.base, self.encoder)


class StoredBlob(Struct, frozen=True):
    id: str
    header: Header
    data: bytes
    """All of its bytes, including the header's line."""


def _id_of(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:32]


def _blob(header: Header, frame: bytes) -> StoredBlob:
    data = b"%b\n%b" % (msgspec.json.encode(header), frame)
    return StoredBlob(_id_of(data), header, data)


def _prefix(base: bytes) -> tuple[zstd.ZstdDict, int]:
    return zstd.ZstdDict(base, is_raw=True).as_prefix


def whole(data: memoryview, envelope: PayloadEnvelope) -> StoredBlob:
    frame = zstd.compress(data, options={zstd.CompressionParameter.checksum_flag: 1})
    return _blob(Header(encoder=envelope.encoder), envelope.encode_bytes(frame))


def is_too_deep(base: Value) -> bool:
    """Whether to store the next value whole. A reader may have to apply every delta since one was.

    Each delta costs it a copy of the value, so a small value may have more of them.
    """
    return base.depth >= 1000 or (base.depth >= 200 and base.depth * len(base.data) > 512 * MIB)


def delta(data: memoryview, base: Value, envelope: PayloadEnvelope) -> StoredBlob | None:
    """Return the value as a change to `base`, or None if they have too little in common."""
    parameter = zstd.CompressionParameter
    options: dict[int, int] = {
        parameter.checksum_flag: 1,
        parameter.window_log: max(len(data) + len(base.data), 1024).bit_length(),
        parameter.enable_long_distance_matching: 1,
    }
    frame = zstd.compress(data, options=options, zstd_dict=_prefix(base.data))
    if len(frame) > min(len(data) // 2, PART_BYTES):
        return None
    header = Header(base.id, base.depth + 1, encoder=envelope.encoder)
    return _blob(header, envelope.encode_bytes(frame))


def of_parts(parts: list[str], envelope: PayloadEnvelope) -> StoredBlob:
    return _blob(Header(parts=tuple(parts), encoder=envelope.encoder), b"")


def checked(id: str, data: bytes) -> StoredBlob:
    """Parse what a store returned for this id. Raises `BlobError` if it is anything else."""
    if _id_of(data) != id:
        raise BlobError(
            f"The blob {id} is corrupt: its content does not match its hash. "
            "Restore it from a backup, then repair the run."
        )
    return StoredBlob(id, msgspec.json.decode(data[: data.index(b"\n")], type=Header), data)


def content(chain: list[StoredBlob], base: bytes, envelope: PayloadEnvelope) -> bytes:
    """Return the JSON of the last of these blobs. Each may be a delta to the one before it."""
    for blob in chain:
        base = _decompress(blob, base, envelope)
    return base


def _decompress(blob: StoredBlob, base: bytes, envelope: PayloadEnvelope) -> bytes:
    frame = blob.data[blob.data.index(b"\n") + 1 :]
    if blob.header.encoder:
        frame = envelope.decode_bytes(frame)
    options: dict[int, int] = {zstd.DecompressionParameter.window_log_max: 30}
    try:
        return zstd.decompress(frame, _prefix(base) if blob.header.base else None, options)
    except zstd.ZstdError:  # Its hash is right, so the codec has returned garbage.
        raise SealedError(
            f"Cannot decode the blob {blob.id} with this codec. "
            "Give this process the codec and the key that encoded it."
        ) from None
