"""What sweeps and maintenance read, and the order in which a sweep claims runs."""

from contextlib import asynccontextmanager

import pytest
from msgspec.structs import replace

from driftway.model.events import WorkflowUpgraded
from driftway.store.database import Transaction
from driftway.store.scan_cursor import ScanCursor
from driftway.store.writes import rollouts, tasks, workers
from tests.store.conftest import Store

COUNTERS = """
SELECT sum(pg_stat_get_xact_numscans(indexrelid) + pg_stat_get_xact_tuples_returned(indexrelid))
FROM pg_index JOIN pg_class c ON c.oid = indexrelid WHERE relnamespace = $1::text::regnamespace
"""
HOUR_OLD_WORK = """
WITH run AS (
    INSERT INTO driftway.runs
        (id, workflow_id, type, queue, marker, start, started_at, due_at, deadline)
    SELECT gen_random_uuid(), gen_random_uuid(), 'W', 'q', '', $2, at, at, at
    FROM generate_series(1, $1), (SELECT now() - interval '1 hour') t (at) RETURNING id, due_at
)
INSERT INTO driftway.tasks (run_id, generation, step, key, queue, marker, name, call, due_at)
SELECT id, 0, 1, id || ':1', 'q', '', 'a', '{}', due_at FROM run
"""


class Polls:
    """A worker's periodic statements, each with its cursor."""

    def __init__(self, database, worker):
        self.database, self.worker = database, worker
        self.cursors = [ScanCursor() for _ in range(4)]

    async def once(self, database=None):
        database, worker = database or self.database, self.worker
        of_runs, of_tasks, of_maintenance, of_leases = self.cursors
        runs = await workers.sweep_runs(database, worker, [""], 10, 600, of_runs)
        claim = await tasks.sweep(
            database, worker.id, worker.queues, [""], worker.activities, 10, of_tasks
        )
        overdue = await workers.overdue(database, worker.id, of_maintenance)
        await tasks.held(database, worker.id, of_leases)
        return len(runs.runs), len(claim.tasks), len(overdue.expired_runs)

    async def cost(self):
        """Return the index lookups and entries that one idle round takes."""
        async with self.database.connection() as connection, connection.transaction():
            before = await connection.fetchval(COUNTERS, self.database.namespace)
            assert await self.once(Transaction(self.database, connection)) == (0, 0, 0)
            return await connection.fetchval(COUNTERS, self.database.namespace) - before


async def test_an_idle_queue_costs_one_lookup_however_many_names_the_worker_has(store):
    names = [f"name{n}" for n in range(100)]
    worker = replace(await store.join(), queues=names, workflows=names, activities=names)
    assert 200 <= await Polls(store.database, worker).cost() < 500


@asynccontextmanager
async def work_that_finished_under_an_old_snapshot(space, store, worker):
    async with (
        store.database.connection() as dump,
        dump.transaction(isolation="repeatable_read", readonly=True),
    ):
        await dump.execute("SELECT 1")
        await space.sql(HOUR_OLD_WORK, 1500, None)
        await space.sql("UPDATE driftway.tasks SET worker = $1, due_at = NULL", worker.id)
        await space.sql("DELETE FROM driftway.tasks")
        await space.sql("UPDATE driftway.runs SET closed_at = now(), due_at = NULL")
        yield


async def test_sweeps_do_not_keep_reading_what_finished_under_an_old_snapshot(space, store):
    polls = Polls(store.database, await store.join())
    async with work_that_finished_under_an_old_snapshot(space, store, polls.worker):
        assert await polls.cost() > 6000
        await polls.once()
        assert await polls.cost() < 100


async def test_bounded_sweeps_find_work_that_commits_long_after_it_was_due(space, store):
    polls = Polls(store.database, await store.join())
    async with work_that_finished_under_an_old_snapshot(space, store, polls.worker):
        await polls.once()
        async with store.database.transaction() as transaction:
            await Store(transaction).start(25)
            await space.sql("UPDATE driftway.clock SET skew = '1 hour'")
            for _ in range(3):
                assert await polls.once() == (0, 0, 0)
        assert polls.cursors[0].bounded
        assert sum([(await polls.once())[0] for _ in range(4)]) == 25


@pytest.mark.parametrize(("begun", "expected"), [(3, 3), (100, 6)])
async def test_runs_that_have_begun_go_first_and_new_starts_keep_a_share(
    space, store, begun, expected
):
    await space.sql(HOUR_OLD_WORK, 100, "{}")
    await space.sql(HOUR_OLD_WORK, begun, None)
    found = await workers.sweep_runs(store.database, await store.join(), [""], 8, 600)
    assert (len(found.runs), len(found.new_starts)) == (8, 8 - expected)


async def test_a_bounded_check_of_leases_still_finds_those_that_the_worker_asks_about(space, store):
    polls = Polls(store.database, await store.join())
    async with work_that_finished_under_an_old_snapshot(space, store, polls.worker):
        await polls.once()
        await polls.once()
        [id], cursor = await store.start(), polls.cursors[-1]
        await store.commit(polls.worker, store.turn(await store.load(id), tasks=[1], leased=True))
        held = await tasks.held(store.database, polls.worker.id, cursor, [f"{id}:1", f"{id}:2"])
        assert cursor.bounded and held == {f"{id}:1": False}


async def test_bounded_scans_find_rows_that_become_eligible_with_an_old_time(space, store):
    polls, database = Polls(store.database, await store.join(["", "old"])), store.database
    worker = polls.worker
    async with work_that_finished_under_an_old_snapshot(space, store, worker):
        [moved], [late] = await store.start(marker="old"), await store.start()
        late_turn = store.turn(await store.load(late), tasks=[1], leased=True)
        await store.commit(worker, store.turn(await store.load(moved), tasks=[1]), late_turn)
        hour_ago = "now() - interval '1 hour'"
        await space.sql(f"UPDATE driftway.runs SET due_at = {hour_ago} WHERE marker = 'old'")
        await space.sql(f"UPDATE driftway.tasks SET due_at = {hour_ago} WHERE marker = 'old'")
        await space.sql(f"UPDATE driftway.tasks SET deadline = {hour_ago} WHERE marker = ''")
        for _ in range(4):
            assert await polls.once() == (0, 0, 0)
        assert all(cursor.bounded for cursor in polls.cursors)

        await rollouts.upgrade(database, [moved], [1], WorkflowUpgraded("old", "", "me"))
        assert await polls.once() == (1, 1, 0)

        await tasks.release(database, worker.id, [f"{late}:1"])
        overdue = await workers.overdue(database, worker.id, polls.cursors[2])
        assert overdue.expired_tasks == [f"{late}:1"]

        row = await store.load(late)
        await store.commit(worker, replace(store.turn(row), wake_at=row.now - 3600))
        assert (await polls.once())[0] == 1
