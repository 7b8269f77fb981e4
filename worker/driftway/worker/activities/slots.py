"""Slots: how many activities this worker runs at once, and how much memory their payloads take."""

import asyncio
import contextlib
import math
import time
from collections.abc import Mapping, Sequence
from typing import Any

from driftway.model.limits import PRIORITY
from driftway.worker.activities.result_gate import ResultGate
from driftway.worker.metrics import Slots
from driftway.worker.pacing import Capacity, Wakeup
from driftway.workflow import Activity

_QUEUE_POOL = "queue:"


class SlotPool:
    """The slots for some activities on some queues. `Admission` takes and frees them."""

    def __init__(
        self,
        label: str,
        queues: list[str],
        names: list[str],
        size: int,
        max_bytes: int,
        available: asyncio.Event,
    ) -> None:
        self._label = label
        self._size = size
        self.queues = queues
        self.names = names
        self.capacity = Capacity(size, available)
        """How many more tasks the pool wants. Reserved, waiting and running tasks all count."""
        self.sweep_wakeup = Wakeup()
        """Starts the pool's next sweep early, as when a retry is due or a permit is freed."""
        self.min_priority = -PRIORITY
        """A task with less may not take a slot ahead of the backlog that the last sweep saw."""
        self.sweep_first_at = math.inf
        """While a sweep is pending: from when it has first claim on the last free slot."""
        self._running = 0
        self._free_bytes = max_bytes
        """What is left of the pool's share of memory, for arguments and uncommitted results."""
        self.results = ResultGate(max_bytes // 2)
        self.max_bytes = max_bytes
        self.blob_bytes = Capacity(max_bytes)
        """For the blobs that running activities have loaded. Others wait to load theirs."""
        self._hung = 0
        self._spare = 0
        self._memory_pause = contextlib.ExitStack()

    def has_room_for(self, priority: int) -> bool:
        """Whether a task that this worker is scheduling may take a slot, ahead of any sweep."""
        free = self.capacity.free
        if free <= 0 or priority < self.min_priority:
            return False
        return free > 1 or time.monotonic() < self.sweep_first_at

    def occupy_slot(self) -> bool:
        """Take a slot for code that is about to run. Return False if all are in use."""
        if self._running >= self._size + self._spare:
            return False
        self._running += 1
        return True

    def set_hung(self, count: int) -> None:
        """Add a spare slot for each hung activity, up to as many again as the pool's size.

        A queue's own pool gets none, because its size usually stands for a resource such as a GPU.
        """
        spare = 0 if self._label.startswith(_QUEUE_POOL) else min(count, self._size)
        self.capacity.give_back(spare - self._spare)
        self._hung, self._spare = count, spare

    def vacate_slot(self) -> None:
        self._running -= 1

    def add_bytes(self, change: int) -> None:
        """Adjust the payload total. The pool has no capacity while that is over its share."""
        was_full = self._free_bytes <= 0
        self._free_bytes -= change
        if self._free_bytes > 0:
            if was_full:
                self._memory_pause.close()
        elif not was_full:
            self._memory_pause.enter_context(self.capacity.paused())

    def usage(self) -> Slots:
        return Slots(self._label, self._size, self._running, self._hung)


def create_pools(
    activities: Mapping[str, Activity[..., Any]],
    queues: Sequence[str],
    async_slots: int,
    thread_slots: int,
    process_slots: int,
    queue_slots: Mapping[str, int],
    max_bytes: int,
    available: asyncio.Event,
) -> list[SlotPool]:
    """Create one pool for each queue in `queue_slots`, and three that the other queues share.

    The shared pools are for async, threaded and process activities. A pool that would serve
    nothing is left out. The pools divide `max_bytes` equally. `available` is set whenever any pool
    regains capacity.
    """
    shared = [queue for queue in queues if queue not in queue_slots]
    process_names = [name for name, activity in activities.items() if activity.executor]
    in_worker = {name: activity for name, activity in activities.items() if not activity.executor}
    async_names = [name for name, activity in in_worker.items() if activity.is_async]
    thread_names = [name for name, activity in in_worker.items() if not activity.is_async]
    candidates = [
        ("async", shared, async_names, async_slots),
        ("threads", shared, thread_names, thread_slots),
        ("processes", shared, process_names, process_slots),
        *((_QUEUE_POOL + q, [q], list(activities), size) for q, size in queue_slots.items()),
    ]
    pools = [(label, on, names, size) for label, on, names, size in candidates if on and names]
    return [SlotPool(*pool, max_bytes // len(pools), available) for pool in pools]
