import asyncio
import tempfile

import psutil
import pytest
import redis

from driftway.devserver import LocalServers, servers_for_tests
from tests.devserver.support import command, descendants, scratch_of, sql, survivors


@pytest.fixture(scope="module")
def local():
    with LocalServers() as servers:
        yield servers


def test_postgres_is_durable_and_private(local):
    expected = {
        "fsync": "on",
        "synchronous_commit": "on",
        "server_encoding": "UTF8",
        "listen_addresses": "",
        "max_connections": "300",
    }
    assert {name: sql(local.database_url, f"SHOW {name}") for name in expected} == expected
    assert sql(local.database_url, "SELECT 'B' < 'a'")
    assert (scratch_of(local.database_url) / "pg").stat().st_mode & 0o077 == 0


def test_redis_neither_evicts_nor_saves_nor_opens_a_port(local):
    expected = {"maxmemory-policy": "noeviction", "save": "", "appendonly": "no", "port": "0"}
    with redis.from_url(local.redis_url, decode_responses=True) as client:
        assert client.config_get(*expected) == expected


@pytest.mark.parametrize("immediate", [False, True])
def test_postgres_restarts_on_the_same_url_with_its_data(local, immediate):
    url = local.database_url
    sql(url, f"CREATE TABLE stop_{immediate} AS SELECT 7")
    log_start = local.postgres.log.stat().st_size
    local.postgres.stop(immediate=immediate)
    assert local.postgres.pid is None
    with pytest.raises(OSError):
        sql(url, "SELECT 1")
    local.postgres.start()
    assert sql(url, f"TABLE stop_{immediate}") == 7
    assert (b"automatic recovery" in local.postgres.log.read_bytes()[log_start:]) == immediate


def test_redis_restarts_empty_on_the_same_url(local):
    url = local.redis_url
    command(url, "SET", "key", "value")
    local.redis.stop()
    with pytest.raises(redis.ConnectionError):
        command(url, "PING")
    local.redis.start()
    assert command(url, "GET", "key") is None


def test_leaving_the_block_ends_even_a_frozen_server_and_removes_the_data():
    with LocalServers() as servers:
        postgres = psutil.Process(servers.postgres.pid)
        processes = [postgres.parent(), *descendants(postgres.ppid())]
        postgres.suspend()
    assert survivors(processes, seconds=0) == []
    assert not scratch_of(servers.database_url).exists()


def test_ambient_postgres_variables_change_nothing(monkeypatch, tmp_path):
    ambient = {
        "PGHOST": str(tmp_path),
        "PGDATA": str(tmp_path),
        "PGPORT": "1",
        "PGUSER": "stranger",
        "PGDATABASE": "elsewhere",
        "PGSSLMODE": "verify-full",
        "PGOPTIONS": "-c no_such_setting=1",
        "PGTARGETSESSIONATTRS": "standby",
    }
    for name, value in ambient.items():
        monkeypatch.setenv(name, value)
    with LocalServers() as servers:
        assert sql(servers.database_url, "SELECT current_user") == "postgres"


@pytest.mark.parametrize(("name", "is_used"), [("a b", True), ("long" * 30, False)])
def test_any_temporary_folder_gives_working_sockets(monkeypatch, open_folder, name, is_used):
    folder = open_folder / name
    folder.mkdir()
    folder.chmod(0o755)
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    with LocalServers() as servers:
        assert (scratch_of(servers.database_url).parent == folder) == is_used
        assert sql(servers.database_url, "SELECT 1") == 1
        assert command(servers.redis_url, "PING")


def test_servers_outlive_the_thread_that_started_them():
    servers = LocalServers()
    asyncio.run(asyncio.to_thread(servers.__enter__))
    try:
        assert sql(servers.database_url, "SELECT 1") == 1
    finally:
        servers.__exit__()


def test_named_test_servers_are_used_and_nothing_starts(monkeypatch, local):
    monkeypatch.setenv("DW_TEST_DATABASE_URL", local.database_url)
    monkeypatch.setenv("DW_TEST_REDIS_URL", local.redis_url)
    before = set(psutil.Process().children())
    with servers_for_tests() as servers:
        assert (servers.database_url, servers.redis_url) == (local.database_url, local.redis_url)
        assert set(psutil.Process().children()) <= before


def test_only_the_missing_test_server_starts(monkeypatch, local):
    monkeypatch.setenv("DW_TEST_DATABASE_URL", local.database_url)
    monkeypatch.setenv("DW_TEST_REDIS_URL", " ")
    before = set(psutil.Process().children())
    with servers_for_tests() as servers:
        assert servers.database_url == local.database_url
        assert command(servers.redis_url, "PING")
        (keeper,) = set(psutil.Process().children()) - before
        assert len(keeper.children()) == 1


def test_tests_never_get_the_applications_servers(monkeypatch, local):
    monkeypatch.delenv("DW_TEST_DATABASE_URL", raising=False)
    monkeypatch.delenv("DW_TEST_REDIS_URL", raising=False)
    monkeypatch.setenv("DW_DATABASE_URL", local.database_url)
    monkeypatch.setenv("DW_REDIS_URL", local.redis_url)
    with servers_for_tests() as servers:
        assert servers.database_url != local.database_url
        assert servers.redis_url != local.redis_url
        assert sql(servers.database_url, "SELECT 1") == 1
