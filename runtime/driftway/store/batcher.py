"""Group commit: the items that arrive while one statement is in flight go out in the next."""

import asyncio
import math
import time
from collections import deque
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any, Generic, TypeVar

from driftway.model.errors import SchemaError, UnavailableError, UsageError
from driftway.model.limits import MIB
from driftway.store.database import NOWAIT, LockTimeoutError

T = TypeVar("T")

BATCH_MEMBERS = 500
BATCH_BYTES = 16 * MIB
_FIRST_PAUSE, _LONGEST_PAUSE = 0.01, 0.5
"""Seconds between the attempts to send an item whose row is locked."""
_NOWAIT_SECONDS = 2.0


class BatchSender(Generic[T]):
    """Sends batches, and keeps one bad value or one locked row from failing or stalling the rest.

    A batch that fails is split in two and retried in the background, until the item at fault is
    alone. That item goes to `fail`, or is retried for `lock_retry_seconds` if its row is locked.
    """

    def __init__(
        self,
        send: Callable[[list[T]], Awaitable[None]],
        fail: Callable[[T, Exception], None],
        lock_retry_seconds: float = math.inf,
    ) -> None:
        self._send = send
        self._fail = fail
        self._lock_retry_seconds = lock_retry_seconds
        self._nowait_until = 0.0
        """After a lock timeout, batches do not wait for locks until this time."""
        self._tasks: set[asyncio.Task[None]] = set()

    async def send(self, batch: list[T], deadline: float = math.inf, pause: float = 0) -> None:
        """Make one attempt. It sets `NOWAIT`, so call it from a task that does nothing else."""
        if pause:
            await asyncio.sleep(pause)
        nowait = pause > 0 or time.monotonic() < self._nowait_until
        NOWAIT.set(nowait)
        try:
            await self._send(batch)
        except Exception as error:
            locked = isinstance(error, LockTimeoutError)
            affects_all = isinstance(error, UnavailableError | SchemaError | UsageError)
            now = time.monotonic()
            if locked and (pause == _LONGEST_PAUSE or not nowait):
                self._nowait_until = now + _NOWAIT_SECONDS
            if locked and len(batch) == 1 and now < deadline:
                pause = min(max(pause * 2, _FIRST_PAUSE), _LONGEST_PAUSE)
                self._spawn(self.send(batch, min(deadline, now + self._lock_retry_seconds), pause))
            elif len(batch) == 1 or (affects_all and not locked):
                for item in batch:
                    self._fail(item, error)
            else:
                half = len(batch) // 2
                self._spawn(self.send(batch[:half]))
                self._spawn(self.send(batch[half:]))

    @property
    def idle(self) -> bool:
        return not self._tasks

    async def flush(self) -> None:
        """Wait for all background sending to finish."""
        while self._tasks:
            await asyncio.wait(self._tasks)

    def abandon(self) -> None:
        """Cancel all background sending."""
        for task in self._tasks:
            task.cancel()

    def _spawn(self, work: Coroutine[Any, Any, None]) -> None:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)


class Batcher(BatchSender[T]):
    """Collects items into batches, and sends one batch at a time in the background.

    There is no waiting window: a single item goes out on the event loop's next pass. `size` gives
    an item's bytes, which limit a batch together with the number of items.
    """

    def __init__(
        self,
        send: Callable[[list[T]], Awaitable[None]],
        fail: Callable[[T, Exception], None],
        size: Callable[[T], int] | None = None,
        lock_retry_seconds: float = math.inf,
        max_bytes: int = BATCH_BYTES,
    ) -> None:
        super().__init__(send, fail, lock_retry_seconds)
        self._max_bytes = max_bytes
        self._size = size
        self._waiting: deque[T] = deque()
        self._sending = False

    def add(self, item: T) -> None:
        self._waiting.append(item)
        if not self._sending:
            self._sending = True
            self._spawn(self._drain())

    def abandon(self, error: Exception | None = None) -> None:
        """Stop sending. If there is an `error`, the items that were never sent fail with it."""
        while self._waiting:
            item = self._waiting.popleft()
            if error is not None:
                self._fail(item, error)
        super().abandon()

    def _take(self) -> list[T]:
        batch: list[T] = []
        size = 0
        while self._waiting and size < self._max_bytes and len(batch) < BATCH_MEMBERS:
            batch.append(item := self._waiting.popleft())
            if self._size is not None:
                size += self._size(item)
        return batch

    async def _drain(self) -> None:
        try:
            while self._waiting:
                await self.send(self._take())
                await asyncio.sleep(0)  # Let the tasks that this batch woke add to the next one.
        finally:
            self._sending = False
