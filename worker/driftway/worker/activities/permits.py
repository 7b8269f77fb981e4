"""The places that this worker holds under queues' limits: each for as long as some code runs."""

from collections.abc import Iterable

from driftway.model.log import log
from driftway.store.batcher import Batcher
from driftway.store.writes import queue_limits
from driftway.worker.activities.attempt import ActivityTask
from driftway.worker.activities.slots import SlotPool
from driftway.worker.context import WorkerContext


class Permits:
    def __init__(self, station: WorkerContext, pools: list[SlotPool]) -> None:
        self._station = station
        self._pools = pools
        self.taken: dict[ActivityTask, int] = {}
        self._frees: Batcher[int] = Batcher(self._free, self._not_freed)

    def leave(self, task: ActivityTask) -> None:
        """Its code has stopped, or will never start."""
        if (place := self.taken.pop(task, None)) is not None:
            self._frees.add(place)

    async def reconcile(self, live: Iterable[ActivityTask]) -> None:
        """Take up the places that a new limit or a trial made, and free those that nothing uses.

        No claim may be in flight. `live` is read once Postgres has answered.
        """
        places = await queue_limits.held(self._station.database, self._station.member.id)
        if strays := places.keys() - self.taken.values():
            placeless = {task.key: task for task in live if task not in self.taken}
            for place in strays:
                if (task := placeless.pop(places[place], None)) is None:
                    self._frees.add(place)
                else:
                    self.taken[task] = place

    async def _free(self, places: list[int]) -> None:
        self._station.dispatcher.dispatch(await queue_limits.free(self._station.database, places))
        for pool in self._pools:
            pool.alarm.expect(0)

    def _not_freed(self, place: int, error: Exception) -> None:
        log().warning("A place is left for the next check to free", cause=str(error))

    async def flush(self) -> None:
        await self._frees.flush()

    def close(self) -> None:
        self._frees.abandon()
