"""Housekeeping that every worker does for the whole namespace.

This covers expired leases, timeouts, schedules, retention and poison candidates. There is no
leader: each job is safe for several workers to do at once.
"""

import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from typing import TypeVarTuple

import anyio
from anyio.abc import TaskGroup

from driftway.model.errors import UnavailableError
from driftway.model.events import WorkflowTimedOut
from driftway.model.log import log
from driftway.store import schema
from driftway.store.blobs import rows as blobs
from driftway.store.constants import MAINTENANCE_SECONDS
from driftway.store.database import Database
from driftway.store.locked_runs import skipping_locked
from driftway.store.results import Notification
from driftway.store.scan_cursor import ScanCursor
from driftway.store.writes import retention, runs, tasks, turns, unknown_input, workers
from driftway.store.writes.workers import Overdue
from driftway.worker.dispatcher import Dispatcher
from driftway.worker.isolation import Isolation
from driftway.worker.pacing import MIN_POLL_SECONDS, Wakeup
from driftway.worker.scheduler import Scheduler

_Args = TypeVarTuple("_Args")

_OUTAGE_SECONDS = 2 * MAINTENANCE_SECONDS
"""A longer gap between passes suggests that Postgres was down, so that no worker could renew its
lease. Workers then get this long to renew before any is declared dead."""
_LATE_RENEWAL = 0.7
"""With less than this share of the lease left, its thread has missed a renewal."""
_PRUNE_SECONDS = 60.0


class Maintenance:
    """Asks Postgres once a second what is overdue, and starts a job for each kind of work.

    `WorkerSession` runs it. The jobs run concurrently, so a lock wait in one delays no other.
    """

    def __init__(
        self,
        database: Database,
        worker_id: str,
        lease_seconds: float,
        dispatcher: Dispatcher,
        isolation: Isolation,
    ) -> None:
        self._database = database
        self._worker_id = worker_id
        self._lease_seconds = lease_seconds
        self._dispatcher = dispatcher
        self._isolation = isolation
        self._scheduler = Scheduler(database)
        self._running_jobs: set[object] = set()
        self._wakeup = Wakeup()
        self._cursor = ScanCursor()

    def check_now(self) -> None:
        self._wakeup.expect(0)

    async def run(self) -> None:
        """Make passes until cancelled."""
        last_pass, end_leases_from = time.monotonic(), 0.0
        async with anyio.create_task_group() as group:
            group.start_soon(self._isolation.clear_long_running_tasks)
            while True:
                overdue = await workers.overdue(self._database, self._worker_id, self._cursor)
                if overdue.oldest_reader > schema.VERSION:
                    await schema.check(self._database)
                now = time.monotonic()
                if now - last_pass > _OUTAGE_SECONDS:
                    end_leases_from = now + _OUTAGE_SECONDS
                last_pass = now
                self._start_jobs(group, overdue, may_end_leases=now >= end_leases_from)
                await self._wakeup.sleep(MAINTENANCE_SECONDS)

    def _start_jobs(self, group: TaskGroup, overdue: Overdue, may_end_leases: bool) -> None:
        # The lease's thread has a connection of its own, which Postgres may have refused it.
        left = overdue.lease_left
        if left is not None and left < _LATE_RENEWAL * self._lease_seconds:
            self._start(group, self._renew_lease)
        if overdue.expired_workers and may_end_leases:
            self._start(group, self._end_leases, overdue.expired_workers)
        if overdue.expired_runs:
            self._start(group, self._time_out_runs, overdue.expired_runs)
        if overdue.expired_tasks:
            self._start(group, self._time_out_tasks, overdue.expired_tasks)
        if overdue.refused_runs:
            self._start(group, self._hand_off_runs, overdue.refused_runs)
        if overdue.ended_waits:
            self._start(group, self._end_waits, overdue.ended_waits)
        if overdue.has_deferred_deliveries:
            self._start(group, self._deliver_deferred)
        if overdue.has_poison_candidates:
            self._start(group, self._isolation.run_candidates)
        if overdue.retention is not None:
            self._start(group, self._prune, overdue.retention)
        self._start(group, self._collect_blobs)
        if overdue.next_tick is not None:
            if overdue.next_tick > 0:
                self._wakeup.expect(overdue.next_tick)
            else:
                self._start(group, self._fire_schedules)

    def _start(
        self, group: TaskGroup, job: Callable[[*_Args], Awaitable[None]], *args: *_Args
    ) -> None:
        """Start a job, unless it is still running from an earlier pass."""

        async def run() -> None:
            await job(*args)
            self._running_jobs.remove(job)

        if job not in self._running_jobs:
            self._running_jobs.add(job)
            group.start_soon(run)

    def _finish_page(self, notifications: list[Notification], progressed: bool) -> None:
        self._dispatcher.dispatch(notifications)
        if progressed:
            self._wakeup.expect(MIN_POLL_SECONDS)  # There may be another page.

    async def _renew_lease(self) -> None:
        await workers.renew(self._database, self._worker_id, self._lease_seconds)

    async def _end_leases(self, expired: list[str]) -> None:
        for worker in expired:
            if ended := await workers.end_lease(self._database, worker, crashed=True):
                if ended.ended_now:
                    log().warning("A worker's lease expired; its tasks are released", worker=worker)
                for work in ended.quarantined:
                    log().error(
                        "Work is quarantined", workflow_id=work.workflow_id, cause=work.cause
                    )
                self._finish_page(ended.notifications, progressed=True)

    async def _time_out_runs(self, expired: list[str]) -> None:
        async def time_out(ids: list[str]) -> None:
            ended = await runs.end(self._database, ids, WorkflowTimedOut())
            self._finish_page(ended.notifications, bool(ended.runs))

        await skipping_locked(time_out, expired)

    async def _time_out_tasks(self, expired: list[str]) -> None:
        async def time_out(keys: list[str]) -> None:
            notifications = await tasks.expire(self._database, keys)
            self._finish_page(notifications, bool(notifications))

        await skipping_locked(time_out, expired)

    async def _hand_off_runs(self, refused: list[str]) -> None:
        async def hand_off(ids: list[str]) -> None:
            changed = await turns.hand_off(self._database, ids)
            self._finish_page(changed.notifications, bool(changed.runs))

        await skipping_locked(hand_off, refused)

    async def _end_waits(self, waiting: list[str]) -> None:
        async def end(ids: list[str]) -> None:
            self._finish_page(await unknown_input.end_waits(self._database, ids), progressed=True)

        await skipping_locked(end, waiting)

    async def _deliver_deferred(self) -> None:
        delivered = await runs.deliver_deferred(self._database)
        self._finish_page(delivered.notifications, bool(delivered.runs))

    async def _fire_schedules(self) -> None:
        fired = await self._scheduler.fire_due()
        self._finish_page(fired.notifications, fired.count > 0)

    async def _prune(self, retention_seconds: float) -> None:
        # Prune for a bounded time, so that a changed or removed retention policy soon takes effect.
        with anyio.move_on_after(_PRUNE_SECONDS):
            with _object_store_may_fail():
                if count := await retention.prune(self._database, retention_seconds):
                    log().info("Pruned closed runs", runs=count)
            await anyio.sleep(_PRUNE_SECONDS)

    async def _collect_blobs(self) -> None:
        """Delete what crashes have left behind, even if the namespace keeps its runs for ever."""
        await anyio.sleep(_PRUNE_SECONDS)
        with _object_store_may_fail():
            await blobs.collect(self._database)


@contextmanager
def _object_store_may_fail() -> Iterator[None]:
    try:
        yield
    except UnavailableError as error:
        log().warning("Unused blobs could not be deleted; retrying later", cause=str(error))
