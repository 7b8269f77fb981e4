"""Several worker processes as one worker, and the duties of a container's first process."""

import asyncio
import contextlib
import os
import time
from collections.abc import Callable

import anyio
import typer

from driftway.cli.child import Child
from driftway.cli.dispatch import BAD_USAGE
from driftway.cli.job import Job
from driftway.model.log import log
from driftway.worker.metrics import MetricsSnapshot

_SHORTEST_PAUSE = 0.1
_LONGEST_PAUSE = 5.0
_SETTLED_SECONDS = 60
_REAP_SECONDS = 1.0


class Supervisor:
    """A process that dies is replaced, unless starting it again cannot help. Then all stop."""

    def __init__(
        self, job: Job, processes: int, hear: Callable[[int, MetricsSnapshot], None]
    ) -> None:
        self._job = job
        self._processes = processes
        self._hear = hear
        self._children: dict[int, Child] = {}
        self._proven = asyncio.Event()
        """Some process has been ready, so the app and the settings are sound."""
        self._stopping = asyncio.Event()
        self._status = 0

    def stop(self) -> None:
        self._stopping.set()
        for child in self._children.values():
            child.stop()

    async def run(self) -> None:
        async with anyio.create_task_group() as duties:
            if os.getpid() == 1:
                duties.start_soon(self._reap_orphans)
            async with anyio.create_task_group() as group:
                # The first goes ahead alone, so that a mistake is reported once.
                group.start_soon(self._keep, 0)
                while not (self._proven.is_set() or self._stopping.is_set()):
                    await self._pause(_SHORTEST_PAUSE)
                for place in range(1, self._processes):
                    group.start_soon(self._keep, place)
            duties.cancel_scope.cancel()
        if self._status:
            raise typer.Exit(self._status)

    async def _pause(self, seconds: float) -> None:
        with anyio.move_on_after(seconds):
            await self._stopping.wait()

    async def _keep(self, place: int) -> None:
        was_ready = False

        def hear(reading: MetricsSnapshot) -> None:
            nonlocal was_ready
            if reading.ready:
                was_ready = True
                self._proven.set()
            self._hear(place, reading)

        pause = _SHORTEST_PAUSE
        while not self._stopping.is_set():
            began, was_ready = time.monotonic(), False
            child = self._children[place] = Child(self._job, hear)
            status = await child.wait()
            del self._children[place]
            self._hear(place, MetricsSnapshot(ready=False))
            if self._stopping.is_set():
                # One that was still starting may have had the group's signal with no handler yet.
                self._status = self._status or (status if was_ready else 0)
            elif not self._proven.is_set() or (status == BAD_USAGE and not was_ready):
                self._status = status
                self.stop()
            else:
                log().error("A worker process ended; starting another", place=place, exit=status)
                settled = time.monotonic() - began > _SETTLED_SECONDS
                pause = _SHORTEST_PAUSE if settled else min(pause * 2, _LONGEST_PAUSE)
                await self._pause(pause)

    async def _reap_orphans(self) -> None:
        """Processes that activities leave behind become ours, and would stay as zombies."""
        while True:
            await anyio.sleep(_REAP_SECONDS)
            ours = {child.process.pid for child in self._children.values()}
            with contextlib.suppress(ChildProcessError):
                while ended := os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT):
                    if ended.si_pid in ours:
                        break
                    os.waitpid(ended.si_pid, 0)
