"""Loading blobs for running activities, within their pool's share of memory."""

from collections.abc import Mapping

from driftway.model.blob_references import Value
from driftway.model.blobs.recent import RecentValues
from driftway.store.blobs import loading
from driftway.store.database import Database
from driftway.worker.activities.slots import SlotPool


class ActivityBlobs:
    """What all of a worker's attempts share: the store, and the last arguments that were loaded."""

    def __init__(self, database: Database, cache_bytes: int) -> None:
        self.database = database
        self.recent = RecentValues(cache_bytes)


class AttemptBlobs:
    """The blobs of one attempt. They count against its pool until `ActivityTask` calls `close`."""

    def __init__(self, shared: ActivityBlobs, pool: SlotPool) -> None:
        self._shared = shared
        self._pool = pool
        self._reserved = 0
        self.arguments: list[Value] = []
        """The result may be stored as a delta to one of these."""

    async def load_arguments(self, sizes: Mapping[str, int]) -> dict[str, bytes]:
        await self._reserve(sum(sizes.values()))
        recent = self._shared.recent
        self.arguments = [
            *(await loading.load(self._shared.database, sizes, recent.values)).values()
        ]
        for value in self.arguments:
            recent.add(value)
        return {value.id: value.data for value in self.arguments}

    async def _reserve(self, size: int) -> None:
        if not self._reserved:  # Two attempts that each hold some must not wait for each other.
            await self._pool.blob_bytes.wait()
        self._pool.blob_bytes.take(size)
        self._reserved += size

    def close(self) -> None:
        self._pool.blob_bytes.give_back(self._reserved)
        self._reserved = 0
