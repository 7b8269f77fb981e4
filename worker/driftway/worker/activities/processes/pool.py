"""The activity processes of one worker: started on demand, reused, and stopped with the worker."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator

import anyio
import msgspec
from msgspec import Raw

from driftway.model import trace_context
from driftway.model.failures import ApplicationError, CausedError, Failure
from driftway.model.tokens import token_of
from driftway.worker.activities.processes.process import ActivityProcess
from driftway.worker.activities.processes.protocol import Call, Draining, Failed, Reply, Setup
from driftway.workflow import Attempt

START_SECONDS = 300
STOP_SECONDS = 3


class RaisedInProcess(ApplicationError):
    """Stands in the worker, and so for interceptors, for an exception in an activity process."""

    def __init__(self, reply: Failed) -> None:
        rebuilt = CausedError("", msgspec.json.decode(reply.failure, type=Failure)).cause
        assert rebuilt is not None
        super().__init__(str(rebuilt))
        vars(self).update(vars(rebuilt))  # Its type, its details and the process's traceback.
        self.__cause__ = rebuilt.__cause__
        self.retry_after = reply.retry_after
        self.classes = reply.classes


class StartupClock:
    """Measures how long an attempt waits for processes to start, which its timeouts leave out.

    Otherwise, with a timeout shorter than the app's import, no attempt could ever succeed.
    """

    def __init__(self) -> None:
        self._total = 0.0
        self._since: float | None = None

    def seconds(self) -> float:
        return self._total + (0 if self._since is None else time.monotonic() - self._since)

    def __enter__(self) -> None:
        self._since = time.monotonic()

    def __exit__(self, *exception: object) -> None:
        self._total, self._since = self.seconds(), None


class ProcessPool:
    """Owns a worker's activity processes. `ActivityTask` calls it, and slots limit its size."""

    def __init__(self, setup: Setup | None, token_secret: bytes, draining: asyncio.Event) -> None:
        self._setup = setup
        self._token_secret = token_secret
        self._draining = draining
        self._all: set[ActivityProcess] = set()
        self._idle: list[ActivityProcess] = []

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        announcing = asyncio.create_task(self._announce_drain())
        try:
            yield
        finally:
            announcing.cancel()
            with anyio.CancelScope(shield=True):
                await self._close()

    async def call(
        self, name: str, args: Raw, keywords: Raw, attempt: Attempt, startup: StartupClock
    ) -> Reply:
        """Run the activity in a process of its own. Cancelling this kills the process."""
        while self._idle and not self._idle[-1].usable:
            self._idle.pop()
        if self._idle:
            process = self._idle.pop()
        else:
            with startup:
                process = await self._start(attempt)
        key = attempt.idempotency_key
        call = Call(
            name=name,
            args=bytes(args),
            keywords=bytes(keywords),
            workflow_id=attempt.workflow_id,
            key=key,
            attempt=attempt.attempt,
            progress=attempt.saved_progress,
            headers=dict(attempt.headers),
            token=token_of(self._token_secret, key),
            trace=trace_context.current(),
        )
        if self._draining.is_set():
            process.send(Draining())
        reply = await process.request(call, attempt)
        self._idle.append(process)
        return reply

    async def _start(self, attempt: Attempt) -> ActivityProcess:
        assert self._setup is not None
        process = ActivityProcess()
        self._all.add(process)
        process.exited.add_done_callback(lambda _: self._all.discard(process))
        try:
            async with asyncio.timeout(START_SECONDS):
                reply = await process.request(self._setup, attempt)
        except TimeoutError:
            raise TimeoutError(
                f"The process for {attempt.name} did not start in {START_SECONDS} s. Check what "
                "the app's import and its lifespan wait for."
            ) from None
        if isinstance(reply, Failed):
            process.kill()
            raise RaisedInProcess(reply)
        return process

    async def _announce_drain(self) -> None:
        await self._draining.wait()
        for process in self._all:
            process.send(Draining())

    async def _close(self) -> None:
        processes = list(self._all)
        if not processes:
            return
        exits = [process.exited for process in processes]
        try:
            for process in self._idle:
                process.stop()
            await asyncio.wait(exits, timeout=STOP_SECONDS)
        finally:
            for process in processes:
                process.kill()
        await asyncio.wait(exits, timeout=STOP_SECONDS)
