import pytest

from driftway.client import AlreadyStartedError, RunBlockedError, RunFailedError, UsageError
from driftway.workflow import Workflow, uuid4
from tests.release.support import PATCH, UNGUARDED, finish, reaches, waiting
from tests.space import until
from tests.worker import flows
from tests.worker.flows import WORLDS


async def test_a_blocked_run_begins_again_under_the_new_code_with_its_signals(
    space, client, build, cache
):
    async with space.worker(build()):
        [run] = await waiting(client, "1")
        for n in range(3):
            await run.signal("note", n)
        await run.query("seen")
    old = await run.history()
    async with space.worker(build(first=UNGUARDED), cache=cache):
        await run.signal("note", 3)
        with pytest.raises(RunBlockedError):
            await run.result()
        assert space.dw("workflow:reset", "1", "--turn", "0", "--reason", "fixed").returncode == 0
        assert await finish(run) == [0, 1, 2, 3]
    *kept, ending = await run.history(generation=0)
    assert [item.to_json() for item in kept] == [item.to_json() for item in old]
    assert ending.event.reason == "Reset to turn 0: fixed"
    before, after = await run.describe(generation=0), await run.describe()
    assert (before.status, after.status) == ("terminated", "completed")
    assert before.workflow_definition_fingerprint == after.workflow_definition_fingerprint


@pytest.mark.parametrize("turn", [1, 2, 3])
async def test_a_closed_run_is_reset_to_any_earlier_turn(space, client, build, cache, turn):
    async with space.worker(build(first=PATCH), cache=cache):
        [run] = await waiting(client, "1")
        await run.signal("note", 7)
        await finish(run)
        await run.reset(turn)
        assert await run.result(timeout=30) == [7]
    history = await run.history()
    assert [item.turn for item in history if item.type == "WorkflowReset"] == [turn + 1]
    assert [item.type for item in history].count("ActivityCompleted") == 2
    assert [(r.status, r.versions) for r in await client.list()] == [("completed", {"v": 1})] * 2


async def test_an_activity_that_was_open_runs_again_under_a_new_key(space, client):
    async with space.worker(flows):
        run = await client.start(flows.Flaky, 1, "final")
        for _ in range(2):
            with pytest.raises(RunFailedError):
                await run.result()
            keys = list(WORLDS[run.id].done)
            await run.reset(1)
    assert len(set(keys)) == 2


@pytest.mark.parametrize("closed", [False, True])
async def test_a_child_that_was_open_at_that_turn_belongs_to_the_new_run(space, client, closed):
    async with space.worker(flows):
        run, child = await client.start(flows.Guardian, "Inbox", [], "kid"), client.run("kid")
        await until(lambda: client.list(id="kid"))
        await child.signal("put", 1)
        if closed:
            await child.signal("close")
            await run.result()
        await run.reset(1)
        if not closed:
            await child.signal("close")
        assert await run.result(timeout=30) == [[1]]
    assert len(await client.list(id="kid")) == 1


class Draw(Workflow):
    async def handle(self) -> list[str]:
        first = uuid4().hex
        await flows.add_one(1)
        return [first, uuid4().hex]


async def test_random_values_before_the_turn_stay_and_later_ones_are_new(space, client):
    async with space.worker(Draw):
        run = await client.start(Draw)
        old = await run.result()
        await run.reset(1)
        new = await run.result()
    assert new[0] == old[0] and new[1] != old[1]


async def test_a_reset_that_cannot_work_is_refused_and_changes_nothing(space, client, rollouts):
    run = await client.start(flows.Chain, 1, id="a", compatibility="old")
    with pytest.raises(UsageError, match="no turn"):
        await run.reset(0)
    async with space.worker(flows, compatibility="old"):
        await reaches(run, "WorkflowCompleted")
    with pytest.raises(UsageError, match="from 0 to 1, not to 2"):
        await run.reset(2)
    await rollouts.retire("old")
    with pytest.raises(UsageError, match="retired"):
        await run.reset(1)
    await client.start(flows.Chain, 1, id="a", reuse="always")
    with pytest.raises(AlreadyStartedError):
        await run.reset(1)
    assert [found.generation for found in await client.list()] == [0, 0]


async def test_it_is_refused_while_a_later_child_holds_an_id_that_it_needs(space, client):
    async with space.worker(flows):
        named = await client.start(flows.Guardian, "Inbox", [], "kid")
        unnamed = await client.start(flows.Guardian, "Inbox", [])
        for run in (named, unnamed):
            await reaches(run, "ChildStarted")
        await unnamed.reset(0)
        with pytest.raises(UsageError, match="child kid began after turn 0 and is still open"):
            await named.reset(0)
        await client.run("kid").cancel()
        await named.result()
        await named.reset(0)
        await reaches(named, "ChildStarted")
        await client.run("kid").signal("close")
        assert await named.result(timeout=30) == [[]]
