"""The options and variables of `dw worker`, and its errors at start-up."""

import asyncio
import re
import socket

import pytest
import typer

from driftway.cli import dispatch
from tests.cli.support import install_shop
from tests.docs.manual import table
from tests.process.support import launch
from tests.space import DW

pytestmark = pytest.mark.anyio


async def test_variables_stand_for_flags_and_nothing_is_imported_for_http(space, client, dw_in):
    variables = {
        "DW_APP": "app",
        "DW_QUEUES": '"default, more"',
        "DW_QUEUE_SLOTS": "more = 2",
        "DW_CACHE": " '5'\r",
        "DW_LOG_LEVEL": "INFO",
        "DW_HTTP": " ",
        "DW_ONLY": "",
    }
    worker = await launch(space, *DW, "worker", **variables).ready()
    assert await (await client.start("Imports")).result() == []
    [listed] = (await asyncio.to_thread(dw_in, space, "worker:list", "--json")).json
    assert (listed["queues"], listed["state"]) == (["default", "more"], "live")
    assert listed["name"].endswith(f":{worker.process.pid}")
    assert "default,more" in (await asyncio.to_thread(dw_in, space, "worker:list")).out


def test_every_flag_has_a_variable_on_the_reference_page():
    command = typer.main.get_command(dispatch.application("worker")).commands["worker"]
    flags = {p.envvar: p.opts[0] if p.opts[0][0] == "-" else "APP" for p in command.params}
    assert {row[1]: row[0].split()[0] for row in table("docs/reference.md", "Flag")} == flags


@pytest.mark.parametrize(
    ("variables", "cause"),
    [
        ({"DW_HTTP": "9464"}, "Give HOST:PORT"),
        ({"DW_HTTP": "127.0.0.1:{taken}"}, "cannot listen"),
        ({"DW_QUEUE_SLOTS": "images"}, "NAME=NUMBER"),
        ({"DW_PROCESSES": "many"}, "DW_PROCESSES"),
    ],
)
def test_a_bad_variable_is_named(space, dw_in, monkeypatch, variables, cause):
    monkeypatch.setattr("driftway.process.service.exit_on_sigterm", lambda: None)
    monkeypatch.setattr("driftway.process.logs.configure", lambda level: None)
    with socket.create_server(("127.0.0.1", 0)) as taken:
        given = {k: v.format(taken=taken.getsockname()[1]) for k, v in variables.items()}
        assert cause in dw_in(space, "worker", "app", **given).refused(2)


def test_an_app_that_does_not_import_keeps_the_users_traceback(space):
    done = space.dw("worker", space.write("broken", "import json\njson.loads(settings)\n"))
    assert done.returncode == 2
    assert re.findall(r'File ".*/(.*)", line (\d)', done.stderr) == [("broken.py", "2")]
    assert done.stderr.splitlines()[-1].startswith("Error: broken could not be imported: NameError")


def test_no_migrate_creates_nothing(space):
    done = space.dw("worker", install_shop(space.folder), "--no-migrate")
    [line] = done.stderr.splitlines()
    assert done.returncode == 2 and "has no tables yet" in line
