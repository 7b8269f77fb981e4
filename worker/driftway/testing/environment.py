"""`WorkflowEnvironment`: the real engine in a temporary namespace, with time skipping."""

import asyncio
import contextlib
import copy
import dataclasses
import functools
import math
import secrets
from collections.abc import AsyncIterator, Callable, Mapping
from datetime import UTC, datetime
from typing import Any, Self

import anyio

from driftway.client import Client
from driftway.client.client import connector_of
from driftway.definition import App
from driftway.devserver import ServerUrls
from driftway.model.config.plugins import CodecSetting, InterceptorsSetting
from driftway.model.config.settings import override_servers
from driftway.model.errors import UsageError
from driftway.model.names import EVERY_MARKER, Duration, check_duration
from driftway.routing.connection import RedisServer
from driftway.routing.streams import delete_streams
from driftway.store import schema
from driftway.store.database import Database
from driftway.store.reads import run_rows, run_streams
from driftway.store.writes import clock, rollouts, workers
from driftway.testing.replay_check import ReplayCheck
from driftway.testing.servers import shared_servers
from driftway.worker import Worker
from driftway.worker.worker import Served, app_of
from driftway.workflow import Activity, Lifespan
from driftway.workflow.attempt import NO_DEPS
from driftway.workflow.functions import is_async

_POLL_SECONDS = 0.002

Replacements = Mapping[Activity[..., Any] | str, Callable[..., Any]]


class WorkflowEnvironment:
    """A client, and a worker that serves every queue and compatibility marker, for one test.

    ```python
    async with WorkflowEnvironment(billing, replace={charge: fake_charge}) as env:
        run = await env.client.start(Subscription, plan)
        await env.sleep(timedelta(days=45))
        await run.cancel()
    ```

    Time skips to the next timer, retry or deadline during `sleep`, and while the test waits for a
    result, an update or a stream's item. It never skips while an activity runs.

    `deps` takes the place of what the app's `@lifespan` yields, and the lifespan is then not run.

    Each run is also replayed from its history, as after a worker restart. If the code then behaves
    differently, closing the environment raises `NondeterminismError`. `check_replay=False` turns
    that off.
    """

    client: Client
    check_replay: bool
    """Whether runs are replayed. A test that is given its environment by a fixture can set it."""

    def __init__(
        self,
        *served: Served,
        replace: Replacements | None = None,
        deps: object = NO_DEPS,
        servers: ServerUrls | None = None,
        payload_codec: CodecSetting = None,
        interceptors: InterceptorsSetting = None,
        check_replay: bool = True,
    ) -> None:
        self.check_replay = check_replay
        self._payload_codec = payload_codec
        self._interceptors = interceptors
        self._initial_code = served, replace, deps
        self._servers = servers
        self._app: App | None = None
        self._activities: dict[str, Activity[..., Any]] = {}
        self._compatibility = ""
        self._workers: list[Worker] = []
        self._serving = contextlib.AsyncExitStack()
        self._clock_lock = asyncio.Lock()
        self._sleep_deadlines: list[float] = []

    async def __aenter__(self) -> Self:
        self._loop = asyncio.get_running_loop()
        servers = self._servers or shared_servers()
        self.client = Client(
            database_url=servers.database_url,
            redis_url=servers.redis_url,
            namespace=f"test_{secrets.token_hex(6)}",
            blob_url="",  # A test must not write to the bucket that DW_BLOB_URL names.
            compatibility="",
            payload_codec=self._payload_codec,
            interceptors=self._interceptors,
        )
        self._database = Database(self.client.settings, retry_seconds=10)
        self._replays = ReplayCheck(self._database)
        async with contextlib.AsyncExitStack() as stack:
            stack.push_async_callback(self._database.close)
            await schema.migrate(self._database)
            stack.push_async_callback(schema.drop, self._database)
            stack.push_async_callback(delete_streams, RedisServer(self.client.settings))
            stack.enter_context(override_servers(self.client.settings))
            stack.push_async_exit(self.client)
            stack.push_async_exit(self._finish_replay_check)
            stack.push_async_exit(self._serving)
            served, replace, deps = self._initial_code
            if served or replace:
                await self.deploy(*served, replace=replace, deps=deps)
            stack.push_async_callback(_cancel, asyncio.create_task(self._skip_while_awaited()))
            self._resources = stack.pop_all()
        return self

    async def __aexit__(self, *exception: Any) -> None:
        with anyio.CancelScope(shield=True):
            await self._resources.__aexit__(*exception)

    async def deploy(
        self,
        *served: Served,
        replace: Replacements | None = None,
        deps: object = NO_DEPS,
        compatibility: str = "",
    ) -> None:
        """Replace the served code. Open runs continue on the new code, as in a real deploy.

        `deps` defaults to the environment's own.

        ```python
        await env.deploy(orders_v2, compatibility="build-b")
        ```
        """
        if asyncio.get_running_loop() is not self._loop:
            raise UsageError(
                "The environment was opened on another event loop than this test's. Have one "
                "plugin run both: with pytest-asyncio's auto mode, leave out the anyio mark."
            )
        app = app_of(served)
        deps = self._initial_code[2] if deps is NO_DEPS else deps
        async with self._clock_lock:
            await self._serving.aclose()
            await self._replay_new_turns()
            # A stub is served here so that it can be replaced. Until then, calling it fails.
            stubs = {stub.name: stub for stub in app.stubs if isinstance(stub, Activity)}
            self._workers, self._activities = [], {**stubs, **app.activities}
            self._app = dataclasses.replace(
                app, activities=self._activities, lifespan=_shared(app.lifespan, deps)
            )
            self._compatibility = compatibility
            if deps is not NO_DEPS:  # Another process could not see them.
                for name, each in app.activities.items():
                    if each.executor:
                        self._activities[name] = copy.copy(each)
                        self._activities[name].executor = None
            for activity, fake in (replace or {}).items():
                self.replace(activity, fake)
            await self._serve(None)

    def replace(self, activity: Activity[..., Any] | str, fake: Callable[..., Any]) -> None:
        """From now on, run `fake`, which may be async or plain, in place of the activity.

        ```python
        env.replace(charge, lambda order: "receipt-1")
        ```
        """
        name = activity if isinstance(activity, str) else activity.name
        if name not in self._activities:
            known = ", ".join(self._activities) or "none"
            raise UsageError(f"No activity named {name!r} is served. These are: {known}.")
        replacement = copy.copy(self._activities[name])
        self._activities |= dict.fromkeys((replacement.name, *replacement.aliases), replacement)
        replacement.fn = fake.fn if isinstance(fake, Activity) else fake
        replacement.is_async = is_async(replacement.fn)
        replacement.executor = None  # Another process could not see the fake.

    async def now(self) -> datetime:
        """Return the environment's current time, which includes the time skipped."""
        return datetime.fromtimestamp(await workers.now(self._database), UTC)

    async def sleep(self, duration: Duration) -> None:
        """Skip this much time, and run everything that comes due in it.

        A duration of zero waits for the current work to finish.

        ```python
        await env.sleep(timedelta(days=30))
        ```
        """
        end = await workers.now(self._database) + check_duration(duration, "sleep", allow_zero=True)
        self._sleep_deadlines.append(end)
        try:
            while not await self._advance(end):
                await anyio.sleep(_POLL_SECONDS)
        finally:
            self._sleep_deadlines.remove(end)

    async def _replay_new_turns(self) -> None:
        """Call this after one build's workers have stopped, and before the next build's start."""
        if self.check_replay:
            await self._replays.replay_new_turns({} if self._app is None else self._app.definitions)

    async def _finish_replay_check(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is None and self.check_replay:  # The test's own exception is the one to report.
            await self._replay_new_turns()
            self._replays.raise_differences()

    async def _serve(self, queues: list[str] | None) -> None:
        assert self._app is not None
        worker = Worker(
            self._app,
            queues=queues,
            **self.client.settings.keywords(),
            compatibility=self._compatibility,
            supported=EVERY_MARKER,
            heartbeat_ttl=3600,  # Long, because a test may be paused at a breakpoint.
            drain=0,
        )
        self._workers.append(await self._serving.enter_async_context(worker))

    async def _skip_while_awaited(self) -> None:
        while True:
            await anyio.sleep(_POLL_SECONDS)
            connection = connector_of(self.client).connection()
            if connection.results.keys() or connection.streams.waiting():
                await self._advance(None)
            elif self._app is not None and not self._clock_lock.locked():
                async with self._clock_lock:
                    await self._next_due()
                await anyio.sleep(10 * _POLL_SECONDS)

    async def _next_due(self) -> clock.Horizon:
        """Return what is due next, and start a worker for any queue that has work but no worker."""
        types = [] if self._app is None else list(self._app.definitions)
        ahead = await clock.horizon(self._database, types, list(self._activities))
        served = {queue for worker in self._workers for queue in worker.queues}
        if unserved := [queue for queue in ahead.queues if queue not in served]:
            await self._serve(unserved)
        return ahead

    async def _advance(self, end: float | None) -> bool:
        """If the workers are idle, skip to what is due next. Return True once `end` is reached."""
        async with self._clock_lock:
            before = [worker.idle_token() for worker in self._workers]
            ahead = await self._next_due()
            due = math.inf if ahead.due is None else ahead.due
            if end is None and await self._test_can_resume():
                return False
            if None in before or before != [worker.idle_token() for worker in self._workers]:
                return False
            if end is not None and end <= ahead.now and (not self._workers or end < due):
                return True
            target = min([due, *self._sleep_deadlines])
            if target == math.inf:
                await self._fail_unserved_waits()
                return False
            await clock.skip_to(self._database, target)
            for worker in self._workers:
                await worker.catch_up()
            return False

    async def _fail_unserved_waits(self) -> None:
        """Fail each wait for a workflow that was never deployed, so that the test does not hang."""
        connection = connector_of(self.client).connection()
        results, streams = connection.results, connection.streams
        waits = [(key[0], functools.partial(results.fail, key)) for key in results.keys()]  # noqa: SIM118
        waits += [(run, functools.partial(streams.fail, run)) for run, _ in streams.waiting()]
        served = [] if self._app is None else sorted(self._app.definitions)
        for chain, fail in waits:
            run = await run_rows.find(self._database, "", chain)
            if run is not None and run.type not in served:
                known = ", ".join(served) or "none"
                cause = f"No workflow named {run.type!r} is served. These are: {known}."
                fail(UsageError(cause))
        stubs = (
            {getattr(stub, "workflow_name", "") for stub in self._app.stubs} if self._app else ()
        )
        if missing := set(stubs).difference(["", *served]):
            started = {work.workflow for work in await rollouts.open_work(self._database)}
            for _, fail in waits if missing & started else ():
                cause = (
                    f"The workflow {min(missing & started)} is a stub, so nothing here runs it. "
                    "Also give the environment a fake Workflow with that name."
                )
                fail(UsageError(cause))

    async def _test_can_resume(self) -> bool:
        """Return whether the test is about to resume, in which case a skip would go too far."""
        connection = connector_of(self.client).connection()
        waiting, keys, readers = (
            connection.results,
            connection.results.keys(),
            connection.streams.waiting(),
        )
        if readers:
            pages = await run_streams.read(self._database, *zip(*readers, strict=True))
            if readers != connection.streams.waiting() or any(
                page.batches or page.closed for page in pages.values()
            ):
                return True
        if not keys:
            return not readers or bool(waiting.keys())
        runs, messages = [run for run, _ in keys], [message for _, message in keys]
        statuses = await run_rows.statuses(self._database, runs, messages)
        return waiting.keys() != keys or any(map(waiting.ends_a_wait, statuses))


def _shared(real: Lifespan[Any] | None, deps: object) -> Lifespan[Any] | None:
    """Return a lifespan that yields `deps` if given. Otherwise only its first worker runs `real`.

    The environment adds a worker for each queue that it discovers, and stops the first one last.
    """

    async def shared() -> AsyncIterator[object]:
        nonlocal deps
        if real is None or deps is not NO_DEPS:
            yield deps
        else:
            async with real.open() as deps:
                yield deps

    if real is not None:  # An activity process finds the real one through this.
        functools.update_wrapper(shared, real, updated=())  # type: ignore[arg-type]
    return None if real is None and deps is NO_DEPS else Lifespan(shared)


async def _cancel(task: "asyncio.Task[None]") -> None:
    task.cancel()
    with contextlib.suppress(asyncio.CancelledError):
        await task
