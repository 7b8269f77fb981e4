import asyncio
import itertools

import pytest

from driftway.client import (
    NoWorkerError,
    QueryFailedError,
    RunClosedError,
    RunFailedError,
    UpdateFailedError,
    UpdateRefusedError,
    UsageError,
)
from tests.space import until
from tests.worker import flows
from tests.worker.flows import Brief, Inbox, Nap, Relay


async def test_a_query_sees_every_signal_that_was_acknowledged_before_it(client, worker):
    run = await client.start(Inbox)
    for n in range(20):
        await run.signal(Inbox.put, n)
        assert await run.query(Inbox.contents) == list(range(n + 1))
    await run.signal("close")
    assert await run.result() == await run.query("contents") == list(range(20))


async def test_signals_sent_while_no_worker_runs_are_delivered_in_order(space, client, cache):
    run = await client.start(Inbox)
    await asyncio.gather(*(run.signal(Inbox.put, n) for n in range(2500)))
    await run.signal(Inbox.close)
    assert (await run.describe()).waiting_for_compatible_worker
    with pytest.raises(NoWorkerError, match="compatible worker"):
        await run.query("contents")
    async with space.worker(flows, cache=cache):
        assert await run.result() == list(range(2500))


async def test_a_thousand_signals_cross_continue_as_new_once_and_in_order(
    space, client, worker, cache
):
    async with space.worker(flows, cache=cache):
        run = await client.start(Relay, [])
        for first in range(0, 1000, 5):
            await asyncio.gather(*(run.signal(Relay.put, n) for n in range(first, first + 5)))
        await run.signal(Relay.close)
        assert await run.result() == list(range(1000))
    assert (await run.describe()).generation > 0
    assert (await run.describe(generation=0)).status == "continued"


async def test_a_signal_sent_during_completion_is_handled_or_refused(space, client, worker, cache):
    async def flood():
        run, accepted = await client.start(Brief), []
        with pytest.raises(RunClosedError):
            for n in itertools.count():
                await run.signal(Brief.put, n)
                accepted.append(n)
        assert await run.result() == accepted

    async with space.worker(flows, cache=cache):
        await asyncio.gather(*(flood() for _ in range(30)))


async def test_a_message_sent_twice_is_delivered_once(client, worker):
    run = await client.start(Inbox)
    await asyncio.gather(*(run.signal(Inbox.put, 1, message_id="m") for _ in range(3)))
    assert await run.query(Inbox.contents) == [1]
    await run.signal(Inbox.put, 1, message_id="m")
    assert [await run.update(Inbox.add, 5, message_id="u") for _ in range(2)] == [2, 2]
    await run.signal(Inbox.close)
    assert await run.result() == [1, 6]
    await run.signal(Inbox.put, 1, message_id="m")


async def test_a_signal_that_fits_no_handler_is_kept_and_shown(space, client):
    run = await client.start(Inbox)
    await run.signal("put", "not a number")
    await run.signal("putt", 1)
    await run.signal("put", 2)
    async with space.worker(flows):
        assert await run.query("contents") == [2]
    rejected = (await run.describe()).rejected_messages
    assert [(m.name, m.args) for m in rejected] == [("put", ["not a number"]), ("putt", [1])]


async def test_an_update_is_answered_refused_or_failed(client, worker):
    run = await client.start(Inbox)
    assert await run.update(Inbox.add, 1) == 1
    before = await run.history()
    with pytest.raises(UpdateRefusedError, match="no negative"):
        await run.update(Inbox.add, -1)
    assert len(await run.history()) == len(before)
    with pytest.raises(UpdateRefusedError, match="no update named 'sub'"):
        await run.update("sub", 1)
    with pytest.raises(UpdateFailedError, match="unlucky"):
        await run.update(Inbox.add, 13)
    assert await run.query(Inbox.contents) == [2, 14]


async def test_a_bad_query_names_its_cause_and_harms_nothing(client, worker):
    run = await client.start(Inbox)
    with pytest.raises(UsageError, match="It has: broken, careless, contents"):
        await run.query("content")
    with pytest.raises(QueryFailedError, match="ZeroDivisionError"):
        await run.query(Inbox.broken)
    assert await run.query(Inbox.contents) == []


async def test_a_query_that_changes_the_run_is_seen_by_nobody(client, worker):
    run = await client.start(Inbox)
    for n in range(2):
        await run.signal(Inbox.put, n)
    assert await asyncio.gather(*(run.query(Inbox.careless) for _ in range(3))) == [1] * 3
    assert await run.query(Inbox.contents) == [0, 1]


async def test_signal_with_start_starts_one_run_for_all_senders(client, worker):
    sends = (
        client.signal_with_start(Inbox, id="cart", signal=Inbox.put, signal_args=[n])
        for n in range(20)
    )
    await asyncio.gather(*sends)
    assert sorted(await client.run("cart").query("contents")) == list(range(20))
    assert len(await client.list()) == 1


async def test_a_timer_fires_after_its_length(client, worker):
    run = await client.start(Nap, 0.2)
    assert await run.result() == "rested"
    first, *_, last = await run.history()
    assert (last.at - first.at).total_seconds() >= 0.2


async def test_a_signal_that_wins_cancels_the_timer_and_silence_fails_the_run(client, worker):
    answered, silent = await client.start(Inbox, 3600), await client.start(Inbox, 0.05)
    await answered.query("contents")
    await answered.signal(Inbox.close)
    await answered.result()
    timers = [e.type for e in await answered.history() if e.type.startswith("Timer")]
    assert timers == ["TimerStarted", "TimerCancelled"]
    with pytest.raises(RunFailedError, match=r"TimeoutError: The wait at .*flows.py:\d+ ran out"):
        await silent.result()


async def test_a_signal_that_waited_through_an_outage_beats_the_deadline(space, client):
    async with space.worker(flows):
        run = await client.start(Inbox, 3600)
        await until(lambda: run.history())
    await run.signal(Inbox.close)
    await space.sql("UPDATE driftway.clock SET skew = '2 hours'")
    async with space.worker(flows):
        assert await run.result() == []
