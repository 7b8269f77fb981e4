"""Read the state of the Postgres server and of the worker processes."""

from msgspec import Struct

from driftway.model.admin import WorkerStatus
from driftway.store.constants import CRASH_THRESHOLD
from driftway.store.database import Database
from driftway.store.sessions import UNSUITABLE_SETTINGS


class ServerInfo(Struct, frozen=True):
    version: int
    encoding: str
    standby: bool
    read_only: bool
    switched_off: list[str]
    """The settings that are off, among those that durability and vacuuming depend on."""
    connections: int
    most_connections: int
    oldest_transaction: float
    """The age in seconds of the oldest transaction that this role can see."""


_SERVER = """
SELECT current_setting('server_version_num')::integer, current_setting('server_encoding'),
       pg_is_in_recovery(), current_setting('transaction_read_only') = 'on',
       ARRAY(SELECT name FROM pg_settings WHERE setting = 'off'
             AND name IN ('fsync', 'synchronous_commit', 'full_page_writes', 'autovacuum')),
       (SELECT sum(numbackends)::integer FROM pg_stat_database),
       current_setting('max_connections')::integer,
       (SELECT coalesce(extract(epoch FROM max(now() - xact_start)), 0)::float8
        FROM pg_stat_activity
        WHERE datname = current_database() AND backend_type = 'client backend')
"""
_WORKERS = """
SELECT id::text, name,
       CASE WHEN expires_at < clock_timestamp() THEN 'silent'
            WHEN draining THEN 'draining' ELSE 'live' END,
       started_at, nullif(marker, ''), array_remove(array_remove(markers, marker), ''),
       queues, workflows, activities, code,
       (SELECT count(*) FROM driftway.tasks t WHERE t.worker = w.id), fingerprints
FROM driftway.workers w ORDER BY marker, queues, started_at
"""
_HUNG = """
SELECT name, hung FROM driftway.workers
WHERE hung <> '{}' AND expires_at > clock_timestamp() ORDER BY name
"""
_QUARANTINED = f"""
SELECT t.name, count(*), min(r.workflow_id)
FROM driftway.tasks t JOIN driftway.runs r ON r.id = t.run_id
WHERE t.crashes >= {CRASH_THRESHOLD} AND t.fatal IS NOT NULL AND t.worker IS NULL
GROUP BY t.name ORDER BY t.name
"""


async def server(database: Database) -> ServerInfo:
    [row] = await database.fetch(_SERVER)
    return ServerInfo(*row)


async def unsuitable_defaults(database: Database) -> list[str]:
    """Return the settings that each transaction must override, which happens behind a pooler."""
    async with database.connection() as connection:
        return [name for (name,) in await connection.fetch(UNSUITABLE_SETTINGS)]


async def workers(database: Database) -> list[WorkerStatus]:
    return [WorkerStatus(*row) for row in await database.fetch(_WORKERS)]


async def hung_activities(database: Database) -> list[tuple[str, list[str]]]:
    """Return the name of each live worker that has hung activities, and their names."""
    return [(worker, names) for worker, names in await database.fetch(_HUNG)]


async def quarantined_activities(database: Database) -> list[tuple[str, int, str]]:
    """Return each activity that has quarantined tasks, their number, and one's workflow id."""
    return [(name, count, id) for name, count, id in await database.fetch(_QUARANTINED)]
