"""Run a command as if on a machine of its own: `machine_main.py COMMAND...`.

Patroni detaches Postgres, and each Postgres process starts its own session, so no process group
holds them all. This process adopts the orphans, which keeps every process of the node among its
descendants. It exits when they have all exited, and SIGTERM ends them, even if they are frozen.
"""

import ctypes
import os
import signal
import subprocess
import sys
import time
from contextlib import suppress

import psutil

_PR_SET_CHILD_SUBREAPER = 36
_SHUTDOWN_SECONDS = 2


def main(command):
    stop_requests = []
    signal.signal(signal.SIGTERM, lambda *_: stop_requests.append(time.monotonic()))
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1)
    subprocess.Popen(command, start_new_session=True)
    with suppress(ChildProcessError):
        while True:
            while os.waitpid(-1, os.WNOHANG)[0]:
                pass
            if stop_requests:
                overdue = time.monotonic() > stop_requests[0] + _SHUTDOWN_SECONDS
                for process in psutil.Process().children(recursive=True):
                    with suppress(psutil.NoSuchProcess):
                        # SIGQUIT lets Postgres free its shared memory.
                        gently = process.name() == "postgres" and not overdue
                        process.send_signal(signal.SIGQUIT if gently else signal.SIGKILL)
                        process.resume()
            time.sleep(0.1)


if __name__ == "__main__":
    main(sys.argv[1:])
