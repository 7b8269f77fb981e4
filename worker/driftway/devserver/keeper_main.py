"""The keeper: a small process that is the parent of the servers and outlives their owner.

A process that gets SIGKILL cannot clean up, so the owner never starts a server itself. It asks
the keeper, one JSON line each way. When the owner says so, or dies, the keeper stops everything
and removes the scratch folder. It runs as a script, on the standard library alone.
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
    def __init__(self) -> None:
        self._started: dict[int, tuple[subprocess.Popen[bytes], int]] = {}

    def spawn(
        self,
        command: list[str],
        environment: dict[str, str],
        log: str,
        uid: int | None,
        gid: int | None,
        last_signal: int,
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
                umask=0o022,  # What root fetches, another user runs.
                process_group=0,
                preexec_fn=_on_keeper_death(last_signal),
            )
        finally:
            os.close(output)
        self._started[child.pid] = child, last_signal
        return child.pid

    def status(self, pid: int) -> int | None:
        return self._started[pid][0].poll()

    def send(self, pid: int, number: int) -> None:
        # Until a child is reaped its id cannot be reused, so this never hits a stranger.
        if self.status(pid) is None:
            with suppress(ProcessLookupError, PermissionError):  # macOS refuses for a zombie.
                os.killpg(pid, number)
                os.killpg(pid, signal.SIGCONT)  # A fault test may have frozen it.

    def stop_all(self) -> None:
        for pid, (_, last_signal) in self._started.items():
            self.send(pid, last_signal)
        for pid, (child, _) in self._started.items():
            for harder in (signal.SIGQUIT, signal.SIGKILL):
                try:
                    child.wait(timeout=15)
                except subprocess.TimeoutExpired:
                    self.send(pid, harder)
            child.wait()


def _on_keeper_death(number: int) -> Callable[[], object] | None:
    """Have Linux stop the child if the keeper is killed along with the owner."""
    if sys.platform != "linux":
        return None
    prctl = ctypes.CDLL(None).prctl
    return lambda: prctl(_PR_SET_PDEATHSIG, number)


def _requests(owner: int) -> Iterator[dict[str, Any]]:
    pending = b""
    # The end of the pipe is not the only sign of death: a fork of the owner may hold it open.
    while os.getppid() == owner:
        if not select.select([0], [], [], 0.25)[0]:
            continue
        received = os.read(0, 65536)
        if not received:
            return
        *lines, pending = (pending + received).split(b"\n")
        yield from map(json.loads, lines)


def main(owner: int, scratch: str) -> None:
    # A signal meant for every Python process leaves the owner to shut down in order.
    # Children would inherit SIG_IGN; they do not inherit a handler.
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
