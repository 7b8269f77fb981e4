import os

import pytest

from driftway.devserver import LocalServers, saved_data
from driftway.model.errors import UnavailableError
from tests.devserver.support import owner_process, sql


@pytest.fixture(autouse=True)
def root_data(monkeypatch, open_folder):
    monkeypatch.setattr(saved_data, "ROOT_DATA", open_folder / "lib")
    return open_folder / "lib"


def test_data_is_kept_in_the_project_even_after_sigkill(open_folder):
    with owner_process(open_folder, umask=0o022) as (owner, database_url, _):
        sql(database_url, "CREATE TABLE kept AS SELECT 7")
        owner.kill()
    with LocalServers(keep=open_folder) as servers:
        assert sql(servers.database_url, "TABLE kept") == 7
        assert servers.postgres.data.is_relative_to(open_folder / ".driftway")
    assert (open_folder / ".driftway/.gitignore").read_text() == "*\n"


def test_a_second_start_for_the_same_folder_is_refused(open_folder):
    with LocalServers(keep=open_folder) as first:
        refusal = rf"already running \(process {os.getpid()}\)"
        with pytest.raises(UnavailableError, match=refusal), LocalServers(keep=open_folder):
            pass
        assert sql(first.database_url, "SELECT 1") == 1


@pytest.mark.skipif(os.geteuid() != 0, reason="only root runs Postgres as another user")
def test_root_keeps_a_private_projects_data_elsewhere(open_folder, root_data):
    project = open_folder / "private"
    project.mkdir(mode=0o700)
    with LocalServers(keep=project) as servers:
        sql(servers.database_url, "CREATE TABLE kept AS SELECT 7")
    with LocalServers(keep=project) as servers:
        assert sql(servers.database_url, "TABLE kept") == 7
    (home,) = root_data.iterdir()
    assert home.stat().st_uid != 0
    assert home.stat().st_mode & 0o777 == project.stat().st_mode & 0o777 == 0o700


def test_a_failed_start_gives_the_cause_and_the_cure_in_one_line(open_folder):
    with LocalServers(keep=open_folder) as servers:
        settings = servers.postgres.data / "postgresql.auto.conf"
    settings.write_text("shared_preload_libraries = 'no_such_library'\n")
    with pytest.raises(UnavailableError) as failure, LocalServers(keep=open_folder):
        pass
    (line,) = str(failure.value).splitlines()
    assert "no_such_library" in line
    assert f"delete {settings.parent.parent}" in line


def test_a_missing_project_folder_is_refused(tmp_path):
    with pytest.raises(UnavailableError, match="not a folder"), LocalServers(keep=tmp_path / "no"):
        pass
