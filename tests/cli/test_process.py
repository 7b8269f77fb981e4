"""What the process of a `dw` command gives the app: its hash seed, its log and its signals."""

import json
import subprocess
import sys

import pytest

from tests.deploy.support import ready_times
from tests.space import DW, Space

LIBRARY = """
import logging

def get(what):
    for logger in logging.getLogger("httpx"), logging.getLogger(__name__), logging.root:
        logger.info("GET /?key=leaked")
    logging.getLogger("asked.for").info("asked for")
    logging.getLogger(__name__).warning("library warning")
"""
APP = """
import logging, multiprocessing, sys, time
from concurrent.futures import ProcessPoolExecutor

from driftway.workflow import Retry, Workflow, activity, logger

logging.getLogger("any name").info("at import")
logging.root.addHandler(logging.FileHandler("own.log"))
logging.getLogger("asked").setLevel(logging.INFO)

@activity
def fetch() -> None:
    sys.path.append("site-packages")
    import webclient
    webclient.get("/")
    logging.info("from the activity")

@activity(retry=Retry(max_attempts=1))
def crunch(method: str) -> list[int]:
    context = multiprocessing.get_context(method)
    with context.Pool(1) as pool:
        pool.apply_async(time.sleep, (600,))
    process = context.Process(target=time.sleep, args=(600,))
    process.start()
    process.terminate()
    process.join()
    with ProcessPoolExecutor(1, context) as executor:
        return [process.exitcode, executor.submit(abs, -3).result()]

class Fetch(Workflow):
    async def handle(self) -> None:
        logger.info("from the workflow")
        await fetch()

class Crunch(Workflow):
    async def handle(self, method: str) -> list[int]:
        return await crunch(method)
"""
EMBEDDED = """
import asyncio, signal

import app
from driftway.client import Client
from driftway.worker import Worker

async def main():
    heard = []
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, heard.append, "SIGTERM")
    async with Worker(app), Client() as client:
        print(await (await client.start(app.Crunch, "fork")).result(timeout=30), heard)

asyncio.run(main())
"""
PROBE = """
import os
{}
from driftway.workflow import Workflow

print(hash("driftway"), os.environ.get("PYTHONHASHSEED"), file=open("loads", "a"))

class Idle(Workflow):
    async def handle(self) -> None: ...
"""


@pytest.fixture(autouse=True)
def _no_seed_of_the_developers(monkeypatch):
    monkeypatch.delenv("PYTHONHASHSEED", raising=False)


def loads(space):
    """For each import of the app since the last look: a hash, and the seed that it could see."""
    file = space.folder / "loads"
    lines = file.read_text().splitlines()
    file.unlink()
    return [tuple(line.split()) for line in lines]


async def test_a_worker_logs_no_librarys_info_and_its_activities_can_fork(space, client):
    (space.folder / "site-packages").mkdir()
    space.write("site-packages/webclient", LIBRARY)
    worker = await space.spawn(space.write("app", APP), "--log-level", "debug")
    await (await client.start("Fetch")).result(timeout=30)
    for method in ("fork", "spawn", "forkserver"):
        assert await (await client.start("Crunch", method)).result(timeout=60) == [-15, 3]
    assert "Stopping" not in worker.log
    await worker.stop()

    events = {json.loads(line)["event"] for line in worker.log.splitlines() if line[:1] == "{"}
    own = {"at import", "from the workflow", "from the activity"}
    assert events >= own | {"asked for", "library warning"}
    assert "leaked" not in worker.log + (space.folder / "own.log").read_text()


def test_a_forked_childs_signal_does_not_reach_an_embedded_workers_host(space):
    space.write("app", APP)
    command = [sys.executable, "-c", EMBEDDED]
    printed = subprocess.check_output(command, cwd=space.folder, env=space.env(), text=True)
    assert printed == "[-15, 3] []\n"


async def test_a_namespace_has_one_hidden_hash_seed(space, shared_servers):
    def patches(where, *flags, app="probe", **variables):
        command = [DW[0], *flags, *DW[1:], "patches", app]
        subprocess.run(command, cwd=space.folder, env=where.env() | variables, check=True)
        return loads(space)

    worker = await space.spawn(space.write("probe", PROBE.format("")), "--processes", "2")
    await ready_times(worker, 2)
    await worker.stop()
    [(ours, visible), second] = loads(space)
    assert visible == "None" and second == (ours, visible)
    assert patches(space, "-I") == [(ours, "None")]
    [(chosen, visible)] = patches(space, PYTHONHASHSEED="7")
    assert chosen != ours and visible == "7"

    with Space(shared_servers, space.folder) as other:
        await other.migrate()
        moving = PROBE.format(f"os.environ['DW_NAMESPACE'] = {space.namespace!r}")
        (theirs, _), (then, _) = patches(other, app=space.write("moving", moving))
        assert theirs != ours == then
