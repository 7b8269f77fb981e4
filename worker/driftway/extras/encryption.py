"""A payload codec that encrypts, with keys that can be rotated."""

import hashlib
import os
from base64 import b64decode
from collections.abc import Iterable

from driftway.model.config.settings import read_variable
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
_ID_END = len(_FORMAT) + _ID_BYTES
_HEADER_BYTES = _ID_END + _SALT_BYTES
_NONCE = bytes(12)
"""A fixed nonce is safe, because each message is encrypted with its own derived key."""
_KEY_ADVICE = "Make one with `openssl rand -base64 32`."


class Encryption:
    """A payload codec that encrypts with AES-256-GCM.

    The first key encrypts, and any of the keys decrypts. Each key is 32 bytes in base64. By default
    the keys come from `DW_PAYLOAD_KEYS`, a comma-separated list.

    ```python
    client = Client(payload_codec=Encryption([new_key, old_key]))
    ```
    """

    def __init__(self, keys: Iterable[str] | str | None = None) -> None:
        if keys is None:
            keys = read_variable("DW_PAYLOAD_KEYS") or ""
        texts = keys.replace(",", " ").split() if isinstance(keys, str) else keys
        found = [_parse_key(text, number) for number, text in enumerate(texts, 1)]
        if not found:
            raise UsageError(f"Encryption has no key. Set DW_PAYLOAD_KEYS. {_KEY_ADVICE}")
        self._keys = {_id_of(key): key for key in found}
        self._encryption_key_id = _id_of(found[0])
        self.encoding_identity = self._encryption_key_id.hex()
        self.identity = ",".join(sorted(id.hex() for id in self._keys))

    def encode(self, data: bytes) -> bytes:
        """Encrypt a payload with the first key."""
        header = _FORMAT + self._encryption_key_id + os.urandom(_SALT_BYTES)
        return header + _cipher(self._keys[self._encryption_key_id], header).encrypt(
            _NONCE, data, None
        )

    def decode(self, data: bytes) -> bytes:
        """Decrypt a payload with the key that its header names."""
        if not data.startswith(_FORMAT):
            raise ValueError("another codec encoded it")
        id = data[len(_FORMAT) : _ID_END]
        if id not in self._keys:
            raise LookupError(f"it needs the key {id.hex()}, and this process has {self.identity}")
        try:
            return _cipher(self._keys[id], data[:_HEADER_BYTES]).decrypt(
                _NONCE, memoryview(data)[_HEADER_BYTES:], None
            )
        except InvalidTag:
            raise ValueError("it has been altered") from None


def _cipher(key: bytes, header: bytes) -> AESGCM:
    """Derive a key for one message. One key with random nonces is safe only for 2**32 messages."""
    return AESGCM(HKDFExpand(SHA256(), _KEY_BYTES, header).derive(key))


def _id_of(key: bytes) -> bytes:
    return hashlib.sha256(b"driftway key id" + key).digest()[:_ID_BYTES]


def _parse_key(text: str, number: int) -> bytes:
    try:
        key = b64decode(trim(text).strip("\"'"), altchars=b"-_", validate=True)
    except (ValueError, TypeError):
        key = b""
    if len(key) != _KEY_BYTES:
        raise UsageError(f"Payload key {number} is not {_KEY_BYTES} bytes in base64. {_KEY_ADVICE}")
    return key
