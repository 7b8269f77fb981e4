"""The demo's servers and worker processes."""

import os
import shutil
import signal
import sys
import tempfile
from collections.abc import Awaitable, Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Final

import anyio

from driftway.cli import output
from driftway.client import Client, DriftwayError
from driftway.local import LocalServers
from driftway.local.account import Account
from driftway.local.keeper import Child, Keeper

PATIENCE_SECONDS: Final = 30
_POLL_SECONDS = 0.02
# Well below the default, so that any work that the killed worker held moves on quickly.
_HEARTBEAT_TTL = 3
_LOG_LINES_SHOWN = 10


class DemoError(DriftwayError):
    """What happened is not what the story says."""


@dataclass(frozen=True, slots=True)
class Build:
    marker: str
    source: Path
    also_serves: str = ""


BUILD_A: Final = Build("build-a", Path(__file__).with_name("build_a.py"))
BUILD_B: Final = Build("build-b", Path(__file__).with_name("build_b.py"), also_serves="build-a")


class Stage:
    def __init__(self, servers: LocalServers, keeper: Keeper) -> None:
        self._servers = servers
        self._keeper = keeper
        self._started = 0
        self._live: list[Child] = []

    def client(self) -> Client:
        return Client(database_url=self._servers.database_url, redis_url=self._servers.redis_url)

    async def start_worker(self, build: Build) -> Child:
        """Deploy the build as `approval.py` in a folder of its own, and run `dw worker` there."""
        self._started += 1
        folder = self._keeper.scratch / f"worker-{self._started}"
        folder.mkdir()
        shutil.copyfile(build.source, folder / "approval.py")
        dw = [sys.executable, "-m", "driftway.cli"]
        worker = self._keeper.spawn(
            ["/bin/sh", "-c", 'cd "$0" && exec "$@"', folder, *dw, "worker", "approval"],
            log=folder / "log",
            account=Account(),
            last_signal=signal.SIGKILL,
            environment={
                **os.environ,
                "DW_DATABASE_URL": self._servers.database_url,
                "DW_REDIS_URL": self._servers.redis_url,
                "DW_V2_CURRENT_COMPATIBILITY": build.marker,
                "DW_V2_SUPPORTED_COMPATIBILITIES": build.also_serves,
                "DW_V2_COMPATIBILITY_HEARTBEAT_TTL": str(_HEARTBEAT_TTL),
            },
        )
        self._live.append(worker)

        async def ready() -> bool:
            return b"Worker is ready" in worker.log.read_bytes()

        await self.until(ready, f"the {build.marker} worker to be ready")
        return worker

    def end_worker(self, worker: Child, number: signal.Signals) -> None:
        self._live.remove(worker)
        worker.send(number)
        expected = -number if number is signal.SIGKILL else 0
        if (status := worker.wait(PATIENCE_SECONDS)) != expected:
            _show_log(worker)
            raise DemoError(f"After {number.name}, a worker's status is {status}, not {expected}.")

    async def until(self, happened: Callable[[], Awaitable[bool]], what: str) -> None:
        give_up = anyio.current_time() + PATIENCE_SECONDS
        while not await happened():
            died = any(worker.status() is not None for worker in self._live)
            if died or anyio.current_time() > give_up:
                for worker in self._live:
                    _show_log(worker)
                cause = "A worker exited" if died else f"{PATIENCE_SECONDS} seconds passed"
                raise DemoError(f"{cause} while the demo waited for {what}.")
            await anyio.sleep(_POLL_SECONDS)


def _show_log(worker: Child) -> None:
    lines = worker.log.read_text("utf-8", "replace").splitlines()[-_LOG_LINES_SHOWN:]
    output.note(f"The end of the log of worker process {worker.pid}:", *lines)


@contextmanager
def set_stage() -> Iterator[Stage]:
    """Through a keeper, the workers and their folders go even if the demo itself is killed."""
    with (
        LocalServers(on_progress=output.note) as servers,
        closing(Keeper(Path(tempfile.mkdtemp(prefix="driftway-demo-")))) as keeper,
    ):
        yield Stage(servers, keeper)
