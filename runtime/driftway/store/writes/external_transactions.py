"""Writing inside an application's own transaction, and learning whether it committed."""

import contextlib
from collections.abc import AsyncIterator, Sequence
from typing import NamedTuple

import anyio

from driftway.model.errors import UsageError
from driftway.store.database import Database, LockTimeoutError, Transaction
from driftway.store.drivers import Driver, not_in_transaction, sqlstate_of

_UNDO_SECONDS = 5
_BEGIN = "SAVEPOINT driftway"
_RELEASE = "RELEASE driftway"
_UNDO = "ROLLBACK TO driftway"
# A copy of a database has the same contents, so only the server can tell the two apart.
_IDENTITY = "current_database() || ' ' || extract(epoch FROM pg_postmaster_start_time())"
_DESCRIBE = f"""
SELECT pg_current_xact_id()::text, current_setting('transaction_isolation') <> 'read committed',
       {_IDENTITY}
"""
_ENDED = """
SELECT id, status IS DISTINCT FROM 'aborted'
FROM unnest($1::text[]) id, pg_xact_status(id::xid8) status
WHERE status IS DISTINCT FROM 'in progress'
"""

_NO_TRANSACTION = "25P01"
_READ_ONLY = "25006"
_LOCKED = ("55P03", "40P01")
_NO_ACCESS = ("3F000", "42501")


class Description(NamedTuple):
    id: str
    fixed_snapshot: bool
    """Whether the transaction reads from a snapshot that may be stale."""
    database: str
    """What `identity` returns for the database that the transaction is in."""


@contextlib.asynccontextmanager
async def savepoint(database: Database, driver: Driver) -> AsyncIterator[Database]:
    """Write in a savepoint. An error undoes it and frees its locks; the transaction can go on."""
    try:
        await driver.fetch(_BEGIN)
    except Exception as error:
        if sqlstate_of(error) == _NO_TRANSACTION:
            raise not_in_transaction(driver.in_transaction) from None
        raise
    try:
        yield Transaction(database, driver)
    except BaseException as error:
        # If the connection is lost, so is the transaction, and the first error says why.
        with anyio.move_on_after(_UNDO_SECONDS, shield=True), contextlib.suppress(Exception):
            await driver.fetch(_UNDO)
            await driver.fetch(_RELEASE)
        code = sqlstate_of(error)
        if code in _LOCKED:
            raise LockTimeoutError(
                "Another transaction holds this run, or is starting one with its id. "
                "Nothing was sent, and your transaction can go on. Retry once that one has ended."
            ) from None
        if code in _NO_ACCESS:
            raise UsageError(
                f"The connection cannot use the namespace {database.namespace!r}: "
                f"{str(error).splitlines()[0]}. Connect to the database of DW_DATABASE_URL, as a "
                "role that may use that schema and its tables."
            ) from None
        if code == _READ_ONLY:
            raise UsageError(
                "The connection's transaction is read-only. Pass a connection to the primary, in a "
                "transaction that may write."
            ) from None
        raise
    await driver.fetch(_RELEASE)


async def describe(transaction: Database) -> Description:
    [row] = await transaction.fetch(_DESCRIBE)
    return Description(*row)


async def identity(database: Database) -> str:
    """Return text that differs between any two databases. It changes when the server restarts."""
    found: str = (await database.fetch(f"SELECT {_IDENTITY}"))[0][0]
    return found


async def ended(database: Database, ids: Sequence[str]) -> dict[str, bool]:
    """Return whether each transaction committed, leaving out those still in progress."""
    return dict(await database.fetch(_ENDED, ids))
