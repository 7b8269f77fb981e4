import asyncio

import pytest

from driftway.client import RunFailedError
from driftway.model.limits import UNREAD_MESSAGES
from driftway.testing import WorkflowEnvironment
from tests.e2e.plugins.keys import OLD, SECRET
from tests.e2e.services import senders
from tests.e2e.services.senders import Canceller, Flood, Mailbox, Notifier, Parent, Peer


async def test_a_parent_signals_and_cancels_its_children_under_encryption(space, client):
    async with space.client(payload_codec=OLD) as keyed, space.worker(senders, payload_codec=OLD):
        run = await keyed.start(Parent, SECRET, id="parent")
        expected = [SECRET, "by id", SECRET, "first is closed", "nobody is missing"]
        assert await run.result() == expected
    assert SECRET not in str(await space.sql("SELECT events FROM driftway.history"))
    shown = [(x.type, x.summary) for x in (await client.run("parent").describe()).timeline]
    assert ("SignalSent", 'put("(sealed)") to first') in shown
    assert ("SendFailed", "cancel: the other run is missing") in shown


async def test_runs_that_signal_each_other_get_every_signal_once_and_in_order(space, client, cache):
    pairs = [("a", "b"), ("b", "a"), ("c", "d"), ("d", "c"), ("self", "self")]
    runs = [await client.start(Peer, other, 12, id=id) for id, other in pairs]
    async with space.worker(senders, cache=cache), space.worker(senders, cache=cache):
        for run in runs:
            assert await run.result() == [f"#{n}" for n in range(12)]


async def test_a_flooded_run_closes_having_read_all_that_was_reported_sent(space, client):
    target = await client.start(Mailbox, 30, id="target")
    floods = [await client.start(Flood, "target") for _ in range(4)]
    async with space.worker(Flood), space.worker(Mailbox):
        sent = await asyncio.gather(*(flood.result() for flood in floods))
        assert sum(sent) == len(await target.result())


async def test_a_reset_repeats_only_the_messages_of_the_turns_that_it_drops(shared_servers):
    async with WorkflowEnvironment(senders, servers=shared_servers) as env:
        with pytest.raises(RunFailedError, match="'put' was not sent to 'box': no run has that id"):
            await (await env.client.start(Notifier, "box", id="early")).result()
        box = await env.client.start(Mailbox, 3, id="box")
        early = env.client.run("early")
        await early.reset(1)
        with pytest.raises(RunFailedError, match="no run has that id"):
            await early.result()
        run = await env.client.start(Notifier, "box")
        for turn in 1, 0:
            await run.result()
            await run.reset(turn)
        await run.result()
        await box.signal(Mailbox.put, "end")
        assert await box.result() == ["hello", "hello", "end"]


async def test_a_sender_waits_for_a_closing_run_and_is_refused_by_a_full_one(space, client):
    box = await client.start(Mailbox, 1, id="box", queue="unserved")
    delayed = await client.start(Mailbox, 1, id="delayed", delay=3600)
    change = "UPDATE driftway.runs SET {} WHERE workflow_id = 'box'".format
    await space.sql(change("gated_until = now() + interval '1 hour'"))
    async with space.worker(senders):
        sender = await client.start(Notifier, "box")
        await (await client.start(Canceller, "delayed")).result()
        assert (await delayed.describe()).status == "cancelled"
        assert not await sender.history()
        await space.sql(change("gated_until = NULL"))
        await sender.result()
        assert len((await box.describe()).unread_messages) == 1

        await space.sql(change(f"sent = {UNREAD_MESSAGES}"))
        with pytest.raises(RunFailedError, match="unread messages, which is the limit"):
            await (await client.start(Notifier, "box")).result()
        await (await client.start(Canceller, "box")).result()
