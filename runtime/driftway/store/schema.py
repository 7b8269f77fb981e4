"""Creating the schema, bringing it up to date, and checking that it fits this release.

Tables change by the numbered files in `sql/migrations/`. Routines need no migration: each release
installs its own set beside the others (see `routines`).
"""

import asyncio
import random
import re
import time
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress
from pathlib import Path

import anyio
import asyncpg

from driftway.model.errors import SchemaError
from driftway.store.database import Database, LockTimeoutError, MissingRoutinesError
from driftway.store.routines import SQL, read_sql
from driftway.store.sessions import LOCAL_SETTINGS, Connection

MIGRATIONS = sorted(SQL.glob("migrations/*.sql"))
VERSION = len(MIGRATIONS)
OLDEST_READER = 1
"""The oldest version whose code still works on this schema, as it must during a rolling upgrade."""

_LAST_UNHASHED = 9
"""Code up to this version calls routines with no hash in their names. They stay in a namespace that
it installed them in. Any other namespace lacks them, and so must refuse that code."""

_LOCK_RETRY_SECONDS = 60
_KEEPALIVE_SECONDS = 5
# Other statements queue behind a migration that waits for a table. So it gives up before they
# would time out, and before Postgres would pick the victim of a deadlock.
_TIMEOUTS = (
    "SET LOCAL lock_timeout = '300ms'; SET LOCAL idle_in_transaction_session_timeout = '30s'"
)
# Never a blocking lock: a statement that waits holds a snapshot, and a concurrent index build
# waits for every older snapshot, so the two would deadlock.
_TRY_LOCK = "SELECT WHERE pg_try_advisory_xact_lock(hashtextextended($1, 7310))"
_VERSIONS = "SELECT max(version), max(oldest_reader) FROM driftway.migrations"
_SERVER = """
SELECT current_setting('server_encoding'), current_setting('server_version_num')::integer,
       EXISTS (SELECT FROM pg_namespace WHERE nspname = $1)
"""
_CREATE_MIGRATIONS_TABLE = """
CREATE TABLE IF NOT EXISTS driftway.migrations (
    version integer PRIMARY KEY,
    oldest_reader integer NOT NULL,
    applied_at timestamptz NOT NULL DEFAULT now()
)
"""
_RECORD_MIGRATION = "INSERT INTO driftway.migrations (version, oldest_reader) VALUES ($1, $2)"
_HAS_UNHASHED_ROUTINES = "SELECT to_regproc('driftway.commit_turns') IS NOT NULL"
_RESERVED_FUNCTIONS = ["commit_turns", "demand", "load_runs", "refuse_runs", "start_runs"]
"""The names with no hash that migrating drops, replaces, or takes for an earlier release's."""
_FUNCTIONS = """
SELECT proname FROM pg_proc p JOIN pg_namespace n ON n.oid = pronamespace
WHERE nspname = $1 AND proname = ANY ($2)
"""
_RECORD_ROUTINES = (
    "INSERT INTO driftway.routine_sets VALUES ($1) ON CONFLICT DO NOTHING RETURNING 1"
)
_UNUSED_ROUTINES = "SELECT driftway.unused_routine_sets()"
_CONCURRENT_INDEX = re.compile(
    r"^CREATE (?:UNIQUE )?INDEX CONCURRENTLY (\w+)\s+ON (\S+)", re.MULTILINE
)
_INDEX_STATE = """
SELECT indisvalid, EXISTS (SELECT FROM pg_stat_progress_create_index
                           WHERE index_relid = indexrelid AND datname = current_database())
FROM pg_index WHERE indexrelid = to_regclass($1) AND indrelid = to_regclass($2)
"""


class _MigrationInProgressError(Exception):
    """Another process is migrating this namespace."""


def _permission_error(database: Database, error: Exception) -> SchemaError:
    return SchemaError(
        f"Postgres refused: {error}. Let this role create, or own, the schema "
        f"{database.namespace!r}."
    )


def _name_taken_error(database: Database, cause: object) -> SchemaError:
    return SchemaError(
        f"The schema {database.namespace!r} is in use by something else: {cause}. "
        "Choose another DW_NAMESPACE."
    )


async def stored_version(database: Database) -> int:
    """Return the schema's version, or 0 for none. Raises if it is too new for this release."""
    try:
        [(version, oldest_reader)] = await database.fetch(_VERSIONS)
    except (asyncpg.UndefinedTableError, asyncpg.InvalidSchemaNameError):
        return 0
    except asyncpg.UndefinedColumnError:
        raise _name_taken_error(database, "it has another tool's table `migrations`") from None
    except asyncpg.InsufficientPrivilegeError as error:
        raise _permission_error(database, error) from None
    if (oldest_reader or 0) > VERSION:
        raise SchemaError(
            f"The namespace {database.namespace!r} is at schema version {version}, which is too "
            f"new for this release (version {VERSION}). Upgrade Driftway."
        )
    return int(version or 0)


async def check(database: Database) -> None:
    """Raise `SchemaError` unless the namespace has this release's tables and routines.

    The routines then count as in use until `database` is closed.
    """
    version = await stored_version(database)
    if version < VERSION:
        state = f"is at schema version {version}, not {VERSION}" if version else "has no tables yet"
        raise SchemaError(
            f"The namespace {database.namespace!r} {state}. Run `dw db:migrate`, or start a worker."
        )
    try:
        await database.use_routines()
    except asyncpg.InsufficientPrivilegeError as error:
        raise _permission_error(database, error) from None


async def migrate(database: Database, migrations: Sequence[Path] | None = None) -> list[str]:
    """Apply the missing migrations, install this release's routines, and name what was added.

    Any number of processes may call this at once. It all happens in one transaction, except that
    a migration which builds an index concurrently runs by itself, between two transactions.
    """
    migrations = migrations or MIGRATIONS
    if await stored_version(database) >= len(migrations):
        with suppress(MissingRoutinesError):
            await check(database)
            await _drop_unused_routines(database)
            return []
    added: list[str] = []
    give_up = time.monotonic() + _LOCK_RETRY_SECONDS
    while True:
        try:
            if await _apply_next(database, migrations, added):
                break
        except _MigrationInProgressError:  # It has its own time limits, so wait without one.
            await anyio.sleep(random.uniform(0.05, 0.25))
        except (asyncpg.LockNotAvailableError, asyncpg.DeadlockDetectedError):
            if time.monotonic() > give_up:
                raise LockTimeoutError(
                    "A long transaction in Postgres, such as a backup, holds tables that must be "
                    "migrated. No migration is half applied. Let it end, and retry."
                ) from None
            await anyio.sleep(random.uniform(0.2, 0.6))
            continue
        except asyncpg.InsufficientPrivilegeError as error:
            raise _permission_error(database, error) from None
        except (asyncpg.DuplicateTableError, asyncpg.DuplicateObjectError) as error:
            raise _name_taken_error(database, error) from None
        give_up = time.monotonic() + _LOCK_RETRY_SECONDS
    await check(database)
    return added


@asynccontextmanager
async def _migration_lock(database: Database) -> AsyncIterator[Connection]:
    """Open a transaction that holds the namespace's migration lock.

    A transaction's lock, unlike a session's, works behind PgBouncer. At READ COMMITTED the
    transaction holds no snapshot while it is idle, so an index build does not wait for it.
    """
    async with (
        database.connection() as connection,
        connection.transaction(isolation="read_committed"),
    ):
        if locked := await connection.execute(_TRY_LOCK, database.namespace) == "SELECT 1":
            await connection.execute(f"{LOCAL_SETTINGS}; {_TIMEOUTS}")
            yield connection
    if not locked:
        raise _MigrationInProgressError


async def _apply_next(database: Database, migrations: Sequence[Path], added: list[str]) -> bool:
    """Do one transaction's work, add its names to `added`, and return whether it was the last."""
    names: list[str] = []
    finished = False
    async with _migration_lock(database) as connection:
        await _create_namespace(database, connection)
        [(stored, _)] = await connection.fetch(database.qualify(_VERSIONS))
        [(unhashed,)] = await connection.fetch(database.qualify(_HAS_UNHASHED_ROUTINES))
        oldest_reader = max(OLDEST_READER, 0 if unhashed else _LAST_UNHASHED + 1)
        applied = stored or 0
        if not applied:
            await _refuse_foreign_functions(database, connection)
        for version, file in enumerate(migrations[applied:], applied + 1):
            script = database.qualify(file.read_text("utf-8"))
            index = _CONCURRENT_INDEX.search(script)
            if index and not applied:
                # The tables are empty, and a concurrent build would wait for unrelated snapshots.
                await connection.execute(script.replace(" INDEX CONCURRENTLY ", " INDEX "))
            elif index and names:
                break  # The build must see the earlier migrations, so commit them first.
            elif index:
                await _build_index(database, connection, index[1], index[2], script)
            else:
                await connection.execute(script)
            await connection.execute(database.qualify(_RECORD_MIGRATION), version, oldest_reader)
            names.append(file.stem)
        else:
            names += await _install_routines(database, connection)
            finished = True
    added += names
    return finished


async def _create_namespace(database: Database, connection: Connection) -> None:
    [(encoding, server, exists)] = await connection.fetch(_SERVER, database.namespace)
    if encoding != "UTF8" or server < 150000:
        raise SchemaError(
            f"Driftway needs a UTF8 database on Postgres 15 or later. This one is "
            f"{encoding}, on Postgres {server // 10000}."
        )
    if not exists:  # IF NOT EXISTS would still need the right to create a schema.
        await connection.execute(f'CREATE SCHEMA "{database.namespace}"')
    await connection.execute(database.qualify(_CREATE_MIGRATIONS_TABLE))


async def _refuse_foreign_functions(database: Database, connection: Connection) -> None:
    for (name,) in await connection.fetch(_FUNCTIONS, database.namespace, _RESERVED_FUNCTIONS):
        raise _name_taken_error(database, f"it has a function `{name}`")


async def _build_index(
    database: Database, lock: Connection, name: str, table: str, statement: str
) -> None:
    """Run CREATE INDEX CONCURRENTLY on a second connection, while `lock` keeps others out."""
    index = f'"{database.namespace}".{name}'

    async def execute(statement: str) -> None:
        # If the build sees `lock` with a snapshot, even briefly, it waits for that transaction to
        # end, and so for ever. SET takes none, and releases that of the statement before it.
        await lock.execute(_TIMEOUTS)
        running = asyncio.ensure_future(builder.execute(statement))
        try:
            while not (await asyncio.wait([running], timeout=_KEEPALIVE_SECONDS))[0]:
                await lock.execute(_TIMEOUTS)  # Postgres ends a transaction that stays idle.
        finally:
            running.cancel()
        await running

    async with database.connection() as builder:
        # The index exists if an earlier process died before it had recorded the migration.
        for valid, still_building in await builder.fetch(_INDEX_STATE, index, table):
            if valid:
                return
            if still_building:  # Postgres carries on after the client has gone.
                raise _MigrationInProgressError
            await execute(f"DROP INDEX CONCURRENTLY {index}")
        await execute(statement)


async def _install_routines(database: Database, connection: Connection) -> list[str]:
    """Create this release's routines if they are missing, and return a name for them if so."""
    routines = database.routines
    if not await connection.fetch(database.qualify(_RECORD_ROUTINES), routines.hash):
        return []
    # A routine may call one that a later file creates.
    await connection.execute("SET LOCAL check_function_bodies = off")
    await connection.execute(database.qualify(routines.script))
    await connection.execute(database.qualify("SELECT driftway.inherit_grants()"))
    await _replace_older_routines(database, connection)
    return [f"routines_{routines.hash}"]


async def _replace_older_routines(database: Database, connection: Connection) -> None:
    """Point the public functions at this release's routines, and drop the sets that are unused."""
    await connection.execute(database.qualify(read_sql(SQL / "public_functions.sql")))
    await connection.execute(database.qualify("SELECT driftway.drop_unused_routines()"))


async def _drop_unused_routines(database: Database) -> None:
    """Tidy up if this role may and nobody else is migrating. If not, a later migration will."""
    with suppress(
        _MigrationInProgressError, asyncpg.InsufficientPrivilegeError, asyncpg.LockNotAvailableError
    ):
        if await database.fetch(_UNUSED_ROUTINES):
            async with _migration_lock(database) as connection:
                await _replace_older_routines(database, connection)


async def drop(database: Database) -> None:
    """Delete the namespace and everything in it."""
    await database.fetch(f'DROP SCHEMA IF EXISTS "{database.namespace}" CASCADE')
