"""Stops I/O on connections and files that are already open, which raises no audit event."""

import functools
import sys
from typing import Final

from driftway.replay.guards.callers import checked, forbid_io
from driftway.replay.patching import wrap_method

_NETWORK = "use the network"
_DATABASE = "use a database"

# For each module: how an error describes its I/O, and the methods that all of it passes through.
_METHODS: Final = {
    "_io": ("use files", {"FileIO": "read readall readinto"}),
    "socket": (_NETWORK, {"socket": "send sendall recv recv_into recvfrom recvfrom_into recvmsg"}),
    "ssl": (_NETWORK, {"SSLSocket": "send read write"}),
    "asyncio.streams": (_NETWORK, {"StreamWriter": "write writelines"}),
    "sqlite3": (
        _DATABASE,
        {
            "Connection": "execute executemany executescript commit rollback blobopen backup",
            "Cursor": "execute executemany executescript fetchone fetchmany fetchall",
        },
    ),
    "psycopg": (
        _DATABASE,
        {"Connection": "wait", "AsyncConnection": "wait"},
    ),
    "psycopg.waiting": (_DATABASE, {"": "wait_conn wait_conn_async"}),
    "psycopg2": (_DATABASE, {"": "_connect"}),
    "psycopg2.extensions": (
        _DATABASE,
        {
            "connection": "commit rollback",
            "cursor": "execute executemany callproc copy_from copy_to copy_expert",
        },
    ),
    "asyncpg": (_DATABASE, {"Connection": "_check_open"}),
}

DRIVERS: Final = frozenset(module.partition(".")[0] for module in _METHODS)


def guard_connections(module: str) -> None:
    """Guard the classes of an imported module, if it is a known driver."""
    what, classes = _METHODS.get(module, ("", {}))
    namespace = vars(sys.modules[module]) if classes else {}
    for owner, names in classes.items():
        for name in names.split():
            call = ".".join(filter(None, (module, owner, name))).lstrip("_")
            guard = functools.partial(
                checked, check=lambda loop, *_, call=call: forbid_io(loop, what, call)
            )
            if name in namespace and not owner:
                namespace[name] = guard(namespace[name])
            elif hasattr(namespace.get(owner), name):
                wrap_method(namespace[owner], name, guard)
