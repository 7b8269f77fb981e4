from pathlib import Path

import asyncpg
import pytest

from driftway.client import (
    AlreadyStartedError,
    RunClosedError,
    RunFailedError,
    RunNotFoundError,
    SyncClient,
    UnavailableError,
    UsageError,
)
from driftway.workflow import Workflow, activity, signal, wait_condition
from tests.e2e.plugins.keys import NEW
from tests.space import until

SETTINGS = "SELECT name, setting FROM pg_settings WHERE name NOT LIKE 'plpgsql.%'"


class Cart(Workflow):
    def __init__(self) -> None:
        self.items: list[str] = []

    @signal
    def add(self, item: str) -> None:
        self.items.append(item)

    async def handle(self, owner: str = "") -> list[str]:
        await wait_condition(lambda: "last" in self.items)
        return self.items


class Gated(Workflow):
    @signal
    def add(self, item: str) -> None: ...

    async def handle(self, log: str) -> None:
        await wait_for_file(log)


@activity
async def wait_for_file(path: str) -> None:
    await until(Path(path).exists)


@pytest.fixture
async def pool(space, client):
    async with asyncpg.create_pool(space.servers.database_url, min_size=0) as pool:
        yield pool


@pytest.fixture
async def mine(pool):
    async with pool.acquire() as connection:
        yield connection


async def test_a_commit_wakes_a_worker_with_no_poll_and_a_rollback_leaves_nothing(
    space, client, mine, no_polls
):
    async with space.worker(Cart):
        with pytest.raises(ZeroDivisionError):
            async with mine.transaction():
                gone = await client.start(Cart, id="gone", connection=mine)
                await gone.signal(Cart.add, "last", connection=mine)
                raise ZeroDivisionError
        assert await client.list() == []

        async with mine.transaction():
            run = await client.start(Cart, id="cart", connection=mine)
            assert await client.list() == []
        await until(run.history)
        with pytest.raises(ZeroDivisionError):
            async with mine.transaction():
                await run.signal(Cart.add, "undone", connection=mine)
                raise ZeroDivisionError
        # A client that closes at once still sends the notification.
        async with space.client() as brief, mine.transaction():
            await brief.signal_with_start(
                Cart, id="new", signal=Cart.add, signal_args=["last"], connection=mine
            )
            await client.run("cart").signal(Cart.add, "last", connection=mine)
            await mine.execute("COMMIT; BEGIN")
        assert await run.result(20) == await client.run("new").result(20) == ["last"]


async def test_a_rejected_call_leaves_the_transaction_usable_with_its_settings_and_no_lock(
    space, client, pool, mine
):
    await client.start(Cart, id="open")
    await (await client.start(Cart, id="closed")).terminate()
    async with pool.acquire() as other, other.transaction(), mine.transaction():
        await mine.execute("SET LOCAL lock_timeout = '7s'")
        before = await mine.fetch(SETTINGS)
        await client.start(Cart, id="held", connection=other)
        with pytest.raises(UnavailableError, match="your transaction can go on"):
            await client.start(Cart, id="held", connection=mine)
        with pytest.raises(AlreadyStartedError):
            await client.start(Cart, id="open", connection=mine)
        with pytest.raises(RunClosedError):
            await client.run("closed").signal("add", "x", connection=mine)
        with pytest.raises(RunNotFoundError):
            await client.run("missing").signal("add", "x", connection=mine)
        assert len(await space.sql("SELECT FROM driftway.runs FOR UPDATE SKIP LOCKED")) == 2
        run = await client.start(Cart, id="kept", connection=mine)
        await run.signal(Cart.add, "x", connection=mine)
        assert await mine.fetch(SETTINGS) == before
    assert {run.id for run in await client.list()} == {"open", "closed", "held", "kept"}


async def test_an_old_snapshot_cannot_start_a_run_on_a_retired_marker(space, client, mine):
    async with mine.transaction(isolation="repeatable_read"):
        await client.start(Cart, id="before", compatibility="b", connection=mine)
        await space.sql("INSERT INTO driftway.retired VALUES ('a')")
        with pytest.raises(UsageError, match="retired"):
            await client.start(Cart, compatibility="a", connection=mine)
    assert [run.id for run in await client.list()] == ["before"]


async def test_an_unsuitable_connection_is_refused(space, client, pool, mine):
    with pytest.raises(UsageError, match="not in a transaction"):
        await client.start(Cart, connection=mine)
    with pytest.raises(UsageError, match="acquire"):
        await client.start(Cart, connection=pool)
    with SyncClient(**space.options) as blocking, pytest.raises(UsageError, match="event loop"):
        blocking.start(Cart, connection=mine)
    assert await client.list() == []


async def test_what_is_written_in_the_transaction_is_encrypted(space, client, mine):
    async with space.client(payload_codec=NEW) as sealed, mine.transaction():
        run = await sealed.start(Cart, "a secret", connection=mine)
        await run.signal(Cart.add, "a secret", connection=mine)
    texts = await space.sql("SELECT start FROM driftway.runs UNION SELECT body FROM driftway.inbox")
    assert ["sealed" in text and "a secret" not in text for (text,) in texts] == [True] * 2


async def test_a_long_transaction_holds_up_only_the_runs_that_it_signalled(
    space, client, mine, log
):
    async with space.worker(Cart, Gated, wait_for_file):
        # More runs than a worker has connections, each with a turn to commit.
        held = [await client.start(Gated, log) for _ in range(30)]
        late = [await client.start(Cart, timeout=3600) for _ in range(2)]
        for run in (*held, *late):
            await until(run.history)
        async with mine.transaction():
            for run in (*held, late[0]):
                await run.signal("add", "x", connection=mine)
            Path(log).touch()
            await space.sql("UPDATE driftway.clock SET skew = '2 hours'")
            await until(lambda: client.list(status="timed_out"))
            await (await client.start(Gated, log)).result(20)
        for run in held:
            await run.result(20)
        with pytest.raises(RunFailedError):
            await late[0].result(20)
