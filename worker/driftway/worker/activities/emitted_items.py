"""Buffer the items that activities emit, and append them to their runs' streams."""

import asyncio
import contextvars
import secrets
import threading
from collections import deque
from collections.abc import Awaitable, Callable, Generator
from typing import Any

from driftway.model.errors import LimitError
from driftway.model.failures import ApplicationError
from driftway.model.limits import MIB, STREAM_BYTES, UNSTORED_ITEM_BYTES
from driftway.store.batcher import Batcher
from driftway.store.database import Database
from driftway.store.writes import run_streams
from driftway.store.writes.run_streams import BATCH_BYTES, BatchRefused, TaskBatch
from driftway.worker.activities.attempt import ActivityTask
from driftway.worker.activities.held_tasks import HeldTasks
from driftway.worker.dispatcher import Dispatcher
from driftway.workflow.attempt import NO_WAIT, Attempt

_BUFFER_BYTES = MIB
"""An attempt waits while this much of its items is not stored."""
_ITEM_OVERHEAD_BYTES = 40


class _Buffer:
    """One attempt's items that are not stored yet. Awaiting it waits until it has room."""

    def __init__(self, task: ActivityTask) -> None:
        self.task = task
        self.writer = secrets.randbits(63)
        self.items: deque[bytes] = deque()
        self.size = 0
        """The memory that `items` and `batch` take. While it is not 0, the buffer is being sent."""
        self.batch: TaskBatch | None = None
        """What is being sent. Only one batch at a time is, which keeps the items in order."""
        self.batch_size = 0
        self.batches = 0
        self.full = False
        self.stopped = False
        self.error: Exception | None = None
        self.progressed = asyncio.Event()
        self.on_stored: Callable[[ActivityTask], None] | None = None

    async def _wait_for_room(self) -> None:
        while self.full:
            self.progressed.clear()
            await self.progressed.wait()

    def __await__(self) -> Generator[Any, None, None]:
        return self._wait_for_room().__await__()


class ItemWriter:
    """Owns the buffers of a session's attempts, and the batches in which their items are stored.

    `Attempt.emit` calls it, from any thread. `ActivityExecutor` holds back an attempt's outcome
    until its items are stored, so a reader that stops at the run's close has seen them all.
    """

    def __init__(
        self,
        database: Database,
        worker_id: str,
        dispatcher: Dispatcher,
        held: HeldTasks,
        max_bytes: int,
        now: Callable[[], float],
    ) -> None:
        self._database = database
        self._worker_id = worker_id
        self._dispatcher = dispatcher
        self._held = held
        self._free_bytes = max_bytes
        self._now = now
        self._loop = asyncio.get_running_loop()
        self._loop_thread = threading.get_ident()
        self._context = contextvars.copy_context()
        self._changed = threading.Condition()
        """Guards the buffers, and wakes the threads that wait for room."""
        self._closed = False
        self.buffers: dict[ActivityTask, _Buffer] = {}
        """Those of the attempts that have emitted, until they end."""
        self._finishing: set[_Buffer] = set()
        self._batcher: Batcher[_Buffer] = Batcher(
            self._send, self._stop, lambda buffer: min(buffer.size, BATCH_BYTES)
        )

    def emit(self, attempt: Attempt, item: bytes) -> Awaitable[None]:
        with self._changed:
            task = self._held.get(attempt.idempotency_key)
            if task is None or task.attempt is not attempt or task.ended or self._closed:
                if attempt.cancelled:
                    raise asyncio.CancelledError
                return NO_WAIT  # It is from a task or a thread that has outlived its activity.
            buffer = self.buffers.get(task) or self.buffers.setdefault(task, _Buffer(task))
            if buffer.error is not None:
                raise buffer.error
            if buffer.stopped:
                return NO_WAIT
            if buffer.size >= UNSTORED_ITEM_BYTES:
                raise LimitError(
                    f"{attempt.name} has emitted {UNSTORED_ITEM_BYTES // MIB} MiB without pausing "
                    "for them to be stored. Write `await current_activity().emit(value)`."
                )
            if not buffer.size:
                self._loop.call_soon_threadsafe(self._batcher.add, buffer, context=self._context)
            buffer.items.append(item)
            self._resize(buffer, len(item) + _ITEM_OVERHEAD_BYTES)
            if not buffer.full:
                return NO_WAIT
            if threading.get_ident() != self._loop_thread:
                self._changed.wait_for(lambda: not buffer.full)
                return NO_WAIT
        task.pause_for(buffer)
        return buffer

    def finish(self, task: ActivityTask, on_stored: Callable[[ActivityTask], None]) -> None:
        """Call `on_stored` once an ended attempt's items are stored. If any was lost, it fails."""
        with self._changed:
            buffer = self.buffers.pop(task)
        buffer.on_stored = on_stored
        self._finishing.add(buffer)
        self._advance(buffer)

    def discard(self, task: ActivityTask) -> None:
        """Forget an abandoned attempt, whose code will run again."""
        with self._changed:
            buffer = self.buffers.pop(task)
        self._stop(buffer)

    def close(self) -> None:
        with self._changed:
            self._closed = True
        self._batcher.abandon()
        for buffer in (*self.buffers.values(), *self._finishing):
            buffer.on_stored = None  # With no outcome, its task will run again.
            self._stop(buffer)

    def _resize(self, buffer: _Buffer, change: int) -> None:
        buffer.size += change
        self._free_bytes -= change
        buffer.full = buffer.size >= (_BUFFER_BYTES if self._free_bytes > 0 else 1)

    def _next_batch(self, buffer: _Buffer) -> TaskBatch:
        if buffer.batch is None:
            items, size = [], 0
            while buffer.items and size < BATCH_BYTES:
                items.append(item := buffer.items.popleft())
                size += len(item) + _ITEM_OVERHEAD_BYTES
            try:
                text = run_streams.encode_batch(self._database.envelope, items)
            except Exception:
                buffer.items.extendleft(reversed(items))  # The batcher may try this buffer again.
                raise
            task, buffer.batch_size = buffer.task, size
            buffer.batches += 1
            source = task.run, task.key, task.attempt.attempt, buffer.writer
            buffer.batch = TaskBatch(*source, buffer.batches, len(items), text)
        return buffer.batch

    async def _send(self, buffers: list[_Buffer]) -> None:
        buffers = [buffer for buffer in buffers if not buffer.stopped]
        if self._closed or not buffers:
            return
        batches = [self._next_batch(buffer) for buffer in buffers]
        refused, notifications = await run_streams.emit(self._database, self._worker_id, batches)
        self._dispatcher.dispatch(notifications)
        for buffer in buffers:
            if (reason := refused.get(buffer.writer)) is not None:
                self._stop(buffer, _stream_is_full() if reason is BatchRefused.FULL else None)
            elif not buffer.stopped:
                with self._changed:
                    buffer.batch = None
                    self._resize(buffer, -buffer.batch_size)
                    if buffer.size:
                        self._batcher.add(buffer)
                self._advance(buffer)

    def _stop(self, buffer: _Buffer, error: Exception | None = None) -> None:
        with self._changed:
            buffer.stopped, buffer.error, buffer.batch = True, buffer.error or error, None
            buffer.items.clear()
            self._resize(buffer, -buffer.size)
        self._advance(buffer)

    def _advance(self, buffer: _Buffer) -> None:
        """Wake whatever waits for the buffer to shrink."""
        buffer.progressed.set()
        with self._changed:
            self._changed.notify_all()
        if not buffer.size and (on_stored := buffer.on_stored) is not None:
            buffer.on_stored = None
            self._finishing.remove(buffer)
            if buffer.error is not None:
                buffer.task.fail_after_return(buffer.error, self._now())
            on_stored(buffer.task)


def _stream_is_full() -> ApplicationError:
    return ApplicationError(
        f"The run's stream has reached its limit of {STREAM_BYTES // MIB:,} MiB. Emit less, or "
        "have the workflow call continue_as_new(), which renews the allowance.",
        type=LimitError.__name__,
        retryable=False,
    )
