"""The health probes and metrics of `dw worker --http`."""

import asyncio
import json
import re
import signal

import httpx
import pytest

from driftway.model.config.settings import load_settings
from driftway.monitoring.probes import Probes
from driftway.worker.metrics import MetricsSnapshot, Slots
from tests.deploy.files import alert_rules, dashboard
from tests.docs.manual import table
from tests.monitoring.support import get, scrape, wait_for_status
from tests.process.support import APP, HTTP

pytestmark = pytest.mark.anyio


async def test_a_scrape_has_every_metric_that_the_alerts_and_the_dashboard_name(space, client):
    worker = await space.spawn(space.write("app", APP), *HTTP, marker="blue")
    for workflow in ("Fails", "Buggy", "Holds", "Unknown"):
        await client.start(workflow, compatibility="blue")
    labels = {"dw_namespace": space.namespace, "queue": "default", "marker": "blue"}

    scraped = await scrape(
        worker,
        lambda found: (
            found("runs_closed_total", status="failed") == found("slots_used", pool="threads") == 1
            and found("blocked_runs", **labels) == found("running_activities", **labels) == 1
            and (found("backlog", **labels), found("demand", **labels)) == (1, 2)
        ),
    )
    assert {sample.labels["dw_namespace"] for sample in scraped.samples} == {space.namespace}
    named = set(re.findall(r"driftway_\w+", json.dumps([alert_rules(), dashboard()])))
    assert len(named) > 15 and named - scraped.names == set()
    listed = {row[0] for row in table("docs/operations.md", "Metric")}
    assert listed == {re.sub("_(bucket|count|sum)$", "", name) for name in scraped.names}
    assert scraped("unserved", **labels) == 1
    assert scraped("activity_retries_total") == scraped("activity_failures_total") == 1
    assert scraped("activity_seconds_bucket", activity="fail", le="+Inf") == 2
    assert scraped("turn_seconds_count", workflow="Fails", marker="blue") >= 2
    assert scraped("version_decisions_total", change_id="fail-v1", version="1") == 1
    assert scraped("slots", pool="threads") == 64
    assert scraped("postgres_up") == scraped("redis_up") == 1

    await wait_for_status(worker, "/readyz", 200)
    worker.send(signal.SIGTERM)
    await wait_for_status(worker, "/readyz", 503)
    assert (await get(worker, "/healthz")).status_code == 200
    (space.folder / "go").touch()
    assert await worker.exited() == 0


@pytest.mark.long
async def test_an_outage_makes_a_worker_unready_but_not_unhealthy(own_space):
    worker = await own_space.spawn(own_space.write("app", APP), *HTTP)
    await wait_for_status(worker, "/readyz", 200)
    await asyncio.to_thread(own_space.servers.redis.stop)
    await asyncio.to_thread(own_space.servers.postgres.stop)
    await wait_for_status(worker, "/readyz", 503)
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
            for hung, health in ((3, 200), (4, 503), (0, 200)):
                probes.record(1, MetricsSnapshot(True, [Slots("threads", 4, 4, hung)]))
                assert await statuses() == [health, 200]
            now = 11
            probes.record(0, MetricsSnapshot(ready=True))
            assert await statuses() == [503, 503]
