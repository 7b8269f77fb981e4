"""Stopping I/O, threads and subprocesses in workflow code, through Python's audit events."""

import asyncio
import functools
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from types import FrameType
from typing import Final, NoReturn

from driftway.model.errors import DriftwayError
from driftway.replay.discard import stop_code
from driftway.replay.effects import SIDE_EFFECT
from driftway.replay.faults import stack_in_turn
from driftway.replay.loop import Loop

_FILES = "use files"
_NETWORK = "use the network"
_PROCESSES = "start or signal a process"
_THREADS = "use threads"

_EVENTS: Final = {
    event: what
    for what, events in {
        _FILES: "open os.listdir os.scandir os.mkdir os.rmdir os.remove os.rename os.link "
        "os.symlink os.truncate os.chmod os.chown os.utime os.chdir sqlite3.connect",
        _NETWORK: "socket.__new__ socket.connect socket.bind socket.sendto socket.sendmsg "
        "socket.getaddrinfo socket.gethostbyname socket.gethostbyaddr socket.getnameinfo "
        "http.client.send smtplib.send ftplib.sendcmd",
        _PROCESSES: "subprocess.Popen os.system os.exec os.spawn os.posix_spawn os.fork "
        "os.forkpty os.kill os.killpg",
        _THREADS: "_thread.start_new_thread _thread.start_joinable_thread Thread.start "
        "ThreadPoolExecutor.submit",
        "read the terminal": "builtins.input",
    }.items()
    for event in events.split()
}

_LOOP_METHODS: Final = {
    _THREADS: ("run_in_executor", "call_soon_threadsafe"),
    _PROCESSES: ("subprocess_", "add_signal_handler"),
    _NETWORK: (
        *("sock_", "connect_", "add_reader", "add_writer", "getaddrinfo", "getnameinfo"),
        *("create_connection", "create_datagram_endpoint", "create_server", "create_unix_"),
    ),
}

# Their I/O has no bearing on what the code decides: it loads code and fixed tables, writes logs,
# or belongs to a debugger or to the finalizer of some other object.
_TRUSTED: Final = frozenset(
    {
        *("importlib", "_frozen_importlib", "_frozen_importlib_external", "zipimport"),
        *("zoneinfo", "pytz", "mimetypes", "gettext", "sysconfig"),
        *("logging", "structlog", "loguru", "warnings", "_py_warnings", "traceback", "linecache"),
        *("bdb", "pdb", "_pydevd_bundle", "coverage", "weakref"),
    }
)


class ForbiddenCallError(DriftwayError):
    """Workflow code did something that a replay would do again. The run blocks."""


def _is_trusted(frame: FrameType) -> bool:
    module = str(frame.f_globals.get("__name__"))
    return (
        module.partition(".")[0] in _TRUSTED
        or module.startswith("driftway.definition.")
        or frame.f_code.co_name == "__del__"
    )


def _forbid(loop: Loop, what: str, call: str) -> NoReturn:
    if loop.halted:
        stop_code(loop)
    error = ForbiddenCallError(
        f"Workflow code cannot {what} ({call}), because every replay would do it again. "
        "Move that work into an activity."
    )
    # A query's error is its caller's, and says nothing about the run.
    raise error if loop.runtime.querying else loop.runtime.fail(error)


def _audit(event: str, args: object) -> None:
    if event in _EVENTS:
        loop = asyncio._get_running_loop()
        if (
            type(loop) is Loop
            and loop.runtime.journal.reader is not SIDE_EFFECT
            and not any(_is_trusted(frame) for frame, _ in stack_in_turn())
        ):
            if sys._getframe(1).f_globals.get("__name__") == "subprocess":
                event = "subprocess.Popen"  # It opens its pipes first.
            _forbid(loop, _EVENTS[event], event)


def _refuse_method(name: str, what: str) -> None:
    def refuse(loop: Loop, *args: object, **keywords: object) -> NoReturn:
        _forbid(loop, what, name)

    setattr(Loop, name, refuse)


def _audit_method(cls: type, name: str) -> None:
    method, event = getattr(cls, name), f"{cls.__name__}.{name}"

    @functools.wraps(method)
    def audited(*args: object, **keywords: object) -> object:
        _audit(event, args)
        return method(*args, **keywords)

    setattr(cls, name, audited)


def install_guards() -> None:
    # Python 3.11 raises no event for a new thread, and none does for work given to an old one.
    _audit_method(threading.Thread, "start")
    _audit_method(ThreadPoolExecutor, "submit")
    for what, prefixes in _LOOP_METHODS.items():
        for name in dir(asyncio.AbstractEventLoop):
            if name.startswith(prefixes):
                _refuse_method(name, what)
    sys.addaudithook(_audit)
