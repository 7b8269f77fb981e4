"""Loading and storing blobs for running activities, within their pool's share of memory."""

import asyncio
import time
from collections.abc import Mapping

from driftway.model.blob_references import Value
from driftway.model.blobs.recent import RecentValues
from driftway.model.limits import INLINE_BYTES
from driftway.store.blobs import loading, writing
from driftway.store.database import Database
from driftway.worker.activities.result_gate import GatedCall
from driftway.worker.activities.slots import SlotPool


class ActivityBlobs:
    """What a worker's attempts share: the store, and the last arguments that were loaded."""

    def __init__(self, database: Database, cache_bytes: int) -> None:
        self.database = database
        self.loop = asyncio.get_running_loop()
        self.recent = RecentValues(cache_bytes)


class AttemptBlobs:
    """One attempt's `BlobStore`. What it loads counts against the pool until `close`."""

    def __init__(self, shared: ActivityBlobs, pool: SlotPool, gated: GatedCall, run: str) -> None:
        self.loop = shared.loop
        self._shared = shared
        self._pool = pool
        self._gated = gated
        self._run = run
        self._reserved = 0
        self._closed = False
        self._reserving = asyncio.Lock()
        self._waited = 0.0
        self._waiting_since: float | None = None
        self.arguments: list[Value] = []
        """The result may be stored as a delta to one of these."""

    async def load_arguments(self, sizes: Mapping[str, int]) -> dict[str, bytes]:
        await self._reserve(sum(sizes.values()))
        self._waited = 0  # The attempt's timeouts have not started yet.
        recent = self._shared.recent
        values = await loading.load(self._shared.database, sizes, recent.values)
        self.arguments = list(values.values())
        for value in self.arguments:
            recent.add(value)
        return {id: value.data for id, value in values.items()}

    async def get(self, id: str, size: int) -> bytes:
        await self._reserve(size)
        with self._gated.holding(0):
            return (await loading.load(self._shared.database, [id]))[id].data

    async def put(self, data: bytes) -> str:
        with self._gated.holding(len(data)):
            return await writing.put(self._shared.database, data, self._run)

    def waited_seconds(self) -> float:
        """Return how long the code has waited for memory. That time extends its timeouts."""
        since = self._waiting_since
        return self._waited + (0 if since is None else time.monotonic() - since)

    async def _reserve(self, size: int) -> None:
        async with self._reserving:
            # Two attempts that each hold some must not wait for each other.
            if not self._reserved and size > INLINE_BYTES:
                self._waiting_since = time.monotonic()
                try:
                    await self._pool.blob_bytes.wait()
                finally:
                    self._waited, self._waiting_since = self.waited_seconds(), None
            if not self._closed:
                # Less than the whole share, so that one long attempt does not stop all others.
                more = min(size, self._pool.max_bytes * 3 // 4 - self._reserved)
                self._pool.blob_bytes.take(more)
                self._reserved += more

    def close(self) -> None:
        self._pool.blob_bytes.give_back(self._reserved)
        self._reserved, self._closed = 0, True
