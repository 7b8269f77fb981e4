"""Stops workflow code from opening files or sockets, and from starting threads or processes."""

import asyncio
import functools
import importlib
import os
import sys
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any, Final, NoReturn

from driftway.replay.guards.callers import checked, forbid_io, guarded_loop
from driftway.replay.guards.connections import DRIVERS
from driftway.replay.loop.event_loop import Loop
from driftway.replay.patching import wrap_method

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
        _THREADS: "_thread.start_new_thread _thread.start_joinable_thread",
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

_WATCHED: Final = frozenset({*_EVENTS, "import"})


def _check_event(event: str, args: tuple[Any, ...]) -> None:
    if not (event == "open" and _is_time_zone(*args)) and (loop := guarded_loop()):
        if sys._getframe(2).f_globals.get("__name__") == "subprocess":
            event = "subprocess.Popen"  # `Popen` opens its pipes before it raises its own event.
        forbid_io(loop, _EVENTS[event], event)


def _is_time_zone(path: object, mode: object, flags: int) -> bool:
    """`ZoneInfo` opens its file from C, so there is no frame to recognise it by."""
    folders = getattr(sys.modules.get("zoneinfo"), "TZPATH", ())
    return (
        isinstance(path, str)
        and mode == "r"
        and flags & os.O_ACCMODE == os.O_RDONLY
        and os.path.normpath(path).startswith(tuple(f"{folder}{os.sep}" for folder in folders))
    )


def _refuse_method(name: str, what: str) -> None:
    def refuse(loop: Loop, *args: object, **keywords: object) -> NoReturn:
        forbid_io(loop, what, name)

    setattr(Loop, name, refuse)


def _refuse_threads(cls: type, name: str) -> None:
    def refuse(loop: Loop, *_: object) -> None:
        forbid_io(loop, _THREADS, f"{cls.__name__}.{name}")

    wrap_method(cls, name, functools.partial(checked, check=refuse))


def guard_new_io(on_driver_import: Callable[[], None]) -> None:
    # Python 3.11 raises no audit event for a new thread, and no version does for a pool's work.
    _refuse_threads(threading.Thread, "start")
    _refuse_threads(ThreadPoolExecutor, "submit")
    for what, prefixes in _LOOP_METHODS.items():
        for name in dir(asyncio.AbstractEventLoop):
            if name.startswith(prefixes):
                _refuse_method(name, what)

    def audit_hook(event: str, args: tuple[Any, ...]) -> None:
        # Python calls this for every event in the process, even `id()`, so it does little else.
        if event in _WATCHED and type(asyncio._get_running_loop()) is Loop:
            if event != "import":
                _check_event(event, args)
            elif args[0] in DRIVERS:  # It could connect before the next turn guards new modules.
                with suppress(ImportError):
                    importlib.import_module(args[0])
                    on_driver_import()

    sys.addaudithook(audit_hook)
