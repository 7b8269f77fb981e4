"""Permits: this worker's share of the fleet-wide limits on queues and limit keys."""

from collections.abc import Iterable, Sequence

from driftway.model.log import log
from driftway.store.batcher import Batcher
from driftway.store.database import Database
from driftway.store.writes import queue_limits
from driftway.worker.activities.attempt import ActivityTask
from driftway.worker.activities.slots import SlotPool
from driftway.worker.dispatcher import Dispatcher


class Permits:
    """Owns the record of which task uses which permit, and returns permits to Postgres.

    A permit lasts as long as the activity's code runs, which can be longer than the task's lease.
    `TaskClaimer` adds permits, and `Admission` releases each when its code stops.
    """

    def __init__(
        self, database: Database, worker_id: str, dispatcher: Dispatcher, pools: Sequence[SlotPool]
    ) -> None:
        self._database = database
        self._worker_id = worker_id
        self._dispatcher = dispatcher
        self._pools = pools
        self._permit_of: dict[ActivityTask, int] = {}
        self._releases: Batcher[int] = Batcher(self._send_releases, _log_failed_release)

    def holders(self) -> set[ActivityTask]:
        return set(self._permit_of)

    def add(self, task: ActivityTask, permit: int) -> None:
        self._permit_of[task] = permit

    def release(self, task: ActivityTask) -> None:
        """Release the task's permit, if it has one. Its code has stopped or will never start."""
        if (permit := self._permit_of.pop(task, None)) is not None:
            self._releases.add(permit)

    async def reconcile(self, active: Iterable[ActivityTask]) -> None:
        """Match unknown permits in Postgres to active tasks, and release those that match none.

        A new limit, or a claim for isolation, creates permits without returning their ids. No claim
        may be in flight during this call. `active` is iterated only after Postgres has answered.
        """
        stored = await queue_limits.held_permits(self._database, self._worker_id)
        if unknown := stored.keys() - self._permit_of.values():
            without_permit = {task.key: task for task in active if task not in self._permit_of}
            for permit in unknown:
                if (task := without_permit.pop(stored[permit], None)) is None:
                    self._releases.add(permit)
                else:
                    self.add(task, permit)

    async def flush(self) -> None:
        await self._releases.flush()

    def close(self) -> None:
        self._releases.abandon()

    async def _send_releases(self, permits: list[int]) -> None:
        self._dispatcher.dispatch(await queue_limits.release_permits(self._database, permits))
        for pool in self._pools:
            pool.sweep_wakeup.expect(0)  # Only a sweep leases limited tasks.


def _log_failed_release(permit: int, error: Exception) -> None:
    log().warning("Could not release a queue permit; retrying shortly", cause=str(error))
