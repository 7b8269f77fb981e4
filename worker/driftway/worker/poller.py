"""Finding work: on the streams as a rule, and in Postgres when it is overdue."""

from collections.abc import Awaitable, Callable
from functools import partial

import anyio

from driftway.model.log import log
from driftway.model.names import EVERY_MARKER
from driftway.routing.connection import Redis
from driftway.routing.messages import StreamEntry
from driftway.routing.publisher import RUNS_PER_ENTRY, TASKS_PER_ENTRY
from driftway.routing.streams import StreamReader
from driftway.store.writes import rollouts, workers
from driftway.worker.activities.executor import ActivityExecutor
from driftway.worker.activities.slots import SlotPool
from driftway.worker.context import WorkerContext
from driftway.worker.isolation import Isolation
from driftway.worker.maintenance import Maintenance
from driftway.worker.pacing import Capacity, Wakeup
from driftway.worker.workflows.processor import WorkflowProcessor

_SWEEP_SECONDS = 0.5
_SWEEP_GAP = 0.002
_SWEEP_RUNS = 250
_LONGEST_CLAIM = 10.0


class Poller:
    def __init__(
        self,
        station: WorkerContext,
        redis: Redis,
        turns: WorkflowProcessor,
        activities: ActivityExecutor,
        ttl: float,
    ) -> None:
        self._station = station
        self._redis = redis
        self._turns = turns
        self._activities = activities
        self._claim_seconds = min(ttl, _LONGEST_CLAIM)
        self._named = [marker for marker in station.member.markers if marker != EVERY_MARKER]
        self._markers = self._named
        self._duties = Maintenance(
            station, Isolation(station, turns, activities, self._claim_seconds)
        )
        self.claiming = False

    def look_now(self) -> None:
        pools = self._activities.pools
        for alarm in (self._duties.alarm, self._turns.alarm, *(pool.alarm for pool in pools)):
            alarm.expect(0)

    async def run(self) -> None:
        member, pools = self._station.member, self._activities.pools
        await self._find_markers()
        async with anyio.create_task_group() as group:
            group.start_soon(self._duties.run, self._find_markers)
            if member.workflows:
                group.start_soon(_sweep, self._turns.room, self._turns.alarm, self._sweep_runs)
            for pool in pools:
                group.start_soon(_sweep, pool.room, pool.alarm, partial(self._sweep_tasks, pool))
                group.start_soon(self._activities.take_offers, pool)
            for queue in member.queues:
                if member.workflows:
                    group.start_soon(self._read_runs, queue)
                if pools:
                    group.start_soon(self._read_tasks, queue)

    async def _read_runs(self, queue: str) -> None:
        async with StreamReader(self._redis, queue, "runs") as reader:
            while True:
                count = max(await self._turns.room.wait() // RUNS_PER_ENTRY, 1)
                for _, entry in await self._read(reader, count):
                    for run in entry.ids:
                        self._turns.wake(run)
                await anyio.lowlevel.checkpoint()  # Their load goes out before the next read.

    async def _read_tasks(self, queue: str) -> None:
        station = self._station
        async with StreamReader(self._redis, queue, "tasks") as reader:
            while True:
                count = max(await self._activities.room_for_offers(queue) // TASKS_PER_ENTRY, 1)
                for marker, entry in await self._read(reader, count):
                    if not self._activities.offer(queue, entry.activity, entry.ids):
                        station.dispatcher.hand_off(
                            await station.fleet.members(), queue, marker, entry
                        )

    async def _sweep_runs(self) -> float | None:
        station, room = self._station, min(self._turns.room.free, _SWEEP_RUNS)
        self.claiming = True
        found = await workers.sweep_runs(
            station.database, station.member, self._markers, room, self._claim_seconds
        )
        self.claiming = False
        for run in found.runs:
            self._turns.wake(run, forced=True)
        # Having found some, it has not seen what is due after them.
        return 0 if found.runs else found.next_due

    async def _sweep_tasks(self, pool: SlotPool) -> float | None:
        return await self._activities.sweep(pool, self._markers)

    async def _find_markers(self) -> None:
        station, member, markers = self._station, self._station.member, self._named
        if any(markers):
            retired = await rollouts.retired_among(station.database, markers)
            markers = [marker for marker in markers if marker not in retired]
            if member.marker in retired and not station.status.marker_retired:
                log().warning("This worker's marker is retired", compatibility=member.marker)
            station.status.set_marker_retired(member.marker in retired)
        if EVERY_MARKER in member.markers:
            markers = markers + await workers.markers_in_use(station.database, member.queues)
        self._markers = list(dict.fromkeys(markers))

    async def _read(self, reader: StreamReader, count: int) -> list[tuple[str, StreamEntry]]:
        entries = await reader.read(self._markers, count)
        if entries is None:
            await self._find_markers()  # Reading again would make a retired marker's stream anew.
        return entries or []


async def _sweep(
    room: Capacity, alarm: Wakeup, sweep: Callable[[], Awaitable[float | None]]
) -> None:
    while True:
        await room.wait()
        next_due = await sweep()
        pause = _SWEEP_SECONDS if next_due is None else min(next_due, _SWEEP_SECONDS)
        await anyio.sleep(_SWEEP_GAP)
        await alarm.sleep(pause - _SWEEP_GAP)
