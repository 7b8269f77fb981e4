"""A payload codec that encrypts, with keys that can be rotated."""

import hashlib
import os
from base64 import b64decode
from collections.abc import Iterable

from driftway.model.errors import UsageError
from driftway.model.names import trim

try:
    from cryptography.exceptions import InvalidTag
    from cryptography.hazmat.primitives.ciphers.aead import AESGCM
    from cryptography.hazmat.primitives.hashes import SHA256
    from cryptography.hazmat.primitives.kdf.hkdf import HKDFExpand
except ModuleNotFoundError as error:
    raise UsageError("Encryption needs cryptography. Install driftway[encryption].") from error

_FORMAT = b"\x01"
_KEY_BYTES = 32
_ID_BYTES = 8
_SALT_BYTES = 24
_NAMED = len(_FORMAT) + _ID_BYTES
_HEADER = _NAMED + _SALT_BYTES
_NONCE = bytes(12)
"""No derived key is used twice."""
_CURE = "Make one with `openssl rand -base64 32`."


class Encryption:
    """AES-256-GCM. The first key seals, and each of them opens.

    Keys are 32 bytes in base64. By default they come from `DW_PAYLOAD_KEYS`, a comma list.

        Client(payload_codec=Encryption([new_key, old_key]))
    """

    def __init__(self, keys: Iterable[str] | str | None = None) -> None:
        if keys is None:
            keys = os.environ.get("DW_PAYLOAD_KEYS", "")
        texts = keys.replace(",", " ").split() if isinstance(keys, str) else keys
        found = [_key(text, number) for number, text in enumerate(texts, 1)]
        if not found:
            raise UsageError(f"Encryption has no key. Set DW_PAYLOAD_KEYS. {_CURE}")
        self._keys = {_id_of(key): key for key in found}
        self._sealing = _id_of(found[0])
        self.identity = ",".join(sorted(id.hex() for id in self._keys))

    def encode(self, data: bytes) -> bytes:
        header = _FORMAT + self._sealing + os.urandom(_SALT_BYTES)
        return header + _cipher(self._keys[self._sealing], header).encrypt(_NONCE, data, None)

    def decode(self, data: bytes) -> bytes:
        if not data.startswith(_FORMAT):
            raise ValueError("another codec sealed it")
        id = data[len(_FORMAT) : _NAMED]
        if id not in self._keys:
            raise LookupError(f"it needs the key {id.hex()}, and this process has {self.identity}")
        try:
            return _cipher(self._keys[id], data[:_HEADER]).decrypt(_NONCE, data[_HEADER:], None)
        except InvalidTag:
            raise ValueError("it has been altered") from None


def _cipher(key: bytes, header: bytes) -> AESGCM:
    """A key for each message: with random nonces, one would wear out after 2**32 of them."""
    return AESGCM(HKDFExpand(SHA256(), _KEY_BYTES, header).derive(key))


def _id_of(key: bytes) -> bytes:
    return hashlib.sha256(b"driftway key id" + key).digest()[:_ID_BYTES]


def _key(text: str, number: int) -> bytes:
    try:
        key = b64decode(trim(text).strip("\"'"), altchars=b"-_", validate=True)
    except (ValueError, TypeError):
        key = b""
    if len(key) != _KEY_BYTES:
        raise UsageError(f"Payload key {number} is not {_KEY_BYTES} bytes in base64. {_CURE}")
    return key
