"""Workers that die, freeze and stop, and servers that lose their data or go away."""

import asyncio
import json
import signal

import anyio
import pytest

from driftway.client import RunBlockedError, UnavailableError
from driftway.worker.workflows.watchdog import WATCHDOG
from driftway.workflow import Workflow
from tests.space import until
from tests.worker import flows
from tests.worker.flows import Chain, Inbox

JOBS = """
import asyncio, os, pathlib, time
from driftway.workflow import *

def log_start():
    attempt = current_activity()
    with open("began", "a") as file:
        file.write(f"{attempt.workflow_id} {attempt.attempt} {os.getpid()}\\n")

@activity
async def work() -> int:
    log_start()
    while not pathlib.Path("go").exists():
        await asyncio.sleep(0.01)
    return os.getpid()

@activity
async def hog() -> int:
    log_start()
    time.sleep(2.5)
    return os.getpid()

class Job(Workflow):
    async def handle(self) -> list[int]:
        first = await work()
        await asyncio.sleep(0.01)
        return [first, await work()]

class Hog(Workflow):
    async def handle(self) -> int:
        return await hog()
"""


def began(space):
    file = space.folder / "began"
    return [line.split() for line in file.read_text().splitlines()] if file.exists() else []


async def outcomes(run):
    return [e.event.attempt for e in await run.history() if e.type == "ActivityCompleted"]


async def test_runs_finish_after_their_worker_is_killed(space, client):
    app = space.write("jobs", JOBS)
    doomed = await space.spawn(app, ttl=1)
    runs = [await client.start("Job") for _ in range(20)]
    await until(lambda: len(began(space)) == 20)
    doomed.kill()
    (space.folder / "go").touch()
    pid = (await space.spawn(app, ttl=1)).process.pid
    for run in runs:
        assert await run.result(timeout=30) == [pid, pid]
        assert await outcomes(run) == [1, 1], "a crash is not a failed attempt"


async def test_a_frozen_workers_late_result_is_refused_and_it_rejoins(space, client):
    app = space.write("jobs", JOBS)
    frozen = await space.spawn(app, ttl=1)
    run = await client.start("Job")
    await until(lambda: began(space))
    frozen.send(signal.SIGSTOP)
    other = await space.spawn(app, ttl=1)
    await until(lambda: len(began(space)) == 2)
    other.send(signal.SIGSTOP)
    await space.sql("UPDATE driftway.workers SET expires_at = now() + '1 hour'")
    (space.folder / "go").touch()
    frozen.send(signal.SIGCONT)
    await until(lambda: frozen.log.count("Worker is ready") == 2)
    assert await outcomes(run) == []
    assert await space.sql("SELECT crashes FROM driftway.tasks") == [(0,)], "nothing died"
    other.send(signal.SIGCONT)
    assert (await run.result(timeout=30))[0] == other.process.pid


async def test_an_activity_that_blocks_the_event_loop_keeps_its_lease(space, client):
    app = space.write("jobs", JOBS)
    await space.spawn(app, ttl=1)
    async with space.worker(flows.Nap):  # It would end any lease that expired.
        await (await client.start("Hog")).result(timeout=30)
    assert len(began(space)) == 1


async def test_sigterm_lets_a_running_activity_finish_and_takes_no_more(space, client):
    app = space.write("jobs", f'{JOBS}audit = open("audit", "w")\naudit.write("buffered")')
    leaving = await space.spawn(app)
    run = await client.start("Job")
    await until(lambda: began(space))
    leaving.send(signal.SIGTERM)
    await until(lambda: "draining" in leaving.log)
    later = await client.start("Job")
    (space.folder / "go").touch()
    assert await leaving.exited() == 0
    assert (space.folder / "audit").read_text() == "buffered"
    assert await outcomes(run) == [1] and await later.history() == []
    assert all("event" in json.loads(line) for line in leaving.log.splitlines())
    assert await space.sql("SELECT name FROM driftway.workers") == []


async def test_a_task_that_outlasts_the_drain_is_handed_back_at_once(space, client):
    app = space.write("jobs", JOBS)
    leaving = await space.spawn(app, "--drain", "0.1", ttl=600)
    run = await client.start("Job")
    await until(lambda: began(space))
    await leaving.stop()
    (space.folder / "go").touch()
    pid = (await space.spawn(app)).process.pid
    assert await run.result(timeout=30) == [pid, pid]
    assert await outcomes(run) == [1, 1]


async def test_runs_finish_after_redis_is_flushed_and_while_it_is_down(own_space):
    space = own_space
    await space.migrate()
    async with space.client() as client:
        queued = [await client.start(Chain, 2) for _ in range(20)]
        with space.redis() as server:
            await until(server.keys)
            server.flushall()
        async with space.worker(flows), space.worker(flows.double_price, queues=["far"]):
            assert [await run.result(timeout=30) for run in queued] == [2] * 20

            async def price(n):
                run = await client.start(flows.Price, flows.Order("a", n), "far")
                return (await run.result(timeout=30)).cents

            prices = asyncio.gather(*map(price, range(200)))
            with space.redis() as server:
                while not prices.done():
                    server.flushall()
                    await asyncio.sleep(0.005)
            assert await prices == list(range(0, 400, 2))

            inbox = await client.start(Inbox)
            await anyio.to_thread.run_sync(space.servers.redis.stop)
            assert await price(4) == 8
            with pytest.raises(UnavailableError, match="Queries travel over Redis"):
                await inbox.query("contents")
            await anyio.to_thread.run_sync(space.servers.redis.start)
            await until(lambda: _answers(inbox))


async def _answers(run):
    try:
        return await run.query("contents") == []
    except Exception:
        return False


async def test_runs_finish_once_across_a_restart_of_postgres(own_space):
    space = own_space
    async with space.worker(flows), space.client() as client:
        runs = [await client.start(Chain, 300) for _ in range(10)]
        await until(runs[-1].history)
        await anyio.to_thread.run_sync(space.servers.postgres.stop)
        await anyio.to_thread.run_sync(space.servers.postgres.start)
        for run in runs:
            assert await run.result(timeout=60) == 300
            assert await outcomes(run) == [1] * 300


class Spin(Workflow):
    async def handle(self, swallow: bool) -> str:
        try:
            while True:
                pass
        except BaseException:
            if not swallow:
                raise
        return "escaped"


@pytest.mark.parametrize("swallow", [False, True])
async def test_an_endless_loop_blocks_its_run_and_no_other(space, client, monkeypatch, swallow):
    monkeypatch.setattr(WATCHDOG, "seconds", 0.5)
    async with space.worker(Spin, Chain):
        spinning, neighbour = await asyncio.gather(
            client.start(Spin, swallow), client.start(Chain, 2)
        )
        assert await neighbour.result() == 2
        with pytest.raises(
            RunBlockedError, match=r"test_faults.py:\d+: Workflow code ran for over"
        ):
            await spinning.result()
    assert await spinning.history() == []


async def test_a_turn_that_postgres_refuses_does_not_fail_its_batch(space, client):
    await space.sql("ALTER TABLE driftway.history ADD CHECK (events NOT LIKE '%\"args\":[13]%')")
    runs = await asyncio.gather(*(client.start(Chain, 13 if n == 7 else 1) for n in range(20)))
    async with space.worker(flows):
        with pytest.raises(
            RunBlockedError, match=r"TurnFailedError at .* Postgres refused the turn"
        ):
            await runs.pop(7).result()
        assert [await run.result() for run in runs] == [1] * 19


async def test_a_row_that_someone_holds_stalls_only_its_own_run(space, client):
    held, *others = await asyncio.gather(*(client.start(Chain, 1) for _ in range(2)))
    database = space.database()
    async with space.worker(flows.Nap), database.connection() as connection:
        transaction = connection.transaction()
        await transaction.start()
        await connection.execute(
            f"SELECT FROM {space.namespace}.runs WHERE id = $1 FOR UPDATE", held.id
        )
        async with space.worker(flows):
            assert [await run.result(timeout=30) for run in others] == [1]
            assert await held.history() == []
            await transaction.rollback()
            assert await held.result(timeout=30) == 1
    await database.close()
