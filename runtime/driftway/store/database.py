"""Running statements and transactions on Postgres, with retries when the connection fails."""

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

from driftway.model.blob_references import BlobError
from driftway.model.config.settings import Settings, address_of
from driftway.model.envelopes import SealedError
from driftway.model.errors import SchemaError, UnavailableError, UsageError
from driftway.model.log import Outage, log
from driftway.store.constants import (
    BLOB_GONE,
    NOWAIT_SETTING,
    PLAINTEXT_REFUSED,
    ROUTINE_RENEWAL_SECONDS,
)
from driftway.store.drivers import Driver, sqlstate_of
from driftway.store.objects.namespace import Objects
from driftway.store.objects.stores import open_store
from driftway.store.pool import ConnectionPool
from driftway.store.routines import RoutineSet, current_routines
from driftway.store.sessions import LOCAL_SETTINGS, ConnectError, Connection, Failure, cause_of
from driftway.store.staging import CLEAR, STAGE, StagedTexts

STATEMENT_SECONDS = 30
"""By default, a statement with no reply after this long is taken to have lost its connection."""
_MAX_STATEMENT_SECONDS = 120
_FIRST_PAUSE = 0.02
WAKE_SECONDS = 30
"""How long the first statement waits for a server that shows signs of starting up."""

# A process that hangs in the middle of a transaction must not keep its locks.
_TRANSACTION_SETTINGS = f"{LOCAL_SETTINGS}; SET LOCAL idle_in_transaction_session_timeout = '30s'"
_BEGIN = f"BEGIN ISOLATION LEVEL READ COMMITTED; {_TRANSACTION_SETTINGS}"

# Postgres evaluates this condition before it calls the routine. `lock_runs` reads the setting.
_NOWAIT_CLAUSE = f" WHERE (SELECT set_config('{NOWAIT_SETTING}', 'on', true)) IS NOT NULL"
NOWAIT = ContextVar("nowait", default=False)
"""While true, a `may_split` statement fails at once on a locked run, which frees its connection."""

# One statement, so that a write pays no round trip for the check.
_IF_PLAINTEXT_IS_ALLOWED = "SELECT * FROM ({}) s WHERE (SELECT driftway.check_plaintext())"

_AWAIT_STANDBYS = "SELECT driftway.await_standbys()"
_RENEW_ROUTINES = "SELECT driftway.renew_routines()"

_CONNECTION_ERRORS = (
    OSError,
    asyncpg.PostgresConnectionError,
    asyncpg.OperatorInterventionError,
    asyncpg.InsufficientResourcesError,
    asyncpg.ReadOnlySQLTransactionError,
    asyncpg.IdleInTransactionSessionTimeoutError,
    asyncpg.InternalClientError,
)


class LockTimeoutError(UnavailableError):
    """Another transaction has locked a row that the statement needs."""


class MissingRoutinesError(SchemaError):
    """The namespace does not have the SQL routines that this release calls."""

    @classmethod
    def of(cls, namespace: str) -> "MissingRoutinesError":
        return cls(
            f"The namespace {namespace!r} does not have the SQL routines of this release. "
            "Run `dw db:migrate`, or start a worker."
        )


class Database:
    """One namespace in Postgres. It owns a connection pool, and retries through outages.

    Each worker and client has one, and passes it to the functions in `store.reads` and
    `store.writes`. Every statement must be safe to send twice, because after a lost reply there is
    no way to know whether it committed.

    A `sibling` is another `Database` of this process that has already reached the same server. The
    two then log an outage only once. With `primary_only`, a read-only server counts as unreachable.
    """

    def __init__(
        self,
        settings: Settings,
        *,
        retry_seconds: float,
        connections: int = 6,
        timeout: float | None = None,
        sibling: "Database | None" = None,
        routines: RoutineSet | None = None,
        primary_only: bool = False,
    ) -> None:
        self.namespace = settings.namespace
        self.interruptions = 0
        """How many times a statement has lost its connection, or found none."""
        self.routines = routines or current_routines()
        self._renewal: asyncio.TimerHandle | asyncio.Task[None] | None = None
        self.envelope = settings.envelope
        self.objects = Objects(open_store(settings.blob_url))
        self.blob_statements = asyncio.Semaphore(max(connections // 2, 1))
        """Keeps blobs from taking every connection."""
        self.retry_seconds = retry_seconds
        """How long to retry in an outage. With 0, not even a waking server is waited for."""
        self._url = settings.database_url
        self._connections = ConnectionPool(settings, connections, primary_only)
        self._defaults_changed = False
        """Whether the database's defaults have interfered since a pooler's session was checked."""
        self._timeout = timeout or STATEMENT_SECONDS
        """No reply for this long means a dead connection. It doubles for each resend."""
        self._reached: bool = sibling is not None
        self._outage: Outage = Outage("Postgres") if sibling is None else sibling._outage
        self._failing: dict[int, frozenset[Failure]] = {} if sibling is None else sibling._failing
        """Why the latest attempt failed, by the `id` of each sibling for which it did."""

    @property
    def locked_out(self) -> bool:
        """Whether Postgres refuses the login of this `Database` or of a sibling."""
        return any(Failure.LOGIN in failures for failures in list(self._failing.values()))

    @property
    def unreachable(self) -> bool:
        """Whether an outage is in progress."""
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
        if isinstance(error, asyncpg.QueryCanceledError):
            return UnavailableError(
                f"Postgres cancelled a statement: {cause_of(error)}. "
                "Exempt Driftway's role from whatever cancels its statements, and retry."
            )
        return UnavailableError(
            f"Postgres at {address_of(self._url)} cannot be reached: {cause_of(error)}. "
            "Check DW_DATABASE_URL, and that the server is running."
        )

    async def _fetch_once(
        self,
        statement: str,
        args: tuple[Any, ...],
        timeout: float,
        resent_write: bool,
        staged: StagedTexts | None,
    ) -> list[Any]:
        connections = self._connections
        session, reusable = await connections.acquire(), True
        connection = session.connection
        try:
            if session.needs_local_settings or self._defaults_changed or resent_write or staged:
                reusable = False
                await connection.execute(_BEGIN, timeout=timeout)
                if resent_write:
                    await connection.execute(self.qualify(_AWAIT_STANDBYS), timeout=timeout)
                try:
                    if staged:
                        stage = self.qualify(STAGE)
                        await connection.executemany(stage, staged.pieces(), timeout=timeout)
                    rows: list[Any] = await connection.fetch(statement, *args, timeout=timeout)
                except asyncpg.PostgresError as error:
                    if not isinstance(error, _CONNECTION_ERRORS):
                        await connection.execute("ROLLBACK", timeout=timeout)
                        reusable = True
                    raise
                commit = self.qualify(f"{CLEAR}; COMMIT") if staged else "COMMIT"
                await connection.execute(commit, timeout=timeout)
                reusable = True
            else:
                rows = await connection.fetch(statement, *args, timeout=timeout)
        except asyncpg.InterfaceError as error:
            if isinstance(error, ValueError):
                raise
            reusable = False
            raise ConnectionError(str(error)) from None
        except (asyncpg.SerializationError, asyncpg.QueryCanceledError):
            # Behind a pooler, each transaction may meet a session with newer defaults.
            self._defaults_changed |= session.pooled
            raise
        except (*_CONNECTION_ERRORS, asyncio.CancelledError) as error:
            reusable = False  # Its next user would wait for a reply that may never come.
            if isinstance(error, TimeoutError | asyncpg.ReadOnlySQLTransactionError):
                connections.drop_idle()  # They usually have the same fault.
            raise
        finally:
            connections.release(session, reusable)
        return rows

    async def fetch(
        self,
        statement: str,
        *args: Any,
        may_split: bool = False,
        payloads: bool = False,
        staged: StagedTexts | None = None,
    ) -> list[Any]:
        """Run one statement as its own transaction, and return its rows.

        `may_split` is for a batch that the caller can retry in parts. A row that stays locked then
        raises `LockTimeoutError` instead of being retried here.

        `payloads` marks a SELECT that sends users' data to Postgres. It raises `SealedError`, and
        writes nothing, if the namespace requires a payload codec and this process has none.
        """
        if may_split and NOWAIT.get():
            statement += _NOWAIT_CLAUSE
        if payloads and self.envelope.codec is None:
            statement = _IF_PLAINTEXT_IS_ALLOWED.format(statement)
        try:
            return await self._fetch(self.qualify(statement), args, may_split, staged)
        except Exception as error:  # In an application's transaction, any driver may raise.
            code = sqlstate_of(error)
            if code == asyncpg.UndefinedFunctionError.sqlstate and self.routines.hash in str(error):
                raise MissingRoutinesError.of(self.namespace) from error
            if code == BLOB_GONE:
                raise BlobError(
                    "A large value was pruned or lost between its upload and its use, so nothing "
                    "was stored. Send it again."
                ) from None
            if code != PLAINTEXT_REFUSED:
                raise
            raise SealedError(
                f"The namespace {self.namespace!r} requires a payload codec, and this process has "
                "none, so it may not send payloads as plaintext. Set DW_PAYLOAD_CODEC as on the "
                "workers. For a gradual change, run `dw db:plaintext allow`."
            ) from None

    async def _fetch(
        self, statement: str, args: tuple[Any, ...], may_split: bool, staged: StagedTexts | None
    ) -> list[Any]:
        deadline, pause, timeout = math.inf, _FIRST_PAUSE, self._timeout
        extra_seconds = staged.extra_seconds if staged else 0
        resent_write = False
        while True:
            try:
                rows = await self._fetch_once(
                    statement, args, timeout + extra_seconds, resent_write, staged
                )
            except (asyncpg.LockNotAvailableError, asyncpg.DeadlockDetectedError):
                deadline = min(deadline, time.monotonic() + self.retry_seconds)
                if may_split or time.monotonic() > deadline:
                    raise LockTimeoutError(
                        "Another transaction holds this run's row in Postgres. End it, and retry."
                    ) from None
            except (asyncpg.SerializationError, asyncpg.QueryCanceledError) as error:
                # The server answered and rolled the statement back, so this is not an outage.
                if pause == _FIRST_PAUSE:
                    log().warning("Postgres aborted a statement; retrying", cause=cause_of(error))
                deadline = min(deadline, time.monotonic() + self.retry_seconds)
                if time.monotonic() > deadline:
                    raise self._unavailable(error) from None
            except _CONNECTION_ERRORS as error:
                self.interruptions += 1
                failures = error.failures if isinstance(error, ConnectError) else frozenset()
                if not isinstance(error, ConnectError):  # The statement may have committed.
                    resent_write = self.routines.may_write(statement)
                self._failing[id(self)] = failures
                if Failure.OPTION in failures and not self._reached:
                    raise UsageError(
                        f"Postgres refused an option in DW_DATABASE_URL: {error}. Remove it."
                    ) from None
                patience = self.retry_seconds if self._reached else self._first_wait(failures)
                deadline = min(deadline, time.monotonic() + patience)
                if time.monotonic() >= deadline:
                    raise self._unavailable(error) from None
                if isinstance(error, TimeoutError):
                    if not self._outage.ongoing:
                        log().warning("Postgres did not answer in time; retrying", seconds=timeout)
                    timeout = min(timeout * 2, _MAX_STATEMENT_SECONDS)
                # One or two stale connections or slow statements are not an outage.
                if failures or pause > 0.05:
                    self._outage.began(self._unavailable(error))
            else:
                self._reached = True
                self._failing.pop(id(self), None)
                if not self._failing:  # A read may work while a sibling's write does not.
                    self._outage.ended()
                return rows
            await anyio.sleep(pause * random.uniform(0.5, 1))
            pause = min(pause * 2, 1)

    def _first_wait(self, failures: frozenset[Failure]) -> float:
        """How long to wait for a server that was never reached. A wrong URL fails at once."""
        waking = (
            Failure.NOT_READY in failures
            or (Failure.SILENT in failures and not self._connections.has_own_timeout)
            or (Failure.READ_ONLY in failures and self._connections.several_hosts)  # A failover.
        )
        wrong = failures & {Failure.LOGIN, Failure.NO_DATABASE}
        return WAKE_SECONDS if waking and self.retry_seconds and not wrong else 0

    @asynccontextmanager
    async def connection(self) -> AsyncIterator[Connection]:
        """Lend out one connection, for a transaction. Nothing on it is retried."""
        try:
            session, reusable = await self._connections.acquire(), False
            connection = session.connection
            try:
                yield connection
                reusable = not (connection.is_closed() or connection.is_in_transaction())
            except asyncpg.InterfaceError as error:
                if not connection.is_closed():
                    raise
                raise ConnectionError(str(error)) from None
            finally:
                self._connections.release(session, reusable)
        except _CONNECTION_ERRORS as error:
            raise self._unavailable(error) from None

    @asynccontextmanager
    async def transaction(self) -> AsyncIterator["Database"]:
        """Open a transaction, for operators' commands that read before they write. No retries."""
        try:
            async with (
                self.connection() as connection,
                connection.transaction(isolation="read_committed"),
            ):
                await connection.execute(f"{_TRANSACTION_SETTINGS}; SET LOCAL lock_timeout = '5s'")
                yield Transaction(self, connection)
        except (asyncpg.LockNotAvailableError, asyncpg.DeadlockDetectedError):
            raise LockTimeoutError(
                "Another transaction in Postgres holds what this needs. End it, and retry."
            ) from None

    async def close(self) -> None:
        """Close every connection, including any that is in use."""
        if self._renewal is not None:
            self._renewal.cancel()
            self._renewal = None
        self._failing.pop(id(self), None)
        self._connections.close()


class Transaction(Database):
    """A `Database` whose statements all run in one open transaction, which the caller owns."""

    def __init__(self, database: Database, connection: "Connection | Driver") -> None:
        self.namespace = database.namespace
        self.interruptions = database.interruptions
        self.routines = database.routines
        self.envelope = database.envelope
        self.objects = database.objects
        self.blob_statements = asyncio.Semaphore(1)
        self._connection = connection

    async def _fetch(
        self, statement: str, args: tuple[Any, ...], may_split: bool, staged: StagedTexts | None
    ) -> list[Any]:
        assert staged is None
        return await self._connection.fetch(statement, *args)
