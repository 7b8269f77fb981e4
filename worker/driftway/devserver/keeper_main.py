"""The keeper: a small process that is the parent of the servers, and cleans up after them.

The process that wants the servers (their owner) could not clean up after a SIGKILL, so it never
starts one itself. It sends requests to the keeper, one JSON line each way. When the owner asks for
it or dies, the keeper stops every child and removes the scratch folder. This file runs as a script,
and uses only the standard library.
"""

import ctypes
import json
import os
import select
import shutil
import signal
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

_PR_SET_PDEATHSIG = 1


class Children:
    """The keeper's child processes. Each request from the owner calls one of these methods."""

    def __init__(self) -> None:
        self._started: dict[int, tuple[subprocess.Popen[bytes], int]] = {}

    def spawn(
        self,
        command: list[str],
        environment: dict[str, str],
        log: str,
        uid: int | None,
        gid: int | None,
        stop_signal: int,
    ) -> int:
        output = os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND | os.O_NOFOLLOW, 0o600)
        try:
            child = subprocess.Popen(
                command,
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                user=uid,
                group=gid,
                extra_groups=None if uid is None else [],
                umask=0o022,  # Root may download files that another user has to run.
                process_group=0,
                preexec_fn=_on_keeper_death(stop_signal),
            )
        finally:
            os.close(output)
        self._started[child.pid] = child, stop_signal
        return child.pid

    def status(self, pid: int) -> int | None:
        return self._started[pid][0].poll()

    def send(self, pid: int, number: int) -> None:
        # A child's pid cannot be reused until it is reaped, so this never signals another process.
        if self.status(pid) is None:
            with suppress(ProcessLookupError, PermissionError):  # macOS refuses for a zombie.
                os.killpg(pid, number)
                os.killpg(pid, signal.SIGCONT)  # A fault test may have frozen it.

    def stop_all(self) -> None:
        for pid, (_, stop_signal) in self._started.items():
            self.send(pid, stop_signal)
        for pid, (child, _) in self._started.items():
            for stronger_signal in (signal.SIGQUIT, signal.SIGKILL):
                try:
                    child.wait(timeout=15)
                except subprocess.TimeoutExpired:
                    self.send(pid, stronger_signal)
            child.wait()


def _on_keeper_death(number: int) -> Callable[[], object] | None:
    """Have Linux stop the child if the keeper is killed along with the owner."""
    if sys.platform != "linux":
        return None
    prctl = ctypes.CDLL(None).prctl
    return lambda: prctl(_PR_SET_PDEATHSIG, number)


def _requests(owner: int) -> Iterator[dict[str, Any]]:
    pending = b""
    # End of file is not enough to detect the owner's death: its fork may hold the pipe open.
    while os.getppid() == owner:
        if not select.select([0], [], [], 0.25)[0]:
            continue
        received = os.read(0, 65536)
        if not received:
            return
        *lines, pending = (pending + received).split(b"\n")
        yield from map(json.loads, lines)


def main(owner: int, scratch: str) -> None:
    # Ignore signals such as `pkill python`, so that the owner can shut down in order. Use an empty
    # handler, because children would inherit SIG_IGN.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda *_: None)
    children = Children()
    try:
        for request in _requests(owner):
            if request["action"] == "close":
                break
            reply = {"id": request["id"]}
            try:
                reply["result"] = getattr(children, request["action"])(**request["arguments"])
            except (OSError, subprocess.SubprocessError) as error:
                reply["error"] = str(error)
            with suppress(BrokenPipeError):
                os.write(1, json.dumps(reply).encode() + b"\n")
    finally:
        children.stop_all()
        shutil.rmtree(scratch, ignore_errors=True)


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2])
