import os
import pwd
import shutil
import signal
import sys
from pathlib import Path

import psutil
import pytest

import driftway.devserver
import driftway.model
from driftway.devserver import LocalServers
from driftway.devserver.account import Account
from tests.devserver.support import command, descendants, owner_process, scratch_of, sql, survivors


def test_sigkill_of_the_owner_leaves_no_process_and_no_data():
    with owner_process() as (owner, database_url, _):
        processes = descendants(owner.pid)
        assert len(processes) >= 3
        os.killpg(owner.pid, signal.SIGKILL)
        assert survivors(processes) == []
    assert not scratch_of(database_url).exists()


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux signals a parent's death")
def test_sigkill_of_the_keeper_ends_the_servers():
    with owner_process() as (owner, database_url, _):
        processes = descendants(owner.pid)
        (keeper,) = psutil.Process(owner.pid).children()
        keeper.kill()
        assert survivors(processes) == []
    assert owner.returncode == 0
    assert not scratch_of(database_url).exists()


def test_ctrl_c_leaves_the_servers_up_until_the_owner_is_done():
    with owner_process() as (owner, database_url, redis_url):
        processes = descendants(owner.pid)
        os.killpg(owner.pid, signal.SIGINT)
        assert owner.stdout.readline() == "interrupted\n"
        assert sql(database_url, "SELECT 1") == 1
        assert command(redis_url, "PING")
    assert owner.returncode == 0
    assert survivors(processes, seconds=0) == []


@pytest.mark.long
@pytest.mark.skipif(os.geteuid() != 0, reason="every other test already runs as a normal user")
def test_a_normal_user_with_no_home_keeps_data_in_the_project(open_folder):
    nobody = pwd.getpwnam("nobody")
    account = Account(nobody.pw_uid, nobody.pw_gid)
    probe = "import sys; assert sys.version_info >= (3, 11)"
    pythons = [sys.executable, "/usr/bin/python3", "/usr/local/bin/python3"]
    python = next((p for p in pythons if account.output_of([p, "-c", probe]) is not None), None)
    if python is None:
        pytest.skip("no Python 3.11 is within a normal user's reach")

    # Root's checkout may be out of that user's reach, and its cache is not that user's.
    project = open_folder / "project"
    for package in (driftway.devserver, driftway.model):
        source = Path(package.__file__).parent
        shutil.copytree(source, project / "driftway" / source.name)
    for path in [project, *project.rglob("*")]:
        os.chown(path, account.uid, account.gid)
    with LocalServers() as servers:
        programs = [
            Path(command(servers.redis_url, "INFO")["executable"]),
            Path(psutil.Process(servers.postgres.pid).cmdline()[0]),
        ]

    with owner_process(
        project,
        python=python,
        user=account.uid,
        group=account.gid,
        extra_groups=[],
        cwd=project,
        env={"PATH": os.pathsep.join(str(program.parent) for program in programs)},
    ) as (owner, database_url, redis_url):
        assert sql(database_url, "SHOW data_directory") == str(project / ".driftway/postgres/data")
        assert command(redis_url, "PING")
        assert {process.uids().real for process in descendants(owner.pid)} == {account.uid}
    assert owner.returncode == 0
