"""Assemble the parts that run activities, keep them in step with Postgres, and shut them down."""

import asyncio
from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from typing import Any

from driftway.model.interceptors import InterceptorChain
from driftway.store.database import Database
from driftway.store.scan_cursor import ScanCursor
from driftway.store.writes import tasks, workers
from driftway.store.writes.workers import WorkerInfo
from driftway.worker.activities import hung
from driftway.worker.activities.admission import Admission
from driftway.worker.activities.attempt import ActivityTask
from driftway.worker.activities.blobs import ActivityBlobs
from driftway.worker.activities.claims import TaskClaimer
from driftway.worker.activities.emitted_items import ItemWriter
from driftway.worker.activities.executor import ActivityExecutor
from driftway.worker.activities.held_tasks import HeldTasks
from driftway.worker.activities.permits import Permits
from driftway.worker.activities.processes.pool import ProcessPool
from driftway.worker.activities.reporter import OutcomeReporter
from driftway.worker.activities.slots import create_pools
from driftway.worker.clock import Clock
from driftway.worker.dispatcher import Dispatcher
from driftway.worker.memory_budget import MemoryBudget
from driftway.worker.metrics import Meter, Slots
from driftway.worker.status import SessionStatus
from driftway.workflow import Activity
from driftway.workflow.attempt import Resources


class ActivityWorker:
    """Owns the activity half of a worker session. `WorkerSession` creates it and stops it.

    A task passes through its parts in this order:

    1. `TaskClaimer` leases it in Postgres, unless the commit that scheduled it already has.
    2. `Admission` counts it against a `SlotPool` and starts it.
    3. `ActivityExecutor` runs its code, and `ItemWriter` stores what that emits.
    4. `OutcomeReporter` commits its outcome, unless that goes into the run's next turn.
    """

    def __init__(
        self,
        *,
        activities: Mapping[str, Activity[..., Any]],
        worker: WorkerInfo,
        database: Database,
        dispatcher: Dispatcher,
        status: SessionStatus,
        clock: Clock,
        interceptors: InterceptorChain | None,
        meter: Meter | None,
        token_secret: bytes,
        resources: Resources,
        processes: ProcessPool,
        async_slots: int,
        thread_slots: int,
        process_slots: int,
        queue_slots: Mapping[str, int],
        memory: MemoryBudget,
    ) -> None:
        self._database = database
        self._worker_id = worker.id
        self._dispatcher = dispatcher
        self._held = HeldTasks()
        self._lease_cursor = ScanCursor()
        self._lease_lock = asyncio.Lock()
        """Held from a claim until its tasks are admitted, so that `reconcile` does not mistake
        them for leases that nothing uses."""
        available = asyncio.Event()
        pools = create_pools(
            activities,
            worker.queues,
            async_slots,
            thread_slots,
            process_slots,
            queue_slots,
            memory.activities,
            available,
        )
        self._permits = Permits(database, worker.id, dispatcher, pools)
        self.reporter = OutcomeReporter(database, worker.id, dispatcher, self._held, memory.batch)
        self._items = ItemWriter(
            database, worker.id, dispatcher, self._held, memory.batch, clock.now
        )
        self._executor = ActivityExecutor(
            self.reporter,
            clock,
            interceptors,
            meter,
            processes,
            ActivityBlobs(database, memory.blob_cache),
            self._items,
        )
        self.admission = Admission(
            activities,
            pools,
            self._held,
            self._permits,
            self._executor,
            status,
            token_secret,
            resources,
        )
        self.claimer = TaskClaimer(
            database,
            worker.id,
            status,
            self.admission,
            self._permits,
            self.reporter,
            self._lease_lock,
            available,
        )

    @property
    def idle(self) -> bool:
        """Whether no task is held and no claim is in flight."""
        return not self._held and not self._lease_lock.locked()

    def slot_usage(self) -> list[Slots]:
        return [pool.usage() for pool in self.admission.pools]

    async def replace_hung_slots(self, grace_seconds: float) -> None:
        record = partial(workers.record_hung, self._database, self._worker_id)
        await hung.replace_hung_slots(self._executor, self.admission, grace_seconds, record)

    async def reconcile(self) -> None:
        """Compare the held tasks with this worker's leases in Postgres, and save progress.

        This stops tasks that are cancelled or no longer leased, and releases the leases and
        permits that no task uses.
        """
        async with self._lease_lock:
            confirmed = self.admission.confirmed_tasks()
            possible = self._held.take_possible_leases()
            leased = await tasks.held(self._database, self._worker_id, self._lease_cursor, possible)
            self.admission.evict(task for task in confirmed if task.key not in leased)
            for key, cancelled in leased.items():
                if cancelled and key in self._held:
                    self._held[key].cancel()
            if unused := leased.keys() - self._held.keys() - {task.key for task in confirmed}:
                await self._release_leases(unused)
                self._held.forgotten.extend(unused)  # A locked run's task may still be leased.
            await self._permits.reconcile(self._active_tasks())
        await self.reporter.save_progress()

    async def end_drain(self) -> None:
        """Cancel the activities that still run, and wait until the others' outcomes commit."""
        self.admission.close()
        self._executor.abandon_all()
        while any(task.has_report for task in self._held.values()):
            await asyncio.sleep(0.005)

    async def stop(self, grace_seconds: float) -> None:
        """Ask all activities to stop with no outcome, and wait a little for them to do so."""
        self._items.close()
        self.reporter.close()
        self.admission.close()
        if running := self._executor.abandon_all():
            await asyncio.wait(running, timeout=grace_seconds)

    async def hand_back(self) -> bool:
        """After `stop`, save progress. Return whether the worker's lease may now be ended.

        It may not while code that holds a permit is still running, or the queue's limit could be
        exceeded. In that case this releases all tasks and all other permits, and the remaining
        permits expire with the worker's lease.
        """
        await self.reporter.save_progress()
        holders = self._permits.holders()
        if holders.isdisjoint(self._executor.running):
            return True
        for task in holders.difference(self._executor.running):
            self._permits.release(task)
        await self._permits.flush()
        await self._release_leases(await tasks.held(self._database, self._worker_id))
        return False

    def close(self) -> None:
        self._permits.close()

    def _active_tasks(self) -> Iterator[ActivityTask]:
        """Yield the tasks whose code is running or about to run."""
        yield from self._executor.running
        yield from (task for task in self._held.values() if not task.ended)

    async def _release_leases(self, keys: Iterable[str]) -> None:
        self._dispatcher.dispatch(await tasks.release(self._database, self._worker_id, list(keys)))
