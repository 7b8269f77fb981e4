"""A large turn, a slow turn or a long history costs only its own run, and only once."""

import asyncio

import pytest

from driftway.model.ids import new_id
from driftway.store.writes import turns
from driftway.worker.workflows.cache import COSTLY_EVENTS
from driftway.workflow import Workflow, signal, update, wait_condition
from tests.space import until
from tests.worker.flows import WORLDS, Chain, add_one, at_gate

STALL_LARGE_TURNS = """
DO $do$ BEGIN
CREATE TABLE driftway.released ();
CREATE FUNCTION driftway.stall() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
    WHILE NOT EXISTS (SELECT FROM driftway.released) LOOP PERFORM pg_sleep(0.01); END LOOP;
    RETURN NEW;
END $$;
CREATE TRIGGER stall BEFORE INSERT ON driftway.history FOR EACH ROW
WHEN (octet_length(NEW.events) > 1000000) EXECUTE FUNCTION driftway.stall();
CREATE TRIGGER stall BEFORE INSERT ON driftway.blobs FOR EACH ROW EXECUTE FUNCTION driftway.stall();
END $do$
"""


class Repeat(Workflow):
    async def handle(self, text: str, times: int) -> str:
        return text * times


class Ponder(Workflow):
    async def handle(self) -> int:
        return sum(n % 7 for n in range(1_000_000))


class Long(Workflow):
    def __init__(self) -> None:
        self.pokes = 0
        self.ended = False

    @update
    async def poke(self) -> int:
        self.pokes = await add_one(self.pokes)
        return self.pokes

    @signal
    def end(self) -> None:
        self.ended = True

    async def handle(self) -> int:
        await asyncio.gather(*(asyncio.sleep(0.001) for _ in range(COSTLY_EVENTS // 2)))
        await at_gate("work")
        await wait_condition(lambda: self.ended)
        return self.pokes


@pytest.mark.parametrize("stored", ["in history", "as a blob"])
async def test_small_runs_finish_while_a_large_turn_is_being_written(space, client, stored):
    async with space.worker(Repeat, Chain, add_one):
        await space.sql(STALL_LARGE_TURNS)
        size = 1_500_000
        large = await client.start(
            Repeat, *(("x", size) if stored == "in history" else ("x" * size, 1))
        )
        stalled = "SELECT FROM pg_stat_activity WHERE wait_event = 'PgSleep' AND query ~ $1"
        try:
            await until(lambda: space.sql(stalled, space.options["namespace"]))
            small = await client.start(Chain, 3)
            await until(lambda: space.sql("SELECT FROM driftway.runs WHERE status = 'completed'"))
        finally:
            await space.sql("INSERT INTO driftway.released DEFAULT VALUES")
        assert (await small.result(), await large.result()) == (3, "x" * size)


async def test_slow_turns_that_are_due_together_are_committed_as_they_go(space, client):
    await space.migrate()
    runs = await asyncio.gather(*(client.start(Ponder) for _ in range(8)))
    await space.sql("UPDATE driftway.runs SET due_at = started_at")
    async with space.worker(Ponder):
        await asyncio.gather(*(run.result() for run in runs))
    assert len(await space.sql("SELECT DISTINCT xmin::text FROM driftway.history")) > 1


async def test_a_long_run_is_not_loaded_by_others_until_its_worker_stops(space, client):
    items = Long, add_one, at_gate
    async with space.worker(*items):
        run = await client.start(Long, id="long")
        await until(lambda: WORLDS["long"].done)
        [(id, holder)] = await space.sql("SELECT run_id::text, worker::text FROM driftway.tasks")

        async def load(forced):
            request = turns.LoadRequest(id, 0, forced, None)
            [row] = await turns.load(database, [request], worker=new_id())
            return row.sticky_worker, bool(row.turns)

        database = space.database()
        assert await load(forced=False) == (holder, False)
        assert await load(forced=True) == (None, True)
        await database.close()
        async with space.worker(*items):
            assert [await run.update("poke") for _ in range(4)] == [1, 2, 3, 4]
        WORLDS["long"].gate.set()
    async with space.worker(*items):
        await run.signal("end")
        assert await run.result() == 4


async def test_the_loser_of_a_race_for_a_long_run_leaves_its_result_to_the_winner(space, client):
    items = Long, add_one, at_gate
    async with space.worker(*items):
        run = await client.start(Long, id="long")
        await until(lambda: WORLDS["long"].done)
        # Another writer's turn, of which this worker hears nothing.
        await space.sql("""
            WITH run AS (UPDATE driftway.runs SET seq = seq + 1 RETURNING id, seq)
            INSERT INTO driftway.history (run_id, seq, at, events)
            SELECT id, seq, now(), '[]' FROM run""")
        WORLDS["long"].gate.set()
        await until(lambda: space.sql("SELECT FROM driftway.runs WHERE read = 1"))
        await run.signal("end")
        assert await run.result() == 0
    assert WORLDS["long"].done == ["began work"]
