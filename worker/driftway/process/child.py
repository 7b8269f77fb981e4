"""A worker in a child process. `ChildWorker` is the parent's side, `_ChildService` the child's.

The parent asks the child to stop through a pipe. A signal would count as the second one, and end
the child at once, whenever a terminal or a service manager had already signalled the whole group.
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

from driftway.model.errors import DriftwayError
from driftway.process import hash_seed, logs, service, terminal
from driftway.process.entry import run_main
from driftway.process.exit_status import status_of
from driftway.process.worker_spec import ReportingWorker, WorkerSpec
from driftway.worker.metrics import MetricsSnapshot

# -P, because a file in the app's folder could shadow a module that the engine imports.
_COMMAND = (sys.executable, "-P", "-m", __spec__.name)
_POLL_SECONDS = 0.1
_MAX_SNAPSHOT_BYTES = 2**26


class ChildWorker:
    """Owns one worker process. A `Supervisor` or a `Reloader` starts it, stops it and waits."""

    def __init__(self, spec: WorkerSpec, on_metrics: Callable[[MetricsSnapshot], None]) -> None:
        self._on_metrics = on_metrics
        self._metrics_socket, child_socket = socket.socketpair()
        stop_fd, self._stop_pipe = os.pipe()
        passed = stop_fd, child_socket.fileno()
        command = [*_COMMAND, msgspec.json.encode(spec).decode(), *map(str, passed)]
        self.process = subprocess.Popen(command, pass_fds=passed, env=hash_seed.environment())
        os.close(stop_fd)
        child_socket.close()

    def stop(self) -> None:
        if self.process.returncode is None:
            with contextlib.suppress(BrokenPipeError):
                os.write(self._stop_pipe, b".")

    async def wait(self) -> int:
        """Forward the child's metrics until it exits. Return its status as a shell reports it."""
        reader_task = asyncio.create_task(self._read_metrics())
        try:
            # Poll instead of waiting for the socket to close: a process that an activity forked may
            # hold it open.
            while (status := self.process.poll()) is None:
                await asyncio.sleep(_POLL_SECONDS)
        finally:
            reader_task.cancel()
            os.close(self._stop_pipe)
        return status if status >= 0 else 128 - status

    async def _read_metrics(self) -> None:
        reader, writer = await asyncio.open_connection(
            sock=self._metrics_socket, limit=_MAX_SNAPSHOT_BYTES
        )
        with contextlib.closing(writer):
            while (line := await reader.readline()).endswith(b"\n"):
                self._on_metrics(msgspec.json.decode(line, type=MetricsSnapshot))


class _ChildService:
    """Runs the worker in the child. A thread listens for the parent's requests to stop."""

    def __init__(self, stop_fd: int, metrics_fd: int) -> None:
        self._inherited = stop_fd, metrics_fd
        self._metrics_socket = socket.socket(fileno=metrics_fd)
        self._on_stop_request: Callable[[], object] = lambda: os._exit(0)  # No work to drain yet.
        threading.Thread(target=self._wait_for_stop, args=(stop_fd,), daemon=True).start()

    def _wait_for_stop(self, stop_fd: int) -> None:
        while os.read(stop_fd, 1):
            with contextlib.suppress(RuntimeError):  # The event loop has already closed.
                self._on_stop_request()
        # End of file means that the parent died. Killing the parent must kill the worker too.
        os.kill(os.getpid(), signal.SIGKILL)

    def serve(self, spec: WorkerSpec) -> None:
        self._worker = ReportingWorker(spec.build(), self._report)
        # Only now, because loading the app may re-execute this process.
        for inherited in self._inherited:
            os.set_inheritable(inherited, False)
        service.serve(self)

    async def run(self) -> None:
        loop = asyncio.get_running_loop()
        self._on_stop_request = lambda: loop.call_soon_threadsafe(self.stop, context=Context())
        self._metrics_socket.setblocking(False)
        await self._worker.run()

    def stop(self) -> None:
        self._worker.stop()

    async def _report(self, snapshot: MetricsSnapshot) -> None:
        line = msgspec.json.encode(snapshot) + b"\n"
        await asyncio.get_running_loop().sock_sendall(self._metrics_socket, line)


def _main() -> int:
    spec = msgspec.json.decode(sys.argv[1], type=WorkerSpec)
    hash_seed.enable()
    logs.configure(spec.log_level)
    service.exit_on_sigterm()
    try:
        _ChildService(*map(int, sys.argv[2:])).serve(spec)
    except DriftwayError as error:
        terminal.print_error(str(error))
        return status_of(error)
    return 0


if __name__ == "__main__":
    run_main(_main)
