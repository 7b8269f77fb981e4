"""The ScaledObject's own query, and the commands that share its function."""

import asyncio
import json

import pytest

from driftway.workflow import Workflow, activity, signal, sleep, wait_condition
from tests.deploy.files import documents
from tests.space import until

pytestmark = pytest.mark.anyio

[TRIGGER] = documents("deploy/kubernetes/worker/scaledobject.yaml")[0]["spec"]["triggers"]
QUERY = TRIGGER["metadata"]["query"]
WEEK = 7 * 86400
gates = {}


@activity
async def work() -> None:
    gates["started"].set()
    await gates["end"].wait()


class Works(Workflow):
    async def handle(self) -> None:
        await work()


class Sleeps(Workflow):
    async def handle(self) -> None:
        await sleep(WEEK)


class Listens(Workflow):
    signalled = False

    @signal
    def go(self) -> None:
        self.signalled = True

    async def handle(self) -> None:
        await wait_condition(lambda: self.signalled)


async def demand(space, queue="default", marker="blue"):
    as_users_call_it = QUERY.replace(".demand(", '."demand"(')  # A quoted name gets no hash.
    [(value,)] = await space.sql(
        as_users_call_it.replace("'default', 'blue'", f"'{queue}', '{marker}'")
    )
    return value


async def asleep(space, client, workflow, **options):
    """A run that has had its first turn, and no worker."""
    async with space.worker(workflow, compatibility="blue"):
        run = await client.start(workflow, compatibility="blue", **options)
        await until(run.history)
    return run


async def pass_time(space, seconds):
    await space.sql("UPDATE driftway.clock SET skew = skew + make_interval(secs => $1)", seconds)


async def test_idle_is_zero_and_a_backlog_counts_only_for_its_queue_and_marker(space, client):
    assert await demand(space) == 0
    await asyncio.gather(*(client.start(Works, compatibility="blue") for _ in range(3)))
    await client.start(Works, compatibility="green")
    await client.start(Works, compatibility="blue", queue="another")
    assert await demand(space) == 3
    assert await demand(space, marker="green") == await demand(space, queue="another") == 1
    assert await demand(space, queue="empty") == await demand(space, marker="red") == 0

    await client.start(Works)  # Any build may take it.
    assert (await demand(space), await demand(space, marker="red")) == (4, 1)


async def test_an_empty_queue_with_one_running_activity_has_demand(space, client):
    gates.update(started=asyncio.Event(), end=asyncio.Event())
    async with space.worker(Works, compatibility="blue"):
        run = await client.start(Works, compatibility="blue")
        await gates["started"].wait()
        assert await space.sql("SELECT sum(ready), sum(running) FROM driftway.demand()") == [(0, 1)]
        assert (await demand(space), await demand(space, marker="green")) == (1, 0)
        gates["end"].set()
        await run.result()
    assert await demand(space) == 0


@pytest.mark.parametrize(("workflow", "options"), [(Sleeps, {}), (Listens, {"timeout": WEEK})])
async def test_a_build_scaled_to_zero_wakes_before_a_timer_or_a_timeout(
    space, client, workflow, options
):
    await asleep(space, client, workflow, **options)
    await pass_time(space, WEEK - 300)
    assert await demand(space) == 0
    await pass_time(space, 250)
    assert await demand(space) == 1
    await pass_time(space, 3600)
    assert await demand(space) == 1


async def test_a_build_scaled_to_zero_wakes_for_a_signal(space, client):
    run = await asleep(space, client, Listens)
    assert await demand(space) == 0
    await run.signal(Listens.go)
    assert await demand(space) == 1


async def test_sleeping_runs_are_not_read_and_a_backlog_is_counted_only_so_far(space, client):
    database = space.database()
    async with database.connection() as connection:

        async def ask(statement):
            return await connection.fetchval(database.qualify(statement))

        assert await ask(QUERY) == 0  # So it is planned on empty tables.
        await ask("""
            INSERT INTO driftway.runs (id, workflow_id, type, queue, marker, started_at, due_at)
            SELECT lpad(to_hex(n), 32, '0')::uuid, n, 'Type' || n % 3, 'default', 'blue', now(),
                   CASE WHEN n <= 30 THEN now() WHEN n % 2 = 0 THEN now() + '7 days' END
            FROM generate_series(1, 40000) n""")
        assert await ask(QUERY) == 30
        [report] = json.loads(await ask(f"EXPLAIN (ANALYZE, BUFFERS, FORMAT JSON) {QUERY}"))
        pages = await ask("SELECT pg_relation_size('driftway.runs') / 8192")
        assert report["Plan"]["Shared Hit Blocks"] + report["Plan"]["Shared Read Blocks"] < 100
        assert pages > 500
        assert await ask("SELECT sum(ready) FROM driftway.demand(_most => 4)") == 3 * 4
    await database.close()


async def test_the_commands_show_the_same_demand(space, client, dw_in):
    await asleep(space, client, Sleeps)
    for _ in range(2):
        await client.start(Works, compatibility="blue")
    await pass_time(space, WEEK - 50)

    async def dw(*args):
        return await asyncio.to_thread(dw_in, space, *args)

    [status] = (await dw("queue:list", "--json")).json
    assert status["demand"] == await demand(space) == 3
    assert (status["ready"], status["soon"], status["unserved"], status["workers"]) == (2, 1, 2, 0)
    assert status["age"] > WEEK - 100
    assert (await dw("rollout:status", "--json")).json[0]["backlog"] == 2
    head, row = (line.split() for line in (await dw("queue:list")).out.splitlines())
    assert dict(zip(head, row, strict=False))["DEMAND"] == "3"
