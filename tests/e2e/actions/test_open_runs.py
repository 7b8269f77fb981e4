import asyncio

import pytest

from driftway.client import ActionRefusedError, PayloadError, UpdateRefusedError, UsageError
from driftway.release import upgrade
from driftway.workflow import ApplicationError
from tests.e2e.actions.flows import BROKEN, CALLS, HELD, Shares, Steps, Waiting
from tests.e2e.actions.support import assert_replays, blocked, described, retrying
from tests.space import signal_unchecked, until


async def test_a_pause_fences_out_a_worker_that_has_the_run_cached_and_an_attempt_running(
    client, space
):
    HELD.add("a")
    run = await client.start(Steps, ["a", "b"])
    await until(lambda: CALLS)
    await run.pause("Look first")
    with pytest.raises(ActionRefusedError, match="already paused"):
        await run.pause()
    HELD.clear()
    found = await described(run, lambda found: not found.pending_activities)
    assert (found.paused, found.queue, CALLS) == (True, "default", ["a"])
    assert found.waiting_for == ["an operator to resume it"]
    assert [each.id for each in await client.list(paused=True, queue="default")] == [run.id]
    assert {queue.queue for queue in await client.admin.queues()} == {"default"}
    await run.resume()
    assert await run.result(30) == ["a", "b"]
    assert CALLS == ["a", "b"]
    assert [entry.action for entry in (await run.describe()).actions] == ["resume", "pause"]


async def test_a_paused_run_accepts_messages_answers_queries_and_stays_paused_if_reset(client):
    run = await client.start(Shares)
    await run.signal(Shares.divide, 2)
    assert await run.query(Shares.seen) == [50]
    await run.pause()
    await run.acting_as("ada").signal(Shares.divide, 4)
    await run.signal(Shares.finish)
    assert await run.query(Shares.seen) == [50]
    await run.reset(1)
    found = await run.describe()
    assert found.paused
    assert [entry.action for entry in found.actions] == ["reset", "signal", "pause"]
    await run.resume()
    assert await run.result(30) == [50, 25]


async def test_pausing_and_resuming_beside_a_busy_worker_loses_and_repeats_nothing(client):
    run = await client.start(Shares)

    async def toggle():
        for _ in range(8):
            await run.pause()
            await run.resume()

    toggling = asyncio.create_task(toggle())
    for by in range(1, 41):
        await run.signal(Shares.divide, by)
    await toggling
    await run.signal(Shares.finish)
    assert await run.result(30) == [100 // by for by in range(1, 41)]


async def test_a_waiting_step_is_retried_with_other_arguments_and_a_pause_holds_it(client):
    BROKEN.add("x")
    run = await client.start(Waiting, "x")
    await retrying(run)
    await run.retry_step(1)
    await described(run, lambda d: [a.attempt for a in d.pending_activities] == [3])
    with pytest.raises(PayloadError, match="the argument name"):
        await run.retry_step(1, args=[7])
    with pytest.raises(ActionRefusedError, match=r"It has: 1 \(stubborn\)"):
        await run.retry_step("stuborn")
    await run.pause()
    await run.retry_step("stubborn", args=["y"], kwargs={"times": 2})
    found = await run.describe()
    assert found.pending_activities[0].state == "paused"
    assert found.actions[0].given == '["y"] {"times":2}'
    await run.resume()
    assert await run.result(30) == "yy"
    await assert_replays(run, Waiting)


async def test_an_operator_gives_a_waiting_steps_outcome_but_not_a_running_ones(client):
    BROKEN.add("x")
    HELD.add("held")
    one, other = await client.start(Waiting, "x"), await client.start(Waiting, "x")
    busy = await client.start(Steps, ["held"])
    await retrying(one)
    await retrying(other)
    with pytest.raises(PayloadError, match="the result"):
        await one.complete_step(1, 7)
    await one.complete_step(1, "by hand")
    await other.fail_step("stubborn", ApplicationError("No", type="Refused"))
    assert [await one.result(30), await other.result(30)] == ["by hand", "Refused: No"]
    await until(lambda: "held" in CALLS)
    with pytest.raises(ActionRefusedError, match="A worker is running step 1"):
        await busy.complete_step(1, "x")
    await busy.acting_as("ada").terminate("Enough")
    [entry] = (await busy.describe()).actions
    assert (entry.operator, entry.action, entry.reason) == ("ada", "terminate", "Enough")


async def test_the_message_that_blocks_a_run_is_set_aside_and_then_restored_or_discarded(client):
    BROKEN.add("zero")
    run = await client.signal_with_start(Shares, id="s", signal=Shares.divide, signal_args=[0])
    await blocked(run)
    await run.signal(Shares.divide, 2)
    await run.signal(Shares.divide, 0, message_id="second")
    await run.signal(Shares.divide, 4)
    await run.set_aside_message()
    await described(run, lambda found: found.block and found.block.message_id == "second")
    await run.set_aside_message("divide")
    assert await run.query(Shares.seen) == [50, 25]
    assert len((await run.describe()).set_aside_messages) == 2
    with pytest.raises(ActionRefusedError, match="2 messages match"):
        await run.discard_message()
    await run.discard_message("second")

    update = asyncio.create_task(run.update(Shares.split, 0))
    await blocked(run)
    await run.set_aside_message()
    with pytest.raises(UpdateRefusedError, match="An operator set the update aside"):
        await update
    BROKEN.clear()
    await run.restore_message()
    await run.signal(Shares.finish)
    assert await run.result(30) == [50, 25, 100]
    await assert_replays(run, Shares)


async def test_a_signal_that_a_worker_set_aside_is_discarded_for_good(client):
    run = await client.start(Shares)
    await run.query(Shares.seen)
    await signal_unchecked(client, run.id, "unknown")
    await described(run, lambda found: found.rejected_messages)
    await run.discard_message("unknown")
    for limit in (None, 10):
        assert [m.set_aside for m in (await run.describe(limit=limit)).rejected_messages] == [False]
    with pytest.raises(ActionRefusedError, match="no signal or update that is set aside"):
        await run.discard_message()
    await assert_replays(run, Shares)
    await run.reset(1)
    await run.signal(Shares.finish)
    assert await run.result(30) == []
    assert (await run.describe()).rejected_messages == []


@pytest.mark.long
async def test_a_quarantined_step_is_tried_again(client, space):
    BROKEN.add("x")
    run = await client.start(Waiting, "x")
    await retrying(run)
    # What the quarantine leaves behind. tests/store/test_crashes.py covers how it comes about.
    quarantine = """UPDATE driftway.tasks SET crashes = 2, struck = true, due_at = now(),
                    fatal = ARRAY(SELECT code FROM driftway.workers) WHERE run_id = $1"""
    await space.sql(quarantine, (await run.describe()).run_id)
    assert (await run.describe()).pending_activities[0].state == "set aside"
    await run.retry_step(1, args=["y"])
    assert await run.result(30) == "y"


async def test_an_upgrade_of_its_queue_moves_a_paused_run_and_leaves_it_paused(client, space):
    async with space.worker(Shares, queues=["held"], compatibility="blue"):
        run = await client.start(Shares, queue="held", compatibility="blue")
        await run.query(Shares.seen)
        await run.pause()
        async with space.worker(Shares, queues=["held"], compatibility="green"):
            await upgrade(client, Shares, from_marker="blue", to="green", queues=["held"])
            found = await run.describe()
            assert (found.compatibility, found.paused) == ("green", True)
            await run.signal(Shares.finish)
            await run.resume()
            assert await run.result(30) == []


async def test_an_operators_update_is_logged_once(client):
    run = await client.start(Shares)
    assert await run.update(Shares.split, 5) == 20
    for _ in range(2):
        assert await run.acting_as("ada", request_id="once").update(Shares.split, 4) == 25
    [entry] = (await run.describe()).actions
    assert (entry.operator, entry.summary) == ("ada", "Sent the update split.")


async def test_a_paused_run_is_not_repaired_and_so_still_reads_as_blocked(client):
    BROKEN.add("zero")
    run = await client.start(Shares)
    await run.signal(Shares.divide, 0)
    await blocked(run)
    await run.pause()
    with pytest.raises(UsageError, match="Resume it first"):
        await run.repair()
    assert (await run.describe()).status == "blocked"
    BROKEN.clear()
    await run.resume()
    await run.signal(Shares.finish)
    assert await run.result(30) == [100]
