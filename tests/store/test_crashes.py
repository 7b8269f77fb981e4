"""Blame for crashes, and recovery past locked rows, with no worker process in between."""

import contextlib
import random

import pytest

from driftway.model.events import WorkflowTimedOut
from driftway.store.locked_runs import skipping_locked
from driftway.store.writes import quarantine, runs, tasks, workers
from driftway.worker.isolation import MAX_GROUP, split
from driftway.workflow import Workflow
from tests.space import until


async def leased_tasks(store, worker, count=1):
    """Start a run with tasks that this worker holds. Return its id."""
    [id] = await store.start()
    await store.commit(worker, store.turn(await store.load(id), tasks=range(count), leased=True))
    return id


async def expire(store, worker):
    await workers.renew(store.database, worker.id, -1)
    return await workers.end_lease(store.database, worker.id, crashed=True)


@contextlib.asynccontextmanager
async def holding(store, *ids):
    async with store.database.transaction() as transaction:
        await transaction.fetch("SELECT driftway.lock_runs($1)", ids)
        yield


async def claim(store, worker, group):
    keys = [each.key for each in group]
    if group[0].kind == "run":
        return await quarantine.claim_runs(store.database, keys, 600)
    return await quarantine.claim_tasks(store.database, worker.id, keys)


async def crash_in_isolation(store, culprit):
    """Isolate groups as a worker does, until the culprit kills it. Return the worker's lease."""
    worker, database = await store.join(), store.database
    found = await quarantine.candidates(database, worker.id, 2 * MAX_GROUP)
    cohort = [each for each in found if each.crash_group == found[0].crash_group]
    for group in split(cohort):
        keys = await claim(store, worker, group)
        await quarantine.begin_isolation(database, worker.id, keys, alone=True)
        if culprit in keys:
            return worker, await expire(store, worker)
        await quarantine.end_isolation(database, worker.id, [])
    raise AssertionError("The culprit was not among the likeliest candidates.")


async def candidates_of(store, kind, count):
    if kind == "run":
        keys = await store.start(count)
    else:
        id = await leased_tasks(store, await store.join(), count)
        keys = [f"{id}:{n}" for n in range(count)]
        await store.database.fetch("UPDATE driftway.tasks SET worker = NULL")
    await store.database.fetch(f"UPDATE driftway.{kind}s SET crashes = 2, due_at = now()")
    return keys


@pytest.mark.parametrize("kind", ["task", "run"])
async def test_one_culprit_among_a_thousand_is_quarantined_after_nine_more_crashes(store, kind):
    culprit = random.Random(1).choice(await candidates_of(store, kind, 1000))
    quarantined = [(await crash_in_isolation(store, culprit))[1].quarantined for _ in range(9)]
    assert [len(each) for each in quarantined] == [0] * 8 + [1]
    assert quarantined[-1][0].workflow_id == culprit[:36]


@pytest.mark.parametrize("kind", ["task", "run"])
async def test_a_worker_that_was_alive_after_all_lifts_the_quarantine(space, store, kind):
    [key] = await candidates_of(store, kind, 1)
    await crash_in_isolation(store, key)
    worker, ended = await crash_in_isolation(store, key)
    assert ended.quarantined
    await quarantine.retract_crash(store.database, worker.id)
    assert await space.sql("SELECT status, struck FROM driftway.runs") == [("running", False)]
    found = await space.sql("SELECT struck, fatal, failure FROM driftway.tasks")
    assert found == ([(False, None, None)] if kind == "task" else [])


async def test_only_the_crash_that_was_none_is_taken_back_and_only_once(space, store):
    dead, alive = await store.join(), await store.join()
    id = await leased_tasks(store, dead)
    await expire(store, dead)
    await tasks.claim(store.database, alive.id, [f"{id}:0"])
    await expire(store, alive)
    assert await space.sql("SELECT crashes FROM driftway.tasks") == [(2,)]
    for _ in range(2):
        await quarantine.retract_crash(store.database, alive.id)
        assert await space.sql("SELECT crashes FROM driftway.tasks") == [(1,)]


async def test_suspicion_is_cleared_only_by_the_worker_that_runs_the_task(space, store):
    [key] = await candidates_of(store, "task", 1)
    worker, other = await store.join(), await store.join()
    await quarantine.claim_tasks(store.database, worker.id, [key])
    for clearing, crashes in ((other, 2), (worker, 0)):
        await quarantine.clear_suspicion(store.database, clearing.id, [key])
        assert await space.sql("SELECT crashes FROM driftway.tasks") == [(crashes,)]


async def test_a_held_run_delays_only_its_own_part_of_a_recovery(space, store):
    dead, alive, database = await store.join(), await store.join(), store.database
    held = await leased_tasks(store, dead, 2)
    await leased_tasks(store, dead)
    await space.sql(f"UPDATE driftway.tasks SET cancelled = true WHERE key = '{held}:0'")
    async with holding(store, held):
        await expire(store, dead)
        assert list(await tasks.held(database, dead.id)) == [f"{held}:0"]
    assert (await workers.overdue(database, alive.id)).expired_workers == [dead.id]
    await workers.end_lease(database, dead.id, crashed=True)
    assert await space.sql("SELECT worker, crashes FROM driftway.tasks") == [(None, 1)] * 2
    assert len((await store.load(held)).inbox) == 1
    assert (await workers.overdue(database, alive.id)).expired_workers == []


async def test_more_than_a_page_of_held_runs_hides_no_other_timeout(space, store):
    worker, database = await store.join(), store.database
    *held, free = await store.start(502)
    await space.sql("UPDATE driftway.runs SET deadline = now() - interval '1 hour'")
    await space.sql(f"UPDATE driftway.runs SET deadline = now() WHERE id = '{free}'")

    async def time_out(ids):
        await runs.end(database, ids, WorkflowTimedOut())

    async with holding(store, *held):
        assert (await workers.overdue(database, worker.id)).expired_runs == [free]
        assert await skipping_locked(time_out, [held[0], free, held[1]]) == held[:2]
    closed = await space.sql("SELECT id::text FROM driftway.runs WHERE closed_at IS NOT NULL")
    assert closed == [(free,)]


class Quick(Workflow):
    async def handle(self) -> int:
        return 1


async def test_a_held_blocked_run_does_not_keep_a_new_build_from_starting(space, store, client):
    held, free = await client.start(Quick), await client.start(Quick)
    await space.sql("UPDATE driftway.runs SET status = 'blocked', block = '{}', refused = '{old}'")
    [(id,)] = await space.sql(f"SELECT id FROM driftway.runs WHERE workflow_id = '{held.id}'")
    completed = "SELECT workflow_id FROM driftway.runs WHERE status = 'completed'"
    async with contextlib.AsyncExitStack() as stack:
        async with holding(store, id):
            await stack.enter_async_context(space.worker(Quick))
            assert await until(lambda: space.sql(completed)) == [(free.id,)]
        await until(lambda: space.sql(f"{completed} AND id = '{id}'"))
