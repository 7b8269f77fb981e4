import json
import os
import signal
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import pytest
import typer

from driftway.cli import dispatch, output
from driftway.process import terminal
from tests.space import DW


def test_version(bare_dw):
    assert bare_dw("--version").out == f"dw {version('driftway')}\n"


@pytest.mark.parametrize(
    ("args", "cause"),
    [
        (["workflow:lst"], "Did you mean 'workflow:list'"),
        (["wroker"], "Did you mean 'worker'"),
        (["workflow:describe"], "See `dw workflow:describe --help`"),
        (["workflow:start", "Echo", "--wiat"], "--wait"),
        (["workflow:list", "--limit", "-1"], "--limit"),
        (["workflow:list"], "run `dw dev` in this folder"),
    ],
)
def test_bad_usage_is_one_line(bare_dw, args, cause):
    assert cause in bare_dw(*args).refused(2)


@pytest.mark.parametrize("args", [["workflow:list"], ["workflow:start", "Echo"], ["db:migrate"]])
def test_postgres_down_is_one_line_without_the_password(dw, monkeypatch, tmp_path, args):
    monkeypatch.setenv("DW_DATABASE_URL", f"postgresql://me:hunter2@/db?host={tmp_path}")
    line = dw(*args).refused(3)
    assert "Postgres" in line and "hunter2" not in line


def test_with_redis_down_only_a_query_fails(dw, monkeypatch, tmp_path):
    monkeypatch.setenv("DW_REDIS_URL", f"unix://{tmp_path}/none")
    started = dw("workflow:start", "Counter", "--id", "no-redis")
    assert (started.status, started.err) == (0, "")
    assert "Redis" in dw("workflow:query", "no-redis", "plus", "1").refused(3)


def test_migrate_makes_the_tables_once(dw, space, monkeypatch):
    monkeypatch.setenv("DW_NAMESPACE", space.namespace)
    assert "dw db:migrate" in dw("workflow:list").refused(2)
    assert dw("db:migrate").out.startswith("Applied 0001_initial.\n")
    assert dw("db:migrate", "--json").json == {"namespace": space.namespace, "applied": []}
    assert dw("workflow:list", "--json").json == []


def test_a_closed_pipe_is_quiet(shop):
    reader, writer = os.pipe()
    os.close(reader)
    with os.fdopen(writer) as pipe:
        done = subprocess.run(
            [*DW, "workflow:list"], env=shop.env(), stdout=pipe, stderr=subprocess.PIPE
        )
    assert (done.returncode, done.stderr) == (terminal.PIPE_CLOSED, b"")


def test_a_command_works_with_its_standard_streams_closed(shop):
    command = ["/bin/sh", "-c", 'exec "$@" <&- >&-', "sh", *DW, "workflow:list"]
    assert subprocess.run(command, env=shop.env()).returncode == 0


def test_ctrl_c_is_quiet_and_leaves_the_run_open(shop, dw):
    command = [*DW, "workflow:start", "Counter", "--wait"]
    with subprocess.Popen(command, env=shop.env(), stderr=subprocess.PIPE, text=True) as waiting:
        id = waiting.stderr.readline().removeprefix("Started ").rstrip(".\n")
        waiting.send_signal(signal.SIGINT)
        assert (waiting.stderr.read(), waiting.wait()) == ("", 130)
    assert dw("workflow:describe", id, "--json").json["status"] == "running"


@pytest.mark.parametrize("args", [["workflow:list", "--type", "None"], ["--help"]])
def test_help_and_client_commands_load_neither_the_engine_nor_the_renderers(shop, args):
    probe = (
        "import json, sys; from driftway.cli import dispatch; "
        f"assert dispatch.run({args}) == 0; "
        "print(json.dumps(list(sys.modules)))"
    )
    printed = subprocess.check_output([sys.executable, "-c", probe], env=shop.env())
    loaded = set(json.loads(printed.splitlines()[-1]))
    heavy = {"rich", "structlog", "driftway.worker", "driftway.definition", "driftway.devserver"}
    assert "driftway.client" in loaded and not loaded & heavy


def test_every_command_is_found_by_its_own_name_and_is_in_the_manual():
    manual = (Path(__file__).parents[2] / "docs" / "cli.md").read_text()
    for name, command in typer.main.get_command(dispatch.application()).commands.items():
        assert name in typer.main.get_command(dispatch.application(name)).commands
        assert f"dw {name}" in manual
        for option in (word for param in command.params for word in param.opts):
            assert not option.startswith("--") or option in manual, option


def test_columns_line_up_around_wide_and_escaped_text():
    rows = [("日本", "a"), ("x\n", "b"), ("12345", "")]
    assert output.table(rows) == ["日本   a", "x\\n    b", "12345"]
