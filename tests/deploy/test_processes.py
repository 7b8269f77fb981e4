"""`dw worker` with --http and --processes, as real processes."""

import asyncio
import json
import os
import re
import signal
import socket
import subprocess
import sys

import httpx
import psutil
import pytest
import typer

from driftway.cli import dispatch
from driftway.model.config.settings import load_settings
from driftway.monitoring.probes import Probes
from driftway.worker.metrics import MetricsSnapshot
from tests.deploy.files import alert_rules, dashboard
from tests.deploy.support import answers, entries, get, ready_times, scrape
from tests.docs.manual import table
from tests.space import DW, WorkerProcess, until

pytestmark = pytest.mark.anyio

HTTP = ("--http", "127.0.0.1:0")
APP = """
    import asyncio, pathlib, subprocess, sys, time
    from driftway.workflow import *

    @activity(retry=Retry(max_attempts=2, initial_delay=0.01))
    async def fail() -> None:
        raise ValueError("no")

    @activity
    def hold() -> None:
        subprocess.run("sleep 0.1 &", shell=True)
        pathlib.Path("holding").touch()
        while not pathlib.Path("go").exists():
            time.sleep(0.01)

    @activity
    async def imported() -> list[str]:
        return list({"prometheus_client", "uvicorn", "starlette"} & set(sys.modules))

    class Fails(Workflow):
        async def handle(self) -> None:
            if patched("fail-v1"):
                await fail()

    class Holds(Workflow):
        async def handle(self) -> None:
            await hold()

    class Imports(Workflow):
        async def handle(self) -> list[str]:
            return await imported()

    class Buggy(Workflow):
        async def handle(self) -> None:
            raise KeyError("bug")
"""
AS_FIRST_PROCESS = ["unshare", "--pid", "--kill-child"]


def launch(space, *command, **variables):
    space.write("app", APP)
    worker = WorkerProcess(command, space.folder, space.env() | variables)
    space._processes.append(worker)
    return worker


def gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


async def completed(run):
    return "ActivityCompleted" in [event.type for event in await run.history()]


async def test_a_scrape_has_every_metric_that_the_alerts_and_the_dashboard_name(space, client):
    worker = await space.spawn(space.write("app", APP), *HTTP, marker="blue")
    for workflow in ("Fails", "Buggy", "Holds", "Unknown"):
        await client.start(workflow, compatibility="blue")
    lane = {"dw_namespace": space.namespace, "queue": "default", "marker": "blue"}

    scraped = await scrape(
        worker,
        lambda found: (
            found("runs_closed_total", status="failed") == found("slots_used", pool="threads") == 1
            and found("blocked_runs", **lane) == found("running_activities", **lane) == 1
            and (found("backlog", **lane), found("demand", **lane)) == (1, 2)
        ),
    )
    named = set(re.findall(r"driftway_\w+", json.dumps([alert_rules(), dashboard()])))
    assert len(named) > 15 and named - scraped.names == set()
    listed = {row[0] for row in table("docs/operations.md", "Metric")}
    assert listed == {re.sub("_(bucket|count|sum)$", "", name) for name in scraped.names}
    assert scraped("unserved", **lane) == 1
    assert scraped("activity_retries_total") == scraped("activity_failures_total") == 1
    assert scraped("activity_seconds_bucket", activity="fail", le="+Inf") == 2
    assert scraped("turn_seconds_count", workflow="Fails", marker="blue") >= 2
    assert scraped("version_decisions_total", change_id="fail-v1", version="1") == 1
    assert scraped("slots", pool="threads") == 64
    assert scraped("postgres_up") == scraped("redis_up") == 1

    await answers(worker, "/readyz", 200)
    worker.send(signal.SIGTERM)
    await answers(worker, "/readyz", 503)
    assert (await get(worker, "/healthz")).status_code == 200
    (space.folder / "go").touch()
    assert await worker.exited() == 0


async def test_an_outage_makes_a_worker_unready_but_not_unhealthy(own_space):
    worker = await own_space.spawn(own_space.write("app", APP), *HTTP)
    await answers(worker, "/readyz", 200)
    await asyncio.to_thread(own_space.servers.redis.stop)
    await asyncio.to_thread(own_space.servers.postgres.stop)
    await answers(worker, "/readyz", 503)
    assert (await get(worker, "/healthz")).status_code == 200
    scraped = await scrape(worker)
    assert (scraped("postgres_up"), scraped("redis_up"), scraped("backlog")) == (0, 0, None)


async def test_a_process_that_stops_reporting_is_unhealthy(space):
    now = 0
    settings = load_settings(**space.options, heartbeat_ttl=1)
    probes = Probes(settings, "127.0.0.1:0", 2, clock=lambda: now)
    url = f"http://127.0.0.1:{probes.port}"

    async def statuses():
        return [(await http.get(f"{url}/{path}")).status_code for path in ("healthz", "readyz")]

    async with httpx.AsyncClient(trust_env=False, timeout=30) as http:
        with probes.in_background():
            probes.record(0, MetricsSnapshot(ready=True))
            assert await statuses() == [200, 503]
            probes.record(1, MetricsSnapshot(ready=True))
            assert await statuses() == [200, 200]
            now = 11
            probes.record(0, MetricsSnapshot(ready=True))
            assert await statuses() == [503, 503]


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


async def test_processes_share_one_port_are_replaced_and_drain_together(space, client):
    worker = launch(space, *DW, "worker", "app", "--processes", "2", *HTTP)
    await ready_times(worker, 2)
    parent = psutil.Process(worker.process.pid)
    parent.children()[0].kill()
    await ready_times(worker, 3)
    assert [entry["exit"] for entry in entries(worker, "starting another")] == [137]

    run = await client.start("Holds")
    await scrape(worker, lambda found: (found("process_ready"), found("slots_used")) == (2, 1))
    children = parent.children()
    for process in (*children, parent):  # As a terminal does.
        process.send_signal(signal.SIGINT)
    await answers(worker, "/readyz", 503)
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
