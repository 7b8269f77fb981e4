import asyncio
import os
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor

import asyncpg
import pytest

from driftway.cli import dispatch
from driftway.devserver import LocalServers, servers_for_tests
from driftway.devserver.account import postgres_account
from driftway.devserver.saved_data import data_folder
from tests.cli.support import Outcome
from tests.space import Space


@pytest.fixture(scope="session")
def anyio_backend():
    return "asyncio", {"use_uvloop": True}


@pytest.fixture(scope="session", autouse=True)
def _no_real_servers():
    """A developer's own settings must never reach a test."""
    with pytest.MonkeyPatch.context() as patch:
        for name in list(os.environ):
            if name.startswith("DW_") and not name.startswith("DW_TEST_"):
                patch.delenv(name)
        yield


@pytest.fixture(scope="session", autouse=True)
def _interruptible():
    """A shell's background job ignores Ctrl-C, and the processes that tests start would too."""
    if signal.getsignal(signal.SIGINT) is signal.SIG_IGN:
        signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(scope="session", autouse=True)
def _no_data_left_behind(tmp_path_factory):
    """Under root, `dw dev` saves a private folder's data outside that folder, so delete it too."""
    yield
    for key in tmp_path_factory.getbasetemp().glob("**/.driftway/postgres.key"):
        shutil.rmtree(data_folder(key.parent, postgres_account()), ignore_errors=True)


async def _skip_disk_flushes(database_url):
    """Flushes take most of each test's migration. Tests that stop a server use their own."""
    connection = await asyncpg.connect(database_url)
    await connection.execute("ALTER SYSTEM SET fsync = off")
    await connection.execute("SELECT pg_reload_conf()")
    await connection.close()


@pytest.fixture(scope="session")
def shared_servers():
    with servers_for_tests() as urls:
        if not os.environ.get("DW_TEST_DATABASE_URL", "").strip():
            with ThreadPoolExecutor(1) as thread:
                thread.submit(asyncio.run, _skip_disk_flushes(urls.database_url)).result()
        yield urls


@pytest.fixture
def space(shared_servers, tmp_path):
    """A throwaway namespace on the shared servers."""
    with Space(shared_servers, tmp_path) as space:
        yield space


@pytest.fixture
def own_space(tmp_path):
    """A namespace on servers of its own, for a test that flushes or stops one."""
    with LocalServers() as servers, Space(servers, tmp_path, tidy=False) as space:
        yield space


@pytest.fixture
async def client(space):
    await space.migrate()
    async with space.client() as client:
        yield client


@pytest.fixture(params=[10_000, 0], ids=["cached", "cold"])
def cache(request):
    return request.param


@pytest.fixture
def dw_in(capsys, monkeypatch):
    """Runs a command line in this process against a namespace, which saves starting Python."""

    def run(space, *args, **variables):
        with monkeypatch.context() as patch:
            for name, value in (space.env() | variables).items():
                patch.setenv(name, value)
            patch.chdir(space.folder)
            capsys.readouterr()
            status = dispatch.run(args)
        return Outcome(status, *capsys.readouterr())

    return run


@pytest.fixture
def small_payloads(monkeypatch):
    """Lower the limit on a payload's size, so that reaching it is quick. Returns the new limit."""
    limit = 2 * 1024 * 1024
    for module in ("serializer", "values"):
        monkeypatch.setattr(f"driftway.model.payloads.{module}.PAYLOAD_BYTES", limit)
    return limit
