"""Cancel, terminate, run timeouts, and what they mean for children."""

import pytest

from driftway.client import RunClosedError, RunFailedError
from tests.space import until
from tests.worker import flows
from tests.worker.flows import WORLDS, Booking, Gated, Guardian, Inbox, Leaver, Parent


async def closed_as(run):
    with pytest.raises(RunFailedError) as raised:
        await run.result()
    return raised.value.status


async def test_undo_waits_until_the_cancelled_activity_has_stopped(client, worker):
    run = await client.start(Booking)
    done = WORLDS[run.id].done
    await until(lambda: "began charge" in done)
    await run.cancel("plans changed")
    await run.cancel("asked twice")
    assert await closed_as(run) == "cancelled"
    assert done == ["reserve room", "began charge", "stopped charge", "refund", "release room"]
    assert [e.type for e in await run.history()].count("ActivityCancelRequested") == 1


async def test_a_cancel_reaches_an_activity_on_another_worker(space, client, cache):
    async with space.worker(flows, queues=["far"], cache=cache), space.worker(flows, cache=cache):
        run = await client.start(flows.Calls, "stuck", [], {"queue": "far"})
        await until(lambda: WORLDS[run.id].done)
        await run.cancel()
        assert await closed_as(run) == "cancelled"
    assert WORLDS[run.id].done == ["began", "told"]


async def test_a_cancel_ends_an_activity_that_nobody_has_taken(space, client, worker):
    run = await client.start(flows.Calls, "stuck", [], {"queue": "nobody"})
    await until(run.history)
    await run.cancel()
    assert await closed_as(run) == "cancelled"
    assert await space.sql("SELECT key FROM driftway.tasks") == []


async def test_terminate_stops_the_activity_and_undoes_nothing(client, worker):
    run = await client.start(Booking)
    done = WORLDS[run.id].done
    await until(lambda: "began charge" in done)
    await run.terminate("by hand")
    assert await closed_as(run) == "terminated"
    await until(lambda: "stopped charge" in done)
    assert "refund" not in done
    with pytest.raises(RunClosedError):
        await run.cancel()


async def test_terminate_leaves_unread_messages_visible(client):
    run = await client.start(Inbox)
    await run.signal(Inbox.put, 7)
    await run.terminate()
    assert [(m.name, m.args) for m in (await run.describe()).unread_messages] == [("put", [7])]


async def test_a_run_times_out_even_if_no_worker_knows_its_type(client, worker):
    runs = [await client.start(kind, timeout=0.1) for kind in (Gated, "Unknown")]
    assert [await closed_as(run) for run in runs] == ["timed_out"] * 2


async def test_a_parent_gets_the_results_of_many_children(space, client, worker, cache):
    async with space.worker(flows, cache=cache):
        assert await (await client.start(Parent, 100)).result() == 150


async def test_a_childs_failure_reaches_its_parent_with_its_detail(client, worker):
    run = await client.start(Guardian, "Flaky", [1, "final"])
    assert await run.result() == ["failed", "ApplicationError", {"code": 51}]


async def test_a_child_whose_id_is_taken_fails_and_the_other_run_goes_on(client, worker):
    other = await client.start(Inbox, id="taken")
    run = await client.start(Guardian, "Inbox", [], "taken")
    assert await run.result() == ["failed", "AlreadyStartedError", None]
    assert await other.query("contents") == []


async def test_a_parent_follows_its_child_across_continue_as_new(client, worker):
    run, relay = await client.start(Guardian, "Relay", [[]], "relay"), client.run("relay")
    await until(lambda: client.list(id="relay"))
    for n in range(25):
        await relay.signal("put", n)
    await relay.signal("close")
    assert await run.result() == [list(range(25))]


async def test_a_terminated_child_tells_its_parent(client, worker):
    run = await client.start(Guardian, "Inbox", [], "kid")
    await until(lambda: client.list(id="kid"))
    await client.run("kid").terminate()
    assert await run.result() == ["terminated", "WorkflowTerminated", None]


async def test_cancelling_a_parent_lets_its_child_clean_up_first(client, worker):
    run = await client.start(Guardian, "Booking", [], "kid")
    await until(lambda: "began charge" in WORLDS["kid"].done)
    await run.cancel()
    assert await closed_as(run) == "cancelled"
    assert WORLDS["kid"].done[-2:] == ["refund", "release room"]


@pytest.mark.parametrize("terminated", [False, True])
async def test_open_children_follow_their_policy_when_the_parent_closes(client, worker, terminated):
    for policy in ("abandon", "cancel", "terminate"):
        run = await client.start(Leaver, policy, id=policy)
        await run.query("contents")
        if terminated:
            await run.terminate()
        else:
            await run.signal("close")
            await run.result()
    assert await closed_as(client.run("cancel-child")) == "cancelled"
    assert await closed_as(client.run("terminate-child")) == "terminated"
    assert await client.run("abandon-child").query("contents") == []
