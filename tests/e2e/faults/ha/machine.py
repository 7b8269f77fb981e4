"""The nodes of a replicated server, which can be killed or frozen as a whole machine can."""

import inspect
import random
import signal
import socket
import subprocess
from contextlib import suppress
from functools import cache
from pathlib import Path

import anyio
import psutil

from driftway.devserver.account import server_environment
from tests.e2e.deployments.setups import fetched
from tests.e2e.faults.fleet import ROOT

HOST = "127.0.0.1"
RECOVERY_SECONDS = 120
"""How long the servers may take to start, to elect a leader, or to take a node back."""

_PATRONI = "patroni[etcd3,psycopg3]==4.1.6"
# Below the range for outgoing connections, which could take a port while its node is down.
_PORTS = iter(random.sample(range(20_000, 32_000), 12_000))


class SetUpError(Exception):
    """The servers themselves failed, so the run says nothing about Driftway."""


def free_port():
    for port in _PORTS:
        with suppress(OSError), socket.create_server((HOST, port)):
            return port
    raise SetUpError("There is no free port from 20,000 to 32,000")


async def eventually(check, what, every=0.2):
    """Poll until `check()`, plain or async, returns something true, and return that."""
    with anyio.move_on_after(RECOVERY_SECONDS):
        while True:
            found = check()
            if found := await found if inspect.isawaitable(found) else found:
                return found
            await anyio.sleep(every)
    raise SetUpError(f"Waited {RECOVERY_SECONDS} s for {what}")


@cache
def patroni_python():
    """A Python that has Patroni and psutil, and that the user who runs Postgres can run."""
    python = fetched("python=3.12") / "python"
    # Copied, because that user may not be allowed to read links into uv's cache.
    install = ["pip", "install", "--quiet", "--link-mode=copy", "--compile-bytecode"]
    install += ["--python", python, _PATRONI]
    subprocess.run([ROOT / "scripts" / "uv", *install], check=True, umask=0o022)
    return python


class Machine:
    """One node's processes. The site's keeper ends them, however this process ends."""

    def __init__(self, site, logs, name, command, account, environment=None):
        self.name = name
        self.log = logs / f"{name}.log"
        self._keeper = site.keeper
        self._account = account
        self._environment = server_environment() | (environment or {})
        script = site.write(f"{name}.py", Path(__file__).with_name("machine_main.py").read_text())
        self._command = [patroni_python(), "-I", script, *command]

    def start(self):
        self._main = self._keeper.spawn(
            self._command,
            log=self.log,
            account=self._account,
            stop_signal=signal.SIGTERM,
            environment=self._environment,
        )

    def require_running(self):
        if self._main.status() is not None:
            raise SetUpError(f"{self.name} exited: {self._main.failure_reason()}")

    def _send(self, number):
        """Signal every process, including any that is forked meanwhile."""
        main, reached = psutil.Process(self._main.pid), set()
        with suppress(psutil.NoSuchProcess):
            while rest := [one for one in main.children(recursive=True) if one not in reached]:
                reached.update(rest)
                for process in rest:
                    with suppress(psutil.NoSuchProcess):
                        process.send_signal(number)

    def freeze(self):
        self._send(signal.SIGSTOP)

    def thaw(self):
        self._send(signal.SIGCONT)

    async def kill(self):
        self.freeze()  # Or one process could react to the death of another.
        self._send(signal.SIGKILL)
        await eventually(lambda: self._main.status() is not None, f"{self.name} to exit", 0.05)
