"""Opening one connection to one Postgres host, and overriding its unsuitable defaults."""

import asyncio
import enum
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, TypeAlias

import asyncpg
from asyncpg.connect_utils import SessionAttribute

from driftway.model.config.plugins import PasswordSetting, fetch_password
from driftway.model.config.postgres_url import Host
from driftway.model.errors import UsageError

Connection: TypeAlias = "asyncpg.Connection[Any]"

_STATEMENT_CACHE_SIZE = 100

# The database or the role may have other defaults, chosen for an application's own statements.
# The routines lock a row and then read what was committed meanwhile, which needs READ COMMITTED.
# They set their own lock timeouts, and a time limit would fail a large turn on every retry.
_REQUIRED = """(VALUES
    ('default_transaction_isolation', 'read committed'), ('statement_timeout', '0'),
    ('lock_timeout', '0'), ('transaction_timeout', '0'), ('standard_conforming_strings', 'on'),
    ('array_nulls', 'on')
) required (name, value) WHERE current_setting(name, true) <> value"""

LOCAL_SETTINGS = f"SELECT set_config(name, value, true) FROM {_REQUIRED}"
"""Overrides the defaults for one transaction, which must have begun at READ COMMITTED."""

UNSUITABLE_SETTINGS = f"SELECT name FROM {_REQUIRED}"

# A pooler reports a made-up process id to its client. Behind one, nothing is set for the session,
# because other applications share it. Start-up parameters would not do: PgBouncer refuses them.
# tcp_user_timeout lets the server notice a client that has vanished.
_SETUP = f"""
SELECT direct, current_setting('transaction_read_only') = 'on',
       (SELECT count(CASE WHEN direct THEN set_config(name, value, false) ELSE name END) > 0
        FROM {_REQUIRED}),
       CASE WHEN direct THEN set_config('tcp_user_timeout', '30s', false) END
FROM (SELECT pg_backend_pid() = $1 AS direct) session
"""
_TIMELINE = "SELECT left(pg_walfile_name(pg_current_wal_lsn()), 8)"


class Failure(enum.Enum):
    """Why no connection was made."""

    SILENT = enum.auto()
    """The host did not answer in time, or hung up."""
    NOT_READY = enum.auto()
    """The server is starting, stopping or full."""
    READ_ONLY = enum.auto()
    LOGIN = enum.auto()
    NO_DATABASE = enum.auto()
    OPTION = enum.auto()
    """The server does not accept one of the URL's options."""
    OTHER = enum.auto()
    """Such as a closed port, an unknown name or a bad certificate."""


class ConnectError(ConnectionError):
    """No connection was made. With several hosts, `failures` has the reasons of them all."""

    def __init__(self, message: str, *failures: Failure) -> None:
        super().__init__(message)
        self.failures = frozenset(failures)


@dataclass(frozen=True, slots=True, eq=False)
class Session:
    """An open connection, and what was learned about its server."""

    connection: Connection
    host: Host
    timeline: int
    """Each promotion raises it. It is 0 if unknown."""
    pooled: bool
    needs_local_settings: bool
    """True behind a pooler whose database has defaults that must be overridden."""


def _failure_of(error: Exception) -> Failure:
    text = str(error)
    # PgBouncer gives one SQLSTATE for all of its errors, so only the text tells them apart.
    if isinstance(error, asyncpg.InvalidAuthorizationSpecificationError) or (
        "authentication failed" in text
    ):
        return Failure.LOGIN
    if isinstance(error, asyncpg.InvalidCatalogNameError):
        return Failure.NO_DATABASE
    if "unsupported startup parameter" in text or isinstance(
        error,
        asyncpg.UndefinedObjectError
        | asyncpg.InvalidParameterValueError
        | asyncpg.CantChangeRuntimeParamError,
    ):
        return Failure.OPTION
    if "connection_lost" in text or isinstance(
        error, TimeoutError | ConnectionResetError | asyncpg.ConnectionDoesNotExistError
    ):
        return Failure.SILENT
    if isinstance(
        error,
        asyncpg.OperatorInterventionError
        | asyncpg.InsufficientResourcesError
        | asyncpg.ConnectionFailureError,
    ):
        return Failure.NOT_READY
    return Failure.OTHER


def cause_of(error: BaseException) -> str:
    return str(error).partition("\n")[0].rstrip(".") or "no answer in time"


class SessionOpener:
    """Opens the connections of one pool. It remembers which hosts are poolers."""

    def __init__(
        self, password: PasswordSetting, timeout: float, *, primary_only: bool, timelines: bool
    ) -> None:
        self._password = password
        self._timeout = timeout
        self._primary_only = primary_only
        self._timelines = timelines
        self._poolers: set[Host] = set()

    async def open(self, host: Host) -> Session:
        """Raises `ConnectError`, at the latest when this host's own timeout has passed."""
        try:
            async with asyncio.timeout(self._timeout):
                return await self._open(host)
        except ConnectError:
            raise
        except (OSError, asyncpg.PostgresError, asyncpg.InterfaceError) as error:
            raise ConnectError(cause_of(error), _failure_of(error)) from None

    async def _open(self, host: Host) -> Session:
        # A pooler may use a different server connection for each transaction. A named prepared
        # statement would be missing there, or belong to another client, so none are cached.
        cached = host not in self._poolers
        connection = await self._log_in(host, cached)
        try:
            setup = await connection.prepare(_SETUP, name="")
            [(direct, read_only, overridden, _)] = await setup.fetch(connection.get_server_pid())
            if read_only and self._primary_only:
                raise ConnectError("the server is read-only", Failure.READ_ONLY)
            if direct or not cached:
                timeline = await _timeline(connection) if self._timelines else 0
                return Session(connection, host, timeline, not direct, overridden and not direct)
        except BaseException:
            connection.terminate()
            raise
        connection.terminate()
        self._poolers.add(host)
        return await self._open(host)

    async def _log_in(self, host: Host, cached: bool) -> Connection:
        try:
            password = await fetch_password(self._password)
        except UsageError:
            raise
        except Exception as error:  # Its text may hold a secret.
            message = f"the password callback raised {type(error).__name__}"
            raise ConnectError(message, Failure.LOGIN) from None
        try:
            return await asyncpg.connect(
                host.url,
                password=password,
                timeout=self._timeout,
                statement_cache_size=_STATEMENT_CACHE_SIZE if cached else 0,
                target_session_attrs=SessionAttribute.any,
            )
        except OSError:
            raise  # A certificate error is also a ValueError, but not a malformed URL.
        except asyncpg.ClientConfigurationError as error:
            raise UsageError(f"DW_DATABASE_URL cannot be used: {cause_of(error)}.") from None
        except (ValueError, IndexError):
            # The parser's own message may quote part of the password.
            raise UsageError(
                "DW_DATABASE_URL is malformed. Write postgresql://user:password@host:port/database"
                " and percent-encode any special characters."
            ) from None


async def _timeline(connection: Connection) -> int:
    # Managed servers with storage of their own may not have these functions.
    with suppress(asyncpg.PostgresError):
        return int(await connection.fetchval(_TIMELINE), 16)
    return 0
