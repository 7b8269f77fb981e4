"""The worker's handle on one activity process."""

import asyncio
import contextvars
import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import closing, suppress
from pathlib import Path
from typing import assert_never

from driftway.model.errors import DriftwayError
from driftway.model.log import log
from driftway.worker.activities.processes import logs
from driftway.worker.activities.processes.protocol import (
    LENGTH,
    MAX_MESSAGE_BYTES,
    TO_WORKER,
    Call,
    Completed,
    Deferred,
    Draining,
    Emitted,
    Failed,
    Heartbeat,
    Log,
    Ready,
    Reply,
    Setup,
    TokenIssued,
    frame,
)
from driftway.workflow import Attempt

# -P, because a file in the app's folder could shadow a module that the engine imports.
_COMMAND = (sys.executable, "-P", str(Path(__file__).with_name("guardian.py")))
_MESSAGES_PER_YIELD = 50


class ProcessCrashError(DriftwayError):
    """An activity's process exited before the activity had an outcome."""


class ActivityProcess:
    """Owns one guardian and the sockets to it. `ProcessPool` sends it one request at a time."""

    def __init__(self) -> None:
        self._lifeline, lifeline = socket.socketpair()
        self._channel, channel = socket.socketpair()
        with lifeline, channel:
            passed = lifeline.fileno(), channel.fileno()
            try:
                self._guardian = subprocess.Popen(
                    [*_COMMAND, *map(str, (*passed, os.getpid()))],
                    stdin=subprocess.DEVNULL,
                    pass_fds=passed,
                    start_new_session=True,  # Ctrl-C is for the worker, which then drains.
                )
            except OSError:
                self._lifeline.close()
                self._channel.close()
                raise
        self._lifeline.setblocking(False)
        self._writer: asyncio.StreamWriter | None = None
        self._connected = asyncio.Event()
        self._attempt: Attempt | None = None
        self._reply: asyncio.Future[Reply | None] | None = None
        self._context = contextvars.Context()
        """The calling task's context, which log handlers may read."""
        self.usable = True
        self.exited = asyncio.create_task(self._run(), context=contextvars.Context())
        """Gives the exit status, once the process and all that it spawned are gone."""

    async def request(self, message: Setup | Call, attempt: Attempt) -> Reply:
        """Return the reply. If this is cancelled, kill the process and wait until it is gone."""
        try:
            await self._connected.wait()
            if self.usable:
                self._attempt, self._context = attempt, contextvars.copy_context()
                self._reply = asyncio.get_running_loop().create_future()
                self.send(message)
                if (reply := await self._reply) is not None:
                    return reply
        except BaseException:
            self.kill()
            await asyncio.shield(self.exited)
            raise
        finally:
            self._attempt = self._reply = None
            self._context = contextvars.Context()
        status = await asyncio.shield(self.exited)
        raise ProcessCrashError(f"The process of {attempt.name} {_describe_exit(status)}.")

    def send(self, message: Setup | Call | Draining) -> None:
        if self.usable and self._writer is not None and not self._writer.is_closing():
            self._writer.write(frame(message))

    def stop(self) -> None:
        """Ask an idle process to close its resources and exit."""
        self.usable = False
        if self._writer is not None and not self._writer.is_closing():
            self._writer.write_eof()

    def kill(self) -> None:
        self.usable = False
        with suppress(OSError):
            self._lifeline.shutdown(socket.SHUT_WR)

    async def _run(self) -> int:
        with self._lifeline:
            try:
                reader, self._writer = await asyncio.open_connection(sock=self._channel)
                self._connected.set()
                with closing(self._writer):
                    await self._read(reader)
            except (asyncio.IncompleteReadError, ConnectionError):
                pass  # It has exited, or is about to.
            except Exception as error:
                log().warning("An activity process sent a bad message", cause=repr(error))
                self.kill()
            self.usable = False
            self._connected.set()
            self._answer(None)
            # The socket closes before the interpreter has quite exited.
            deadline = asyncio.get_running_loop().call_later(1, self.kill)
            status = b""
            with suppress(ConnectionError):
                status = await asyncio.get_running_loop().sock_recv(self._lifeline, 16)
            deadline.cancel()
        while self._guardian.poll() is None:
            await asyncio.sleep(0.002)
        return int(status) if status else self._guardian.returncode

    async def _read(self, reader: asyncio.StreamReader) -> None:
        while True:
            for _ in range(_MESSAGES_PER_YIELD):
                (size,) = LENGTH.unpack(await reader.readexactly(LENGTH.size))
                if size > MAX_MESSAGE_BYTES:
                    raise ValueError(f"Its length is {size:,} bytes.")
                message = TO_WORKER.decode(await reader.readexactly(size))
                if isinstance(message, Emitted):
                    await self._emit(message.item)
                else:
                    self._handle(message)
            await asyncio.sleep(0)  # A process that logs in a loop must not starve the worker.

    async def _emit(self, item: bytes) -> None:
        attempt, reply = self._attempt, self._reply
        if attempt is None or attempt.cancelled or reply is None or reply.done():
            return
        try:
            room = attempt.emit_encoded(item)
        except Exception as error:
            reply.set_exception(error)  # `request` then kills the process.
        else:
            await room

    def _handle(self, message: Reply | Heartbeat | TokenIssued | Log) -> None:
        attempt = self._attempt
        match message:
            case Heartbeat():
                if attempt is not None:
                    attempt.heartbeat_at = time.monotonic()
                    attempt.saved_progress = message.progress or attempt.saved_progress
            case TokenIssued():
                if attempt is not None:
                    attempt.token_issued = True
            case Log():
                self._context.run(logs.write, message)
            case Ready() | Completed() | Deferred() | Failed():
                self._answer(message)
            case _:
                assert_never(message)

    def _answer(self, reply: Reply | None) -> None:
        if self._reply is not None and not self._reply.done():
            self._reply.set_result(reply)


def _describe_exit(status: int) -> str:
    if status >= 0:
        return f"exited with status {status}"
    hint = ", as happens when memory runs out" if -status == signal.SIGKILL else ""
    return f"was killed by signal {-status} ({signal.strsignal(-status)}){hint}"
