import asyncio

import pytest

from driftway.client import RunFailedError
from tests.space import until
from tests.worker import flows
from tests.worker.flows import WORLDS, Calls, Chain, Fan, Flaky, Gated, Order, Price


async def test_many_runs_each_get_their_own_results_and_leave_nothing_behind(space, client, worker):
    runs = await asyncio.gather(*(client.start(Chain, n % 7) for n in range(300)))
    assert await asyncio.gather(*(run.result() for run in runs)) == [n % 7 for n in range(300)]
    assert await space.sql("SELECT key FROM driftway.tasks") == []
    assert await space.sql("SELECT n FROM driftway.inbox") == []


async def test_a_local_activity_costs_one_commit(client, worker):
    run = await client.start(Chain, 3)
    await run.result()
    assert [(event.turn, event.type) for event in await run.history()] == [
        (1, "WorkflowStarted"),
        (1, "ActivityScheduled"),
        (2, "ActivityCompleted"),
        (2, "ActivityScheduled"),
        (3, "ActivityCompleted"),
        (3, "ActivityScheduled"),
        (4, "ActivityCompleted"),
        (4, "WorkflowCompleted"),
    ]


async def test_a_plain_activity_gets_and_gives_typed_values(client, worker):
    run = await client.start(Price, Order("a", 21))
    assert await run.result() == Order("a", 42)


async def test_an_activity_waits_for_a_worker_on_its_queue(space, client, worker):
    run = await client.start(Price, Order("a", 2), "prices")
    [pending] = await until(lambda: _pending(run))
    assert (pending.state, pending.attempt) == ("waiting for a compatible worker", 1)
    async with space.worker(flows.double_price, queues=["prices"]):
        assert await run.result() == Order("a", 4)


async def _pending(run):
    return (await run.describe()).pending_activities


async def test_workers_that_share_a_queue_need_not_share_their_code(space, client):
    async with space.worker(flows.Nap), space.worker(flows.note), space.worker(Chain):
        runs = [await client.start(Chain, 2) for _ in range(20)]
        assert [await run.result() for run in runs] == [2] * 20


async def test_a_fan_out_wider_than_the_slots_is_shared_between_workers(space, client, cache):
    options = {"cache": cache, "activity_slots": 7}
    async with space.worker(flows, **options), space.worker(flows, **options):
        run = await client.start(Fan, 200)
        assert await run.result() == sum(range(1, 201))
    assert [e.type for e in await run.history()].count("ActivityCompleted") == 200


async def test_no_more_activities_run_at_once_than_there_are_slots(space, client):
    async with space.worker(flows, activity_slots=2):
        runs = [await client.start(Gated, id=f"g{n}") for n in range(5)]
        for run in runs:
            await until(lambda run=run: _pending(run))
        await until(lambda: sum(len(world.done) for world in WORLDS.values()) >= 2)
        await asyncio.sleep(0.6)  # Long enough for a sweep.
        assert sum(len(world.done) for world in WORLDS.values()) == 2
        for run in runs:
            WORLDS[run.id].gate.set()
        assert [await run.result() for run in runs] == ["work"] * 5


@pytest.mark.parametrize("kind", ["passing", "exit"])
async def test_retries_keep_one_idempotency_key(client, worker, kind):
    keys = await (await client.start(Flaky, 2, kind)).result()
    assert len(keys) == 3 and len(set(keys)) == 1


@pytest.mark.parametrize(
    ("kind", "attempts", "cause"),
    [("passing", 3, "OSError"), ("listed", 1, "KeyError"), ("final", 1, "ApplicationError")],
)
async def test_a_failure_reaches_the_caller_after_the_allowed_attempts(
    client, worker, kind, attempts, cause
):
    run = await client.start(Flaky, 9, kind)
    with pytest.raises(RunFailedError) as raised:
        await run.result()
    assert raised.value.status == "failed"
    assert raised.value.cause.__cause__.type == cause
    assert len(WORLDS[run.id].done) == attempts


async def test_progress_is_kept_for_the_next_attempt(client, worker):
    run = await client.start(Calls, "import_rows", [5], {})
    assert await run.result() == [[0, 1, 2, 3, 4]]


@pytest.mark.parametrize("option", ["timeout", "heartbeat_timeout"])
@pytest.mark.parametrize(
    ("name", "args", "told"), [("at_gate", ["x"], "stopped x"), ("stuck", [], "told")]
)
async def test_an_attempt_that_times_out_is_cancelled_and_retried(
    space, client, option, name, args, told
):
    async with space.worker(flows):
        run = await client.start(Calls, name, args, {option: 0.05})
        assert await run.result() == ["TimeoutError", f"Its {option} of 0.05 s passed.", 2]
        await until(lambda: WORLDS[run.id].done.count(told) == 2)


async def test_a_total_timeout_ends_retries_and_waiting(space, client):
    async with space.worker(flows):
        options = {"total_timeout": 0.3, "retry": "forever"}
        retried = await client.start(Calls, "flaky", [10**6, "passing"], options)
        unserved = await client.start(Calls, "stuck", [], {**options, "queue": "nobody"})
        assert (await retried.result())[0] in ("OSError", "TimeoutError")
        kind, message, attempts = await unserved.result()
    assert (kind, attempts) == ("TimeoutError", 0) and "waited for a worker" in message


async def test_a_result_that_cannot_be_stored_is_not_retried(client, worker):
    run = await client.start(Calls, "unstorable", [], {})
    kind, message, attempts = await run.result()
    assert (kind, attempts, WORLDS[run.id].done) == ("PayloadError", 1, ["ran"])
    assert "unstorable" in message
