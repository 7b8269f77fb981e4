"""Deleting closed runs."""

import json

import anyio
import pytest

from driftway.client import RunNotFoundError
from driftway.store.constants import PRUNE_ROWS
from driftway.store.writes import retention
from tests.space import until
from tests.worker import flows
from tests.worker.flows import Chain, Inbox, Relay

TABLES = ("runs", "history", "inbox", "receipts", "tasks")


async def prune(space, seconds=0):
    database = space.database()
    try:
        return await retention.prune(database, seconds)
    finally:
        await database.close()


async def rows(space):
    return {t: (await space.sql(f"SELECT count(*) FROM driftway.{t}"))[0][0] for t in TABLES}


async def dw(space, *args):
    return await anyio.to_thread.run_sync(space.dw, *args)


async def test_pruning_leaves_no_row_of_a_closed_run(space, client):
    unread = await client.start(Inbox)
    await unread.signal("put", 1)
    await unread.terminate()
    async with space.worker(flows):
        relay = await client.start(Relay, [])
        for n in range(10):
            await relay.update("add", n)
        await relay.signal("close")
        await relay.result()
        await (await client.start(flows.Parent, 250)).result()
    assert await prune(space, 3600) == 0
    done = await dw(space, "db:prune", "--older-than", " 0 Seconds", "--json")
    assert json.loads(done.stdout) == {"deleted": 254}
    assert await rows(space) == dict.fromkeys(TABLES, 0)
    with pytest.raises(RunNotFoundError, match="pruned"):
        await relay.result(timeout=30)


async def test_an_open_chain_loses_only_its_filed_runs(space, client):
    async with space.worker(flows, cache=0):
        relay = await client.start(Relay, [])
        for n in range(12):
            await relay.signal("put", n, message_id=f"m{n}")
            await relay.query("contents")
        assert await prune(space) == 1
        await relay.signal("put", 0, message_id="m0")
        await relay.signal("close")
        assert await relay.result() == list(range(12))


async def test_an_open_chain_forgets_the_message_ids_of_its_pruned_runs(space, client):
    many = """
    INSERT INTO driftway.receipts (run_id, message_id, watcher)
    SELECT id, n::text, CASE WHEN n = 0 THEN 'waits for a reply' END
    FROM driftway.runs, generate_series(0, $1) n
    """
    async with space.worker(flows):
        relay = await client.signal_with_start(
            Relay, [], id="r", signal="put", signal_args=[0], message_id="m0"
        )
        await space.sql(many, PRUNE_ROWS + 5)
        for n in range(1, 12):
            await relay.signal("put", n, message_id=f"m{n}")
            await relay.query("contents")
            if n == 9:
                await until(lambda: space.sql("SELECT FROM driftway.runs WHERE generation = 1"))
        await space.sql("UPDATE driftway.clock SET skew = '2 hours'")
        assert await prune(space, 3600) == 1
    kept = await space.sql("SELECT message_id FROM driftway.receipts ORDER BY 1")
    assert kept == [("0",), ("m10",), ("m11",)]
    assert await space.sql("SELECT FROM driftway.start_receipts") == []


async def test_a_child_is_kept_while_its_parent_is_open(space, client):
    async with space.worker(flows):
        parent = await client.start(flows.Leaver, "abandon", id="p")
        await parent.query("contents")
        await client.run("p-child").terminate()
        assert await prune(space) == 0
        await parent.signal("close")
        await parent.result()
        assert await prune(space) == 2


async def test_workers_apply_the_standing_policy_and_by_default_delete_nothing(space, client):
    async with space.worker(flows) as worker:
        for id in ("old", "new"):
            await (await client.start(Chain, 1, id=id)).result()
        await space.sql(
            "UPDATE driftway.runs SET closed_at = now() - interval '31 days' "
            "WHERE workflow_id = 'old'"
        )
        await worker.catch_up()
        assert "for ever" in (await dw(space, "db:retention")).stdout
        assert (await rows(space))["runs"] == 2
        assert "30 days after" in (await dw(space, "db:retention", "30d")).stdout
        await worker.catch_up()

        async def only_the_new_one():
            return await space.sql("SELECT workflow_id FROM driftway.runs") == [("new",)]

        await until(only_the_new_one)


@pytest.mark.parametrize("duration", ["30", "6M"])
def test_a_duration_that_is_unclear_is_refused(space, duration):
    done = space.dw("db:prune", "--older-than", duration)
    assert done.returncode == 2 and "Give a number and a unit" in done.stderr
