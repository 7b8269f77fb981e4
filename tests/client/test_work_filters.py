"""The filters on what runs wait for agree with `describe` and with the counts of a rollout."""

import asyncio
import json
from datetime import datetime

import httpx
import pytest

from driftway.api import Api
from driftway.client import UsageError
from driftway.client.filters import ACTIVITY_STATES
from driftway.release import Rollouts
from driftway.store.reads import lists
from driftway.workflow import Retry, Workflow, activity
from tests.console.support import TOKEN
from tests.space import until


@activity(retry=Retry(initial_delay=3600))
async def work(how: str) -> None:
    if how == "retrying":
        raise OSError("down")
    if how == "running":
        await asyncio.Event().wait()


class Job(Workflow):
    async def handle(self, how: str, queue: str) -> None:
        await work.options(queue=queue)(how)


QUEUES = {
    "done": "default",
    "running": "default",
    "retrying": "default",
    "held by a limit": "paused",
    "waiting for a compatible worker": "nobody",
}


async def test_each_filter_finds_exactly_its_runs(space, monkeypatch):
    await space.migrate()
    worker = space.worker(Job, work, queues=["default", "paused"], drain=0)
    async with space.client() as client, worker:
        await client.set_limits("paused", concurrency=0)
        runs = {how: await client.start(Job, how, queue, id=how) for how, queue in QUEUES.items()}
        await runs.pop("done").result(30)
        unknown = await client.start("Unknown", id="unknown", compatibility="other")

        async def settled():
            found = [(await run.describe()).pending_activities for run in runs.values()]
            return [each.state for pending in found for each in pending] == list(runs)

        async def ids(**filters):
            return {run.id for run in await client.list(**filters)}

        await until(settled)
        nobody, fresh = "waiting for a compatible worker", await unknown.describe()
        fingerprint = (await runs["running"].describe()).workflow_definition_fingerprint
        for most in (lists.MAX_CANDIDATES, 0):  # By index, then by scanning.
            monkeypatch.setattr(lists, "MAX_CANDIDATES", most)
            monkeypatch.setattr(lists, "SCAN_BATCH", 8)
            for state in ACTIVITY_STATES:
                assert await ids(activity_state=state) == {state} & set(runs)
            assert await ids(activity_state=" Held_by-a limit") == {"held by a limit"}
            assert await ids(open=True) == {*runs, "unknown"}
            assert await ids(open=True, fingerprint=fingerprint) == set(runs)
            assert await ids(fingerprint="-") == {"unknown"}
            assert await ids(compatibility="-") == set(QUEUES)
            assert await ids(started_after=fresh.started_at) == {"unknown"}
            assert await ids(activity="work", activity_queue="default") == {"running", "retrying"}
            assert await ids(activity="work", compatibility="other") == set()
            assert await ids(activity="work", id="retrying") == {"retrying"}
            assert await ids(unserved=True) == await ids(backlog=True) == {nobody, "unknown"}
            for wave in await Rollouts(client).status():
                place = {"queue": wave.queue, "compatibility": wave.marker or "-"}
                assert len(await ids(unserved=True, **place)) == wave.unserved
                assert len(await ids(backlog=True, **place)) == wave.backlog
                assert len(await ids(open=True, **place)) == wave.open
        assert (await client.select(activity_state="retrying")).count == 1
        words = ["--open", "--activity-state", "retrying", "--started-after", "2020-01-01T00:00Z"]
        listed = await asyncio.to_thread(space.dw, "workflow:list", "--json", *words)
        assert [run["id"] for run in json.loads(listed.stdout)] == ["retrying"]
        transport = httpx.ASGITransport(Api(client, token=TOKEN))
        async with httpx.AsyncClient(transport=transport, base_url="http://test") as http:
            query = {"unserved": "true", "queue": "nobody", "started_after": "2020-01-01T00:00:00Z"}
            headers = {"authorization": f"Bearer {TOKEN}"}
            answer = await http.get("/api/v1/runs", params=query, headers=headers)
        assert [run["id"] for run in answer.json()["runs"]] == [nobody]
        await unknown.pause()
        assert await ids(backlog=True, queue="default") == set()
        waves = await Rollouts(client).status()
        assert len(await ids(unserved=True)) == sum(wave.unserved for wave in waves)
        [limits] = await client.limits()
        assert (limits.held, limits.running) == (1, 0)


@pytest.mark.parametrize(
    ("filters", "advice"),
    [
        ({"activity_state": "stuck"}, "Use one of: running"),
        ({"fingerprint": "sha256:12ab"}, "not a whole fingerprint"),
        ({"started_after": datetime(2031, 5, 1)}, "with a time zone"),  # noqa: DTZ001
        ({"open": "no"}, "Give True"),
    ],
)
async def test_a_filter_that_could_match_nothing_is_refused(space, filters, advice):
    await space.migrate()
    async with space.client() as client:
        with pytest.raises(UsageError, match=advice):
            await client.list(**filters)
