"""A local Redis or Valkey."""

import signal
import socket
from pathlib import Path
from urllib.parse import quote

from driftway.devserver.account import Account
from driftway.devserver.binaries import Binaries
from driftway.devserver.keeper import Keeper, ManagedProcess
from driftway.devserver.server import LocalServer


class LocalRedis(LocalServer):
    """Redis on a private socket. It never evicts keys and never saves to disk.

    ```python
    servers.redis.stop()
    servers.redis.start()  # empty, on the same URL
    ```
    """

    def __init__(self, keeper: Keeper, binaries: Binaries) -> None:
        self._keeper = keeper
        self._binaries = binaries
        self._program: Path | None = None
        self._socket = keeper.scratch / "redis" / "socket"
        self._socket.parent.mkdir(mode=0o700)
        super().__init__(
            title="Local Redis",
            url=f"unix://{quote(str(self._socket))}",
            log=keeper.scratch / "redis.log",
            advice="Fix that, or name a server in DW_REDIS_URL (DW_TEST_REDIS_URL for tests).",
        )

    def stop(self) -> None:
        """Stop at once, losing every key."""
        self._stop_with(signal.SIGKILL)

    def _spawn(self) -> ManagedProcess:
        if self._program is None:
            self._program = self._binaries.redis()
        settings = {
            "port": "0",
            "unixsocket": str(self._socket),
            "unixsocketperm": "700",
            "dir": str(self._socket.parent),
            "save": "",
            "appendonly": "no",
            "maxmemory-policy": "noeviction",
            # Redis refuses some Arm kernels over a bug that only affects saving.
            "ignore-warnings": "ARM64-COW-BUG",
            **self.settings,
        }
        options = [word for name, value in settings.items() for word in (f"--{name}", value)]
        return self._keeper.spawn(
            [self._program, *options], log=self.log, account=Account(), stop_signal=signal.SIGKILL
        )

    def _is_ready(self, child: ManagedProcess) -> bool:
        with socket.socket(socket.AF_UNIX) as connection:
            connection.settimeout(1)
            try:
                connection.connect(str(self._socket))
                connection.sendall(b"PING\r\n")
                return connection.recv(16).startswith(b"+PONG")
            except OSError:
                return False
