from datetime import UTC, datetime, timedelta

import asyncpg
import pytest

from driftway.client import AlreadyStartedError, RunClosedError, RunFailedError, UsageError
from driftway.testing import replay
from tests.e2e.schedules.jobs import Job

DAY = timedelta(days=1)


async def test_a_delayed_run_begins_on_time_with_the_signals_that_waited(env):
    run = await env.client.start(Job, 3000, id="later", delay=7 * DAY, timeout=3600)
    await run.signal(Job.note, "first")
    await env.client.signal_with_start(Job, id="later", signal=Job.note, signal_args=["second"])
    with pytest.raises(UsageError, match="is delayed"):
        await run.query(Job.noted)
    with pytest.raises(AlreadyStartedError):
        await env.client.start(Job, id="later")
    await env.sleep(6 * DAY)

    found = await run.describe()
    assert (found.delayed, found.timeline, len(found.unread_messages)) == (True, [], 2)
    assert found.waiting_for[0].startswith("its start, due ")
    assert found.deadline == found.started_at + timedelta(hours=1)
    assert abs(await run.result() - found.started_at) < timedelta(minutes=1)
    assert await run.query(Job.noted) == ["first", "second"]
    assert not (await run.describe()).delayed


async def test_a_run_begins_at_a_time_or_now_if_that_has_passed(env):
    now = await env.now()
    late, early = [await env.client.start(Job, at=now + days * DAY) for days in (3, -3)]
    assert abs(await early.result() - now) < timedelta(minutes=1)
    assert abs(await late.result() - (now + 3 * DAY)) < timedelta(minutes=1)


async def test_a_cancel_during_the_delay_closes_the_run_with_no_code_run(env):
    run = await env.client.start(Job, delay=DAY)
    await run.cancel("Called off")
    with pytest.raises(RunFailedError, match="cancelled: Called off"):
        await run.result()
    with pytest.raises(RunClosedError):
        await run.signal(Job.note, "late")
    with pytest.raises(UsageError, match="closed before its code ran"):
        await run.query(Job.noted)
    await env.sleep(2 * DAY)

    found = await run.describe()
    assert [entry.type for entry in found.timeline] == ["WorkflowCancelled"]
    assert (found.delayed, found.started_at) == (False, found.closed_at)
    assert replay(await run.export(), Job) == 1


@pytest.mark.parametrize("carried", [False, True])
async def test_a_delayed_run_that_is_cancelled_first_gets_the_messages_that_waited(env, carried):
    if not carried:
        await env.client.start(Job, 60, id="job", delay=DAY)
    run = await env.client.signal_with_start(
        Job, 60, id="job", delay=DAY, signal=Job.note, signal_args=["early"]
    )
    began = await env.now()
    await run.cancel("Called off")
    with pytest.raises(RunFailedError, match="cancelled: Called off"):
        await run.result()
    assert await run.query(Job.noted) == ["early"]
    assert await env.now() - began < DAY / 2


async def test_a_timeout_counts_from_a_start_that_a_cancel_brought_forward(space, client):
    run = await client.start(Job, delay=DAY, timeout=60)
    await run.signal(Job.note, "early")
    await run.cancel()
    left = await space.sql("SELECT deadline - started_at FROM driftway.runs")
    assert left == [(timedelta(seconds=60),)]


async def test_neither_a_signal_nor_an_upgrade_makes_a_delayed_run_due(space, client):
    run = await client.start(Job, delay=DAY, compatibility="a")
    await run.signal(Job.note, "early")
    await space.sql(
        "SELECT driftway.upgrade_runs(ARRAY[id], '{0}', 'a', 'b', '') FROM driftway.runs"
    )
    assert await space.sql("SELECT marker, due_at = started_at FROM driftway.runs") == [("b", True)]


async def test_a_bad_delay_starts_nothing(client):
    for options, cause in [
        ({"delay": -1}, "zero or more"),
        ({"at": datetime.now(UTC).replace(tzinfo=None)}, "has a tzinfo"),
        ({"at": datetime.max.replace(tzinfo=UTC)}, "1,000 years"),
        ({"at": datetime.now(UTC), "delay": 5}, "Give one"),
    ]:
        with pytest.raises(UsageError, match=cause):
            await client.start(Job, **options)
    assert await client.list() == []


async def test_a_start_in_the_callers_transaction_keeps_its_delay_and_attributes(space, client):
    connection = await asyncpg.connect(space.servers.database_url)
    async with connection.transaction():
        await client.start(Job, delay=DAY, attributes={"tenant": "acme"}, connection=connection)
    await connection.close()
    [run] = await client.list(attributes={"tenant": "acme"})
    assert run.delayed
