"""The demo's servers and worker processes."""

import os
import re
import signal
import sys
import tempfile
from collections.abc import Awaitable, Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Final

import anyio

from driftway.client import Client, DriftwayError
from driftway.devserver import LocalServers
from driftway.devserver.account import Account
from driftway.devserver.keeper import Keeper, ManagedProcess
from driftway.process import terminal

TIMEOUT_SECONDS: Final = 100
"""Only a guard against a hang: the demo waits for events, never for a fixed time."""
_POLL_SECONDS = 0.02
# Well below the default, so that the killed worker's work is taken over quickly.
_HEARTBEAT_TTL = 3
_LOG_LINES_SHOWN = 10


class DemoError(DriftwayError):
    """The engine did not do what the demo was about to claim."""


@dataclass(frozen=True, slots=True)
class Build:
    marker: str
    source: Path
    also_serves: str = ""
    edits: tuple[tuple[str, str], ...] = ()
    """Patterns in the source, each with its replacement."""

    def text(self) -> str:
        text = self.source.read_text("utf-8")
        for pattern, replacement in self.edits:
            text = re.sub(pattern, replacement, text)
        return text


BUILD_A: Final = Build("build-a", Path(__file__).with_name("build_a.py"))
BUILD_B: Final = Build("build-b", Path(__file__).with_name("build_b.py"), also_serves="build-a")
UNGUARDED: Final = replace(BUILD_B, edits=((r"if patched\(.*\n +", ""),))
BREAKS_LATER: Final = replace(
    BUILD_B,
    edits=(
        (r"( +)await validate_submission.*\n", r'\g<0>\1label = "validated"\n'),
        (r"await publish\(submission, slot\)", 'await publish(submission, f"{slot}, {label}")'),
    ),
)


class DemoCluster:
    """Owns the demo's worker processes. `Scenario` starts, stops and waits for them through it."""

    def __init__(self, servers: LocalServers, keeper: Keeper) -> None:
        self._servers = servers
        self._keeper = keeper
        self._started = 0
        self._live: list[ManagedProcess] = []

    def client(self) -> Client:
        return Client(database_url=self._servers.database_url, redis_url=self._servers.redis_url)

    def _launch(self, build: Build, command: str) -> ManagedProcess:
        """Deploy the build as `approval.py` in a folder of its own, and run a command on it."""
        self._started += 1
        folder = self._keeper.scratch / f"{command.split()[0]}-{self._started}"
        folder.mkdir()
        (folder / "approval.py").write_text(build.text(), "utf-8")
        dw = [sys.executable, "-m", "driftway.cli"]
        return self._keeper.spawn(
            ["/bin/sh", "-c", 'cd "$0" && exec "$@"', folder, *dw, *command.split(), "approval"],
            log=folder / "log",
            account=Account(),
            stop_signal=signal.SIGKILL,
            environment={
                **os.environ,
                "DW_DATABASE_URL": self._servers.database_url,
                "DW_REDIS_URL": self._servers.redis_url,
                "DW_V2_CURRENT_COMPATIBILITY": build.marker,
                "DW_V2_SUPPORTED_COMPATIBILITIES": build.also_serves,
                "DW_V2_COMPATIBILITY_HEARTBEAT_TTL": str(_HEARTBEAT_TTL),
            },
        )

    def dw(self, build: Build, command: str, status: int, *expected_text: str) -> list[str]:
        """Return the output of `dw COMMAND approval`, which must exit with `status` and contain
        `expected_text`.
        """
        process = self._launch(build, command)
        ended, text = process.wait(TIMEOUT_SECONDS), process.log.read_text("utf-8", "replace")
        if ended != status or not all(words in text for words in expected_text):
            _show_log(process)
            raise DemoError(
                f"dw {command} should end with {status} and say {' and '.join(expected_text)}."
            )
        return text.splitlines()

    async def start_worker(self, build: Build) -> ManagedProcess:
        worker = self._launch(build, "worker")
        self._live.append(worker)

        async def ready() -> bool:
            return b"Worker is ready" in worker.log.read_bytes()

        await self.until(ready, f"the {build.marker} worker to be ready")
        return worker

    def end_worker(self, worker: ManagedProcess, number: signal.Signals) -> None:
        self._live.remove(worker)
        worker.send(number)
        expected = -number if number is signal.SIGKILL else 0
        if (status := worker.wait(TIMEOUT_SECONDS)) != expected:
            _show_log(worker)
            raise DemoError(f"After {number.name}, a worker's status is {status}, not {expected}.")

    async def until(self, happened: Callable[[], Awaitable[bool]], what: str) -> None:
        deadline = anyio.current_time() + TIMEOUT_SECONDS
        while not await happened():
            died = any(worker.status() is not None for worker in self._live)
            if died or anyio.current_time() > deadline:
                for worker in self._live:
                    _show_log(worker)
                cause = "A worker exited" if died else f"{TIMEOUT_SECONDS} seconds passed"
                raise DemoError(f"{cause} while the demo waited for {what}.")
            await anyio.sleep(_POLL_SECONDS)


def _show_log(worker: ManagedProcess) -> None:
    lines = worker.log.read_text("utf-8", "replace").splitlines()[-_LOG_LINES_SHOWN:]
    terminal.note(f"The end of the log of process {worker.pid}:", *lines)


@contextmanager
def demo_cluster() -> Iterator[DemoCluster]:
    """Start the servers. A keeper process removes the workers even if the demo itself is killed."""
    with (
        LocalServers(on_progress=terminal.note) as servers,
        closing(Keeper(Path(tempfile.mkdtemp(prefix="driftway-demo-")))) as keeper,
    ):
        yield DemoCluster(servers, keeper)
