"""The client of the keeper process, which starts the servers and cleans up (see `keeper_main`)."""

import itertools
import json
import os
import re
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from driftway.devserver.account import Account, server_environment
from driftway.model.errors import UnavailableError

POLL_SECONDS = 0.01

_ERROR_LINE = re.compile(r"(?:FATAL|PANIC|error):\s+(.+)")


class Keeper:
    """Owns a keeper process, which stops its children and deletes `scratch` however we exit.

    `LocalServers` makes one, and its servers start their processes through it.
    """

    def __init__(self, scratch: Path, *, hold: Sequence[int] = ()) -> None:
        """`hold` lists file descriptors that stay open until the last child has exited."""
        self.scratch = scratch
        self._lock = threading.Lock()
        self._ids = itertools.count()
        script = Path(__file__).with_name("keeper_main.py")
        self._process = subprocess.Popen(
            [sys.executable, "-I", "-S", script, str(os.getpid()), scratch],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            cwd="/",
            pass_fds=hold,
            start_new_session=True,  # So that the terminal's Ctrl-C does not reach it.
        )
        assert self._process.stdin is not None and self._process.stdout is not None
        self._requests, self._replies = self._process.stdin, self._process.stdout

    def spawn(
        self,
        command: Sequence[str | Path],
        *,
        log: Path,
        account: Account,
        stop_signal: signal.Signals,
        environment: Mapping[str, str] | None = None,
    ) -> "ManagedProcess":
        """Start a process, which is sent `stop_signal` if it still runs when the keeper closes."""
        log_start = log.stat().st_size if log.exists() else 0
        pid = self.call(
            "spawn",
            command=[str(word) for word in command],
            environment=dict(environment or server_environment()),
            log=str(log),
            uid=account.uid,
            gid=account.gid,
            stop_signal=stop_signal,
        )
        return ManagedProcess(self, pid, log, log_start)

    def call(self, action: str, **arguments: object) -> Any:
        with self._lock, suppress(BrokenPipeError, ValueError):  # ValueError: pipes are closed.
            request_id = self._send(action, arguments)
            for line in self._replies:
                reply = json.loads(line)
                # Ctrl-C can leave the reply to an earlier request unread.
                if reply["id"] != request_id:
                    continue
                if "error" in reply:
                    raise OSError(reply["error"])
                return reply["result"]
        raise UnavailableError("The local servers have been shut down. Start new ones.")

    def close(self) -> None:
        """Stop every child and remove the scratch folder, and wait for both."""
        with self._lock:
            with suppress(BrokenPipeError), self._requests:
                self._send("close", {})
            self._replies.close()
        self._process.wait()

    def _send(self, action: str, arguments: Mapping[str, object]) -> int:
        request_id = next(self._ids)
        request = {"id": request_id, "action": action, "arguments": arguments}
        self._requests.write(json.dumps(request).encode() + b"\n")
        self._requests.flush()
        return request_id


@dataclass(frozen=True, slots=True)
class ManagedProcess:
    """A process that the keeper started."""

    keeper: Keeper
    pid: int
    log: Path
    log_start: int

    def status(self) -> int | None:
        """Return the exit status, or None while the process runs."""
        status: int | None = self.keeper.call("status", pid=self.pid)
        return status

    def send(self, number: signal.Signals) -> None:
        self.keeper.call("send", pid=self.pid, number=number)

    def wait(self, seconds: float) -> int | None:
        """Return the exit status, or None if the process still runs after `seconds`."""
        deadline = time.monotonic() + seconds
        while (status := self.status()) is None and time.monotonic() < deadline:
            time.sleep(POLL_SECONDS)
        return status

    def failure_reason(self) -> str:
        """Return the line of the process's log that best explains why it failed."""
        text = self.log.read_bytes()[self.log_start :].decode(errors="replace").strip()
        if found := _ERROR_LINE.search(text):
            return found[1].rstrip(". ")
        if text:
            return text.splitlines()[-1].strip(". ")
        status = self.status()
        return "it did not answer in time" if status is None else f"it ended with status {status}"
