"""A workflow id runs once, and a message id counts once."""

import asyncio

import asyncpg
import pytest
from anyio import to_thread

from driftway.client import (
    AlreadyStartedError,
    MessageIdConflictError,
    SyncClient,
    SyncRun,
    UsageError,
)
from driftway.client.client import connector_of
from driftway.store.writes import retention
from driftway.workflow import ApplicationError, Workflow, continue_as_new, signal, wait_condition
from tests.space import until

WAITING = "SELECT FROM pg_stat_activity WHERE $1 = ANY (pg_blocking_pids(pid))"


class Job(Workflow):
    async def handle(self, outcome: str, laps: int = 0) -> tuple[str]:
        if laps:
            continue_as_new(outcome, laps - 1)
        if outcome == "fail":
            raise ApplicationError("It failed")
        return (outcome,)


class Once(Workflow):
    heard = ""

    @signal
    def tell(self, text: str) -> None:
        self.heard += text

    async def handle(self) -> str:
        await wait_condition(lambda: bool(self.heard))
        return self.heard


@pytest.fixture
async def own(space):
    connection = await asyncpg.connect(space.servers.database_url)
    yield connection
    await connection.close()


async def refusal(start):
    with pytest.raises(AlreadyStartedError) as caught:
        await start
    return caught.value


async def test_each_policy_judges_the_last_run_to_close_until_it_is_pruned(space, client):
    async with space.worker(Job):
        failed = await client.start(Job, "fail", 2, id="a")
        await asyncio.gather(failed.result(), return_exceptions=True)
        error = await refusal(client.start(Job, "again", id="a", if_open="join"))
        assert error.status == "failed" and "if_failed" in str(error)

        second = await client.start(Job, "second", 1, id="a", reuse=" If-Failed ")
        await second.result()
        await second.reset(0)  # Neither a continued run nor a reset one counts as a failure.
        await second.result()
        error = await refusal(client.start(Job, "again", id="a", reuse="if_failed", delay=60))
        assert await (await client.start(Job, "third", id="a", reuse="always")).result()
        assert (error.status, await error.run.result()) == ("completed", ("second",))
        assert await (await refusal(second.reset(0))).run.result() == ["third"]

        await retention.prune(await connector_of(client).database(), 0)
        assert await (await client.start(Job, "fourth", id="a")).result() == ("fourth",)


async def test_racing_starts_make_one_run_that_all_can_join(space, client):
    async with space.client() as other:
        starts = [c.start(Job, "x", id="a", if_open="join") for c in (client, other) * 5]
        handles = await asyncio.gather(*starts)
        error = await refusal(client.start(Once, id="a", if_open="join"))
        assert "of Job, not of Once" in str(error)
        async with space.worker(Job):
            assert [await handle.result() for handle in handles] == [("x",)] * 10
    assert len(await client.list()) == 1


async def test_a_refused_start_leaves_nothing_and_does_not_stop_another_in_its_batch(client):
    await (await client.start(Job, "first", id="a")).terminate()
    refused, started, new = await asyncio.gather(
        refusal(client.start(Job, "second", id="a", attributes={"left": True})),
        client.start(Job, "third", id="a", reuse="always"),
        client.start(Job, "other", id="b"),
    )
    assert refused.status == "terminated"
    assert [(await run.describe()).args for run in (started, new)] == [["third"], ["other"]]
    assert [run.attributes for run in await client.list()] == [{}] * 3


@pytest.mark.parametrize("with_signal", [False, True])
async def test_a_run_that_opens_and_closes_while_a_start_waits_for_it_counts(
    space, client, own, with_signal
):
    def start(**options):
        if with_signal:
            return client.signal_with_start(Once, id="a", signal="tell", message_id="m", **options)
        return client.start(Once, id="a", **options)

    async with own.transaction():
        await start(connection=own)
        rival = asyncio.gather(start(), return_exceptions=True)
        await until(lambda: space.sql(WAITING, own.get_server_pid()))
        await own.execute(
            f"UPDATE {space.namespace}.runs SET status = 'completed', closed_at = now()"
        )
    [outcome] = await rival
    assert isinstance(outcome, AlreadyStartedError) != with_signal
    assert [run.status for run in await client.list()] == ["completed"]


@pytest.mark.parametrize("isolation", ["read_committed", "repeatable_read", "serializable"])
async def test_a_transaction_is_refused_an_id_that_ran_after_its_snapshot(client, own, isolation):
    async with own.transaction(isolation=isolation):
        await own.execute("SELECT 1")
        await (await client.start(Job, "first", id="a")).terminate()
        error = await refusal(client.start(Job, "second", id="a", connection=own))
        assert (await error.run.describe()).args == ["first"]
        await client.start(Job, "third", id="a", reuse="if_failed", connection=own)
    assert [run.status for run in await client.list()] == ["running", "terminated"]


async def test_a_reset_that_loses_the_id_to_a_start_changes_nothing(space, client, own):
    async with space.worker(Job):
        first = await client.start(Job, "first", id="a", attributes={"kept": True})
        await first.result()
    before = await first.describe()
    async with own.transaction():
        await client.start(Job, "second", id="a", reuse="always", connection=own)
        resetting = asyncio.create_task(refusal(first.reset(0)))
        await until(lambda: space.sql(WAITING, own.get_server_pid()))
    assert (await (await resetting).run.describe()).args == ["second"]
    assert await first.describe() == before


async def test_a_sync_client_gets_a_handle_that_blocks(space, client):
    await client.start(Job, "first", id="a")

    def start_again():
        with SyncClient(**space.options) as sync:
            with pytest.raises(AlreadyStartedError) as caught:
                sync.start(Job, "second", id="a")
            return type(caught.value.run), caught.value.run.describe().args

    assert await to_thread.run_sync(start_again) == (SyncRun, ["first"])


async def test_a_policy_that_does_not_exist_or_apply_is_refused(client):
    with pytest.raises(UsageError, match="never, if_failed, always"):
        await client.start(Job, "x", reuse=True)
    with pytest.raises(UsageError, match="refuse, join"):
        await client.start(Job, "x", if_open="attach")
    with pytest.raises(UsageError, match="give message_id"):
        await client.signal_with_start(Once, id="a", signal="tell", reuse="never")
    assert await client.list() == []


async def test_signal_with_start_knows_a_message_that_any_earlier_run_had(space, client):
    def tell(text):
        return client.signal_with_start(
            Once, id="a", signal=Once.tell, signal_args=[text], message_id=text
        )

    first = await tell("1")
    await tell("2")
    async with space.worker(Once):
        assert await first.result() == "12"
        assert await (await tell("3")).result() == "3"
        assert [await (await tell(text)).result() for text in "123"] == ["12", "12", "3"]
        assert len(await client.list()) == 2
        await retention.prune(await connector_of(client).database(), 0)
        assert await (await tell("2")).result() == "2"


@pytest.mark.parametrize("stored_by", ["schema 9", "schema 10"])
async def test_a_message_id_that_another_handler_had_is_refused_at_once(space, client, stored_by):
    run = await client.start(Once)
    await run.signal("tell", "x", message_id="signal")
    pending = asyncio.create_task(run.update("count", message_id="update"))
    await until(lambda: space.sql("SELECT FROM driftway.receipts HAVING count(*) = 2"))
    pending.cancel()
    repeats = [(run.update, "tell", "signal"), (run.signal, "count", "update")]
    if stored_by == "schema 9":
        await space.sql("UPDATE driftway.receipts SET handler = NULL")
    else:
        repeats += [(run.signal, "other", "signal"), (run.update, "other", "update")]
    for send, name, id in repeats:
        with pytest.raises(MessageIdConflictError, match=f"id '{id}' .{id}"):
            await send(name, message_id=id)
    await run.signal("tell", "x", message_id="signal")

    batch = [run.signal(name, message_id="batch") for name in ("one", "two", "one")]
    outcomes = await asyncio.gather(*batch, return_exceptions=True)
    assert [type(o) for o in outcomes] == [type(None), MessageIdConflictError, type(None)]
    assert len((await run.describe()).unread_messages) == 3
