"""The places other than Postgres for the bytes of blobs: a folder, or a bucket."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Protocol

from anyio.to_thread import run_sync

from driftway.model.config.blob_url import BlobUrl, parse_blob_url
from driftway.model.errors import UnavailableError


class ObjectStore(Protocol):
    """Holds blobs' bytes, each of at most about 4 MiB. Their ids and references stay in Postgres.

    A key is written once and never reused. Each method raises `UnavailableError` if the store
    cannot be reached or refuses the request.
    """

    address: str
    """Where it is, with no credentials."""

    async def put(self, key: str, data: bytes, /) -> None:
        """Return once the object is durable."""

    async def get(self, key: str, /) -> bytes | None:
        """Return None if there is no such object."""

    async def delete(self, keys: list[str], /) -> None:
        """A key with no object is no error."""


def open_store(blob_url: str) -> ObjectStore | None:
    """Return the store that a URL names, without contacting it. None means Postgres."""
    if (url := parse_blob_url(blob_url)) is None:
        return None
    if url.is_folder:
        return Folder(url)
    from driftway.store.objects.buckets import Bucket  # It imports obstore, which is optional.

    return Bucket(url)


class Folder:
    """Files in a folder. It does not use obstore, whose local store never calls `fsync`."""

    def __init__(self, url: BlobUrl) -> None:
        self.address = url.address

    async def put(self, key: str, data: bytes) -> None:
        with self._explaining("write"):
            await run_sync(_write, Path(self.address, key), data)

    async def get(self, key: str) -> bytes | None:
        with self._explaining("read"):
            try:
                return await run_sync(Path(self.address, key).read_bytes)
            except FileNotFoundError:
                return None

    async def delete(self, keys: list[str]) -> None:
        with self._explaining("delete"):
            for key in keys:
                await run_sync(Path(self.address, key).unlink, True)

    @contextmanager
    def _explaining(self, verb: str) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise UnavailableError(
                f"Cannot {verb} a blob in {self.address}: {error.strerror}. "
                "Check DW_BLOB_URL, and the folder's permissions and free space."
            ) from None


def _write(path: Path, data: bytes) -> None:
    # No rename is needed: nothing names the file until it is whole, and a partial one is collected.
    created = [folder for folder in path.parents if not folder.exists()]
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data)
    for each in (path, path.parent, *(folder.parent for folder in created)):
        descriptor = os.open(each, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
