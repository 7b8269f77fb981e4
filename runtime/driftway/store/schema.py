"""Creating the schema, bringing it up to date, and checking that it fits this release.

Tables change by numbered migrations. Routines are kept as today's text only, and are replaced
whenever a migration is applied; so a change to one needs a new migration, even an empty one.
"""

import random
import time
from pathlib import Path

import anyio
import asyncpg

from driftway.model.errors import SchemaError
from driftway.store.database import Database, LockTimeoutError, qualify

_HERE = Path(__file__).parent
MIGRATIONS = sorted(_HERE.glob("migrations/*.sql"))
ROUTINES = sorted(_HERE.glob("routines/*.sql"))
VERSION = len(MIGRATIONS)
OLDEST_READER = 1
"""The oldest version whose code still works on this schema, as it must during a rolling upgrade."""

_LOCK_PATIENCE = 60
# Everyone else queues behind a migration that waits, so it gives way before they would time out,
# and before Postgres would pick the victim of a deadlock.
_GIVE_WAY = (
    "SET LOCAL lock_timeout = '300ms'; SET LOCAL idle_in_transaction_session_timeout = '30s'"
)
_STATE = "SELECT max(version), max(oldest_reader) FROM driftway.migrations"
_TAKE_TURN = "SELECT pg_advisory_xact_lock(hashtextextended($1, 7310))"
_EXISTS = """
SELECT current_setting('server_encoding'), current_setting('server_version_num')::integer,
       EXISTS (SELECT FROM pg_namespace WHERE nspname = $1)
"""
_LEDGER = """
CREATE TABLE IF NOT EXISTS driftway.migrations (
    version integer PRIMARY KEY,
    oldest_reader integer NOT NULL,
    applied_at timestamptz NOT NULL DEFAULT now()
)
"""
_APPLIED = "INSERT INTO driftway.migrations (version, oldest_reader) VALUES ($1, $2)"
_DROP = 'DROP SCHEMA IF EXISTS "{}" CASCADE'


def _denied(database: Database, error: Exception) -> SchemaError:
    return SchemaError(
        f"Postgres refused: {error}. Let this role create, or own, the schema "
        f"{database.namespace!r}."
    )


async def stored_version(database: Database) -> int:
    """The schema's version, or 0 for none. Raises if it is too new for this release."""
    try:
        [(version, oldest_reader)] = await database.fetch(_STATE)
    except (asyncpg.UndefinedTableError, asyncpg.InvalidSchemaNameError):
        return 0
    except asyncpg.InsufficientPrivilegeError as error:
        raise _denied(database, error) from None
    if (oldest_reader or 0) > VERSION:
        raise SchemaError(
            f"The namespace {database.namespace!r} is at schema version {version}, which is too "
            f"new for this release (version {VERSION}). Upgrade Driftway."
        )
    return int(version or 0)


async def check(database: Database) -> None:
    version = await stored_version(database)
    if version < VERSION:
        state = f"is at schema version {version}, not {VERSION}" if version else "has no tables yet"
        raise SchemaError(
            f"The namespace {database.namespace!r} {state}. Run `dw db:migrate`, or start a worker."
        )


async def migrate(database: Database) -> list[str]:
    """Apply what is missing, all or nothing, and name it. Any number of callers may race."""
    if await stored_version(database) >= VERSION:
        return []
    give_up = time.monotonic() + _LOCK_PATIENCE
    while time.monotonic() < give_up:
        try:
            return await _apply_missing(database)
        except (asyncpg.LockNotAvailableError, asyncpg.DeadlockDetectedError):
            await anyio.sleep(random.uniform(0.2, 0.6))
    raise LockTimeoutError(
        "A long transaction in Postgres, such as a backup, holds tables that must be migrated. "
        "Nothing has changed. Let it end, and retry."
    )


async def _apply_missing(database: Database) -> list[str]:
    namespace = database.namespace
    try:
        async with database.connection() as connection, connection.transaction():
            await connection.execute(_TAKE_TURN, namespace)
            await connection.execute(_GIVE_WAY)
            [(encoding, server, exists)] = await connection.fetch(_EXISTS, namespace)
            if encoding != "UTF8" or server < 150000:
                raise SchemaError(
                    f"Driftway needs a UTF8 database on Postgres 15 or later. This one is "
                    f"{encoding}, on Postgres {server // 10000}."
                )
            if not exists:  # IF NOT EXISTS would still need the right to create one.
                await connection.execute(f'CREATE SCHEMA "{namespace}"')
            await connection.execute(qualify(_LEDGER, namespace))
            applied = await connection.fetchval(qualify(_STATE, namespace)) or 0
            missing = MIGRATIONS[applied:]
            for version, file in enumerate(missing, applied + 1):
                await connection.execute(qualify(file.read_text("utf-8"), namespace))
                await connection.execute(qualify(_APPLIED, namespace), version, OLDEST_READER)
            for file in ROUTINES if missing else ():
                await connection.execute(qualify(file.read_text("utf-8"), namespace))
    except asyncpg.InsufficientPrivilegeError as error:
        raise _denied(database, error) from None
    except asyncpg.DuplicateTableError as error:
        raise SchemaError(
            f"The schema {namespace!r} is in use by something else: {error}. "
            "Choose another DW_NAMESPACE."
        ) from None
    return [file.stem for file in missing]


async def drop(database: Database) -> None:
    """Delete the namespace and everything in it."""
    await database.fetch(_DROP.format(database.namespace))
