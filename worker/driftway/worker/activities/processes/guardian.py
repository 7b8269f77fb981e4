"""The parent of one activity process. It kills that process and all that it has spawned.

It does so when the worker asks, when the worker dies, and when the activity process exits. A thread
in the activity process could not, because native code can hold the GIL for ever. This file is run
by its path and imports only the standard library, so that the guardian stays small.
"""

import ctypes
import os
import select
import signal
import sys
from contextlib import suppress
from pathlib import Path

_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36
_POLL_MILLISECONDS = 500


def _prctl(option: int, value: int) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(option, *map(ctypes.c_ulong, (value, 0, 0, 0)))


def _wait(runner: int, lifeline: int, worker: int) -> int | None:
    """Return the runner's wait status if it exits, or None once it must be killed."""
    wakeup, notify = os.pipe()
    os.set_blocking(notify, False)
    signal.set_wakeup_fd(notify)
    signal.signal(signal.SIGCHLD, lambda number, frame: None)
    poller = select.poll()
    for descriptor in (lifeline, wakeup):
        poller.register(descriptor, select.POLLIN)
    # A process that the worker forked can keep the lifeline open after the worker's death.
    while os.getppid() == worker:
        while (exited := os.waitpid(-1, os.WNOHANG))[0]:
            if exited[0] == runner:
                return exited[1]
        ready = dict(poller.poll(_POLL_MILLISECONDS))
        if lifeline in ready:
            break
        if wakeup in ready:
            os.read(wakeup, 4096)
    return None


def _kill_adopted() -> None:
    """Kill the descendants that left the runner's process group. Linux makes them our children."""
    with suppress(ChildProcessError):
        while True:
            if os.waitpid(-1, os.WNOHANG)[0]:
                continue
            killed = []
            for folder in Path("/proc").glob("[0-9]*"):
                with suppress(OSError, IndexError):
                    parent = (folder / "stat").read_bytes().rpartition(b")")[2].split()[1]
                    if int(parent) == os.getpid():
                        os.kill(int(folder.name), signal.SIGKILL)
                        killed.append(int(folder.name))
            if not killed:
                return
            for child in killed:
                os.waitpid(child, 0)


def _main(lifeline: int, channel: int, worker: int) -> None:
    # A service manager may signal every process of the worker, which must still be able to drain.
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda number, frame: None)
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)
    if (runner := os.fork()) == 0:
        os.close(lifeline)
        os.setpgid(0, 0)
        _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        from driftway.worker.activities.processes.runner import serve

        serve(channel)
    os.close(channel)
    if (status := _wait(runner, lifeline, worker)) is None:
        os.kill(runner, signal.SIGKILL)
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(runner, signal.SIGKILL)
    if status is None:
        status = os.waitpid(runner, 0)[1]
    _kill_adopted()
    with suppress(OSError):
        os.write(lifeline, b"%d" % os.waitstatus_to_exitcode(status))
    os._exit(0)


if __name__ == "__main__":
    _main(*map(int, sys.argv[1:]))
