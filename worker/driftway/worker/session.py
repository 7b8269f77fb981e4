"""A worker session: everything that a worker does under one lease."""

import asyncio
import time
from collections.abc import Callable
from typing import assert_never

import anyio
from anyio.abc import TaskGroup
from msgspec import Struct

from driftway.definition import App
from driftway.model.config.settings import Settings
from driftway.model.log import log
from driftway.routing import messages
from driftway.routing.connection import RedisServer
from driftway.routing.fleet import FleetView
from driftway.routing.listener import Listener
from driftway.routing.publisher import Publisher
from driftway.store.database import Database
from driftway.store.locked_runs import skipping_locked
from driftway.store.writes import quarantine, runs, unknown_input, workers
from driftway.store.writes.workers import WorkerInfo
from driftway.worker import lease
from driftway.worker.activities.processes.pool import ProcessPool
from driftway.worker.activities.worker import ActivityWorker
from driftway.worker.clock import Clock
from driftway.worker.dispatcher import Dispatcher
from driftway.worker.isolation import Isolation
from driftway.worker.maintenance import Maintenance
from driftway.worker.memory_budget import MemoryBudget
from driftway.worker.metrics import Meter, Slots
from driftway.worker.pacing import Wakeup
from driftway.worker.poller import MAX_RUN_CLAIM_SECONDS, Poller
from driftway.worker.status import SessionStatus
from driftway.worker.workflows.loader import RunLoader
from driftway.worker.workflows.processor import WorkflowProcessor
from driftway.worker.workflows.queries import QueryExecutor
from driftway.worker.workflows.run_table import RunTable
from driftway.workflow.attempt import Resources

RECONCILE_SECONDS = 1.0
_SHUTDOWN_SECONDS = 3.0


class WorkerLimits(Struct, frozen=True, kw_only=True):
    """The validated keywords of `Worker` that limit a session."""

    cache: int
    activity_slots: int
    thread_slots: int
    process_slots: int
    queue_slots: dict[str, int]
    drain: float
    memory: MemoryBudget


class WorkerSession:
    """Builds a worker's parts, runs them while the lease lasts, and shuts them down in order.

    `Worker` makes a new session, with a new id, whenever it has lost its lease. Each part is built
    from earlier parts only, so the constructor below is also the map of what depends on what.
    """

    def __init__(
        self,
        app: App,
        worker: WorkerInfo,
        settings: Settings,
        database: Database,
        limits: WorkerLimits,
        meter: Meter | None,
        token_secret: bytes,
        resources: Resources,
        processes: ProcessPool,
    ) -> None:
        self._worker = worker
        self._settings = settings
        self._database = database
        self._drain_seconds = limits.drain
        redis, fleet = RedisServer(settings), FleetView(database)
        status = self._status = SessionStatus()
        clock = self._clock = Clock()
        publisher = self._publisher = Publisher(redis)
        self._reconcile_wakeup = Wakeup()
        run_table = self._run_table = RunTable(
            worker, status, publisher, limits.cache, limits.memory
        )
        dispatcher = self._dispatcher = Dispatcher(
            worker, publisher, run_table.accept, self._reconcile_wakeup
        )
        activities = self._activities = ActivityWorker(
            activities=app.activities,
            worker=worker,
            database=database,
            dispatcher=dispatcher,
            status=status,
            clock=clock,
            interceptors=settings.interceptors,
            meter=meter,
            token_secret=token_secret,
            resources=resources,
            processes=processes,
            async_slots=limits.activity_slots,
            thread_slots=limits.thread_slots,
            process_slots=limits.process_slots,
            queue_slots=limits.queue_slots,
            memory=limits.memory,
        )
        loader = RunLoader(
            app.definitions,
            database,
            clock,
            settings.compatibility,
            worker.id,
            limits.memory.blob_cache,
        )
        self._processor = WorkflowProcessor(
            worker=worker,
            status=status,
            database=database,
            clock=clock,
            table=run_table,
            loader=loader,
            admission=activities.admission,
            reporter=activities.reporter,
            dispatcher=dispatcher,
            publisher=publisher,
            fleet=fleet,
            interceptors=settings.interceptors,
            meter=meter,
        )
        self._queries = QueryExecutor(
            loader, publisher, database.envelope, run_table.wake, limits.cache, limits.memory
        )
        run_claim_seconds = min(settings.heartbeat_ttl, MAX_RUN_CLAIM_SECONDS)
        self._poller = Poller(
            worker=worker,
            database=database,
            redis=redis,
            fleet=fleet,
            dispatcher=dispatcher,
            status=status,
            run_table=run_table,
            claimer=activities.claimer,
            run_types=list(app.definitions),
            run_claim_seconds=run_claim_seconds,
        )
        isolation = Isolation(
            database,
            worker.id,
            run_table,
            activities.admission,
            activities.claimer,
            run_claim_seconds,
        )
        self._maintenance = Maintenance(
            database, worker.id, settings.heartbeat_ttl, dispatcher, isolation
        )
        self._listener = Listener(redis, worker.id, self._on_message, self._reconcile_now)

    async def run(self, on_ready: Callable[[], None], stopping: asyncio.Event) -> None:
        """Serve until the lease is lost, or until `stopping` is set and the work has drained."""
        try:
            async with anyio.create_task_group() as group:
                group.start_soon(self._listener.run)
                group.start_soon(self._processor.run)
                group.start_soon(self._serve_then_drain, group, on_ready, stopping)
                await self._status.ended.wait()
                group.cancel_scope.cancel()
        finally:
            with anyio.CancelScope(shield=True):
                await self._shut_down()

    async def catch_up(self) -> None:
        """Read Postgres's clock, and look at once for work that is due by it."""
        asked_at = time.monotonic()
        self._clock.observe(await workers.now(self._database), asked_at)
        self._maintenance.check_now()
        self._poller.poll_now()

    async def retract_crash(self) -> None:
        """If the lease expired and was counted as a crash, say that this process is alive."""
        await quarantine.retract_crash(self._database, self._worker.id)

    def idle_token(self) -> int | None:
        """Return None if there is work in flight, or else a counter that any new run changes."""
        return (
            self._run_table.total_added if self._idle and not self._poller.claiming_runs else None
        )

    def slots(self) -> list[Slots]:
        return self._activities.slot_usage()

    @property
    def _idle(self) -> bool:
        return self._run_table.idle and self._activities.idle

    async def _serve_then_drain(
        self, session_tasks: TaskGroup, on_ready: Callable[[], None], stopping: asyncio.Event
    ) -> None:
        async with anyio.create_task_group() as group:
            # In a task of its own, so that a stop takes effect even while Postgres is down.
            group.start_soon(self._join_and_poll, session_tasks, on_ready)
            await stopping.wait()
            self._status.start_draining()
            group.cancel_scope.cancel()
        log().info("Worker is draining")
        with anyio.move_on_after(self._drain_seconds):
            await workers.drain(self._database, self._worker.id)
            while not self._idle:
                await anyio.sleep(0.005)
        with anyio.move_on_after(_SHUTDOWN_SECONDS / 3):
            await self._activities.end_drain()
        self._status.end()

    async def _join_and_poll(self, session_tasks: TaskGroup, on_ready: Callable[[], None]) -> None:
        """Take a lease and look for work. What must outlast the drain goes in `session_tasks`."""
        settings, database = self._settings, self._database
        # Subscribe first: any process that sees this worker in the fleet may send it a message.
        await self._listener.first_attempt.wait()
        await workers.join(database, self._worker, settings.heartbeat_ttl)
        session_tasks.start_soon(lease.hold, settings, database, self._worker.id, self._status.end)
        session_tasks.start_soon(self._reconcile_tasks)
        await self.catch_up()
        locked = await self._retry_refused_runs()
        await self._offer_set_aside_signals()
        on_ready()
        async with anyio.create_task_group() as group:
            group.start_soon(self._maintenance.run)
            group.start_soon(self._retry_when_unlocked, locked)
            group.start_soon(self._activities.replace_hung_slots, settings.heartbeat_ttl)
            await self._poller.run()

    async def _retry_refused_runs(self) -> list[str]:
        """Retry the runs that other builds could not advance, since this build may be the fix.

        Return those that another transaction has locked.
        """
        locked = []
        for status in ("running", "blocked"):
            after = workers.FIRST_ID
            while page := await workers.refused_runs(self._database, self._worker, status, after):
                locked += await skipping_locked(self._retry_runs, page)
                after = page[-1]
        return locked

    async def _retry_when_unlocked(self, locked: list[str]) -> None:
        while locked:
            await anyio.sleep(RECONCILE_SECONDS)
            locked = await skipping_locked(self._retry_runs, locked)

    async def _retry_runs(self, ids: list[str]) -> None:
        retried = await runs.retry(self._database, ids, self._worker.code)
        self._dispatcher.dispatch(retried.notifications)

    async def _offer_set_aside_signals(self) -> None:
        """Take a turn of each run that has set a signal aside, since this build may know it."""
        after = workers.FIRST_ID
        while page := await unknown_input.runs_to_offer(self._database, self._worker, after):
            for run in page:
                self._run_table.wake(run, forced=True)
            after = page[-1]

    async def _shut_down(self) -> None:
        self._status.start_draining()
        self._queries.close()
        self._run_table.close()
        await self._activities.stop(_SHUTDOWN_SECONDS / 3)
        with anyio.move_on_after(_SHUTDOWN_SECONDS):
            try:
                if await self._activities.hand_back():
                    ended = await workers.end_lease(self._database, self._worker.id, crashed=False)
                    self._dispatcher.dispatch(ended.notifications if ended else ())
                await self.retract_crash()
            except Exception as error:  # It must not hide the error that ended the session.
                log().warning("The lease could not be ended, and will expire", cause=str(error))
        self._activities.close()
        await self._publisher.close()

    async def _reconcile_tasks(self) -> None:
        while True:
            await self._reconcile_wakeup.sleep(RECONCILE_SECONDS)
            await self._activities.reconcile()

    def _reconcile_now(self) -> None:
        self._reconcile_wakeup.expect(0)

    def _on_message(self, message: messages.Message) -> None:
        match message:
            case messages.QueryRequest():
                self._queries.submit(message)
            case messages.RecheckTasks():
                self._reconcile_now()
            case messages.Handoff():
                self._on_handoff(message)
            case messages.ResultPush() | messages.NewItems() | messages.QueryResponse():
                pass  # These are only ever sent to clients.
            case _:
                assert_never(message)

    def _on_handoff(self, handoff: messages.Handoff) -> None:
        """Take the work if there is room for it. Otherwise a sweep finds it."""
        entry = handoff.entry
        if self._status.draining:
            return
        if entry.activity:
            self._activities.claimer.offer(handoff.queue, entry.activity, entry.ids)
        elif not entry.ids:
            self._run_table.sweep_wakeup.expect(0)
        elif self._run_table.capacity.free > 0:
            for run in entry.ids:
                self._run_table.wake(run)
