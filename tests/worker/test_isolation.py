"""Isolation and quarantine of work that crashes its worker."""

import pytest

from driftway.client import RunBlockedError
from driftway.model.config.settings import load_settings
from driftway.monitoring.doctor import examine
from tests.space import DW, WorkerProcess, until

APP = """
import asyncio, os, pathlib
from driftway.workflow import *

def explode():
    if not pathlib.Path("fixed").exists():
        os._exit(9)

@activity
async def bomb() -> int:
    await asyncio.sleep(0.05)
    explode()
    return current_activity().attempt

@activity
async def bystander(seconds: float) -> int:
    await asyncio.sleep(seconds)
    return current_activity().attempt

@activity
async def endless() -> int:
    while not pathlib.Path("go").exists():
        await asyncio.sleep(0.01)
    return current_activity().attempt

class BadTask(Workflow):
    async def handle(self) -> int:
        return await bomb()

class BadTurn(Workflow):
    @query
    def state(self) -> int:
        return 0

    async def handle(self) -> int:
        if FIXED or os.path.exists("fixed"):  # driftway: allow
            return 1
        os._exit(9)

class Neighbour(Workflow):
    async def handle(self) -> int:
        return await bystander(0.1)

class Long(Workflow):
    async def handle(self) -> int:
        return await endless()

FIXED = False
"""


class Supervisor:
    """Restarts the worker whenever it dies, and expires its lease so the test need not wait."""

    def __init__(self, space):
        self.space = space
        self.deaths = 0
        self.logs = ""
        self.worker = None

    def start(self):
        self.worker = WorkerProcess([*DW, "worker", "app"], self.space.folder, self.space.env())

    async def until(self, check):
        async def look():
            if self.worker.process.poll() is not None:
                assert self.worker.process.returncode == 9, self.worker.log
                self.deaths += 1
                self.logs += self.worker.log
                await self.space.sql("UPDATE driftway.workers SET expires_at = now()")
                await self.space.sql(
                    "UPDATE driftway.runs SET due_at = now() WHERE due_at IS NOT NULL"
                )
                self.start()
            return await check()

        return await until(look, "the supervised worker got there", seconds=240)  # Six starts.


@pytest.fixture
def supervisor(space):
    space.write("app", APP)
    supervisor = Supervisor(space)
    yield supervisor
    supervisor.worker.kill()


async def test_a_task_that_kills_its_worker_is_quarantined_and_can_be_repaired(
    space, client, supervisor
):
    bad = await client.start("BadTask")
    neighbours = [await client.start("Neighbour") for _ in range(4)]

    async def crash_failures():
        return [a.last_failure for a in (await bad.describe()).pending_activities if a.last_failure]

    supervisor.start()
    [failure] = await supervisor.until(crash_failures)
    assert failure.type == "CrashError" and "The activity bomb keeps killing" in failure.message
    assert [await run.result(timeout=30) for run in neighbours] == [1] * 4
    assert supervisor.deaths == 4 and supervisor.worker.process.poll() is None
    assert "Work is quarantined" in supervisor.worker.log
    [finding] = [
        f for f in await examine(load_settings(**space.options)) if f.check == "quarantine"
    ]
    assert "bomb" in finding.detail and bad.id in finding.detail

    (space.folder / "fixed").touch()
    assert await bad.repair()
    assert await bad.result(timeout=30) == 1, "a crash is not a failed attempt"


@pytest.mark.long
async def test_a_turn_that_kills_its_worker_blocks_its_run_until_new_code_comes(
    space, client, supervisor
):
    bad = await client.start("BadTurn")
    neighbours = [await client.start("Neighbour") for _ in range(4)]

    async def blocked():
        return (await bad.describe()).block

    supervisor.start()
    assert (await supervisor.until(blocked)).error == "CrashError"
    assert [await run.result(timeout=30) for run in neighbours] == [1] * 4
    assert supervisor.deaths <= 5

    await supervisor.worker.stop()
    same = await space.spawn("app")
    with pytest.raises(RunBlockedError, match="keeps killing its worker"):
        await bad.query("state")
    assert await blocked()
    await same.stop()

    await space.spawn(space.write("app", APP.replace("FIXED = False", "FIXED = True")))
    assert await bad.result(timeout=30) == 1


@pytest.mark.long
async def test_long_work_is_evicted_for_a_second_isolation_and_loses_no_attempt(
    space, client, supervisor
):
    supervisor.start()
    long = await client.start("Long")
    await until(lambda: space.sql("SELECT 1 FROM driftway.tasks WHERE worker IS NOT NULL"))
    await space.sql(
        "INSERT INTO driftway.tasks (run_id, key, generation, step, queue, marker, name, call, "
        "due_at, crashes, struck) SELECT run_id, run_id || ':9', 0, 9, queue, marker, 'bomb', "
        "replace(call, 'endless', 'bomb'), now(), 3, true FROM driftway.tasks"
    )
    await supervisor.until(lambda: space.sql("SELECT 1 FROM driftway.tasks WHERE fatal <> '{}'"))
    assert supervisor.deaths == 1
    (space.folder / "go").touch()
    assert await long.result(timeout=30) == 1


@pytest.mark.long
async def test_a_culprit_among_many_long_activities_is_found_by_halves(space, client, supervisor):
    healthy = [await client.start("Long") for _ in range(12)]
    await client.start("BadTask")
    scheduling = await space.spawn("app", "--only", "workflows")
    await until(lambda: space.sql("SELECT 1 FROM driftway.tasks HAVING count(*) = 13"))
    await scheduling.stop()
    await space.sql("UPDATE driftway.tasks SET crashes = 2, due_at = now()")

    supervisor.start()
    quarantined = "SELECT name FROM driftway.tasks WHERE fatal <> '{}'"
    assert await supervisor.until(lambda: space.sql(quarantined)) == [("bomb",)]
    assert supervisor.deaths <= 5
    (space.folder / "go").touch()
    assert [await run.result(timeout=60) for run in healthy] == [1] * 12
