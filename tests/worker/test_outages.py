"""Connections that stall, loops that are blocked, and schemas that change under a worker."""

import asyncio
import itertools
import logging
import re
import tempfile
import time
from pathlib import Path
from urllib.parse import parse_qs, urlsplit

import anyio
import pytest

from driftway.client import RunBlockedError
from driftway.model.errors import SchemaError
from driftway.model.ids import new_id
from driftway.store import pool, schema
from driftway.store.writes import workers
from driftway.store.writes.workers import WorkerInfo
from driftway.worker import worker as worker_module
from driftway.worker.workflows import commit_plan
from driftway.workflow import ActivityError, Retry, Workflow, activity, current_activity
from tests.e2e.faults.proxy import Proxy
from tests.space import until
from tests.worker import flows
from tests.worker.flows import Chain

ONCE = Retry(max_attempts=1)


@activity(retry=ONCE, timeout=0.4, heartbeat_timeout=0.3)
async def patient() -> str:
    current_activity().heartbeat()
    await flows.WORLDS["all"].gate.wait()
    return "done"


@activity(retry=ONCE, timeout=0.4)
async def hog() -> str:
    time.sleep(0.8)
    await asyncio.sleep(0.02)
    flows.WORLDS["all"].gate.set()
    return "done"


class Beside(Workflow):
    async def handle(self) -> list[str]:
        async def block() -> str:
            try:
                return await hog()
            except ActivityError as error:
                return await open_gate(error.cause.type)

        return list(await asyncio.gather(patient(), block()))


@activity
async def open_gate(text: str) -> str:
    flows.WORLDS["all"].gate.set()
    return text


async def test_an_activity_that_blocks_the_loop_times_out_and_its_neighbour_does_not(space, client):
    async with space.worker(Beside, patient, hog, open_gate):
        assert await (await client.start(Beside)).result(timeout=30) == ["done", "TimeoutError"]


async def test_connections_that_fall_silent_are_replaced_and_the_outage_is_logged_once(
    space, client, monkeypatch, caplog
):
    caplog.set_level(logging.INFO, "driftway")
    monkeypatch.setattr(worker_module, "REPLY_TIMEOUT_SECONDS", 0.5)
    monkeypatch.setattr(pool, "CONNECT_SECONDS", 1)
    url, socket = space.servers.database_url, ".s.PGSQL.5432"
    [host] = parse_qs(urlsplit(url).query).get("host", [""])
    if not host.startswith("/"):
        pytest.skip("The proxy relays only unix sockets.")
    with tempfile.TemporaryDirectory() as folder:  # Short enough for the path of a socket.
        async with (
            Proxy(Path(folder, socket), Path(host, socket)) as proxy,
            space.worker(flows, database_url=url.replace(host, folder), heartbeat_ttl=600),
        ):
            await (await client.start(Chain, 1)).result()
            proxy.silence()
            assert await (await client.start(Chain, 3)).result(timeout=30) == 3
            await until(lambda: "Postgres did not answer in time" in caplog.text)
            proxy.flowing.clear()  # Now new connections get no answer either.
            proxy.silence()
            await until(lambda: "Postgres is unreachable" in caplog.text)
            proxy.flowing.set()
            await until(lambda: "Postgres is reachable again" in caplog.text)
    # On a busy machine a slow reply is another outage, which must be logged once as well.
    logged = re.findall("Postgres is (unreachable|reachable again)", caplog.text)
    assert logged[:2] == ["unreachable", "reachable again"]
    assert all(first != second for first, second in itertools.pairwise(logged))


async def test_a_full_redis_is_one_outage(own_space, caplog):
    space = own_space
    async with space.worker(flows), space.client() as client:
        with space.redis() as server:
            server.config_set("maxmemory", 1)
        for _ in range(2):
            assert await (await client.start(Chain, 1)).result(timeout=30) == 1
            assert await (await client.start(flows.Inbox)).query("contents") == []
    assert 1 <= caplog.text.count("Redis is unreachable") <= 2, "once for each of the two, at most"


async def test_a_worker_that_waits_to_join_can_be_stopped(space, client, caplog):
    caplog.set_level(logging.INFO, "driftway")
    database, worker = space.database(), space.worker(flows)
    async with database.transaction() as holder:
        await holder.fetch("LOCK TABLE driftway.workers")
        running = asyncio.create_task(worker.run())
        waiting = (
            "SELECT 1 FROM pg_locks WHERE relation = 'driftway.workers'::regclass AND NOT granted"
        )
        await until(lambda: space.sql(waiting))
        worker.stop()
        await until(lambda: "Worker is draining" in caplog.text)
    await running
    await database.close()


async def test_runs_that_a_dead_worker_had_claimed_are_due_within_its_ttl(
    space, client, monkeypatch
):
    claims, sweep = [], workers.sweep_runs

    async def die_after_claiming(database, info: WorkerInfo, *args):
        claims.extend((await sweep(database, info, *args)).runs)
        return workers.RunSweep([], None)

    async with space.worker(flows):
        run = await client.start(flows.Nap, 3600)
        await until(run.history)
    await space.sql("UPDATE driftway.clock SET skew = '1 hour'")
    with monkeypatch.context() as patch:
        patch.setattr(workers, "sweep_runs", die_after_claiming)
        async with space.worker(flows, heartbeat_ttl=1):
            await until(lambda: claims)
    assert await space.sql("SELECT due_at <= driftway.now() + '1 s' FROM driftway.runs") == [
        (True,)
    ]
    async with space.worker(flows):
        assert await run.result(timeout=30) == "rested"


async def test_a_fault_while_one_turn_is_prepared_strands_no_other_run(space, client, monkeypatch):
    plan = commit_plan.plan

    def faulty(cached, *args):
        if cached.row.workflow_id == "7":
            raise MemoryError("no room")
        return plan(cached, *args)

    monkeypatch.setattr(commit_plan, "plan", faulty)
    runs = await asyncio.gather(*(client.start(Chain, 1, id=str(n)) for n in range(20)))
    async with space.worker(flows):
        with pytest.raises(RunBlockedError, match=r"flows.py:\d+: The turn failed: no room"):
            await runs.pop(7).result(timeout=30)
        assert [await run.result(timeout=30) for run in runs] == [1] * 19


async def test_migrations_run_under_live_workers(space, client, monkeypatch, tmp_path, caplog):
    async with space.worker(flows), space.worker(flows):
        runs = [await client.start(flows.Inbox) for _ in range(8)]
        migrated = False

        async def keep_busy(run):
            count = 0
            while not migrated:
                count += 1
                assert await run.update("add", 1, timeout=30) == count
            return count

        busy = asyncio.gather(*map(keep_busy, runs))
        for number in range(2):
            # Against the order in which workers lock them.
            tables = ("inbox", "history", "tasks", "runs", "workers")
            file = tmp_path / f"later_{number}.sql"
            file.write_text("".join(f"ALTER TABLE driftway.{t} ADD c{number} int;" for t in tables))
            monkeypatch.setattr(schema, "MIGRATIONS", [*schema.MIGRATIONS, file])
            monkeypatch.setattr(schema, "VERSION", schema.VERSION + 1)
            await anyio.sleep(0.1)
            await space.migrate()
        await anyio.sleep(0.1)
        migrated = True
        for run, count in zip(runs, await busy, strict=True):
            assert await run.query("contents") == [2] * count
    assert [r.message for r in caplog.records if r.levelno >= logging.WARNING] == []


async def test_a_running_worker_stops_when_the_schema_becomes_too_new(space, client):
    with pytest.raises(SchemaError, match="too new for this release"):
        async with space.worker(flows) as worker:
            await space.sql("INSERT INTO driftway.migrations VALUES (901, 901)")
            await worker.catch_up()
            await until(lambda: not worker.metrics().ready)
    assert await space.sql("SELECT 1 FROM driftway.workers") == []


async def test_a_maintenance_job_that_meets_a_locked_row_delays_no_other(space, client):
    await client.start("Unknown", timeout=0.01)
    database = space.database()
    async with database.transaction() as holder:
        await holder.fetch("SELECT FROM driftway.runs FOR UPDATE")
        async with space.worker(flows) as worker:
            silent = WorkerInfo(new_id(), "silent", "code", "", [""], [], [], [], [])
            await workers.join(database, silent, 0)
            await worker.catch_up()
            gone = "SELECT 1 FROM driftway.workers WHERE name = 'silent' HAVING count(*) = 0"
            await until(lambda: space.sql(gone))
    await database.close()
