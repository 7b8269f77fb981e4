"""Connections to Postgres, and what to do when they fail."""

import asyncio
import math
import random
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from contextvars import ContextVar
from functools import lru_cache
from typing import Any

import anyio
import asyncpg

from driftway.model.config.settings import DEFAULT_NAMESPACE, Settings, address_of
from driftway.model.envelopes import SealedError
from driftway.model.errors import UnavailableError
from driftway.model.log import Outage
from driftway.store.pool import ConnectionPool

STATEMENT_SECONDS = 30
_LONGEST_STATEMENT = 120

# A command that freezes must not keep its locks.
_IMPATIENT = "SET LOCAL lock_timeout = '5s'; SET LOCAL idle_in_transaction_session_timeout = '30s'"

# Postgres works this out before it calls the routine, and `lock_runs` reads it.
_WITHOUT_WAITING = " WHERE (SELECT set_config('dw.hurried', 'on', true)) IS NOT NULL"
NOWAIT = ContextVar("hurried", default=False)
"""A statement that may be split fails at once on a held run, and so ties up no connection."""

# One statement, so that a write pays no round trip for the check.
_IF_PLAINTEXT_IS_ALLOWED = "SELECT * FROM ({}) s WHERE (SELECT driftway.check_plaintext())"
_PLAINTEXT_REFUSED = "DW001"

_GONE = (
    OSError,
    asyncpg.PostgresConnectionError,
    asyncpg.OperatorInterventionError,
    asyncpg.InsufficientResourcesError,
    asyncpg.ReadOnlySQLTransactionError,
    asyncpg.InternalClientError,
)


class LockTimeoutError(UnavailableError):
    """Another transaction holds a row that the statement needs."""


@lru_cache(maxsize=512)
def qualify(statement: str, namespace: str) -> str:
    """Statements are written for the default namespace, so that they can be pasted into psql."""
    return statement.replace(f"{DEFAULT_NAMESPACE}.", f'"{namespace}".')


class Database:
    """Every statement here may be sent twice: after a lost reply, nobody knows if it committed."""

    def __init__(
        self,
        settings: Settings,
        *,
        patience: float,
        connections: int = 6,
        timeout: float | None = None,
        beside: "Database | None" = None,
    ) -> None:
        self.namespace = settings.namespace
        self.seals = settings.seals
        self.patience = patience
        """Seconds to ride out an outage, once the server has been reached at all."""
        self._url = settings.database_url
        self._connections = ConnectionPool(self._url, connections)
        self._timeout = timeout or STATEMENT_SECONDS
        """Silence for this long means a dead connection. It doubles when a statement is resent."""
        self._reached: bool = beside is not None
        self._outage: Outage = Outage("Postgres") if beside is None else beside._outage

    @property
    def away(self) -> bool:
        return self._outage.ongoing

    def _unavailable(self, error: BaseException) -> UnavailableError:
        cause = str(error).partition("\n")[0].rstrip(".") or "no answer in time"
        return UnavailableError(
            f"Postgres at {address_of(self._url)} cannot be reached: {cause}. "
            "Check DW_DATABASE_URL, and that the server is running."
        )

    async def _once(self, statement: str, args: tuple[Any, ...], timeout: float) -> list[Any]:
        connections = self._connections
        connection, sound = await connections.take(), True
        try:
            rows: list[Any] = await connection.fetch(statement, *args, timeout=timeout)
        except asyncpg.InterfaceError as error:
            if isinstance(error, ValueError):
                raise
            sound = False
            raise ConnectionError(str(error)) from None
        except (*_GONE, asyncio.CancelledError) as error:
            sound = False  # Using it again would wait for a server that may never answer.
            if isinstance(error, TimeoutError):
                connections.drop_idle()  # They went the same way, as a rule.
            raise
        finally:
            connections.give_back(connection, sound)
        return rows

    async def fetch(
        self, statement: str, *args: Any, may_split: bool = False, payloads: bool = False
    ) -> list[Any]:
        """With `may_split`, a row that stays held raises `LockTimeoutError`, and is not waited for.

        `payloads` marks a SELECT by which users' data leaves this process. It raises `SealedError`,
        and does nothing, if the namespace requires a codec and this process has none.
        """
        if may_split and NOWAIT.get():
            statement += _WITHOUT_WAITING
        if payloads and self.seals.codec is None:
            statement = _IF_PLAINTEXT_IS_ALLOWED.format(statement)
        try:
            return await self._fetch(qualify(statement, self.namespace), args, may_split)
        except asyncpg.PostgresError as error:
            if error.sqlstate != _PLAINTEXT_REFUSED:
                raise
            raise SealedError(
                f"The namespace {self.namespace!r} requires a payload codec, and this process has "
                "none, so it may not send payloads as plaintext. Set DW_PAYLOAD_CODEC as on the "
                "workers. For a gradual change, run `dw db:plaintext allow`."
            ) from None

    async def _fetch(self, statement: str, args: tuple[Any, ...], may_split: bool) -> list[Any]:
        give_up, pause, timeout = math.inf, 0.02, self._timeout
        while True:
            try:
                rows = await self._once(statement, args, timeout)
            except (asyncpg.LockNotAvailableError, asyncpg.DeadlockDetectedError):
                give_up = min(give_up, time.monotonic() + self.patience)
                if may_split or time.monotonic() > give_up:
                    raise LockTimeoutError(
                        "Another transaction holds this run's row in Postgres. End it, and retry."
                    ) from None
            except _GONE as error:
                give_up = min(give_up, time.monotonic() + self.patience)
                if not self._reached or time.monotonic() > give_up:
                    raise self._unavailable(error) from None
                if silent := isinstance(error, TimeoutError):
                    timeout = min(timeout * 2, _LONGEST_STATEMENT)
                if silent or pause > 0.05:  # A stale connection or two is no outage.
                    self._outage.began(self._unavailable(error))
            else:
                self._reached = True
                self._outage.ended()
                return rows
            await anyio.sleep(pause * random.uniform(0.5, 1))
            pause = min(pause * 2, 1)

    @asynccontextmanager
    async def connection(self) -> AsyncIterator["asyncpg.Connection[Any]"]:
        """A connection of its own, for a transaction. Nothing on it is retried."""
        try:
            connection, sound = await self._connections.take(), False
            try:
                yield connection
                sound = not (connection.is_closed() or connection.is_in_transaction())
            finally:
                self._connections.give_back(connection, sound)
        except _GONE as error:
            raise self._unavailable(error) from None

    @asynccontextmanager
    async def transaction(self) -> AsyncIterator["Database"]:
        """For operators' commands, which decide between statements. Nothing in it is retried."""
        try:
            async with self.connection() as connection, connection.transaction():
                await connection.execute(_IMPATIENT)
                yield Transaction(self, connection)
        except (asyncpg.LockNotAvailableError, asyncpg.DeadlockDetectedError):
            raise LockTimeoutError(
                "Another transaction in Postgres holds what this needs. End it, and retry."
            ) from None

    async def close(self) -> None:
        self._connections.close()


class Transaction(Database):
    """The statements of one transaction, on a connection that someone else looks after."""

    def __init__(self, database: Database, connection: "asyncpg.Connection[Any]") -> None:
        self.namespace = database.namespace
        self.seals = database.seals
        self._connection = connection

    async def _fetch(self, statement: str, args: tuple[Any, ...], may_split: bool) -> list[Any]:
        return await self._connection.fetch(statement, *args)
