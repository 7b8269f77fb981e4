"""The read-only checks behind `dw doctor`. Each failed check says how to fix the problem."""

from collections.abc import AsyncIterator, Iterator
from typing import Literal

from msgspec import Struct

from driftway.client import Client
from driftway.client.client import connector_of
from driftway.client.filters import NONE, Filters
from driftway.model.config.settings import Settings, address_of
from driftway.model.errors import SchemaError, UnavailableError
from driftway.routing.connection import RedisConnection, RedisServer
from driftway.routing.queue_status import QueueStatus, queue_statuses
from driftway.store import schema
from driftway.store.database import Database
from driftway.store.reads import demand, health
from driftway.store.writes import rollouts, schedules, workers
from driftway.store.writes.workers import WorkerInfo

Verdict = Literal["ok", "warning", "problem", "unreachable"]

_USAGE_WARNING_RATIO = 0.8
_LONG_TRANSACTION_SECONDS = 600
_OLD_BACKLOG_SECONDS = 60
_SCHEDULES_NAMED = 5
_RISKS_IF_OFF = {
    "fsync": "A power cut can corrupt the database.",
    "synchronous_commit": "A crash can lose turns and messages that were acknowledged.",
    "full_page_writes": "A power cut can corrupt the database, on most file systems.",
    "autovacuum": "Dead rows pile up, and every claim gets slower.",
}


class Diagnosis(Struct, frozen=True):
    """The result of one check. `cure` says what to do if the status is not "ok"."""

    check: str
    status: Verdict
    detail: str
    cure: str | None = None
    runs: Filters | None = None
    """The filters that list the runs which it concerns."""
    schedules: list[str] = []
    """The names of the schedules which it concerns, or of the first few."""


def _diagnose(
    check: str, passed: bool, detail: str, cure: str, on_failure: Verdict = "problem"
) -> Diagnosis:
    return Diagnosis(check, "ok", detail) if passed else Diagnosis(check, on_failure, detail, cure)


async def examine(settings: Settings) -> list[Diagnosis]:
    """Check Postgres, the schema, the blob store, the workers, the queues and Redis."""
    database = Database(settings, retry_seconds=0, connections=1)
    try:
        findings = await _collect("postgres", _check_postgres(database, settings))
    finally:
        await database.close()
    return findings + await examine_redis(settings)


async def examine_postgres(client: Client) -> list[Diagnosis]:
    """Make the checks that need Postgres, on connections that stay open for the next time."""
    database = await connector_of(client).database()
    return [finding async for finding in _check_postgres(database, client.settings)]


async def examine_redis(settings: Settings) -> list[Diagnosis]:
    return await _collect("redis", _check_redis(settings))


async def _collect(server: str, checks: AsyncIterator[Diagnosis]) -> list[Diagnosis]:
    findings = []
    try:
        async for finding in checks:
            findings.append(finding)
    except UnavailableError as error:
        detail, _, cure = str(error).rpartition(". ")
        findings.append(Diagnosis(server, "unreachable", f"{detail}.", cure))
    return findings


async def _check_postgres(database: Database, settings: Settings) -> AsyncIterator[Diagnosis]:
    server = await health.server(database)
    for finding in _check_server(server, address_of(settings.database_url)):
        yield finding
    if names := await health.unsuitable_defaults(database):
        yield Diagnosis(
            "defaults",
            "warning",
            f"Behind this pooler, each statement must override {', '.join(names)}. That is "
            "slower, and a timeout can still stop a migration's index build.",
            "With ALTER ROLE, give Driftway's role Postgres's own defaults for these.",
        )
    if server.read_only and not server.standby:
        cure = "Turn off default_transaction_read_only, and check that the disk is not full."
        yield Diagnosis("writes", "problem", "The database is read-only.", cure)
        return
    try:
        await schema.check(database)
    except SchemaError as error:
        detail, _, cure = str(error).rpartition(". ")
        yield Diagnosis("schema", "problem", f"{detail}.", cure)
        return
    version = await schema.stored_version(database)
    yield Diagnosis("schema", "ok", f"{settings.namespace} is at version {version}.")
    yield await _check_blobs(database)
    live = await workers.live(database)
    detail = f"{len(live):,} live." if live else "No worker is live."
    yield _diagnose("workers", bool(live), detail, "Run `dw worker APP`.", "warning")
    async for finding in _check_new_runs(database, live):
        yield finding
    async for finding in _check_activities(database):
        yield finding
    for status in await queue_statuses(database, demand.COUNT_LIMIT):
        for finding in _check_queue(status):
            yield finding


def _check_server(server: health.ServerInfo, address: str) -> Iterator[Diagnosis]:
    release = f"{server.version // 10000}.{server.version % 10000}"
    role = "standby" if server.standby else "primary"
    yield _diagnose(
        "postgres",
        server.version >= 150000 and server.encoding == "UTF8" and not server.standby,
        f"Version {release}, {server.encoding}, a {role} at {address}.",
        "Point DW_DATABASE_URL at a UTF8 database on a primary, with Postgres 15 or later.",
    )
    for name, risk in _RISKS_IF_OFF.items():
        on = name not in server.switched_off
        cure = f"Set {name} = on, for the server and for this database and role."
        yield _diagnose(name, on, "On." if on else f"Off. {risk}", cure)
    yield _diagnose(
        "connections",
        server.connections < _USAGE_WARNING_RATIO * server.most_connections,
        f"{server.connections:,} of {server.most_connections:,} are in use.",
        "Raise max_connections, or put PgBouncer in front.",
        "warning",
    )
    yield _diagnose(
        "transactions",
        server.oldest_transaction < _LONG_TRANSACTION_SECONDS,
        f"The oldest has been open for {server.oldest_transaction:,.0f} s.",
        "Find it in pg_stat_activity and end it: until then, vacuum cannot clear dead rows.",
        "warning",
    )


async def _check_new_runs(database: Database, live: list[WorkerInfo]) -> AsyncIterator[Diagnosis]:
    """Find what keeps runs from starting, before any open run shows it."""
    for policy in await rollouts.policies(database):
        for marker in (policy.current if policy.percent < 100 else None, policy.ramp):
            if marker and not any(worker.serves(policy.queue, marker) for worker in live):
                yield Diagnosis(
                    "rollouts",
                    "warning",
                    f"New runs on the queue {policy.queue} get the marker {marker}, which no live "
                    "worker serves there.",
                    "Start that build's workers, or run `dw rollout:rollback`.",
                )
    patience = _OLD_BACKLOG_SECONDS if live else 0
    late = [
        row.name
        for row in await schedules.due(database, ())
        if row.due_at and (row.now - row.due_at).total_seconds() >= patience
    ][:_SCHEDULES_NAMED]
    if late:
        detail = f"Ticks are overdue, as for {', '.join(late)}."
        cure = "Start a worker. Any worker starts the runs of schedules."
        yield Diagnosis("schedules", "warning", detail, cure, schedules=late)


async def _check_blobs(database: Database) -> Diagnosis:
    try:
        await database.objects.check(database)
    except UnavailableError as error:
        detail, _, cure = str(error).rpartition(". ")
        return Diagnosis("blobs", "problem", f"{detail}.", cure)
    store = database.objects.store
    return Diagnosis("blobs", "ok", f"In {'Postgres' if store is None else store.address}.")


async def _check_activities(database: Database) -> AsyncIterator[Diagnosis]:
    for worker, names in await health.hung_activities(database):
        yield Diagnosis(
            "hung activities",
            "warning",
            f"{len(names):,} on the worker {worker}: {', '.join(sorted(set(names)))}.",
            "Restart that worker, and give the calls that they are blocked in a timeout.",
        )
    for name, count, workflow_id in await health.quarantined_activities(database):
        yield Diagnosis(
            "quarantine",
            "problem",
            f"Tasks of {name} that keep crashing workers: {count:,}, as in the run {workflow_id}.",
            "Deploy a fix, or try again with `dw workflow:repair`.",
            {"activity": name, "activity_state": "set aside"},
        )


def _check_queue(status: QueueStatus) -> Iterator[Diagnosis]:
    where = f"the queue {status.queue}, " + (
        f"marker {status.marker}" if status.marker else "no marker"
    )
    here = Filters(queue=status.queue, compatibility=status.marker or NONE)
    if status.unserved_names:
        marker_setting = (
            f" and DW_V2_CURRENT_COMPATIBILITY={status.marker}" if status.marker else ""
        )
        upgrade_hint = " Or move the runs with `dw rollout:upgrade`." if status.marker else ""
        waiting = (
            f"Tasks waiting: {status.unserved:,}." if status.unserved else "Nothing is due yet."
        )
        yield Diagnosis(
            "markers",
            "problem" if status.unserved else "warning",
            f"No live worker can take {', '.join(status.unserved_names)} on {where}. {waiting}",
            f"Start a worker that has this code, with --queue {status.queue}"
            f"{marker_setting}.{upgrade_hint}",
            {**here, "unserved": True, "backlog": bool(status.unserved)},
        )
    elif status.age >= _OLD_BACKLOG_SECONDS:
        detail = f"Work has waited for {status.age:,.0f} s on {where}."
        cure = "Add workers or slots for this queue."
        yield Diagnosis("backlog", "warning", detail, cure, {**here, "backlog": True})
    else:
        yield Diagnosis("markers", "ok", f"Workers on {where}: {status.workers:,}.")
    if status.blocked:
        yield Diagnosis(
            "blocked runs",
            "problem",
            f"{status.blocked:,} on {where}.",
            "Find them with `dw workflow:list --status blocked`; `dw workflow:describe` says why.",
            {**here, "status": "blocked"},
        )


async def _check_redis(settings: Settings) -> AsyncIterator[Diagnosis]:
    link = RedisConnection(RedisServer(settings))
    try:
        # Use INFO, because hosted servers disable CONFIG.
        pong, reply = await link.request([("PING",), ("INFO",)])
    finally:
        await link.close()
    if isinstance(pong, Exception):
        raise link.unavailable(pong)
    if isinstance(reply, Exception):
        yield Diagnosis("redis", "warning", f"INFO was refused: {reply}", "Allow this user +info.")
        return
    info = dict(line.partition(":")[::2] for line in reply.decode().splitlines())
    version = info.get("valkey_version") or info.get("redis_version", "0")
    role = "primary" if info.get("role", "master") == "master" else "replica"
    yield _diagnose(
        "redis",
        int(version.partition(".")[0]) >= 7 and role == "primary",
        f"Version {version}, a {role} at {address_of(settings.redis_url)}.",
        "Point DW_REDIS_URL at a primary, with Redis 7 or later, or Valkey.",
    )
    fails_over = link.server.clustered or link.server.discovery.service
    if fails_over and info.get("connected_slaves") == "0":
        yield Diagnosis(
            "redis failover",
            "warning",
            "The primary has no replica, so nothing can take over from it.",
            "Add a replica.",
        )
    policy = info.get("maxmemory_policy", "unknown")
    # The volatile-* policies evict only keys with an expiry, and our streams have none.
    evicts = policy.startswith("allkeys")
    yield _diagnose(
        "eviction policy",
        not evicts,
        f"{policy}." + " Evicted streams leave work to slower polling." * evicts,
        "Set maxmemory-policy to noeviction.",
    )
    used, limit = int(info.get("used_memory", 0)), int(info.get("maxmemory", 0))
    yield _diagnose(
        "redis memory",
        not limit or used < _USAGE_WARNING_RATIO * limit,
        f"{used >> 20:,} MiB used, " + (f"of {limit >> 20:,}." if limit else "with no limit."),
        "Raise maxmemory. While Redis is full, workers find work only by polling.",
        "warning",
    )
