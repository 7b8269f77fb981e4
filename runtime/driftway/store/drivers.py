"""Adapters that run Driftway's statements on an application's own database connection.

Statements are written once, for asyncpg. Each adapter sends them through the application's library,
so errors arrive as that library's exceptions and its logging and reconnection keep working. A
library is imported only if the connection comes from it.
"""

import re
import sys
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, ClassVar, TypeAlias

import asyncpg
from msgspec import Struct

from driftway.model.errors import UsageError

if TYPE_CHECKING:
    import psycopg
    import sqlalchemy
    from asyncpg.pool import PoolConnectionProxy
    from django.db.backends.base.base import BaseDatabaseWrapper
    from sqlalchemy import orm
    from sqlalchemy.ext import asyncio as async_orm

ExternalConnection: TypeAlias = """(
    asyncpg.Connection[Any] | PoolConnectionProxy[Any]
    | psycopg.Connection[Any] | psycopg.AsyncConnection[Any]
    | sqlalchemy.Connection | orm.Session | orm.scoped_session[Any]
    | async_orm.AsyncConnection | async_orm.AsyncSession | async_orm.async_scoped_session[Any]
    | BaseDatabaseWrapper
)"""
Rows: TypeAlias = list[Any]
OnCallersThread: TypeAlias = Callable[[Callable[[], Rows]], Awaitable[Rows]]

_PARAMETER = re.compile(r"\$(\d+)")
_SQLALCHEMY_CURE = 'on an engine whose isolation_level is not "AUTOCOMMIT"'


class Driver(Struct, frozen=True):
    """An application's connection, reduced to what Driftway needs of it."""

    run: Callable[[str, Sequence[Any]], Awaitable[Rows]]
    """Runs one statement, whose parameters are written `$1`, and returns its rows as sequences."""
    in_transaction: str
    """Completes the advice "Make this call ...", for a connection that is in no transaction."""

    django_stand_in: ClassVar["Callable[[Any], Driver] | None"] = None
    """Set by the Django test kit, as a test's transaction never commits."""

    def fetch(self, statement: str, *args: Any) -> Awaitable[Rows]:
        return self.run(statement, args)


def sqlstate_of(error: BaseException) -> str | None:
    """Return Postgres's error code. Django and SQLAlchemy keep the driver's error as the cause."""
    code = getattr(error, "sqlstate", None) or getattr(error, "pgcode", None)
    return code or (sqlstate_of(error.__cause__) if error.__cause__ else None)


def async_driver(connection: Any) -> Driver:
    """Adapt what was passed to a `Client`."""
    if isinstance(connection, Driver):
        return connection
    if (driver := _async_driver(connection)) is not None:
        return driver
    if _blocking_runner(connection) is not None:
        raise UsageError(
            f"{_name(connection)} blocks, so Client cannot use it. Pass it to a SyncClient, "
            "from code that is not async."
        )
    raise _unknown(connection)


def blocking_driver(connection: Any, on_callers_thread: OnCallersThread) -> Driver:
    """Adapt what was passed to a `SyncClient`. Call this on the thread that owns the connection."""
    if Driver.django_stand_in is not None and _is_django(connection):
        return Driver.django_stand_in(connection)
    if (found := _blocking_runner(connection)) is not None:
        run, cure = found
        return Driver(lambda text, args: on_callers_thread(partial(run, text, args)), cure)
    if _async_driver(connection) is not None:
        raise UsageError(
            f"{_name(connection)} belongs to its own event loop, so SyncClient cannot use it. "
            "Pass connection= to a Client on that loop."
        )
    raise _unknown(connection)


def _async_driver(connection: Any) -> Driver | None:
    if isinstance(connection, asyncpg.Connection):
        cure = "inside `async with connection.transaction():`"
        return Driver(partial(_asyncpg, connection, cure), cure)
    if _is(connection, "psycopg", "AsyncConnection"):
        cure = "inside `async with connection.transaction():`"
        return Driver(partial(_async_psycopg, connection), cure)
    module = "sqlalchemy.ext.asyncio"
    if _is(connection, module, "async_scoped_session"):
        connection = connection()
    if _is(connection, module, "AsyncSession", "AsyncConnection"):
        return Driver(partial(connection.run_sync, _sqlalchemy), _SQLALCHEMY_CURE)
    return None


def _blocking_runner(connection: Any) -> tuple[Callable[[str, Sequence[Any]], Rows], str] | None:
    if _is(connection, "psycopg", "Connection"):
        return partial(_psycopg, connection), "inside `with connection.transaction():`"
    if _is(connection, "sqlalchemy.engine", "Connection") or _is(
        connection, "sqlalchemy.orm", "Session", "scoped_session"
    ):
        return partial(_sqlalchemy, connection), _SQLALCHEMY_CURE
    if _is_django(connection):
        return partial(_django, connection), in_django_transaction(connection)
    return None


def in_django_transaction(connection: Any) -> str:
    return f"inside `with transaction.atomic(using={connection.alias!r}):`"


def not_in_transaction(cure: str) -> UsageError:
    return UsageError(
        f"The connection is not in a transaction. Make this call {cure}, or leave connection= out."
    )


async def _asyncpg(connection: Any, cure: str, statement: str, args: Sequence[Any]) -> Rows:
    try:
        connection.is_closed()
    except asyncpg.InterfaceError:  # The connection has been returned to its pool.
        raise not_in_transaction(cure) from None
    if statement.lstrip().startswith("SELECT"):
        return list(await connection.fetch(statement, *args))
    await connection.execute(statement)  # This takes one round trip, and prepares nothing.
    return []


def _psycopg(connection: Any, statement: str, args: Sequence[Any]) -> Rows:
    with _psycopg_cursor(connection, "Cursor") as cursor:
        return _execute(cursor, statement, args)


async def _async_psycopg(connection: Any, statement: str, args: Sequence[Any]) -> Rows:
    async with _psycopg_cursor(connection, "AsyncCursor") as cursor:
        await cursor.execute(*_for_dbapi(statement, args))
        return list(await cursor.fetchall()) if cursor.description else []


def _psycopg_cursor(connection: Any, kind: str) -> Any:
    """Return a plain cursor, whatever row factory and cursor factory the connection has."""
    import psycopg

    if not connection.closed and connection.info.pipeline_status:
        raise UsageError(
            "The connection is in pipeline mode, where a refused call cannot be undone. "
            "Make this call outside `connection.pipeline()`."
        )
    return getattr(psycopg, kind)(connection, row_factory=psycopg.rows.tuple_row)


def _sqlalchemy(connection: Any, statement: str, args: Sequence[Any]) -> Rows:
    from sqlalchemy import Connection
    from sqlalchemy.exc import UnboundExecutionError

    if not isinstance(connection, Connection):
        try:
            connection = connection.connection()
        except UnboundExecutionError:
            raise UsageError(
                "The session has no default bind. Pass the connection to Driftway's database: "
                'session.connection(bind_arguments={"mapper": YourModel}).'
            ) from None
    _check_postgres(connection.dialect.name)
    native = connection.dialect.driver == "asyncpg"
    sent = (statement, tuple(args)) if native else _for_dbapi(statement, args)
    result = connection.exec_driver_sql(*sent)
    return list(result) if result.returns_rows else []


def _django(connection: Any, statement: str, args: Sequence[Any]) -> Rows:
    _check_postgres(connection.vendor)
    with connection.cursor() as cursor:
        return _execute(cursor, statement, args)


def _execute(cursor: Any, statement: str, args: Sequence[Any]) -> Rows:
    cursor.execute(*_for_dbapi(statement, args))
    return list(cursor.fetchall()) if cursor.description else []


def _for_dbapi(statement: str, args: Sequence[Any]) -> tuple[str, tuple[Any, ...]]:
    """Rewrite `$1` as `%s`. Arrays go as text, whose type Postgres takes from the statement."""
    ordered = (args[int(number) - 1] for number in _PARAMETER.findall(statement))
    values = tuple(_array(each) if isinstance(each, list | tuple) else each for each in ordered)
    return _PARAMETER.sub("%s", statement.replace("%", "%%")), values


def _array(values: Sequence[object]) -> str:
    def quoted(value: object) -> str:
        return '"' + str(value).replace("\\", "\\\\").replace('"', '\\"') + '"'

    return "{" + ",".join("NULL" if value is None else quoted(value) for value in values) + "}"


def _is(connection: object, module: str, *classes: str) -> bool:
    loaded = sys.modules.get(module)
    return loaded is not None and isinstance(connection, tuple(getattr(loaded, c) for c in classes))


def _is_django(connection: object) -> bool:
    return _is(connection, "django.db.backends.base.base", "BaseDatabaseWrapper") or (
        connection is getattr(sys.modules.get("django.db"), "connection", NotImplemented)
    )


def _check_postgres(vendor: str) -> None:
    if vendor != "postgresql":
        raise UsageError(
            f"The connection is to {vendor}, and runs are stored in Postgres. Pass a connection to "
            "Driftway's database, or leave connection= out and make this call after you commit."
        )


def _name(connection: object) -> str:
    kind = type(connection)
    package = kind.__module__.partition(".")[0]
    return kind.__name__ if package == "builtins" else f"{package}'s {kind.__name__}"


def _unknown(connection: object) -> UsageError:
    return UsageError(
        "connection= takes a connection of asyncpg, psycopg 3, SQLAlchemy or Django, or a "
        f"SQLAlchemy session, not {_name(connection)}. From a pool or an engine, get one with "
        "acquire(), connection() or begin()."
    )
