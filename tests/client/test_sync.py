import gc
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import anyio
import pytest

from driftway.client import (
    Admin,
    Client,
    Run,
    RunNotFoundError,
    RunSnapshot,
    Selection,
    SyncClient,
    SyncRun,
)
from driftway.client.schedules import Schedules
from driftway.client.sync import SyncAdmin, SyncRunSnapshot, SyncSchedules, SyncSelection
from tests.space import until
from tests.worker import flows
from tests.worker.flows import Chain, Inbox


@pytest.fixture
async def worker(space):
    async with space.worker(flows):
        yield


def public(kind):
    return {name for name in dir(kind) if not name.startswith("_")}


def test_it_has_every_call_of_the_async_client():
    assert public(SyncRun) == public(Run) - {"id"}
    assert public(SyncClient) == public(Client)
    for blocking, inner in (
        (SyncAdmin, Admin),
        (SyncRunSnapshot, RunSnapshot),
        (SyncSchedules, Schedules),
        (SyncSelection, Selection),
    ):
        assert public(blocking) == public(inner)


async def test_every_call_works_without_an_event_loop(space, worker):
    def script():
        with SyncClient(**space.options) as client:
            run = client.signal_with_start(Inbox, id="a", signal=Inbox.put, signal_args=[1])
            assert run.update(Inbox.add, 1) == 2
            assert client.run("a").query(Inbox.contents) == [1, 2]
            run.signal(Inbox.close)
            assert run.result(timeout=30) == [1, 2]
            assert run.describe().status == client.list()[0].status == "completed"
            assert run.history()[0].type == "WorkflowStarted"
            snapshot = client.admin.snapshot("a")
            assert [paged.item.type for paged in snapshot.history_page().events] == [
                item.type for item in run.history()
            ]
            assert snapshot.handle.result() == [1, 2]
            assert [worker.state for worker in client.admin.workers()] == ["live"]
            with pytest.raises(RunNotFoundError):
                client.run("b").cancel()

    await anyio.to_thread.run_sync(script)


async def test_threads_share_one_client(space, worker):
    def script():
        with SyncClient(**space.options) as client, ThreadPoolExecutor(16) as threads:
            return list(threads.map(lambda n: client.start(Chain, n % 5).result(), range(200)))

    assert await anyio.to_thread.run_sync(script) == [n % 5 for n in range(200)]


async def test_a_client_that_is_dropped_gives_back_its_connections(space):
    await space.migrate()

    async def connections():
        """The backends whose last query was a list of this namespace's runs."""
        pattern = f'%"{space.options["namespace"]}".runs r %'
        return await space.sql("SELECT pid FROM pg_stat_activity WHERE query LIKE $1", pattern)

    async def all_closed():
        return not await connections()

    client = SyncClient(**space.options)
    client.list()
    assert await connections()
    del client
    gc.collect()
    await until(all_closed)


FORKS = """
import os, sys, warnings
from driftway.client import SyncClient

warnings.filterwarnings("ignore", ".*multi-threaded", DeprecationWarning)
client = SyncClient()
before = client.start("Chain", 1)
for n in range(2, 5):
    if (child := os.fork()) == 0:
        print(before.result(), client.start("Chain", n).result(), flush=True)
        sys.exit()
    assert os.waitpid(child, 0)[1] == 0
    print(client.start("Chain", n).result(timeout=20), flush=True)
"""


async def test_parent_and_child_both_go_on_after_fork(space, worker):
    def script():
        command = [sys.executable, "-c", FORKS]
        return subprocess.run(command, env=space.env(), capture_output=True, text=True, timeout=60)

    done = await anyio.to_thread.run_sync(script)
    assert (done.stdout.splitlines(), done.stderr) == (["1 2", "2", "1 3", "3", "1 4", "4"], "")
