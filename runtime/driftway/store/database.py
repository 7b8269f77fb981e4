"""Connections to Postgres, and what to do when they fail."""

import asyncio
import math
import random
import time
import weakref
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from contextvars import ContextVar
from typing import Any

import anyio
import asyncpg

from driftway.model.config.settings import Settings, address_of
from driftway.model.envelopes import SealedError
from driftway.model.errors import SchemaError, UnavailableError
from driftway.model.log import Outage
from driftway.store.constants import NOWAIT_SETTING, PLAINTEXT_REFUSED, ROUTINE_RENEWAL_SECONDS
from driftway.store.pool import ConnectionPool
from driftway.store.routines import RoutineSet, current_routines

STATEMENT_SECONDS = 30
_LONGEST_STATEMENT = 120

# A command that freezes must not keep its locks.
_IMPATIENT = "SET LOCAL lock_timeout = '5s'; SET LOCAL idle_in_transaction_session_timeout = '30s'"

# Postgres works this out before it calls the routine, and `lock_runs` reads it.
_WITHOUT_WAITING = f" WHERE (SELECT set_config('{NOWAIT_SETTING}', 'on', true)) IS NOT NULL"
NOWAIT = ContextVar("hurried", default=False)
"""A statement that may be split fails at once on a held run, and so ties up no connection."""

# One statement, so that a write pays no round trip for the check.
_IF_PLAINTEXT_IS_ALLOWED = "SELECT * FROM ({}) s WHERE (SELECT driftway.check_plaintext())"

_RENEW_ROUTINES = "SELECT driftway.renew_routines()"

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


class MissingRoutinesError(SchemaError):
    """The namespace does not have the SQL routines that this release calls."""

    @classmethod
    def of(cls, namespace: str) -> "MissingRoutinesError":
        return cls(
            f"The namespace {namespace!r} does not have the SQL routines of this release. "
            "Run `dw db:migrate`, or start a worker."
        )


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
        routines: RoutineSet | None = None,
    ) -> None:
        self.namespace = settings.namespace
        self.routines = routines or current_routines()
        self._renewal: asyncio.TimerHandle | asyncio.Task[None] | None = None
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

    def qualify(self, statement: str) -> str:
        """Return the statement as it is sent: for this namespace and this set of routines."""
        return self.routines.qualify(statement, self.namespace)

    async def use_routines(self, renew_every: float = ROUTINE_RENEWAL_SECONDS) -> None:
        """Record that this process uses its routines, now and periodically until `close`.

        No migration drops a set that is in use. Raises `MissingRoutinesError` if it is not there.
        """
        [(installed,)] = await self.fetch(_RENEW_ROUTINES)
        if not installed:
            raise MissingRoutinesError.of(self.namespace)
        if self._renewal is None:
            self._schedule_renewal(renew_every)

    def _schedule_renewal(self, seconds: float) -> None:
        # A timer and a weak reference, so that a client that is never closed can still be freed.
        reference = weakref.ref(self)

        def start() -> None:
            if (database := reference()) is not None:
                database._renewal = asyncio.create_task(database._renew(seconds))

        self._renewal = asyncio.get_running_loop().call_later(seconds, start)

    async def _renew(self, seconds: float) -> None:
        # A set outlives many missed renewals, and the caller's own statements report any fault.
        with suppress(UnavailableError, SchemaError, asyncpg.PostgresError):
            await self.fetch(_RENEW_ROUTINES)
        self._schedule_renewal(seconds)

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
            return await self._fetch(self.qualify(statement), args, may_split)
        except asyncpg.UndefinedFunctionError as error:
            if self.routines.hash not in str(error):
                raise
            raise MissingRoutinesError.of(self.namespace) from error
        except asyncpg.PostgresError as error:
            if error.sqlstate != PLAINTEXT_REFUSED:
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
        if self._renewal is not None:
            self._renewal.cancel()
            self._renewal = None
        self._connections.close()


class Transaction(Database):
    """The statements of one transaction, on a connection that someone else looks after."""

    def __init__(self, database: Database, connection: "asyncpg.Connection[Any]") -> None:
        self.namespace = database.namespace
        self.routines = database.routines
        self.seals = database.seals
        self._connection = connection

    async def _fetch(self, statement: str, args: tuple[Any, ...], may_split: bool) -> list[Any]:
        return await self._connection.fetch(statement, *args)
