"""The public `Worker`: it checks its options, then runs one session after another until stopped."""

import asyncio
import dataclasses
import math
import os
import socket
from collections.abc import Iterable, Mapping, Sequence
from types import ModuleType
from typing import Any, Literal, Self

import anyio
from msgspec.structs import replace

from driftway.definition import App
from driftway.model.config.plugins import CodecSetting, InterceptorsSetting, PasswordSetting
from driftway.model.config.settings import load_settings, read_variable
from driftway.model.errors import UsageError
from driftway.model.events import SCHEDULING
from driftway.model.ids import new_id
from driftway.model.limits import MIB
from driftway.model.log import log
from driftway.model.names import (
    DEFAULT_QUEUE,
    NO_MARKER,
    Duration,
    check_duration,
    check_queue,
    listed,
)
from driftway.store import plaintext, schema
from driftway.store.database import Database
from driftway.store.writes import async_completion, contracts, workers
from driftway.store.writes.workers import WorkerInfo
from driftway.worker.activities.processes import references, setup
from driftway.worker.activities.processes.pool import ProcessPool
from driftway.worker.activities.resources import WorkerResources, open_resources
from driftway.worker.forks import default_signals_in_forks
from driftway.worker.memory_budget import MemoryBudget
from driftway.worker.metrics import Meter, MetricsSnapshot
from driftway.worker.session import WorkerLimits, WorkerSession
from driftway.workflow import Activity, Lifespan, Workflow

Served = App | ModuleType | type[Workflow] | Activity[..., Any] | Lifespan[Any]

REPLY_TIMEOUT_SECONDS = 10
"""A connection to Postgres that gives no reply for this long is replaced."""


def _refuse_unused_keys() -> None:
    if read_variable("DW_PAYLOAD_KEYS"):
        raise UsageError(
            "DW_PAYLOAD_KEYS is set, but no codec is, so nothing would be encrypted. Set "
            "DW_PAYLOAD_CODEC=driftway.extras.encryption:Encryption, or remove the keys."
        )


class Worker:
    """Runs workflows and activities. Pass modules, workflow classes or activities to serve.

    ```python
    async with Worker(orders):  # In the background, beside other code.
        ...

    await Worker(orders).run()  # Or in the foreground, until stop() is called.
    ```

    A keyword that has an environment variable, such as `database_url`, overrides that variable.

    - `queues`: by default, the queue `default` and every queue that the served code declares.
    - `only`: serve only `"workflows"` or only `"activities"`.
    - `migrate`: whether to create or upgrade the namespace's schema at start-up.
    - `memory`: the budget for the runs and payloads that the worker holds, in bytes or as text such
      as `"2GiB"`. By default, half of the container's limit, or 512 MiB if there is none.
    - `cache`: how many runs are kept in memory between their turns.
    - `activity_slots`, `thread_slots`: how many async and plain activities run at once.
    - `process_slots`: how many activities with `executor="process"` run at once. By default, the
      number of CPUs.
    - `queue_slots`: gives the named queues slots of their own.
    - `drain`: how long running activities get to finish when the worker stops.
    - `meter`: collects metrics. `dw worker` passes one when it exports them.
    """

    def __init__(
        self,
        *served: Served,
        queues: Iterable[str] | None = None,
        only: Literal["workflows", "activities"] | None = None,
        database_url: str | None = None,
        redis_url: str | None = None,
        database_password_callback: PasswordSetting = None,
        blob_url: str | None = None,
        namespace: str | None = None,
        compatibility: str | None = None,
        supported: str | Iterable[str] | None = None,
        heartbeat_ttl: Duration | None = None,
        payload_codec: CodecSetting = None,
        interceptors: InterceptorsSetting = None,
        migrate: bool = True,
        memory: int | str | None = None,
        cache: int = 10_000,
        activity_slots: int = 1000,
        thread_slots: int = 64,
        process_slots: int | None = None,
        queue_slots: Mapping[str, int] | None = None,
        drain: Duration = 25,
        meter: Meter | None = None,
    ) -> None:
        self.settings = load_settings(
            database_url=database_url,
            redis_url=redis_url,
            database_password_callback=database_password_callback,
            blob_url=blob_url,
            namespace=namespace,
            compatibility=compatibility,
            supported=supported,
            heartbeat_ttl=heartbeat_ttl,
            payload_codec=payload_codec,
            interceptors=interceptors,
        )
        if payload_codec is None and self.settings.envelope.codec is None:
            _refuse_unused_keys()
        app = app_of(served)
        self.app = _part_of(app, only)
        self.queues = queues_of(app, queues)
        self._meter = meter
        self._migrate = migrate
        self._limits = WorkerLimits(
            cache=_count(cache, "cache", 0),
            activity_slots=_count(activity_slots, "activity_slots", 1),
            thread_slots=_count(thread_slots, "thread_slots", 1),
            process_slots=_count(
                (os.cpu_count() or 1) if process_slots is None else process_slots,
                "process_slots",
                1,
            ),
            queue_slots=_check_queue_slots(queue_slots or {}, self.queues),
            drain=check_duration(drain, "drain", allow_zero=True),
            memory=MemoryBudget.of(memory),
        )
        self._ready = asyncio.Event()
        self._stopping = asyncio.Event()
        self._session: WorkerSession | None = None
        self._database: Database | None = None
        self._background: asyncio.Task[None] | None = None

    async def __aenter__(self) -> Self:
        running = self._background = asyncio.create_task(self.run())
        ready = asyncio.create_task(self._ready.wait())
        try:
            await asyncio.wait((running, ready), return_when=asyncio.FIRST_COMPLETED)
        except BaseException:
            running.cancel()
            raise
        finally:
            ready.cancel()
        if running.done():
            running.result()
        running.add_done_callback(_log_failure)
        return self

    async def __aexit__(self, *exception: object) -> None:
        if self._background is not None:
            if not self._background.done():  # Or else the request would stop the next `run`.
                self.stop()
            await self._background

    async def wait(self) -> None:
        """Inside `async with`, return when the worker has stopped, or raise why it failed."""
        if self._background is not None:
            await asyncio.wait([self._background])
            self._background.result()

    def stop(self) -> None:
        """Take no more work, let running activities finish or hand them back, and end `run`.

        ```python
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, worker.stop)
        ```
        """
        self._stopping.set()

    async def run(self) -> None:
        """Serve until `stop` is called. Raises `UnavailableError` if Postgres is down at first.

        ```python
        asyncio.run(Worker(orders).run())
        ```
        """
        references.refuse_worker_during_import()
        database = Database(
            self.settings, retry_seconds=math.inf, timeout=REPLY_TIMEOUT_SECONDS, primary_only=True
        )
        self._database = database
        try:
            await (schema.migrate if self._migrate else schema.check)(database)
            await plaintext.check(database)
            async with open_resources(self.app, self.settings, self._stopping) as resources:
                await self._serve(database, resources)
            log().info("Worker has stopped")
        finally:
            self._session = None
            self._ready.clear()
            self._stopping.clear()
            await database.close()

    async def _serve(self, database: Database, resources: WorkerResources) -> None:
        await workers.store_definitions(database, self.app.workflows.values())
        await contracts.store(database, self.app, self.settings.compatibility)
        await workers.record_build(
            database, self.app.workflows.values(), self.settings.compatibility
        )
        token_secret = await async_completion.secret(database)
        processes = ProcessPool(
            setup.describe(self.app, self.settings), token_secret, self._stopping
        )
        async with processes.running():
            await self._run_sessions(database, token_secret, resources, processes)

    async def _run_sessions(
        self,
        database: Database,
        token_secret: bytes,
        resources: WorkerResources,
        processes: ProcessPool,
    ) -> None:
        while not self._stopping.is_set():
            if self._session is not None:
                await self._session.retract_crash()  # Its shutdown may have run out of time.
                await plaintext.check(database)  # That may be why the lease was ended.
                log().warning("This worker's lease expired; rejoining with a new one")
            info = self._new_info()
            self._session = WorkerSession(
                self.app,
                info,
                self.settings,
                database,
                self._limits,
                self._meter,
                token_secret,
                resources,
                processes,
            )
            try:
                with default_signals_in_forks():
                    await self._session.run(self._on_ready, self._stopping)
            except ExceptionGroup as group:
                with anyio.move_on_after(REPLY_TIMEOUT_SECONDS):
                    await schema.check(database)  # A schema that is too new is the real cause.
                raise _first_error(group) from None

    def metrics(self) -> MetricsSnapshot:
        """Return whether the worker is ready and, if it has a meter, its metrics."""
        session, database = self._session, self._database
        reached = database is not None and not database.unreachable
        ready = reached and self._ready.is_set() and not self._stopping.is_set()
        locked_out = database is not None and database.locked_out
        if self._meter is None:
            return MetricsSnapshot(ready, locked_out=locked_out)
        snapshot = self._meter.read(ready, [] if session is None else session.slots())
        return replace(snapshot, locked_out=locked_out)

    async def catch_up(self) -> None:
        """Look for due work at once. The test kit calls this after it moves the clock."""
        if self._session is not None:
            await self._session.catch_up()

    def idle_token(self) -> int | None:
        """For the test kit: return None while work is in flight, or else a count of runs taken up.

        The same number from two calls means that the worker took up no run between them.
        """
        return None if self._session is None else self._session.idle_token()

    def _new_info(self) -> WorkerInfo:
        settings, workflows = self.settings, self.app.workflows
        marker = settings.compatibility or NO_MARKER
        return WorkerInfo(
            id=new_id(),
            name=f"{socket.gethostname()}:{os.getpid()}",
            # Include the scheduling version, so that a run which an older release of Driftway
            # refused is still offered to the same workflow code on this release.
            code=settings.envelope.digest_with_codec(f"{self.app.digest}.{SCHEDULING}"),
            marker=marker,
            markers=list(dict.fromkeys((NO_MARKER, marker, *settings.supported))),
            queues=self.queues,
            workflows=list(workflows),
            fingerprints=[definition.fingerprint for definition in workflows.values()],
            activities=list(self.app.activities),
        )

    def _on_ready(self) -> None:
        self._ready.set()
        log().info(
            "Worker is ready",
            namespace=self.settings.namespace,
            queues=self.queues,
            compatibility=self.settings.compatibility,
            supported=list(self.settings.supported),
            workflows=list(self.app.workflows),
            activities=len(self.app.activities),
            memory_mib=self._limits.memory.total // MIB,
        )


def _log_failure(running: asyncio.Task[None]) -> None:
    """`async with` raises the error only at its end, which may be days later."""
    if not running.cancelled() and (error := running.exception()) is not None:
        log().error("The worker has failed", exc_info=error)


def app_of(served: Sequence[Any]) -> App:
    return served[0] if len(served) == 1 and type(served[0]) is App else App.of(*served)


def queues_of(app: App, given: Iterable[str] | None) -> list[str]:
    names = listed(given)
    if not names:
        declared = [d.queue for d in app.workflows.values()]
        declared += [activity.queue for activity in app.activities.values()]
        names = [DEFAULT_QUEUE, *filter(None, declared)]
    return list(dict.fromkeys(map(check_queue, names)))


def _part_of(app: App, only: str | None) -> App:
    if only is None:
        return app
    if only not in ("workflows", "activities"):
        raise UsageError(f'only is {only!r}. Give "workflows" or "activities".')
    if not getattr(app, only):
        raise UsageError(f"The worker is to serve only {only}, and its app has none.")
    if only == "workflows":
        return dataclasses.replace(app, activities={})
    return dataclasses.replace(app, workflows={}, workflows_elsewhere=frozenset(app.workflows))


def _check_queue_slots(given: Mapping[str, int], queues: list[str]) -> dict[str, int]:
    slots = {check_queue(q): _count(n, f"The number of slots for {q}", 1) for q, n in given.items()}
    if unserved := slots.keys() - set(queues):
        raise UsageError(
            f"Queue {min(unserved)} is given slots, but this worker serves {', '.join(queues)}. "
            "Check its name, or serve it too."
        )
    return slots


def _count(value: int, name: str, least: int) -> int:
    if not isinstance(value, int) or value < least:
        raise UsageError(f"{name} is {value!r}. Give a whole number, {least} or more.")
    return value


def _first_error(error: BaseException) -> BaseException:
    return _first_error(error.exceptions[0]) if isinstance(error, BaseExceptionGroup) else error
