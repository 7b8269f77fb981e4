"""Connecting to someone else's Postgres: several hosts, other defaults, and changing passwords."""

import asyncio
import shutil
import signal
import subprocess
from contextlib import asynccontextmanager, contextmanager
from urllib.parse import parse_qs, urlsplit

import asyncpg
import psutil
import pytest

from driftway.devserver import LocalServers
from driftway.model.config.settings import load_settings
from driftway.model.errors import UnavailableError, UsageError
from driftway.store.database import Database
from tests.e2e.deployments.setups import new_site
from tests.monitoring.support import wait_for_status
from tests.process.support import APP, HTTP
from tests.space import PATIENCE, Space, until
from tests.worker import flows

pytestmark = pytest.mark.anyio

SETTINGS = "SELECT current_setting('transaction_isolation'), current_setting('statement_timeout')"
UNSUITABLE = {
    "default_transaction_isolation": "serializable",
    "statement_timeout": "1s",
    "lock_timeout": "1ms",
    "search_path": "nowhere",
    "DateStyle": "German",
    "IntervalStyle": "sql_standard",
    "standard_conforming_strings": "off",
    "bytea_output": "escape",
    "extra_float_digits": "0",
}


@asynccontextmanager
async def connect(url, *, password=None, **options):
    settings = load_settings(
        database_url=url, redis_url="unix:///unused", database_password_callback=password
    )
    database = Database(settings, retry_seconds=PATIENCE, **options)
    try:
        yield database
    finally:
        await database.close()


def with_options(url, options):
    return f"{url}{'&' if '?' in url else '?'}{options}"


def folder_of(servers):
    return parse_qs(urlsplit(servers.database_url).query)["host"][0]


def url_of(*folders):
    return f"postgresql://postgres@/postgres?port=5432&host={','.join(folders)}"


@contextmanager
def frozen(servers):
    main = psutil.Process(servers.postgres.pid)
    main.suspend()
    processes = [main, *main.children()]
    try:
        for process in processes:
            process.send_signal(signal.SIGSTOP)
        yield
    finally:
        for process in processes:
            process.resume()


@pytest.fixture
def pair():
    """A primary, and a standby that has a copy of its data and receives nothing more."""
    with LocalServers() as first, LocalServers() as second:
        first.postgres.stop()
        second.postgres.stop()
        shutil.rmtree(second.postgres.data)
        subprocess.run(["cp", "-a", first.postgres.data, second.postgres.data], check=True)
        (second.postgres.data / "standby.signal").touch(mode=0o644)
        first.postgres.start()
        second.postgres.start()
        yield first, second


async def test_a_worker_overrides_unsuitable_defaults(space):
    url = with_options(space.servers.database_url, "&".join(map("=".join, UNSUITABLE.items())))
    async with connect(url) as database:
        assert tuple(*await database.fetch(SETTINGS)) == ("read committed", "0")
    async with space.worker(flows, database_url=url), space.client() as client:
        assert await (await client.start(flows.Chain, 2)).result(timeout=PATIENCE) == 2


async def test_a_cancelled_statement_is_retried_and_is_no_outage(space, caplog):
    await space.migrate()
    await space.sql("CREATE SEQUENCE driftway.tries")
    rows = await space.sql(
        "SELECT n, CASE WHEN n < 5 THEN pg_cancel_backend(pg_backend_pid()) END,"
        " CASE WHEN n < 5 THEN pg_sleep(20) END FROM nextval('driftway.tries') n"
    )
    assert rows[0][0] == 5
    assert "aborted a statement" in caplog.text and "unreachable" not in caplog.text


async def test_an_option_that_the_server_does_not_know_is_refused_by_name(space):
    async with connect(with_options(space.servers.database_url, "colour=red")) as database:
        with pytest.raises(UsageError, match="colour"):
            await database.fetch("SELECT 1")


async def test_a_wrong_url_is_not_waited_for(tmp_path, caplog):
    async with connect(url_of(str(tmp_path / "a"), str(tmp_path / "b"))) as database:
        with pytest.raises(UnavailableError, match=r"no host is a primary .*/a:5432.*/b:5432"):
            await database.fetch("SELECT 1")
    assert "retrying" not in caplog.text


@pytest.mark.long
async def test_a_frozen_primary_is_left_in_mid_statement_but_a_slow_one_is_not(pair):
    first, second = pair
    where = "SELECT current_setting('unix_socket_directories')"
    # The primary is listed under two names, as it is behind two proxies.
    url = url_of(folder_of(second), folder_of(first), f"{folder_of(first)}/.")
    async with (
        connect(url, timeout=600) as database,
        connect(second.database_url) as standby,
    ):
        await database.fetch("CREATE SEQUENCE tries")
        [(tries, _)] = await database.fetch("SELECT n, pg_sleep(3) FROM nextval('tries') n")
        assert tries == 1
        with frozen(first):
            statement = asyncio.create_task(database.fetch(where))
            await standby.fetch("SELECT pg_promote()")
            [(found,)] = await asyncio.wait_for(statement, PATIENCE)
        assert folder_of(second) in found


@pytest.mark.long
async def test_a_worker_that_only_reads_notices_that_writes_were_turned_off(own_space):
    async with own_space.worker(flows, heartbeat_ttl=600) as worker:
        for value, ready in (("on", False), ("off", True)):
            await own_space.sql(f"ALTER SYSTEM SET default_transaction_read_only = {value}")
            await own_space.sql("SELECT pg_reload_conf()")
            await until(lambda ready=ready: worker.metrics().ready == ready)


@pytest.mark.long
async def test_first_contact_waits_for_a_promotion(pair, caplog):
    _, standby = pair
    url = url_of(f"{folder_of(standby)}/gone", folder_of(standby))
    async with connect(url) as database, connect(standby.database_url) as admin:
        statement = asyncio.create_task(database.fetch("SELECT pg_is_in_recovery()"))
        await until(lambda: "the server is read-only" in caplog.text)
        await admin.fetch("SELECT pg_promote()")
        assert tuple(*await statement) == (False,)


@pytest.mark.long
async def test_probes_follow_a_read_only_server_and_a_changed_password(tmp_path):
    with new_site() as site, LocalServers() as servers:
        urls = await site.secure(servers)
        admin = await asyncpg.connect(urls.database_url)
        await admin.execute("SET default_transaction_read_only = off")

        async def alter_role(change):
            await admin.execute(f"ALTER ROLE app {change}")
            await admin.execute(
                "SELECT pg_terminate_backend(pid) FROM pg_stat_activity"
                " WHERE usename = 'app' AND application_name = 'driftway'"
            )

        with Space(urls, tmp_path, tidy=False) as space:
            worker = await space.spawn(space.write("app", APP), *HTTP)
            await alter_role("SET default_transaction_read_only = on")
            await wait_for_status(worker, "/readyz", 503)
            await wait_for_status(worker, "/healthz", 200)
            assert "default_transaction_read_only" in space.dw("doctor", "--json").stdout
            await alter_role("RESET ALL")
            await wait_for_status(worker, "/readyz", 200)
            await alter_role("PASSWORD 'second'")
            await wait_for_status(worker, "/healthz", 503)

            space.write("tokens", "async def fetch(): return 'second'")
            callback = {"DW_DATABASE_PASSWORD_CALLBACK": "tokens:fetch"}
            command = [*worker.process.args]
            await space.launch(command, tmp_path, space.env() | callback).ready()

        tokens = ["second"]
        async with connect(urls.database_url, password=lambda: tokens[-1]) as database:
            await database.fetch("SELECT 1")
            tokens.append("third")
            await alter_role("PASSWORD 'third'")
            assert tuple(*await database.fetch("SELECT 1")) == (1,)
        await admin.close()
