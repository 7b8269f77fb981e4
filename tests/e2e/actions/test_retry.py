import pytest

from driftway.client import ActionRefusedError, RunFailedError, Tally
from tests.e2e.actions.flows import (
    BROKEN,
    CALLS,
    HELD,
    Booking,
    Branches,
    Family,
    Grandparent,
    Impatient,
    Lenient,
    Sequel,
    Stamped,
    Steps,
    work,
)
from tests.e2e.actions.support import assert_replays, described, failed, skip
from tests.space import until


async def test_a_retry_goes_on_from_the_failed_step_as_often_as_it_fails(client):
    BROKEN.update("bc")
    run = await failed(client, Steps, ["a", "b", "c"])
    assert (await run.preview_retry()).summary == "The run goes on from step 2 (work)."
    assert (await run.describe()).status == "failed"
    BROKEN.remove("b")
    await run.acting_as("ada").retry("b is back")
    with pytest.raises(RunFailedError, match="c is broken"):
        await run.result(30)
    BROKEN.clear()
    assert (await run.retry()).undone == []
    assert await run.result(30) == ["a", "b", "c"]
    assert CALLS == ["a", "b", "b", "c", "c"]
    first = (await run.describe()).actions[-1]
    assert (first.operator, first.action, first.reason) == ("ada", "retry", "b is back")
    await assert_replays(run, Steps)
    with pytest.raises(ActionRefusedError, match="Its status is completed"):
        await run.retry()


async def test_steps_that_other_branches_began_after_the_failure_are_not_repeated(client):
    BROKEN.update({"a1", "c1"})
    HELD.update({"b1", "c1"})
    branches = [["a1", "a2"], ["b1", "b2", "b2", "b3"], ["c1", "c2"]]
    run = await client.start(Branches, branches)
    await described(run, lambda found: "ActivityFailed" in [x.type for x in found.timeline])
    HELD.clear()
    await described(run, lambda found: found.status == "failed")
    BROKEN.remove("a1")
    await run.retry()
    with pytest.raises(RunFailedError, match="c1 is broken"):
        await run.result(30)
    BROKEN.clear()
    await run.retry()
    assert await run.result(30) == branches
    assert sorted(CALLS) == ["a1", "a1", "a2", "b1", "b2", "b2", "b3", "c1", "c1", "c1", "c2"]
    await assert_replays(run, Branches)


async def test_failed_children_and_those_that_the_failure_stopped_go_on_too(client):
    BROKEN.add("a2")
    HELD.update({"a2", "b2"})
    branches = [["a1", "a2"], ["b1", "b2"], ["c1"]]
    run = await client.start(Grandparent, branches)
    await until(lambda: {"a2", "b2", "c1"} <= set(CALLS))
    HELD.remove("a2")
    await described(run, lambda found: found.status == "failed")
    BROKEN.clear()
    assert "child runs" in (await run.retry()).summary
    HELD.clear()
    assert await run.result(30) == branches
    assert [CALLS.count(name) for name in ("a1", "a2", "b1", "c1")] == [1, 2, 1, 1]
    await assert_replays(run, Grandparent)
    [family] = await client.list(type="Family", status="completed")
    assert (await client.run(family.id).describe()).actions[0].action == "retry_with_parent"


async def test_a_retry_names_the_undo_steps_that_ran_and_passes_over_a_handled_failure(client):
    BROKEN.update({"optional", "charge"})
    run = await failed(client, Booking)
    BROKEN.clear()
    CALLS.clear()
    result = await run.retry()
    assert result.undone == ["step 5 (work)", "step 6 (work)"]
    assert "from step 4 (work). Undo or clean-up steps had already run" in result.summary
    assert await run.result(30) == "charge"
    assert CALLS == ["charge"]


async def test_plain_tasks_are_retried_by_filter_and_a_repeated_request_does_nothing(client):
    BROKEN.add("x")
    runs = [await failed(client, work, "x", id=f"task-{n}") for n in range(2)]
    for _ in range(2):
        chosen = await client.select(status="failed", id_prefix="task-")
        assert await chosen.acting_as("ada", request_id="once").retry() == Tally(done=2, skipped=0)
        for run in runs:
            await described(run, lambda found: found.status == "failed")
    assert (await runs[0].acting_as("ada", request_id="once").retry()).repeated
    assert CALLS == ["x"] * 4


async def test_a_loop_that_raises_its_first_error_at_the_end_repeats_only_what_failed(client):
    BROKEN.update("bd")
    run = await client.start(Lenient, list("abcde"))
    await described(run, lambda found: found.status == "failed")
    BROKEN.clear()
    assert (await run.acting_as("ada").retry()).undone == []
    await run.result(30)
    assert "".join(CALLS) == "abcdebd"


@pytest.mark.parametrize(("timeout", "status"), [(None, "failed"), (600, "timed_out")])
async def test_a_run_that_ran_out_of_time_gets_that_time_again(client, space, timeout, status):
    HELD.add("slow")
    run = await client.start(Impatient, timeout=timeout)
    await until(lambda: "slow" in CALLS)
    await skip(space, timeout or 3600)
    await described(run, lambda found: found.status == status)
    await run.retry()
    HELD.clear()
    assert await run.result(30) == "slow"
    assert CALLS == ["first", "slow", "slow"]


async def test_a_child_that_has_not_yet_read_its_parents_cancel_never_gets_it(client):
    BROKEN.add("a")
    HELD.update("ab")
    run = await client.start(Family, [["a"], ["b", "c"]])
    await until(lambda: len(CALLS) == 2)
    sibling = client.run((await run.describe()).pending_children[1].id)
    await sibling.pause()
    HELD.clear()
    await described(run, lambda found: found.status == "failed")
    assert [message.kind for message in (await sibling.describe()).unread_messages] == ["cancel"]
    BROKEN.clear()
    await run.retry()
    await sibling.resume()
    assert await run.result(30) == [["a"], ["b", "c"]]
    assert sorted(CALLS) == ["a", "a", "b", "c"]


@pytest.mark.parametrize(
    ("stamp", "named"),
    [("uuid", "a random value"), ("datetime", "the time"), ("seconds", "the time")],
)
async def test_a_retry_that_would_not_recognize_a_finished_step_is_refused(client, stamp, named):
    BROKEN.add("charge")
    run = await failed(client, Stamped, stamp)
    with pytest.raises(ActionRefusedError, match=f"step 2 .* may include {named}.* to turn 1"):
        await run.retry()
    assert (await run.describe()).status == "failed"


async def test_a_later_child_starts_again_only_if_it_had_finished_no_step(client):
    BROKEN.update({"charge", "b"})
    partly = await failed(client, Sequel, ["a", "b"], False)
    with pytest.raises(ActionRefusedError, match="finished some steps"):
        await partly.retry(step=1)
    untouched = await failed(client, Sequel, ["b"], False)
    BROKEN.clear()
    await untouched.retry(step=1)
    await untouched.result(30)
    assert CALLS.count("a") == 1


async def test_a_child_that_outlived_the_failure_is_not_started_again(client):
    BROKEN.add("charge")
    HELD.add("late")
    run = await failed(client, Sequel, ["late"], True)
    with pytest.raises(ActionRefusedError, match="is still open"):
        await run.retry()
    [late] = await client.list(type="Steps", status="running")
    BROKEN.clear()
    HELD.clear()
    await client.run(late.id).result(30)
    await run.retry()
    await run.result(30)
    assert await client.list(type="Steps", status="running") == []
    assert CALLS == ["charge", "late", "charge"]


async def test_a_retry_waits_for_workers_that_would_repeat_later_steps_to_be_upgraded(
    client, space
):
    BROKEN.add("a")
    run = await failed(client, Lenient, ["a", "b"])
    await space.sql("UPDATE driftway.workers SET plain_keys = DEFAULT")
    with pytest.raises(ActionRefusedError, match="has an earlier Driftway"):
        await run.retry()
    await space.sql("UPDATE driftway.workers SET plain_keys = false")
    BROKEN.clear()
    await run.retry()
    await run.result(30)
    assert CALLS == ["a", "b", "a"]


async def test_retrying_a_child_and_then_its_parent_repeats_nothing(client):
    BROKEN.add("b")
    run = await client.start(Family, [["a", "b"]])
    await described(run, lambda found: found.status == "failed")
    BROKEN.clear()
    child = client.run((await client.list(type="Steps", status="failed", limit=1))[0].id)
    await child.retry()
    await child.result(30)
    await run.retry()
    assert await run.result(30) == [["a", "b"]]
    assert CALLS == ["a", "b", "b"]
