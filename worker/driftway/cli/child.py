"""A worker in a process of its own: the parent's end, and below it the child's.

The parent asks for a stop through a pipe. A signal would count as the second one whenever a
terminal or a service manager had already sent the first to the whole group.
"""

import asyncio
import contextlib
import os
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Callable
from contextvars import Context

import msgspec

from driftway.cli import dispatch, logs, output, seeding, serving
from driftway.cli.job import Job, Reporting
from driftway.cli.main import start
from driftway.model.errors import DriftwayError
from driftway.worker.metrics import MetricsSnapshot

# -P, since the app's folder could shadow a module that the engine imports.
_COMMAND = (sys.executable, "-P", "-m", __spec__.name)
_POLL_SECONDS = 0.1
_READING_BYTES = 2**26


class Child:
    def __init__(self, job: Job, hear: Callable[[MetricsSnapshot], None]) -> None:
        self._hear = hear
        self._readings, theirs = socket.socketpair()
        orders, self._orders = os.pipe()
        passed = orders, theirs.fileno()
        command = [*_COMMAND, msgspec.json.encode(job).decode(), *map(str, passed)]
        self.process = subprocess.Popen(command, pass_fds=passed, env=seeding.environment())
        os.close(orders)
        theirs.close()

    def stop(self) -> None:
        if self.process.returncode is None:
            with contextlib.suppress(BrokenPipeError):
                os.write(self._orders, b".")

    async def wait(self) -> int:
        """Pass on its readings until it ends. Gives its status, as a shell would."""
        listening = asyncio.create_task(self._listen())
        try:
            # Not the end of the socket, which a process that an activity forked may hold open.
            while (status := self.process.poll()) is None:
                await asyncio.sleep(_POLL_SECONDS)
        finally:
            listening.cancel()
            os.close(self._orders)
        return status if status >= 0 else 128 - status

    async def _listen(self) -> None:
        reader, writer = await asyncio.open_connection(sock=self._readings, limit=_READING_BYTES)
        with contextlib.closing(writer):
            while (line := await reader.readline()).endswith(b"\n"):
                self._hear(msgspec.json.decode(line, type=MetricsSnapshot))


class _Obedient:
    def __init__(self, orders: int, readings: int) -> None:
        self._inherited = orders, readings
        self._readings = socket.socket(fileno=readings)
        self._on_order: Callable[[], object] = lambda: os._exit(0)  # It holds no work yet.
        threading.Thread(target=self._obey, args=(orders,), daemon=True).start()

    def _obey(self, orders: int) -> None:
        while os.read(orders, 1):
            with contextlib.suppress(RuntimeError):  # Its loop has closed already.
                self._on_order()
        os.kill(os.getpid(), signal.SIGKILL)  # The parent is gone. Killing it kills the worker.

    def serve(self, job: Job) -> None:
        self._service = Reporting(job.worker(), self._report)
        for inherited in self._inherited:  # Only now, as loading may start this process again.
            os.set_inheritable(inherited, False)
        serving.serve(self)

    async def run(self) -> None:
        loop = asyncio.get_running_loop()
        self._on_order = lambda: loop.call_soon_threadsafe(self.stop, context=Context())
        self._readings.setblocking(False)
        await self._service.run()

    def stop(self) -> None:
        self._service.stop()

    async def _report(self, reading: MetricsSnapshot) -> None:
        line = msgspec.json.encode(reading) + b"\n"
        await asyncio.get_running_loop().sock_sendall(self._readings, line)


def _main() -> int:
    job = msgspec.json.decode(sys.argv[1], type=Job)
    seeding.enable()
    logs.configure(job.log_level)
    serving.exit_on_sigterm()
    try:
        _Obedient(*map(int, sys.argv[2:])).serve(job)
    except DriftwayError as error:
        output.complain(str(error))
        return dispatch.status_of(error)
    return 0


if __name__ == "__main__":
    start(_main)
