"""Finding the live workers that can take a given run or task."""

import asyncio
import math
import time
from collections.abc import Iterable

from driftway.store.database import Database
from driftway.store.writes import workers
from driftway.store.writes.workers import WorkerInfo

_FRESH_SECONDS = 1.0


def capable(
    candidates: Iterable[WorkerInfo],
    queue: str,
    marker: str,
    *,
    workflow: str = "",
    activity: str = "",
) -> list[WorkerInfo]:
    """Return the workers that serve this queue, compatibility marker and workflow or activity."""
    return [
        worker
        for worker in candidates
        if worker.serves(queue, marker)
        and (workflow in worker.types or activity in worker.activities)
    ]


class FleetView:
    """A cache of the live workers, newest first, that is at most a second old."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._workers: list[WorkerInfo] = []
        self._read_at = -math.inf
        self._reading = asyncio.Lock()

    async def live_workers(self, *, fresh: bool = False) -> list[WorkerInfo]:
        oldest = time.monotonic() - (0 if fresh else _FRESH_SECONDS)
        async with self._reading:
            if self._read_at < oldest:
                began = time.monotonic()
                self._workers = await workers.live(self._database)
                self._read_at = began
        return self._workers
