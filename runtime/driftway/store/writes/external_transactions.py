"""Writing inside an application's own transaction, and learning whether it committed."""

import contextlib
from collections.abc import AsyncIterator, Sequence
from typing import Any, TypeAlias

import anyio
import asyncpg
from asyncpg.pool import PoolConnectionProxy

from driftway.model.errors import UsageError
from driftway.store.database import Database, LockTimeoutError, Transaction

ExternalConnection: TypeAlias = "asyncpg.Connection[Any] | PoolConnectionProxy[Any]"

_UNDO_SECONDS = 5
_BEGIN = "SAVEPOINT driftway"
_RELEASE = "RELEASE driftway"
_UNDO = "ROLLBACK TO driftway; RELEASE driftway"
_DESCRIBE = """
SELECT pg_current_xact_id()::text, current_setting('transaction_isolation') <> 'read committed'
"""
_ENDED = """
SELECT id, status IS DISTINCT FROM 'aborted'
FROM unnest($1::text[]) id, pg_xact_status(id::xid8) status
WHERE status IS DISTINCT FROM 'in progress'
"""


@contextlib.asynccontextmanager
async def savepoint(database: Database, connection: Any) -> AsyncIterator[Database]:
    """Write in a savepoint. An error undoes it and frees its locks; the transaction can go on."""
    if not isinstance(connection, asyncpg.Connection):
        raise UsageError(
            f"connection= takes an asyncpg connection, not {type(connection).__name__}. "
            "From a pool, get one with acquire()."
        )
    try:
        inside = connection.is_in_transaction() and not connection.is_closed()
    except asyncpg.InterfaceError:  # The connection has been returned to its pool.
        inside = False
    if not inside:
        raise UsageError(
            "The connection is not in a transaction. Make this call inside "
            "`async with connection.transaction():`, or leave connection= out."
        )
    await connection.execute(_BEGIN)
    try:
        yield Transaction(database, connection)
    except BaseException as error:
        if not connection.is_closed():
            with anyio.move_on_after(_UNDO_SECONDS, shield=True):
                await connection.execute(_UNDO)
        if isinstance(error, asyncpg.LockNotAvailableError | asyncpg.DeadlockDetectedError):
            raise LockTimeoutError(
                "Another transaction holds this run, or is starting one with its id. "
                "Nothing was sent, and your transaction can go on. Retry once that one has ended."
            ) from None
        if isinstance(error, asyncpg.InvalidSchemaNameError | asyncpg.InsufficientPrivilegeError):
            raise UsageError(
                f"The connection cannot use the namespace {database.namespace!r}: {error}. "
                "Connect to the database of DW_DATABASE_URL, as a role that may use that schema "
                "and its tables."
            ) from None
        raise
    await connection.execute(_RELEASE)


async def describe(transaction: Database) -> tuple[str, bool]:
    """Return the transaction's id, and whether it reads from a snapshot that may be stale."""
    [(id, has_snapshot)] = await transaction.fetch(_DESCRIBE)
    return id, has_snapshot


async def ended(database: Database, ids: Sequence[str]) -> dict[str, bool]:
    """Return whether each transaction committed, leaving out those still in progress."""
    return dict(await database.fetch(_ENDED, ids))
