"""The interface to a store other than Postgres for the bytes of blobs."""

from typing import Protocol


class ObjectStore(Protocol):
    """Holds blobs' bytes, each of at most about 4 MiB. Their ids and references stay in Postgres.

    A key is written once and never reused. Each method raises `UnavailableError` if the store
    cannot be reached or refuses the request.
    """

    async def put(self, key: str, data: bytes, /) -> None:
        """Return once the object is durable."""

    async def get(self, key: str, /) -> bytes | None:
        """Return None if there is no such object."""

    async def delete(self, keys: list[str], /) -> None:
        """A key with no object is no error."""
