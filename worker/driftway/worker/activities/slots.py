"""Slots for activities: those that queues share, and those that one queue has to itself."""

import asyncio
import contextlib
from collections import deque
from collections.abc import Mapping, Sequence
from typing import Any

from driftway.model.limits import MIB
from driftway.worker.activities.attempt import ActivityTask
from driftway.worker.metrics import Slots
from driftway.worker.pacing import Capacity, Wakeup
from driftway.workflow import Activity

_POOL_BYTES = 128 * MIB
"""Of arguments, and of results that are not yet committed."""
_TASK_BYTES = 4096
_OFFERS_KEPT = 1000
"""Beyond these, offers are dropped, and sweeps find their tasks."""


class SlotPool:
    def __init__(
        self, label: str, queues: list[str], names: list[str], slots: int, opened: asyncio.Event
    ) -> None:
        self._label = label
        self._slots = slots
        self.queues = queues
        self.names = names
        self.room = Capacity(slots, opened)
        """Counts tasks that are reserved, waiting or running."""
        self.unused = slots
        self.waiting: deque[ActivityTask] = deque()
        self.offered: deque[str] = deque(maxlen=_OFFERS_KEPT)
        self.has_offers = asyncio.Event()
        self.swept = asyncio.Event()
        """Clear while a sweep wants the next free slot. A busy stream would take every one."""
        self.swept.set()
        self.alarm = Wakeup()
        """Rings when a retry that this worker committed is due."""
        self._bytes = 0
        self._shut = contextlib.ExitStack()

    def admit(self, task: ActivityTask, size: int) -> None:
        task.pool = self
        self.room.free -= 1
        self.count(task, size + _TASK_BYTES)

    def count(self, task: ActivityTask, size: int) -> None:
        """Add to the task's bytes, or take from them. Over the limit, the pool has no room."""
        was_full = self._bytes >= _POOL_BYTES
        task.size += size
        self._bytes += size
        if self._bytes < _POOL_BYTES:
            if was_full:
                self._shut.close()
        elif not was_full:
            self._shut.enter_context(self.room.shut())

    def slots(self) -> Slots:
        return Slots(self._label, self._slots, self._slots - self.unused)


def pools_for(
    known: Mapping[str, Activity[..., Any]],
    queues: Sequence[str],
    async_slots: int,
    thread_slots: int,
    queue_slots: Mapping[str, int],
    opened: asyncio.Event,
) -> list[SlotPool]:
    sharing = [queue for queue in queues if queue not in queue_slots]
    plans = [
        ("async", sharing, [name for name in known if known[name].is_async], async_slots),
        ("threads", sharing, [name for name in known if not known[name].is_async], thread_slots),
        *((f"queue:{queue}", [queue], list(known), n) for queue, n in queue_slots.items()),
    ]
    return [SlotPool(*plan, opened) for plan in plans if plan[1] and plan[2]]
