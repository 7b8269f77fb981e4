"""The pool of Postgres connections behind a `Database`.

asyncpg's own pool starts a task for every release, which costs more than a short statement does.
"""

import asyncio
from typing import Any, TypeAlias

import asyncpg

from driftway.model.errors import UsageError

CONNECT_SECONDS = 5
_STATEMENT_CACHE_SIZE = 100

# The setting lets the server notice a client that has vanished. It is not a start-up parameter
# because PgBouncer would refuse that. The query detects a pooler: a pooler reports a made-up
# process id to its client, so behind one the query returns no row.
_SETUP = "SET tcp_user_timeout = '30s'; SELECT WHERE pg_backend_pid() = {:d}"

Connection: TypeAlias = "asyncpg.Connection[Any]"


class ConnectionPool:
    """Opens up to `size` connections on demand, and keeps the idle ones for reuse."""

    def __init__(self, url: str, size: int) -> None:
        self._url = url
        self._capacity = asyncio.Semaphore(size)
        self._idle: list[Connection] = []
        self._behind_pooler = False
        self.open: set[Connection] = set()

    async def acquire(self) -> Connection:
        """Return the size recently used connection, whose server process has cached its plans."""
        await self._capacity.acquire()
        while self._idle:
            if not (connection := self._idle.pop()).is_closed():
                return connection
            self._drop(connection)
        try:
            return await self._connect()
        except BaseException:
            self._capacity.release()
            raise

    def release(self, connection: Connection, reusable: bool) -> None:
        if reusable:
            self._idle.append(connection)
        else:
            self._drop(connection)
        self._capacity.release()

    def drop_idle(self) -> None:
        while self._idle:
            self._drop(self._idle.pop())

    def close(self) -> None:
        self._idle.clear()
        for connection in list(self.open):
            self._drop(connection)

    def _drop(self, connection: Connection) -> None:
        self.open.discard(connection)
        connection.terminate()

    async def _connect(self) -> Connection:
        # A pooler may use a different server connection for each transaction. A named prepared
        # statement would be missing there, or belong to another client, so none are cached.
        cached = not self._behind_pooler
        try:
            connection = await asyncpg.connect(
                self._url,
                timeout=CONNECT_SECONDS,
                statement_cache_size=_STATEMENT_CACHE_SIZE if cached else 0,
                server_settings={"application_name": "driftway"},
            )
        except OSError:
            raise  # A certificate error is also a ValueError, but not a malformed URL.
        except (ValueError, IndexError):
            # The parser's own message may quote part of the password.
            raise UsageError(
                "DW_DATABASE_URL is malformed. Write postgresql://user:password@host:port/database"
                " and percent-encode any special characters."
            ) from None
        except (asyncpg.PostgresError, asyncpg.InterfaceError) as error:
            raise ConnectionError(str(error)) from None  # Such as a wrong password.
        self.open.add(connection)
        try:
            setup = _SETUP.format(connection.get_server_pid())
            direct = await connection.execute(setup, timeout=CONNECT_SECONDS) == "SELECT 1"
        except BaseException as error:
            self._drop(connection)
            if isinstance(error, asyncpg.PostgresError | asyncpg.InterfaceError):
                raise ConnectionError(str(error)) from None
            raise
        if cached and not direct:
            self._behind_pooler = True
            self._drop(connection)
            return await self._connect()
        return connection
