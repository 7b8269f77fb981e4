"""Find work for this worker: read the Redis streams, and sweep Postgres for overdue rows."""

import asyncio
from collections.abc import Awaitable, Callable
from functools import partial

import anyio

from driftway.model.log import log
from driftway.model.names import EVERY_MARKER
from driftway.routing.connection import RedisServer
from driftway.routing.fleet import FleetView
from driftway.routing.keys import StreamKind
from driftway.routing.messages import StreamEntry
from driftway.routing.publisher import RUNS_PER_ENTRY, TASKS_PER_ENTRY
from driftway.routing.streams import QueueGroup, StreamConsumer
from driftway.store.constants import SWEEP_SECONDS
from driftway.store.database import Database
from driftway.store.scan_cursor import ScanCursor
from driftway.store.writes import rollouts, workers
from driftway.store.writes.workers import WorkerInfo
from driftway.worker.activities.claims import TaskClaimer
from driftway.worker.activities.slots import SlotPool
from driftway.worker.dispatcher import Dispatcher
from driftway.worker.pacing import MIN_POLL_SECONDS, Wakeup
from driftway.worker.status import SessionStatus
from driftway.worker.workflows.run_table import RunTable

MAX_RUN_CLAIM_SECONDS = 10.0
"""A claimed run is hidden from other sweeps for this long, or for one lease if that is shorter."""
_MAX_RUNS_PER_SWEEP = 250
_MARKER_REFRESH_SECONDS = 1.0


class Poller:
    """Owns the loops that look for work, and the list of compatibility markers that they poll.

    It passes runs to `RunTable` and tasks to `TaskClaimer`, and polls only while they have
    capacity. `WorkerSession` runs it until the worker starts to drain.
    """

    def __init__(
        self,
        *,
        worker: WorkerInfo,
        database: Database,
        redis: RedisServer,
        fleet: FleetView,
        dispatcher: Dispatcher,
        status: SessionStatus,
        run_table: RunTable,
        claimer: TaskClaimer,
        run_types: list[str],
        run_claim_seconds: float,
    ) -> None:
        self._worker = worker
        self._database = database
        self._redis = redis
        self._fleet = fleet
        self._dispatcher = dispatcher
        self._status = status
        self._run_table = run_table
        self._claimer = claimer
        self._run_types = run_types
        self._run_claim_seconds = run_claim_seconds
        self._configured_markers = [marker for marker in worker.markers if marker != EVERY_MARKER]
        self._markers = self._configured_markers
        self._marker_wakeup = Wakeup()
        self._left_to_others: set[str] = set()
        self._may_read_starts = asyncio.Event()
        """Clear while Postgres has a backlog of runs that the stream's starts must not overtake."""
        self._may_read_starts.set()
        self.claiming_runs = False
        """Whether a sweep for runs is in flight."""

    def poll_now(self) -> None:
        """Sweep without waiting for the next interval."""
        self._marker_wakeup.expect(0)
        self._run_table.sweep_wakeup.expect(0)
        for pool in self._claimer.pools:
            pool.sweep_wakeup.expect(0)

    async def run(self) -> None:
        """Poll until cancelled."""
        run_table, pools = self._run_table, self._claimer.pools
        await self._refresh_markers()
        async with anyio.create_task_group() as group:
            group.start_soon(self._keep_markers_fresh)
            if self._run_types:
                group.start_soon(_sweep_loop, run_table.sweep_wakeup, self._sweep_runs)
            for pool in pools:
                sweep = partial(self._sweep_tasks, pool)
                group.start_soon(_sweep_loop, pool.sweep_wakeup, sweep)
                group.start_soon(self._claimer.claim_offers, pool)
            if self._run_types:
                # Each reads as much as the other, so neither waits behind the other's backlog.
                group.start_soon(self._read_runs, "inputs")
                group.start_soon(self._read_runs, "runs")
            if pools:
                group.start_soon(self._read_tasks)

    async def _read_runs(self, kind: StreamKind) -> None:
        async def wait_for_capacity() -> int:
            if kind == "runs":
                await self._may_read_starts.wait()
            return max(await self._run_table.capacity.wait() // RUNS_PER_ENTRY, 1)

        async def wake(queue: str, marker: str, entry: StreamEntry) -> None:
            if not entry.ids:
                self._run_table.sweep_wakeup.expect(0)
                self._dispatcher.pass_on_sweep(await self._fleet.live_workers(), queue, marker)
            for run in entry.ids:
                self._run_table.wake(run, is_new=kind == "runs")

        await self._read(kind, wake, [QueueGroup(tuple(self._worker.queues), wait_for_capacity)])

    async def _read_tasks(self) -> None:
        async def wait_for_capacity(queue: str) -> int:
            return max(await self._claimer.wait_for_capacity(queue) // TASKS_PER_ENTRY, 1)

        async def offer(queue: str, marker: str, entry: StreamEntry) -> None:
            if not self._claimer.offer(queue, entry.activity, entry.ids):
                self._dispatcher.hand_off(await self._fleet.live_workers(), queue, marker, entry)

        groups = [
            QueueGroup(queues, partial(wait_for_capacity, queues[0]))
            for queues in {tuple(pool.queues) for pool in self._claimer.pools}
        ]
        await self._read("tasks", offer, groups)

    async def _read(
        self,
        kind: StreamKind,
        on_entry: Callable[[str, str, StreamEntry], Awaitable[None]],
        groups: list[QueueGroup],
    ) -> None:
        # If a stream is gone because its compatibility marker was retired, do not recreate it.
        on_lost_stream = self._refresh_markers
        skipped = () if kind == "tasks" else self._left_to_others
        consumer = StreamConsumer(
            self._redis, kind, lambda: self._markers, on_entry, on_lost_stream, skipped
        )
        await consumer.run(groups)

    async def _sweep_runs(self, cursor: ScanCursor) -> float | None:
        count = min(await self._run_table.capacity.wait(), _MAX_RUNS_PER_SWEEP)
        self.claiming_runs = True
        found = await workers.sweep_runs(
            self._database,
            self._worker,
            self._markers,
            count,
            self._run_claim_seconds,
            cursor,
            self._run_types,
        )
        self.claiming_runs = False
        for run in found.runs:
            self._run_table.wake(run, True, run in found.new_starts, found.ranks.get(run))
        if len(found.runs) == count and any(
            (rank.priority, rank.limit_key) > (0, "") for rank in found.ranks.values()
        ):
            self._may_read_starts.clear()
        else:
            self._may_read_starts.set()
        # A sweep that finds runs has not looked at those behind them.
        return 0 if found.runs else found.next_due

    async def _sweep_tasks(self, pool: SlotPool, cursor: ScanCursor) -> float | None:
        return await self._claimer.sweep(pool, self._markers, cursor)

    async def _keep_markers_fresh(self) -> None:
        while True:
            await self._marker_wakeup.sleep(_MARKER_REFRESH_SECONDS)
            await self._refresh_markers()

    async def _refresh_markers(self) -> None:
        """Drop the retired compatibility markers, and expand `*` to those that have work."""
        worker, markers = self._worker, self._configured_markers
        if any(markers):
            retired = await rollouts.retired_among(self._database, markers)
            markers = [marker for marker in markers if marker not in retired]
            if worker.marker in retired and not self._status.marker_retired:
                log().warning("This worker's marker is retired", compatibility=worker.marker)
            self._status.set_marker_retired(worker.marker in retired)
        if EVERY_MARKER in worker.markers:
            markers = markers + await workers.markers_in_use(self._database, worker.queues)
        self._markers = list(dict.fromkeys(markers))
        if not worker.workflows:
            await self._leave_runs_to_workflow_workers()

    async def _leave_runs_to_workflow_workers(self) -> None:
        """Stop reading the streams of runs that a worker with workflows reads.

        That worker hands this one its plain tasks. If this one read them too, it would take a share
        of the workflows' runs, only to hand each one back.
        """
        readers = [worker for worker in await self._fleet.live_workers() if worker.workflows]
        self._left_to_others.clear()
        self._left_to_others.update(
            queue
            for queue in self._worker.queues
            if all(any(r.serves(queue, marker) for r in readers) for marker in self._markers)
        )


async def _sweep_loop(
    wakeup: Wakeup, sweep: Callable[[ScanCursor], Awaitable[float | None]]
) -> None:
    """Keep sweeping. `sweep` waits for capacity, and returns the seconds until more is due."""
    cursor = ScanCursor()
    while True:
        next_due = await sweep(cursor)
        if cursor.in_doubt:
            continue
        pause = SWEEP_SECONDS if next_due is None else min(next_due, SWEEP_SECONDS)
        await anyio.sleep(MIN_POLL_SECONDS)
        await wakeup.sleep(pause - MIN_POLL_SECONDS)
