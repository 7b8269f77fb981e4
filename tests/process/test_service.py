"""A worker process's log, and how it handles signals and forks."""

import asyncio
import json
import os
import pty
import re
import signal
import subprocess
import sys
from contextlib import suppress

import pytest

from tests.cli.support import CONTROLS, HOSTILE, install_shop
from tests.space import DW, until

pytestmark = pytest.mark.anyio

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


async def holding(space, client, how, *options):
    worker = await space.spawn(install_shop(space.folder), *options)
    run = await client.start("Holds", how)
    await until((space.folder / "holding").exists)
    return worker, run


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


async def test_logs_are_json_lines_and_sigterm_lets_an_activity_finish(space, client):
    worker, run = await holding(space, client, "in a thread")
    await (await client.start("Logs", HOSTILE, id="loud")).result()
    worker.send(signal.SIGTERM)
    await until(lambda: "Stopping" in worker.log)
    (space.folder / "go").touch()

    assert await worker.exited() == 0
    assert "ActivityCompleted" in [event.type for event in await run.history()]
    entries = {entry["event"]: entry for entry in map(json.loads, worker.log.splitlines())}
    assert entries[f"From the workflow: {HOSTILE}"]["workflow_id"] == "loud"
    assert entries[HOSTILE]["level"] == "error" and "ValueError" in entries[HOSTILE]["exception"]
    assert not set(worker.log) & set(CONTROLS)


async def test_a_second_signal_exits_even_while_the_loop_is_blocked(space, client):
    worker, _ = await holding(space, client, "on the loop")
    while worker.process.poll() is None:
        worker.send(signal.SIGINT)
        await asyncio.sleep(0.05)
    assert worker.process.returncode == 130
    assert "Traceback" not in worker.log


async def test_a_thread_that_never_ends_does_not_keep_a_drained_worker(space, client):
    worker, _ = await holding(space, client, "in a thread", "--drain", "0")
    await worker.stop()


async def test_logs_on_a_terminal_are_readable_and_cannot_be_forged(space, client):
    screen, terminal = pty.openpty()
    command, env = [*DW, "worker", install_shop(space.folder)], space.env() | {"NO_COLOR": "1"}

    def read_all():
        shown = b""
        with (
            os.fdopen(screen, "rb", buffering=0) as file,
            suppress(OSError),
        ):  # Linux ends with EIO.
            while data := file.read(65536):
                shown += data
        return shown.decode().replace("\r\n", "\n")

    with subprocess.Popen(command, cwd=space.folder, env=env, stderr=terminal) as worker:
        os.close(terminal)
        reading = asyncio.create_task(asyncio.to_thread(read_all))
        try:
            await (await client.start("Logs", HOSTILE)).result(timeout=30)
        finally:
            worker.terminate()
        shown = await reading

    assert re.search(r"^\d\d:\d\d:\d\d info +Worker is ready", shown, re.MULTILINE)
    assert r"From the workflow: [bold red]x[/] \u001b[2J" in shown
    assert "    | ValueError: [bold red]" in shown
    assert not set(shown) & set(CONTROLS)
    assert not re.search("^12:00:00 info +forged", shown, re.MULTILINE)
