"""Installing the guards, and stopping new I/O, threads and subprocesses through audit events."""

import asyncio
import functools
import importlib
import os
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from types import ModuleType
from typing import Any, Final, NoReturn

from driftway.definition.live_objects import attributes, is_a
from driftway.replay.ambient import divert_ambient_sources
from driftway.replay.callers import checked, forbid_io, guarded_loop
from driftway.replay.connections import DRIVERS, guard_connections
from driftway.replay.loop import Loop
from driftway.replay.patching import rebind, rebind_models, wrap_method
from driftway.replay.primitives import guard_if_primitive, guard_waits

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


def _audit(event: str, args: tuple[Any, ...]) -> None:
    if event not in _WATCHED or type(asyncio._get_running_loop()) is not Loop:
        return
    if event == "import":
        if args[0] in DRIVERS:  # It could connect before the next turn looks for new modules.
            with suppress(ImportError):
                importlib.import_module(args[0])
                install_guards()
    elif not (event == "open" and _is_time_zone(*args)) and (loop := guarded_loop()):
        if sys._getframe(1).f_globals.get("__name__") == "subprocess":
            event = "subprocess.Popen"  # It opens its pipes first.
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


@functools.cache
def _guard_process() -> None:
    # Python 3.11 raises no event for a new thread, and none does for work given to an old one.
    _refuse_threads(threading.Thread, "start")
    _refuse_threads(ThreadPoolExecutor, "submit")
    for what, prefixes in _LOOP_METHODS.items():
        for name in dir(asyncio.AbstractEventLoop):
            if name.startswith(prefixes):
                _refuse_method(name, what)
    divert_ambient_sources()
    guard_waits()
    sys.addaudithook(_audit)


_lock = threading.RLock()
_guarded: dict[str, object] = {}
_module_count = 0


def install_guards() -> None:
    """Call before each turn. The first call guards the process, and later ones its new modules."""
    global _module_count
    if len(sys.modules) == _module_count:
        return
    with _lock:
        _guard_process()
        modules, classes = sys.modules.copy(), []
        count = len(modules)
        for name, module in modules.items():
            if _guarded.get(name) is module or not is_a(module, ModuleType):
                continue
            if getattr(attributes(module).get("__spec__"), "_initializing", False):
                count = 0  # It is still being imported, so look again next time.
                continue
            _guarded[name] = module
            guard_connections(name)
            # The standard library's own waits and timeouts need the real clock.
            package = name.partition(".")[0]
            if package != "driftway" and package not in sys.stdlib_module_names:
                for held in rebind(module, name):
                    guard_if_primitive(held)
                    classes += [held] if is_a(held, type) else []
        rebind_models(classes)
        _module_count = count
