"""Slots: how many activities this worker runs at once, and how much memory their payloads take."""

import asyncio
import contextlib
from collections.abc import Mapping, Sequence
from typing import Any

from driftway.model.limits import MIB
from driftway.worker.metrics import Slots
from driftway.worker.pacing import Capacity, Wakeup
from driftway.workflow import Activity

POOL_BYTES = 128 * MIB
"""A pool takes no more tasks while its arguments and uncommitted results exceed this size."""


class SlotPool:
    """The slots for some activities on some queues. `Admission` takes and frees them."""

    def __init__(
        self, label: str, queues: list[str], names: list[str], size: int, available: asyncio.Event
    ) -> None:
        self._label = label
        self._size = size
        self.queues = queues
        self.names = names
        self.capacity = Capacity(size, available)
        """How many more tasks the pool wants. Reserved, waiting and running tasks all count."""
        self.sweep_wakeup = Wakeup()
        """Starts the pool's next sweep early, as when a retry is due or a permit is freed."""
        self._running = 0
        self._bytes = 0
        self._memory_pause = contextlib.ExitStack()

    def occupy_slot(self) -> bool:
        """Take a slot for code that is about to run. Return False if all are in use."""
        if self._running >= self._size:
            return False
        self._running += 1
        return True

    def vacate_slot(self) -> None:
        self._running -= 1

    def add_bytes(self, change: int) -> None:
        """Adjust the payload total. The pool has no capacity while that is over `POOL_BYTES`."""
        was_full = self._bytes >= POOL_BYTES
        self._bytes += change
        if self._bytes < POOL_BYTES:
            if was_full:
                self._memory_pause.close()
        elif not was_full:
            self._memory_pause.enter_context(self.capacity.paused())

    def usage(self) -> Slots:
        return Slots(self._label, self._size, self._running)


def create_pools(
    activities: Mapping[str, Activity[..., Any]],
    queues: Sequence[str],
    async_slots: int,
    thread_slots: int,
    queue_slots: Mapping[str, int],
    available: asyncio.Event,
) -> list[SlotPool]:
    """Create one pool for each queue in `queue_slots`, and two that the other queues share.

    One shared pool is for async activities and one for threaded ones. A pool that would serve
    nothing is left out. `available` is set whenever any pool regains capacity.
    """
    shared = [queue for queue in queues if queue not in queue_slots]
    async_names = [name for name, activity in activities.items() if activity.is_async]
    thread_names = [name for name, activity in activities.items() if not activity.is_async]
    pools = [
        SlotPool("async", shared, async_names, async_slots, available),
        SlotPool("threads", shared, thread_names, thread_slots, available),
        *(
            SlotPool(f"queue:{queue}", [queue], list(activities), size, available)
            for queue, size in queue_slots.items()
        ),
    ]
    return [pool for pool in pools if pool.queues and pool.names]
