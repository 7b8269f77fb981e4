import asyncio
import json
from collections import Counter
from datetime import timedelta

import pytest

from driftway.client import UsageError
from driftway.testing import WorkflowEnvironment
from driftway.workflow import (
    Workflow,
    activity,
    child,
    continue_as_new,
    signal,
    wait_condition,
)
from tests.space import until

began: list[str] = []
gates: dict[str, asyncio.Event] = {}


@pytest.fixture(autouse=True)
def forget():
    began.clear()
    gates.clear()


@activity
async def note(label: str) -> None:
    began.append(label)
    if label in gates:
        await gates[label].wait()


@activity(queue="nobody", stub=True)
async def never() -> None: ...


class Steps(Workflow):
    async def handle(self, *labels: str) -> None:
        for label in labels:
            await note(label)


class Family(Workflow):
    async def handle(self, role: str) -> None:
        if role == "first":
            continue_as_new("parent")
        steps = [never(), never.options(priority=0)()]
        if role == "parent":
            steps += [
                child(Family, "child", id="heir"),
                child(Family, "child", id="own", priority=-4),
            ]
        await asyncio.gather(*steps)


class Open(Workflow):
    done = False

    @signal
    def finish(self) -> None:
        self.done = True

    async def handle(self, label: str) -> None:
        await child(Steps, label)
        await wait_condition(lambda: self.done)


async def priorities(run, count):
    """Wait until the run has this many pending activities, and return their priorities."""

    async def pending():
        found = [each.priority for each in (await run.describe()).pending_activities]
        return len(found) == count and found

    return await until(pending)


async def test_waiting_work_takes_a_free_slot_by_priority_and_keys_take_turns(space, client):
    gates["first"] = asyncio.Event()
    async with space.worker(Steps, note, queue_slots={"default": 1}):
        runs = [await client.start(Steps, "first")]
        await until(lambda: began)
        runs += [await client.start(Steps, "low", priority=-1)]
        runs += [await client.start(Steps, "big", limit_key="big") for _ in range(6)]
        runs += [await client.start(Steps, "small", limit_key="small")]
        runs += [await client.start(note.options(priority=-9), "task", priority=5)]
        runs += [await client.start(Steps, "urgent", priority=100)]
        for run in runs:
            await priorities(run, 1)
        gates["first"].set()
        await asyncio.gather(*(run.result() for run in runs))
    assert began == ["first", "urgent", "task", "big", "small", *["big"] * 5, "low"]


async def test_a_run_that_keeps_its_activities_on_its_worker_yields_to_urgent_work(space, client):
    gates["first"] = asyncio.Event()
    async with space.worker(Steps, note, queue_slots={"default": 1}):
        chain = await client.start(Steps, "first", "second")
        await until(lambda: began)
        urgent = await client.start(Steps, "urgent", priority=1)
        await priorities(urgent, 1)
        await asyncio.sleep(0.1)  # A full worker looks at the backlog every 50 ms.
        gates["first"].set()
        await asyncio.gather(chain.result(), urgent.result())
    assert began == ["first", "urgent", "second"]


async def test_priority_and_key_are_inherited_and_survive_a_reset(space, client):
    async with space.worker(Family):
        run = await client.start(Family, "first", id="top", priority=7, limit_key="acme")
        assert await priorities(run, 2) == [7, 0]
        for id, priority in ("top", 7), ("heir", 7), ("own", -4):
            assert await priorities(client.run(id), 2) == [priority, 0]
            described = await client.run(id).describe()
            assert (described.priority, described.limit_key) == (priority, "acme")
        await client.run("own").reset(turn=1)
        assert await priorities(client.run("own"), 2) == [-4, 0]


async def test_a_limit_on_open_runs_holds_starts_but_not_children(shared_servers):
    async with WorkflowEnvironment(Open, Steps, note, servers=shared_servers) as env:
        client = env.client
        await client.set_limits("default", open_runs=1)
        first, cancelled, last = [await client.start(Open, id, limit_key="acme") for id in "abc"]
        await last.signal(Open.finish)
        await env.sleep(timedelta(hours=5))
        assert began == ["a"]
        [wait] = (await last.describe()).waiting_for
        assert wait == "another run of the limit key acme to close"
        await cancelled.cancel()
        assert (await cancelled.describe()).status == "cancelled"
        await first.signal(Open.finish)
        await last.result()
    assert began == ["a", "c"]


async def test_every_way_to_start_takes_a_priority_and_a_key(space, client):
    options = {"priority": -5, "limit_key": "acme"}
    await client.signal_with_start(Open, "a", id="signalled", signal=Open.finish, **options)
    schedule = await client.schedules.create("nightly", Steps, every=3600, **options)
    assert (schedule.priority, schedule.limit_key) == (-5, "acme")
    await client.schedules.trigger("nightly")
    space.dw("workflow:start", "Steps", "--priority", "-5", "--limit-key", " acme ")
    assert [(run.priority, run.limit_key) for run in await client.list()] == [(-5, "acme")] * 3

    done = space.dw("queue:limit", "q", "--key", "acme", "--weight", "3", "--json")
    assert [(key["key"], key["weight"]) for key in json.loads(done.stdout)["keys"]] == [("acme", 3)]
    assert (await client.set_limits("q", key="acme", weight=1)).keys == []

    for bad in (101, -101, 1.5, "high", True):
        with pytest.raises(UsageError, match="from -100 to 100"):
            await client.start(Steps, priority=bad)
    for bad in ({"weight": 2}, {"key": "k", "weight": 0}, {"key": "k", "per_key": 2}):
        with pytest.raises(UsageError):
            await client.set_limits("q", **bad)


class Together(Workflow):
    async def handle(self, *labels: str) -> None:
        await asyncio.gather(*map(note, labels))


async def waiting_tasks(space):
    return (await space.sql("SELECT count(*) FROM driftway.tasks WHERE worker IS NULL"))[0][0]


async def test_a_keys_own_limits_hold_for_the_activities_of_its_runs(space, client):
    gate = asyncio.Event()
    gates.update(dict.fromkeys(("acme", "rated", "other"), gate))
    await client.set_limits("default", key="acme", concurrency=2)
    await client.set_limits("default", key="rated", rate=3, period=3600)
    async with space.worker(Together, note):
        runs = [await client.start(Together, *[key] * 5, limit_key=key) for key in gates]
        await until(lambda: len(began) >= 10)
        assert Counter(began) == {"acme": 2, "rated": 3, "other": 5}
        assert await waiting_tasks(space) == 5
        assert {each.limit_key for each in (await runs[1].describe()).pending_activities} == {
            "rated"
        }

        await client.set_limits("default", key="acme", concurrency=None)
        await client.set_limits("default", key="rated", rate=4, period=3600)
        await until(lambda: len(began) >= 14)
        assert Counter(began) == {"acme": 5, "rated": 4, "other": 5}

        # The five that are running count against a new limit.
        await client.set_limits("default", key="other", concurrency=6)
        runs.append(await client.start(Together, *["other"] * 3, limit_key="other"))
        await until(lambda: len(began) >= 15)
        assert await waiting_tasks(space) == 3

        await client.set_limits("default", key="rated", rate=None)
        gate.set()
        for run in runs:
            await run.result()


async def test_the_test_kit_skips_the_wait_for_an_inherited_rate():
    async with WorkflowEnvironment(Together) as env:
        await env.client.set_limits("default", key="acme", rate=1, period=3600)
        run = await env.client.start(Together, "a", "b", "c", limit_key="acme")
        await run.result()
        described = await run.describe()
    assert described.closed_at - described.started_at >= timedelta(hours=2)
