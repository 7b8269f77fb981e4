"""Leave runs waiting at every point of an application, then try one edit on a copy of them."""

import copy
import os
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType

import asyncpg
import msgspec

from benchmarks.edits import builds
from benchmarks.edits.drawing import Edit, original
from benchmarks.edits.harm import harm
from benchmarks.edits.scenarios import WAIT, Application, Move, Script
from benchmarks.edits.source import without_patches
from benchmarks.edits.stage import Stage
from benchmarks.edits.world import CALLER, Entry, Record, World, position
from driftway.client import Client
from driftway.client.client import connector_of
from driftway.devserver import ServerUrls
from driftway.model.exports import Export
from driftway.release import check
from driftway.replay import Blocked, Deployment, Execution
from driftway.routing.connection import RedisServer
from driftway.routing.streams import delete_streams
from driftway.store import schema
from driftway.store.database import Database
from driftway.worker.worker import app_of

_TABLES = """
SELECT relname FROM pg_class WHERE relnamespace = $1::text::regnamespace AND relkind = 'r'
ORDER BY oid
"""
_OPEN = "SELECT workflow_id FROM driftway.runs WHERE closed_at IS NULL"


@dataclass(frozen=True)
class Place:
    """Where the trials happen: the servers, a prefix for namespaces, and a folder for builds."""

    servers: ServerUrls
    prefix: str
    folder: Path

    def client(self, name: str) -> Client:
        return Client(
            database_url=self.servers.database_url,
            redis_url=self.servers.redis_url,
            namespace=f"{self.prefix}_{name}",
            compatibility="",
        )


@dataclass(frozen=True)
class Point:
    """A run that has had the first `played` moves of one script, and now waits."""

    script: int
    played: int
    hold: tuple[Entry, int] | None = None
    """The activity that was scheduled and has not finished, if the run waits for one."""
    unread: bool = False
    """Whether the last of those moves came while no worker was running."""

    @property
    def id(self) -> str:
        held = "" if self.hold is None else "-in-{0.source}{0.name}{1}".format(*self.hold)
        return f"script{self.script}-move{self.played}{held}{'-unread' * self.unread}"


@dataclass(frozen=True)
class Snapshot:
    """An application just before a deploy. The runs are in the namespace that has its name."""

    application: Application
    points: list[Point]
    world: World
    histories: list[bytes]
    references: list[Record]
    """What each script's run does if there is no deploy."""


@dataclass(frozen=True)
class Verdict:
    """What came of one edit. For the last three fields, None means that all was well."""

    edit: Edit
    harm: str | None
    check: str | None
    replay: str | None


async def prepare(place: Place, application: Application) -> Snapshot:
    """Run each script once to learn where its run can wait, then leave a run at each such point."""
    source, scripts = original(application.name), application.scripts
    oldest = _oldest(place, application, source)
    build = builds.load(application.name, source, place.folder)
    async with place.client(application.name) as client:
        await _migrate(client)
        rehearsal, points = World(), []
        async with Stage(client, rehearsal, oldest) as stage:
            await stage.deploy(oldest)  # The namespace must meet the builds in their true order.
            await stage.deploy(build)
            for number, script in enumerate(scripts):
                points += await _rehearse(stage, number, script, rehearsal.records[f"old{number}"])
            await stage.finish()
        references = [rehearsal.records[f"old{number}"] for number in range(len(scripts))]
        for record in references:
            if record.faults or not all(rule(record.entries) for rule in application.rules):
                raise AssertionError(f"{application.name} is wrong before any edit: {record}")
        database = await connector_of(client).database()
        await _replace_rows(database, client.settings.namespace, None)

        scene = World()
        async with Stage(client, scene, oldest) as stage:
            await stage.deploy(build)
            await _park(stage, scene, build, {p: scripts[p.script][: p.played] for p in points})
        ids = [id for (id,) in await database.fetch(_OPEN)]
        histories = [(await client.run(id).export()).to_json() for id in ids]
    return Snapshot(application, points, scene, histories, references)


async def _rehearse(stage: Stage, number: int, script: Script, record: Record) -> list[Point]:
    points = []
    for played, move in enumerate(script, 1):
        seen = len(record.entries)
        await stage.play({f"old{number}": (move,)})
        if move.kind not in ("wait", "query") and not move.before_patches:
            points.append(Point(number, played, unread=True))
        for entry in record.entries[seen:]:
            if entry.source != CALLER:
                points.append(Point(number, played, position(record.entries, entry)))
        if played < len(script) and move.kind != "query":
            points.append(Point(number, played))
    return points


async def _park(stage: Stage, scene: World, build: ModuleType, pasts: dict[Point, Script]) -> None:
    """Play each run's past. Runs start at different times, so that all arrive at the same time."""
    longest = max(past.count(WAIT) for past in pasts.values())
    scripts: dict[str, Script] = {}
    unread: dict[str, Move] = {}
    for point, past in pasts.items():
        scene.records[point.id].hold = point.hold
        if point.unread:
            past, unread[point.id] = past[:-1], past[-1]
        scripts[point.id] = (WAIT,) * (longest - past.count(WAIT)) + past
    await stage.play(scripts)
    if scene.held != (expected := sum(point.hold is not None for point in pasts)):
        raise AssertionError(f"{build.__name__} has {scene.held} of {expected} activities waiting.")
    await stage.deploy(None)
    await stage.move(unread)
    for record in scene.records.values():
        record.hold = None


async def try_edit(place: Place, snapshot: Snapshot, edit: Edit) -> Verdict:
    """Check the edited build, then deploy it whatever the check said, and see what happens."""
    application = snapshot.application
    old = builds.load(application.name, original(application.name), place.folder)
    oldest = _oldest(place, application, edit.source)
    build = builds.load(application.name, edit.source, place.folder)
    translate = builds.Translation(old, build, edit.renames).script
    scene = copy.deepcopy(snapshot.world)
    async with place.client(str(os.getpid())) as client:
        database = await _migrate(client)
        await _replace_rows(
            database, client.settings.namespace, f"{place.prefix}_{application.name}"
        )
        report = await check(client, build)
        scripts = {p.id: application.scripts[p.script][p.played :] for p in snapshot.points}
        scripts |= {f"new{n}": translate(script) for n, script in enumerate(application.scripts)}
        async with Stage(client, scene, oldest) as stage:
            await stage.deploy(build)
            await stage.play(scripts)
            await stage.finish()
    harms = (
        f"{point.id}: {found}"
        for point in snapshot.points
        if (
            found := harm(
                scene.records[point.id],
                len(snapshot.world.records[point.id].entries),
                snapshot.references[point.script],
                scene.records[f"new{point.script}"],
                application.rules,
                edit.renames,
            )
        )
    )
    finding = None if report.ok else "{0.kind}: {0.cause}".format(report.findings[0])
    return Verdict(edit, next(harms, None), finding, _plain_replay(snapshot.histories, build))


def _plain_replay(histories: list[bytes], build: ModuleType) -> str | None:
    """Do what a replay test does: run each history through the new code, and nothing more."""
    workflows = app_of([build]).workflows
    for history in histories:
        run = msgspec.json.decode(history, type=Export)
        if run.type not in workflows:
            return f"There is no workflow named {run.type}."
        execution = Execution(workflows[run.type], Deployment())
        try:
            execution.replay_all(run.turns)
        except Blocked as blocked:
            return blocked.block.message
        finally:
            execution.discard()
    return None


def _oldest(place: Place, application: Application, source: str) -> ModuleType | None:
    if not any(script[0].before_patches for script in application.scripts):
        return None
    return builds.load(application.name, without_patches(source), place.folder)


async def _migrate(client: Client) -> Database:
    database = Database(client.settings, retry_seconds=10)
    try:
        await schema.migrate(database)
    finally:
        await database.close()
    return await connector_of(client).database()


async def _replace_rows(database: Database, namespace: str, source: str | None) -> None:
    """Make the namespace a copy of `source`, or with None, delete its runs."""
    tables = [name for (name,) in await database.fetch(_TABLES, namespace)]
    if source is None:
        tables = ["runs", "history", "receipts"]
    statements = [f"DELETE FROM {namespace}.{table}" for table in reversed(tables)]
    if source is not None:
        statements += [
            f"INSERT INTO {namespace}.{table} OVERRIDING SYSTEM VALUE TABLE {source}.{table}"
            for table in tables
        ]
    async with database.connection() as connection:
        await connection.execute(";".join(statements))


async def remove_namespaces(place: Place) -> None:
    connection = await asyncpg.connect(place.servers.database_url)
    found = await connection.fetch(
        "SELECT nspname FROM pg_namespace WHERE starts_with(nspname, $1)", f"{place.prefix}_"
    )
    await connection.close()
    for (namespace,) in found:
        settings = place.client(namespace.removeprefix(f"{place.prefix}_")).settings
        database = Database(settings, retry_seconds=10)
        await schema.drop(database)
        await database.close()
        await delete_streams(RedisServer(settings))
