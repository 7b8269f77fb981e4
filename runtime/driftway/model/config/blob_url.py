"""Parsing `DW_BLOB_URL`. No error quotes it, because its options may be credentials."""

import importlib.util
import os
import re
from pathlib import Path
from typing import Final
from urllib.parse import unquote

from msgspec import Struct

from driftway.model.errors import UsageError

IN_POSTGRES: Final = "postgres"
"""The value of `DW_BLOB_URL` that means the same as none."""

_SCHEMES = {"s3": "s3", "gs": "gs", "gcs": "gs", "az": "az", "azure": "az"}
_URL = re.compile(r"(?P<scheme>\w+)://(?P<bucket>[^/?]*)(?P<path>[^?]*)\??(?P<options>.*)")
_ALIASES = {"endpoint_url": "endpoint"}


class BlobUrl(Struct, frozen=True):
    address: str
    """A folder's absolute path, or a bucket's URL without its options. It is safe to show."""
    options: tuple[tuple[str, str], ...] = ()

    @property
    def is_folder(self) -> bool:
        return self.address.startswith("/")

    def __repr__(self) -> str:
        return f"BlobUrl({self.address!r}, ...)"

    def __rich_repr__(self) -> list[tuple[str, str]]:
        return [("address", self.address)]


def parse_blob_url(text: str | None) -> BlobUrl | None:
    """Return None if blobs stay in Postgres."""
    if not text or text.lower() == IN_POSTGRES:
        return None
    if text.isprintable() and text.startswith(("/", "~/")):
        return BlobUrl(os.path.normpath(Path(text).expanduser()))
    parts = _URL.fullmatch(text) if text.isprintable() else None
    scheme = parts["scheme"].lower() if parts else ""
    if parts and scheme == "file" and parts["path"] and not (parts["bucket"] or parts["options"]):
        return BlobUrl(os.path.normpath(unquote(parts["path"])))
    if parts is None or scheme not in _SCHEMES:
        raise UsageError(
            "DW_BLOB_URL must be s3://BUCKET/PREFIX, gs://BUCKET/PREFIX, az://CONTAINER/PREFIX or "
            "the absolute path of a folder. For another S3 server, add ?endpoint=https://HOST."
        )
    if not re.fullmatch(r"[\w.-]+", parts["bucket"]) or re.search("[@#&]", parts["path"]):
        raise UsageError(
            "DW_BLOB_URL has a bucket or a prefix that cannot be read. Put a host in ?endpoint=, "
            "and credentials in the provider's own variables, such as AWS_ACCESS_KEY_ID."
        )
    if importlib.util.find_spec("obstore") is None:
        raise UsageError(
            "DW_BLOB_URL names a bucket, which needs obstore. Install Driftway's extra `objects`."
        )
    address = f"{_SCHEMES[scheme]}://{parts['bucket']}{parts['path'].rstrip('/')}"
    return BlobUrl(address, tuple(map(_option, filter(None, parts["options"].split("&")))))


def _option(text: str) -> tuple[str, str]:
    name, _, value = (part.strip() for part in text.partition("="))
    if not value:
        raise UsageError("DW_BLOB_URL has an option with no value. Write each as NAME=VALUE.")
    # Not `parse_qs`, which would turn the '+' in a key into a space.
    return _ALIASES.get(name.lower(), name.lower()), unquote(value)
