"""`dw worker --processes`, and a worker as a container's first process."""

import os
import signal
import subprocess
import sys

import psutil
import pytest

from tests.monitoring.support import log_entries, scrape, wait_for_status
from tests.process.support import HTTP, launch
from tests.space import DW, until

pytestmark = pytest.mark.anyio

AS_FIRST_PROCESS = ["unshare", "--pid", "--kill-child"]


def gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


async def completed(run):
    return "ActivityCompleted" in [event.type for event in await run.history()]


async def test_processes_share_one_port_are_replaced_and_drain_together(space, client):
    worker = launch(space, *DW, "worker", "app", "--processes", "2", *HTTP)
    await worker.ready(2)
    parent = psutil.Process(worker.process.pid)
    parent.children()[0].kill()
    await worker.ready(3)
    assert [entry["exit"] for entry in log_entries(worker, "starting another")] == [137]

    run = await client.start("Holds")
    await scrape(worker, lambda found: (found("process_ready"), found("slots_used")) == (2, 1))
    children = parent.children()
    for process in (*children, parent):  # As a terminal does.
        process.send_signal(signal.SIGINT)
    await wait_for_status(worker, "/readyz", 503)
    (space.folder / "go").touch()
    assert await worker.exited() == 0
    assert await completed(run) and all(map(gone, children))


async def test_killing_the_parent_leaves_no_process(space):
    worker = await launch(space, *DW, "worker", "app", "--processes", "2").ready()
    children = psutil.Process(worker.process.pid).children()
    worker.kill()
    await until(lambda: children and all(map(gone, children)))


def test_an_app_that_does_not_load_ends_all_processes_with_one_message(space):
    done = space.dw("worker", space.write("broken", "import missing"), "--processes", "4")
    assert done.returncode == 2 and done.stderr.count("Error: broken could not be imported") == 1


@pytest.mark.long
async def test_as_the_first_process_it_reaps_orphans_and_drains_on_sigterm(space, client):
    if sys.platform != "linux" or os.geteuid() or subprocess.call([*AS_FIRST_PROCESS, "true"]):
        pytest.skip("needs the right to make a PID namespace")
    worker = await launch(space, *AS_FIRST_PROCESS, *DW, "worker", "app").ready()
    [first] = psutil.Process(worker.process.pid).children()
    run = await client.start("Holds")
    await until((space.folder / "holding").exists)
    await until(lambda: len(first.children()) == 1)  # The orphan would stay, as a zombie.
    first.terminate()
    await until(lambda: "Worker is draining" in worker.log)
    (space.folder / "go").touch()
    assert await worker.exited() == 0 and await completed(run)
