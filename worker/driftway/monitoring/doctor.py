"""Checks of an installation, each with its cure. They change nothing."""

from collections.abc import AsyncIterator, Iterator
from typing import Literal

from msgspec import Struct

from driftway.model.config.settings import Settings, address_of
from driftway.model.errors import SchemaError, UnavailableError
from driftway.monitoring.queues import QueueStatus, queue_statuses
from driftway.routing.connection import Link, Redis
from driftway.store import schema
from driftway.store.database import Database
from driftway.store.reads import demand, health

Verdict = Literal["ok", "warning", "problem", "unreachable"]

_CROWDED = 0.8
_LONG_TRANSACTION = 600
_OLD_BACKLOG = 60
_IF_OFF = {
    "fsync": "A power cut can corrupt the database.",
    "synchronous_commit": "A crash can lose turns and messages that were acknowledged.",
    "full_page_writes": "A power cut can corrupt the database, on most file systems.",
    "autovacuum": "Dead rows pile up, and every claim gets slower.",
}


class Finding(Struct, frozen=True):
    check: str
    status: Verdict
    detail: str
    cure: str | None = None


def _judge(check: str, fine: bool, detail: str, cure: str, bad: Verdict = "problem") -> Finding:
    return Finding(check, "ok", detail) if fine else Finding(check, bad, detail, cure)


async def examine(settings: Settings) -> list[Finding]:
    findings = []
    for name, checks in (("postgres", _postgres), ("redis", _redis)):
        try:
            async for finding in checks(settings):
                findings.append(finding)
        except UnavailableError as error:
            detail, _, cure = str(error).rpartition(". ")
            findings.append(Finding(name, "unreachable", f"{detail}.", cure))
    return findings


async def _postgres(settings: Settings) -> AsyncIterator[Finding]:
    database = Database(settings, patience=0, connections=1)
    try:
        for finding in _server(await health.server(database), address_of(settings.database_url)):
            yield finding
        try:
            await schema.check(database)
        except SchemaError as error:
            detail, _, cure = str(error).rpartition(". ")
            yield Finding("schema", "problem", f"{detail}.", cure)
            return
        version = await schema.stored_version(database)
        yield Finding("schema", "ok", f"{settings.namespace} is at version {version}.")
        live = sum(worker.state == "live" for worker in await health.workers(database))
        yield _judge("workers", live > 0, f"{live:,} live.", "Run `dw worker APP`.", "warning")
        for lane in await queue_statuses(database, demand.COUNTED):
            for finding in _lane(lane):
                yield finding
    finally:
        await database.close()


def _server(server: health.Server, address: str) -> Iterator[Finding]:
    release = f"{server.version // 10000}.{server.version % 10000}"
    role = "standby" if server.standby else "primary"
    yield _judge(
        "postgres",
        server.version >= 150000 and server.encoding == "UTF8" and not server.standby,
        f"Version {release}, {server.encoding}, a {role} at {address}.",
        "Point DW_DATABASE_URL at a UTF8 database on a primary, with Postgres 15 or later.",
    )
    for name, risk in _IF_OFF.items():
        on = name not in server.switched_off
        cure = f"Set {name} = on, for the server and for this database and role."
        yield _judge(name, on, "On." if on else f"Off. {risk}", cure)
    yield _judge(
        "connections",
        server.connections < _CROWDED * server.most_connections,
        f"{server.connections:,} of {server.most_connections:,} are in use.",
        "Raise max_connections, or put PgBouncer in front.",
        "warning",
    )
    yield _judge(
        "transactions",
        server.oldest_transaction < _LONG_TRANSACTION,
        f"The oldest has been open for {server.oldest_transaction:,.0f} s.",
        "Find it in pg_stat_activity and end it: until then, vacuum cannot clear dead rows.",
        "warning",
    )


def _lane(lane: QueueStatus) -> Iterator[Finding]:
    where = f"the queue {lane.queue}, " + (f"marker {lane.marker}" if lane.marker else "no marker")
    if lane.unserved_names:
        marked = f" and DW_V2_CURRENT_COMPATIBILITY={lane.marker}" if lane.marker else ""
        moved = " Or move the runs with `dw rollout:upgrade`." if lane.marker else ""
        waiting = f"Tasks waiting: {lane.unserved:,}." if lane.unserved else "Nothing is due yet."
        yield Finding(
            "markers",
            "problem" if lane.unserved else "warning",
            f"No live worker can take {', '.join(lane.unserved_names)} on {where}. {waiting}",
            f"Start a worker that has this code, with --queue {lane.queue}{marked}.{moved}",
        )
    elif lane.age >= _OLD_BACKLOG:
        detail = f"Work has waited for {lane.age:,.0f} s on {where}."
        yield Finding("backlog", "warning", detail, "Add workers or slots for this queue.")
    else:
        yield Finding("markers", "ok", f"Workers on {where}: {lane.workers:,}.")
    if lane.blocked:
        yield Finding(
            "blocked runs",
            "problem",
            f"{lane.blocked:,} on {where}.",
            "Find them with `dw workflow:list --status blocked`; `dw workflow:describe` says why.",
        )


async def _redis(settings: Settings) -> AsyncIterator[Finding]:
    link = Link(Redis(settings))
    try:
        # Not CONFIG, which hosted servers switch off.
        pong, reply = await link.ask([("PING",), ("INFO",)])
    finally:
        await link.close()
    if isinstance(pong, Exception):
        raise link.unavailable(pong)
    if isinstance(reply, Exception):
        yield Finding("redis", "warning", f"INFO was refused: {reply}", "Allow this user +info.")
        return
    info = dict(line.partition(":")[::2] for line in reply.decode().splitlines())
    version = info.get("valkey_version") or info.get("redis_version", "0")
    role = "primary" if info.get("role", "master") == "master" else "replica"
    yield _judge(
        "redis",
        int(version.partition(".")[0]) >= 7 and role == "primary",
        f"Version {version}, a {role} at {address_of(settings.redis_url)}.",
        "Point DW_REDIS_URL at a primary, with Redis 7 or later, or Valkey.",
    )
    policy = info.get("maxmemory_policy", "unknown")
    # The volatile policies evict only keys that expire, and no stream does.
    evicts = policy.startswith("allkeys")
    yield _judge(
        "eviction policy",
        not evicts,
        f"{policy}." + " Evicted streams leave work to slower polling." * evicts,
        "Set maxmemory-policy to noeviction.",
    )
    used, most = int(info.get("used_memory", 0)), int(info.get("maxmemory", 0))
    yield _judge(
        "redis memory",
        not most or used < _CROWDED * most,
        f"{used >> 20:,} MiB used, " + (f"of {most >> 20:,}." if most else "with no limit."),
        "Raise maxmemory. A full server wakes nobody, and work goes on by polling.",
        "warning",
    )
