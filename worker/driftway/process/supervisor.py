"""Run several worker processes as one worker, and reap orphans as a container's first process."""

import asyncio
import contextlib
import os
import time
from collections.abc import Callable

import anyio

from driftway.model.log import log
from driftway.process.child import ChildWorker
from driftway.process.exit_status import BAD_USAGE
from driftway.process.worker_spec import WorkerSpec
from driftway.worker.metrics import MetricsSnapshot

_MIN_BACKOFF_SECONDS = 0.1
_MAX_BACKOFF_SECONDS = 5.0
_STABLE_SECONDS = 60
_REAP_SECONDS = 1.0


class Supervisor:
    """Owns the child processes of `dw worker --processes N`.

    A child that dies is replaced, with back-off. If a restart cannot help, as when the app does not
    load, all the children stop and the supervisor exits with that child's status.
    """

    def __init__(
        self, spec: WorkerSpec, processes: int, on_metrics: Callable[[int, MetricsSnapshot], None]
    ) -> None:
        self._spec = spec
        self._processes = processes
        self._on_metrics = on_metrics
        self._children: dict[int, ChildWorker] = {}
        self._any_ready = asyncio.Event()
        """Set once any child has been ready, which shows that the app and the settings work."""
        self._stopping = asyncio.Event()
        self._status = 0

    def stop(self) -> None:
        self._stopping.set()
        for child in self._children.values():
            child.stop()

    async def run(self) -> None:
        async with anyio.create_task_group() as background:
            if os.getpid() == 1:
                background.start_soon(self._reap_orphans)
            async with anyio.create_task_group() as group:
                # Start one child alone first, so that a mistake is reported only once.
                group.start_soon(self._keep_running, 0)
                while not (self._any_ready.is_set() or self._stopping.is_set()):
                    await self._sleep_unless_stopped(_MIN_BACKOFF_SECONDS)
                for index in range(1, self._processes):
                    group.start_soon(self._keep_running, index)
            background.cancel_scope.cancel()
        if self._status:
            raise SystemExit(self._status)

    async def _sleep_unless_stopped(self, seconds: float) -> None:
        with anyio.move_on_after(seconds):
            await self._stopping.wait()

    async def _keep_running(self, index: int) -> None:
        was_ready = False

        def on_metrics(snapshot: MetricsSnapshot) -> None:
            nonlocal was_ready
            if snapshot.ready:
                was_ready = True
                self._any_ready.set()
            self._on_metrics(index, snapshot)

        backoff = _MIN_BACKOFF_SECONDS
        while not self._stopping.is_set():
            started, was_ready = time.monotonic(), False
            child = self._children[index] = ChildWorker(self._spec, on_metrics)
            status = await child.wait()
            del self._children[index]
            self._on_metrics(index, MetricsSnapshot(ready=False))
            if self._stopping.is_set():
                # Ignore the status of a child that was still starting: the group's signal may have
                # reached it before it had a handler.
                self._status = self._status or (status if was_ready else 0)
            elif not self._any_ready.is_set() or (status == BAD_USAGE and not was_ready):
                self._status = status
                self.stop()
            else:
                log().error("A worker process ended; starting another", index=index, exit=status)
                was_stable = time.monotonic() - started > _STABLE_SECONDS
                backoff = (
                    _MIN_BACKOFF_SECONDS if was_stable else min(backoff * 2, _MAX_BACKOFF_SECONDS)
                )
                await self._sleep_unless_stopped(backoff)

    async def _reap_orphans(self) -> None:
        """Reap the processes that activities leave behind, which would otherwise stay zombies."""
        while True:
            await anyio.sleep(_REAP_SECONDS)
            ours = {child.process.pid for child in self._children.values()}
            with contextlib.suppress(ChildProcessError):
                while ended := os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT):
                    if ended.si_pid in ours:
                        break
                    os.waitpid(ended.si_pid, 0)
