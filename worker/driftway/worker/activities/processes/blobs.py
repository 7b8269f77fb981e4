"""Blobs in an activity process, which reaches their store itself."""

import asyncio

from msgspec import Struct

from driftway.store.blobs import loading, writing
from driftway.store.database import Database


class ProcessBlobs(Struct, frozen=True):
    """One attempt's `BlobStore`. Values do not pass through the worker."""

    database: Database
    loop: asyncio.AbstractEventLoop
    run: str

    async def put(self, data: bytes) -> str:
        return await writing.put(self.database, data, self.run)

    async def get(self, id: str, size: int) -> bytes:
        return (await loading.load(self.database, [id]))[id].data
