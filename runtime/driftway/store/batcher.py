"""Group commit: whatever gathers while one statement is in flight goes out in the next."""

import asyncio
import math
import time
from collections import deque
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Generic, TypeVar

from driftway.model.errors import SchemaError, UnavailableError, UsageError
from driftway.model.limits import MIB
from driftway.store.database import NOWAIT, LockTimeoutError

T = TypeVar("T")

BATCH_MEMBERS = 500
BATCH_BYTES = 16 * MIB
_WORTH_A_LANE = 48
"""Members among which a statement's fixed cost no longer counts."""
_FIRST_PAUSE, _LONGEST_PAUSE = 0.01, 0.5
"""Between the attempts of a member whose row is held."""
_WARY_SECONDS = 2.0


class Batcher(Generic[T]):
    """There is no waiting window: a lone member goes out on the event loop's next pass.

    A batch that fails is halved until the member at fault stands alone. That happens off to the
    side, so one bad value or one held row neither fails nor stalls the others.
    """

    def __init__(
        self,
        send: Callable[[list[T]], Awaitable[None]],
        fail: Callable[[T, Exception], None],
        size: Callable[[T], int | None] | None = None,
        patience: float = math.inf,
        around: AbstractContextManager[object] | None = None,
        lanes: int = 1,
    ) -> None:
        self._lanes = lanes
        """Batches in flight at once under load, so that this process and Postgres both work.
        With more than one, members may commit in another order than they came."""
        self._patience = patience
        """How long a member waits for a row that another transaction holds."""
        self._send = send
        self._fail = fail
        self._size = size
        """Asked of each member once, as it joins a batch. None leaves the member out."""
        self._around = around or nullcontext()
        """Entered while a batch is put together."""
        self._waiting: deque[T] = deque()
        self._sending = 0
        self._wary_until = 0.0
        """While some transaction keeps a row for long, no batch waits for one."""
        self._tasks: set[asyncio.Task[None]] = set()

    def add(self, member: T) -> None:
        self._waiting.append(member)
        sending = self._sending
        if not sending or (sending < self._lanes and len(self._waiting) >= _WORTH_A_LANE * sending):
            self._sending += 1
            self._spawn(self._drain())

    @property
    def idle(self) -> bool:
        return not self._tasks

    async def flush(self) -> None:
        while self._tasks:
            await asyncio.wait(self._tasks)

    def abandon(self, error: Exception | None = None) -> None:
        """Stop. With an error, members that were never sent fail with it."""
        while self._waiting:
            member = self._waiting.popleft()
            if error is not None:
                self._fail(member, error)
        for task in self._tasks:
            task.cancel()

    def _spawn(self, work: Coroutine[Any, Any, None]) -> None:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    def _take(self) -> list[T]:
        waiting, size = self._waiting, self._size
        batch: list[T] = []
        room = BATCH_BYTES
        most = min(max(len(waiting) // self._lanes, _WORTH_A_LANE), BATCH_MEMBERS)
        with self._around:
            while waiting and room > 0 and len(batch) < most:
                member = waiting.popleft()
                try:
                    taken = 0 if size is None else size(member)
                except Exception as error:
                    self._fail(member, error)  # Or all who are in the batch would be stranded.
                    continue
                if taken is not None:
                    batch.append(member)
                    room -= taken
        return batch

    async def _drain(self) -> None:
        try:
            while self._waiting:
                if batch := self._take():
                    await self._attempt(batch)
                await asyncio.sleep(0)  # Those whom that batch woke can join the next.
        finally:
            self._sending -= 1

    async def _attempt(self, batch: list[T], give_up: float = math.inf, pause: float = 0) -> None:
        if pause:
            await asyncio.sleep(pause)
        wary = pause > 0 or time.monotonic() < self._wary_until
        NOWAIT.set(wary)  # This task is the batches' own.
        try:
            await self._send(batch)
        except Exception as error:
            held = isinstance(error, LockTimeoutError)
            shared = isinstance(error, UnavailableError | SchemaError | UsageError)
            now = time.monotonic()
            if held and (pause == _LONGEST_PAUSE or not wary):
                self._wary_until = now + _WARY_SECONDS
            if held and len(batch) == 1 and now < give_up:
                pause = min(max(pause * 2, _FIRST_PAUSE), _LONGEST_PAUSE)
                self._spawn(self._attempt(batch, min(give_up, now + self._patience), pause))
            elif len(batch) == 1 or (shared and not held):
                for member in batch:
                    self._fail(member, error)
            else:
                half = len(batch) // 2
                self._spawn(self._attempt(batch[:half]))
                self._spawn(self._attempt(batch[half:]))
