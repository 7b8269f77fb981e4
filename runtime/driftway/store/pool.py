"""The open connections of one `Database`.

asyncpg's own pool makes a task to take each connection back, which costs more than a short
statement does.
"""

import asyncio
from typing import Any, TypeAlias

import asyncpg

from driftway.model.errors import UsageError

CONNECT_SECONDS = 5
_NAMED_STATEMENTS = 100

# The setting lets the server notice a client that has vanished; PgBouncer would refuse it at
# start-up. The query finds no row behind a pooler, which makes up the id that it gives its client.
_GREETING = "SET tcp_user_timeout = '30s'; SELECT WHERE pg_backend_pid() = {:d}"

Connection: TypeAlias = "asyncpg.Connection[Any]"


class ConnectionPool:
    def __init__(self, url: str, most: int) -> None:
        self._url = url
        self._places = asyncio.Semaphore(most)
        self._idle: list[Connection] = []
        self._behind_pooler = False
        self.open: set[Connection] = set()

    async def take(self) -> Connection:
        """The one that was used last, whose server process has its plans at hand."""
        await self._places.acquire()
        while self._idle:
            if not (connection := self._idle.pop()).is_closed():
                return connection
            self._drop(connection)
        try:
            return await self._connect()
        except BaseException:
            self._places.release()
            raise

    def give_back(self, connection: Connection, sound: bool) -> None:
        if sound:
            self._idle.append(connection)
        else:
            self._drop(connection)
        self._places.release()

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
        # A pooler lends a server's connection for one transaction. A statement that was prepared
        # under a name would be missing from the next one, or be another client's.
        cached = not self._behind_pooler
        try:
            connection = await asyncpg.connect(
                self._url,
                timeout=CONNECT_SECONDS,
                statement_cache_size=_NAMED_STATEMENTS if cached else 0,
                server_settings={"application_name": "driftway"},
            )
        except OSError:
            raise  # A certificate that fails is a ValueError too.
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
            greeting = _GREETING.format(connection.get_server_pid())
            direct = await connection.execute(greeting, timeout=CONNECT_SECONDS) == "SELECT 1"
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
