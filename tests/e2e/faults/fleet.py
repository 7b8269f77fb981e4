"""Worker processes on two builds, each behind its own proxies, and restarted if they exit."""

import asyncio
import os
import shutil
from contextlib import asynccontextmanager
from pathlib import Path
from typing import NamedTuple

from tests.e2e.faults.flows import FAR
from tests.space import DW, WorkerProcess

ROOT = Path(__file__).parents[3]
TTL = 2
DIES_WITH_US = ["setpriv", "--pdeathsig=KILL"] if shutil.which("setpriv") else []
"""A prefix for a command, with which Linux kills it even if this process cannot clean up."""


class Role(NamedTuple):
    build: str
    queues: tuple[str, ...]
    supported: str | None = None
    cache: int = 10_000

    def serves(self, marker):
        return marker in (self.build, self.supported) or self.supported == "*"


ROLES = {
    "a1": Role("a", ("default",)),
    "a2": Role("a", ("default", FAR)),
    "b1": Role("b", ("default",), cache=0),
    "b2": Role("b", ("default", FAR), "a"),
    "far": Role("b", (FAR,), "*"),
}


def app_of(build):
    return f"tests.e2e.faults.build_{build}"


def environment(space, **settings):
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    return space.env(**settings) | {
        "PYTHONPATH": path,
        "EFFECTS": str(space.folder),
        "PYTHONFAULTHANDLER": "1",
    }


class SupervisedWorker:
    """A worker process that is restarted if it exits. `urls` overrides the server addresses.

    With `own_queue`, it also serves a queue that has its name, and that no other worker serves.
    """

    def __init__(self, space, name, urls=None, *, python=DW[0], ttl=TTL, own_queue=False):
        role = ROLES[name]
        self.name = name
        self.exits = []
        """The logs of processes that ended by themselves after they were ready."""
        self._folder = space.folder
        self._command = [*DIES_WITH_US, python, *DW[1:], "worker", app_of(role.build)]
        self._command += [f"--cache={role.cache}"]
        self._command += [f"--queue={queue}" for queue in (*role.queues, *[name] * own_queue)]
        self._env = environment(space, marker=role.build, supported=role.supported, ttl=ttl)
        self._env |= {"WORKER": name, **(urls or {})}

    @asynccontextmanager
    async def running(self):
        self.replace()
        watching = asyncio.create_task(self._watch())
        try:
            yield self
        finally:
            watching.cancel()
            self.worker.kill()

    def replace(self):
        self.worker = WorkerProcess(self._command, self._folder, self._env)

    async def ready(self):
        async with asyncio.timeout(90):
            while "Worker is ready" not in self.worker.log:
                assert not self.exits, self.exits[0]
                await asyncio.sleep(0.1)

    async def _watch(self):
        while True:
            await asyncio.sleep(0.2)
            if (status := self.worker.process.poll()) is not None:
                log = self.worker.log
                # A worker that never reached Postgres exits with 3, by design.
                if status != 3 or "Worker is ready" in log:
                    self.exits.append(f"{self.name} exited with {status}: {log[-1500:]}")
                self.replace()
