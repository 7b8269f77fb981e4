"""A local Postgres."""

import shutil
import signal
from pathlib import Path
from urllib.parse import quote, urlencode

from driftway.devserver.account import Account
from driftway.devserver.binaries import Binaries
from driftway.devserver.keeper import Keeper, ManagedProcess
from driftway.devserver.saved_data import SavedData
from driftway.devserver.server import START_SECONDS, LocalServer

# With no TCP listener the port only names the socket, so every server can use the same one.
_PORT = 5432
# The status line of postmaster.pid, counted from 0. pg_ctl waits on the same line.
_STATUS_LINE = 7


class LocalPostgres(LocalServer):
    """Postgres on a private socket, with its durability settings at their defaults.

    ```python
    servers.postgres.stop(immediate=True)  # as in a crash
    servers.postgres.start()  # recovers, on the same URL
    ```
    """

    def __init__(
        self, keeper: Keeper, binaries: Binaries, account: Account, saved: SavedData | None
    ) -> None:
        self._keeper = keeper
        self._binaries = binaries
        self._account = account
        self._programs: Path | None = None
        # The server trusts whoever reaches its socket, so this folder is the access control.
        self._sockets = keeper.scratch / "pg"
        account.make_private_folder(self._sockets)
        self.data = (saved.home if saved else self._sockets) / "data"
        # Skip the shutdown checkpoint (SIGQUIT) for data that is about to be deleted.
        self._stop_signal = signal.SIGINT if saved else signal.SIGQUIT
        super().__init__(
            title="Local Postgres",
            url=_url(self._sockets),
            log=saved.log if saved else keeper.scratch / "postgres.log",
            advice=(
                f"See {saved.log}, or delete {saved.home} to start empty."
                if saved
                else "Fix that, or name a server in DW_TEST_DATABASE_URL."
            ),
        )

    def stop(self, *, immediate: bool = False) -> None:
        """Drop all connections and stop. `immediate` skips the checkpoint, as a crash does."""
        first = signal.SIGQUIT if immediate else signal.SIGINT
        self._stop_with(first, signal.SIGQUIT, signal.SIGKILL)

    def _spawn(self) -> ManagedProcess:
        if self._programs is None:
            self._programs = self._binaries.postgres(self._account, self._major_of_data())
        if not self.data.exists():
            self._create_cluster(self._programs)
        settings = {
            "listen_addresses": "",
            "port": _PORT,
            "unix_socket_directories": f'"{self._sockets}"',
            "unix_socket_permissions": "0700",
            "max_connections": 300,
            **self.settings,
        }
        options = [f"--{name}={value}" for name, value in settings.items()]
        return self._keeper.spawn(
            [self._programs / "postgres", "-D", self.data, *options],
            log=self.log,
            account=self._account,
            stop_signal=self._stop_signal,
        )

    def _is_ready(self, child: ManagedProcess) -> bool:
        try:
            lines = (self.data / "postmaster.pid").read_bytes().splitlines()
        except FileNotFoundError:
            return False
        if len(lines) <= _STATUS_LINE:
            return False
        return lines[0] == b"%d" % child.pid and lines[_STATUS_LINE].strip() == b"ready"

    def _major_of_data(self) -> int | None:
        if not self.data.exists():
            return None
        version_file = self.data / "PG_VERSION"
        version = version_file.read_bytes().strip()
        if not version.isdigit():
            raise OSError(f"{version_file} is damaged")
        return int(version)

    def _create_cluster(self, programs: Path) -> None:
        # Create it under another name, so that an interrupted initdb is never mistaken for data.
        draft = self.data.with_suffix(".new")
        shutil.rmtree(draft, ignore_errors=True)
        options = ["--username=postgres", "--auth=trust", "--encoding=UTF8", "--locale=C"]
        initdb = self._keeper.spawn(
            [programs / "initdb", "-D", draft, "--no-sync", *options],
            log=self.log,
            account=self._account,
            stop_signal=signal.SIGTERM,
        )
        if initdb.wait(START_SECONDS) != 0:
            raise OSError(initdb.failure_reason())
        draft.rename(self.data)


def _url(sockets: Path) -> str:
    # Clients fill whatever a URL leaves out from PG* variables. The blank values override
    # PGHOSTADDR and PGOPTIONS for libpq; asyncpg reads neither, and drops blanks.
    parameters = {
        "host": str(sockets),
        "port": _PORT,
        "sslmode": "disable",
        "target_session_attrs": "any",
        "hostaddr": "",
        "options": "",
    }
    return f"postgresql://postgres@/postgres?{urlencode(parameters, safe='/', quote_via=quote)}"
