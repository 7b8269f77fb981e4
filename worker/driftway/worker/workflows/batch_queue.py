"""A queue that is consumed in batches, by one task or, under load, by several."""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable, Iterator
from typing import Generic, TypeVar

import anyio

from driftway.store.batcher import BATCH_MEMBERS
from driftway.store.writes.workers import Rank
from driftway.worker.workflows.ranked_queue import NEW_EVERY, RankedQueue

T = TypeVar("T")

_FULL_BATCH = 80
"""With this many items in a batch, a statement's fixed cost no longer matters."""
_UNRANKED = Rank(0, "")


class BatchQueue(Generic[T]):
    """Items wait only for a free consumer, so a single item goes out on the loop's next pass.

    A second consumer starts only when a full batch is waiting. It lets this process prepare one
    batch while Postgres works on another, so items may finish out of order.

    New starts wait behind the other items, but get a fixed share so that they are not starved.
    While any item has a rank, all of them are in a `RankedQueue`, which is slower.
    """

    def __init__(self, consumers: int = 1) -> None:
        self._consumers = consumers
        self._active = 0
        self._items: deque[T] = deque()
        self._new: deque[T] = deque()
        self._ranked: RankedQueue[T] = RankedQueue()
        self._taken = 0
        self._start_signals: asyncio.Queue[None] = asyncio.Queue()

    def _size(self) -> int:
        return len(self._items) + len(self._new) + self._ranked.size

    def add(self, item: T, is_new: bool = False, rank: Rank | None = None) -> None:
        if rank is None and not self._ranked.size:
            (self._new if is_new else self._items).append(item)
        else:
            for waiting in (self._items, self._new):
                while waiting:
                    self._ranked.add(waiting.popleft(), waiting is self._new, _UNRANKED)
            self._ranked.add(item, is_new, rank or _UNRANKED)
        if self._active < self._consumers and self._size() >= _FULL_BATCH * self._active:
            self._active += 1
            self._start_signals.put_nowait(None)

    def take(self) -> Iterator[T]:
        """Remove and yield the items of one batch. If the caller stops early, the rest stay."""
        items, new, ranked = self._items, self._new, self._ranked
        for _ in range(min(max(self._size() // self._consumers, _FULL_BATCH), BATCH_MEMBERS)):
            if items or new:
                self._taken += 1
                yield ((items or new) if self._taken % NEW_EVERY else (new or items)).popleft()
            elif ranked.size:
                yield ranked.pop()
            else:
                return

    async def serve(self, process: Callable[[], Awaitable[None]]) -> None:
        """Until cancelled, call `process` whenever items are waiting. It must `take` a batch."""
        async with anyio.create_task_group() as group:
            for _ in range(self._consumers):
                group.start_soon(self._consume, process)

    async def _consume(self, process: Callable[[], Awaitable[None]]) -> None:
        while True:
            await self._start_signals.get()
            while self._size():
                await process()
                await asyncio.sleep(0)  # Let the tasks that this batch woke add to the next one.
            self._active -= 1
