"""A queue that is consumed in batches, by one task or, under load, by several."""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable, Iterator
from typing import Generic, TypeVar

import anyio

from driftway.store.batcher import BATCH_MEMBERS
from driftway.store.constants import BEGUN_SHARE

T = TypeVar("T")

_FULL_BATCH = 80
"""With this many items in a batch, a statement's fixed cost no longer matters."""
_NEW_EVERY = round(1 / (1 - BEGUN_SHARE))


class BatchQueue(Generic[T]):
    """Items wait only for a free consumer, so a single item goes out on the loop's next pass.

    A second consumer starts only when a full batch is waiting. It lets this process prepare one
    batch while Postgres works on another, so items may finish out of order.

    New starts wait behind the other items, but get a fixed share so that they are not starved.
    """

    def __init__(self, consumers: int = 1) -> None:
        self._consumers = consumers
        self._active = 0
        self._items: deque[T] = deque()
        self._new: deque[T] = deque()
        self._taken = 0
        self._start_signals: asyncio.Queue[None] = asyncio.Queue()

    def add(self, item: T, is_new: bool = False) -> None:
        (self._new if is_new else self._items).append(item)
        if (
            self._active < self._consumers
            and len(self._items) + len(self._new) >= _FULL_BATCH * self._active
        ):
            self._active += 1
            self._start_signals.put_nowait(None)

    def take(self) -> Iterator[T]:
        """Remove and yield the items of one batch. If the caller stops early, the rest stay."""
        items, new = self._items, self._new
        limit = min(max((len(items) + len(new)) // self._consumers, _FULL_BATCH), BATCH_MEMBERS)
        while limit and (items or new):
            limit -= 1
            self._taken += 1
            yield ((items or new) if self._taken % _NEW_EVERY else (new or items)).popleft()

    async def serve(self, process: Callable[[], Awaitable[None]]) -> None:
        """Until cancelled, call `process` whenever items are waiting. It must `take` a batch."""
        async with anyio.create_task_group() as group:
            for _ in range(self._consumers):
                group.start_soon(self._consume, process)

    async def _consume(self, process: Callable[[], Awaitable[None]]) -> None:
        while True:
            await self._start_signals.get()
            while self._items or self._new:
                await process()
                await asyncio.sleep(0)  # Let the tasks that this batch woke add to the next one.
            self._active -= 1
