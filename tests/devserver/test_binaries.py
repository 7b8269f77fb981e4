import os
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from driftway.devserver import LocalServers, servers_for_tests
from driftway.devserver.account import Account
from driftway.devserver.binaries import Binaries
from driftway.devserver.keeper import Keeper
from driftway.devserver.paths import claim_folder
from driftway.model.errors import UnavailableError
from tests.devserver.support import command, sql


@pytest.fixture
def binaries(tmp_path):
    keeper = Keeper(tmp_path)
    yield Binaries(keeper, None)
    keeper.close()


def install_fakes(monkeypatch, folder, versions, *names):
    """Put on PATH one folder per version line, with programs that only print it."""
    folders = [folder / str(number) for number in range(len(versions))]
    for each, version in zip(folders, versions, strict=True):
        each.mkdir()
        for name in names:
            (each / name).write_text(f"#!/bin/sh\necho '{version}'\n")
            (each / name).chmod(0o755)
    monkeypatch.setenv("PATH", os.pathsep.join(map(str, folders)))
    return folders


def test_postgres_is_the_first_new_enough_or_the_major_asked_for(monkeypatch, tmp_path, binaries):
    versions = [f"postgres (PostgreSQL) {version}" for version in ("14.9", "17beta1", "16.2")]
    folders = install_fakes(monkeypatch, tmp_path, versions, "postgres", "initdb")
    assert binaries.postgres(Account(), None) == folders[1]
    assert binaries.postgres(Account(), 16) == folders[2]


def test_an_old_redis_is_passed_over(monkeypatch, tmp_path, binaries):
    versions = ["Redis server v=6.2.7 sha=0", "Redis server v=7.0.15 sha=0"]
    folders = install_fakes(monkeypatch, tmp_path, versions, "redis-server")
    assert binaries.redis() == folders[1] / "redis-server"


@pytest.mark.usefixtures("nothing_installed")
def test_with_nothing_installed_both_come_from_conda_forge():
    with LocalServers() as servers:
        built_with = "SELECT setting FROM pg_config WHERE name = 'CONFIGURE'"
        assert "conda" in sql(servers.database_url, built_with)
        assert command(servers.redis_url, "INFO")["server_name"] == "valkey"


@pytest.mark.long
@pytest.mark.usefixtures("nothing_installed", "empty_cache")
def test_starts_at_the_same_moment_share_one_fetch(monkeypatch, tmp_path):
    monkeypatch.setenv("DW_TEST_DATABASE_URL", f"postgresql:///unused?host={tmp_path}")
    monkeypatch.delenv("DW_TEST_REDIS_URL", raising=False)

    def start(_):
        progress = []
        with servers_for_tests(on_progress=progress.append) as servers:
            program = Path(command(servers.redis_url, "INFO")["executable"]).stat()
        return progress, (program.st_ino, program.st_mtime_ns)

    with ThreadPoolExecutor(3) as threads:
        progress, programs = zip(*threads.map(start, range(3)), strict=True)
    assert ["Fetching Valkey from conda-forge (once)"] in progress
    assert len(set(programs)) == 1
    assert start(None) == ([], programs[0])


@pytest.mark.usefixtures("nothing_installed", "empty_cache")
def test_without_rattler_the_error_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "rattler", None)
    with pytest.raises(UnavailableError, match="extra `local`"), LocalServers():
        pass


def test_saved_data_asks_for_the_major_version_that_made_it(monkeypatch, open_folder, empty_cache):
    home = open_folder / ".driftway" / "postgres"
    (home / "data").mkdir(parents=True)
    (home / "data" / "PG_VERSION").write_text("99\n")
    monkeypatch.setitem(sys.modules, "rattler", None)
    with (
        pytest.raises(UnavailableError, match="Postgres 99 is not installed"),
        LocalServers(keep=open_folder),
    ):
        pass


def test_a_folder_that_others_can_change_is_not_trusted(tmp_path):
    shared, link, foreign = tmp_path / "shared", tmp_path / "link", tmp_path / "foreign"
    shared.mkdir()
    shared.chmod(0o777)
    link.symlink_to(tmp_path)
    untrusted = [shared, link]
    if os.geteuid() == 0:
        foreign.mkdir()
        os.chown(foreign, 1, 1)
        untrusted.append(foreign)
    for folder in untrusted:
        with pytest.raises(PermissionError):
            claim_folder(folder, 0o700)
