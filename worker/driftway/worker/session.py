"""One incarnation of a worker, from taking its lease to losing or ending it."""

import asyncio
import time
from collections.abc import Callable

import anyio
from anyio.abc import TaskGroup
from msgspec import Struct

from driftway.definition import App
from driftway.model.config.settings import Settings
from driftway.model.log import log
from driftway.routing import messages
from driftway.routing.connection import Redis
from driftway.routing.fleet import FleetView
from driftway.routing.listener import Listener
from driftway.routing.publisher import Publisher
from driftway.store.database import Database
from driftway.store.results import (
    RunReady,
)
from driftway.store.writes import runs, workers
from driftway.store.writes.workers import WorkerInfo
from driftway.worker import lease
from driftway.worker.activities.worker import ActivityWorker
from driftway.worker.clock import Clock
from driftway.worker.context import WorkerContext
from driftway.worker.dispatcher import Dispatcher
from driftway.worker.isolation import Isolation
from driftway.worker.maintenance import Maintenance
from driftway.worker.metrics import Meter, Slots
from driftway.worker.pacing import Wakeup
from driftway.worker.poller import MAX_RUN_CLAIM_SECONDS, Poller
from driftway.worker.status import SessionStatus
from driftway.worker.workflows.cache import Definitions
from driftway.worker.workflows.processor import WorkflowProcessor
from driftway.worker.workflows.queries import QueryExecutor

RECONCILE_SECONDS = 1.0
_GOODBYE_SECONDS = 3.0


class WorkerLimits(Struct, frozen=True):
    cache: int
    activity_slots: int
    thread_slots: int
    queue_slots: dict[str, int]
    drain: float


class WorkerSession:
    def __init__(
        self,
        app: App,
        member: WorkerInfo,
        settings: Settings,
        database: Database,
        capacity: WorkerLimits,
        meter: Meter | None,
        token_secret: bytes,
    ) -> None:
        self._settings = settings
        self._drain_seconds = capacity.drain
        redis = Redis(settings)
        publisher, recheck_tasks = Publisher(redis), Wakeup()
        station = self.station = WorkerContext(
            app=app,
            member=member,
            database=database,
            outbox=publisher,
            fleet=FleetView(database),
            definitions=Definitions(app, database, settings.compatibility),
            clock=Clock(),
            dispatcher=Dispatcher(member, publisher, self._accept_run, recheck_tasks),
            status=SessionStatus(),
            interceptors=settings.interceptors,
            meter=meter,
        )
        self._recheck_tasks = recheck_tasks
        activities = self._activities = ActivityWorker(
            activities=app.activities,
            worker=member,
            database=database,
            dispatcher=station.dispatcher,
            status=station.status,
            clock=station.clock,
            interceptors=settings.interceptors,
            meter=meter,
            token_secret=token_secret,
            async_slots=capacity.activity_slots,
            thread_slots=capacity.thread_slots,
            queue_slots=capacity.queue_slots,
        )
        self._turns = WorkflowProcessor(
            station, activities.admission, activities.reporter, capacity.cache
        )
        self._answers = QueryExecutor(station, self._turns.wake, capacity.cache)
        run_claim_seconds = min(settings.heartbeat_ttl, MAX_RUN_CLAIM_SECONDS)
        self._poller = Poller(
            worker=member,
            database=database,
            redis=redis,
            fleet=station.fleet,
            dispatcher=station.dispatcher,
            status=station.status,
            processor=self._turns,
            claimer=activities.claimer,
            run_claim_seconds=run_claim_seconds,
        )
        isolation = Isolation(
            database,
            member.id,
            self._turns,
            activities.admission,
            activities.claimer,
            run_claim_seconds,
        )
        self._maintenance = Maintenance(database, member.id, station.dispatcher, isolation)
        self._listener = Listener(redis, member.id, self._hear, self._check_now)

    async def run(self, on_ready: Callable[[], None], stopping: asyncio.Event) -> None:
        """Serve until the lease is lost, or until `stopping` is set and the work has drained."""
        station = self.station
        try:
            async with anyio.create_task_group() as group:
                group.start_soon(self._listener.run)
                group.start_soon(self._serve, group, on_ready, stopping)
                await station.status.ended.wait()
                group.cancel_scope.cancel()
        finally:
            with anyio.CancelScope(shield=True):
                await self._leave()

    async def catch_up(self) -> None:
        """Read Postgres's clock, and look for whatever is due by it."""
        asked_at = time.monotonic()
        self.station.clock.observe(await workers.now(self.station.database), asked_at)
        self._maintenance.check_now()
        self._poller.poll_now()

    def resting(self) -> int | None:
        idle = self._turns.idle and self._activities.idle and not self._poller.claiming_runs
        return self._turns.admitted if idle else None

    def slots(self) -> list[Slots]:
        return self._activities.slot_usage()

    async def _begin(self, lifelong: TaskGroup, on_ready: Callable[[], None]) -> None:
        station, settings = self.station, self._settings
        # Listening comes first: whoever sees this worker in the fleet may write to it.
        await self._listener.tried.wait()
        await workers.join(station.database, station.member, settings.heartbeat_ttl)
        lifelong.start_soon(
            lease.hold, settings, station.database, station.member.id, station.status.end
        )
        lifelong.start_soon(self._check_tasks)
        await self.catch_up()
        await self._retry_blocked()
        on_ready()
        async with anyio.create_task_group() as group:
            group.start_soon(self._maintenance.run)
            await self._poller.run()

    async def _serve(
        self, lifelong: TaskGroup, on_ready: Callable[[], None], stopping: asyncio.Event
    ) -> None:
        station = self.station
        async with anyio.create_task_group() as group:
            # To the side, so that a stop is heard even while Postgres is away.
            group.start_soon(self._begin, lifelong, on_ready)
            await stopping.wait()
            station.status.start_draining()
            group.cancel_scope.cancel()
        log().info("Worker is draining")
        with anyio.move_on_after(self._drain_seconds):
            await workers.drain(station.database, station.member.id)
            while not (self._turns.idle and self._activities.idle):
                await anyio.sleep(0.005)
        station.status.end()

    async def _retry_blocked(self) -> None:
        """This code may be the fix."""
        station, member = self.station, self.station.member
        for status in ("running", "blocked"):
            after = workers.FIRST_ID
            while page := await workers.given_up(station.database, member, status, after):
                retried = await runs.retry(station.database, page, member.code)
                station.dispatcher.dispatch(retried.notifications)
                after = page[-1]

    async def _leave(self) -> None:
        station = self.station
        station.status.start_draining()
        self._answers.close()
        self._turns.close()
        await self._activities.stop(_GOODBYE_SECONDS / 3)
        with anyio.move_on_after(_GOODBYE_SECONDS):
            try:
                me = station.member.id
                if await self._activities.hand_back():
                    ended = await workers.end_lease(station.database, me, crashed=False)
                    station.dispatcher.dispatch(ended.notifications if ended else ())
            except Exception as error:  # It must not hide the error that ended the shift.
                log().warning("The lease is left to expire", cause=str(error))
        self._activities.close()
        await station.outbox.close()

    async def _check_tasks(self) -> None:
        while True:
            await self._recheck_tasks.sleep(RECONCILE_SECONDS)
            await self._activities.reconcile()

    def _check_now(self) -> None:
        self._recheck_tasks.expect(0)

    def _accept_run(self, ready: RunReady) -> bool:
        station, turns = self.station, self._turns
        able = turns.room.free > 0 and station.member.workflows
        served = able and station.member.serves(ready.queue, ready.marker)
        if station.status.draining or not (served or turns.has(ready.run)):
            return False
        turns.wake(ready.run)
        return True

    def _hear(self, message: messages.Message) -> None:
        if type(message) is messages.QueryRequest:
            self._answers.hear(message)
        elif type(message) is messages.RecheckTasks:
            self._check_now()
        elif type(message) is messages.Handoff and not self.station.status.draining:
            entry = message.entry
            if entry.activity:
                self._activities.claimer.offer(message.queue, entry.activity, entry.ids)
            elif self._turns.room.free > 0:  # Or else a sweep finds them.
                for run in entry.ids:
                    self._turns.wake(run)
