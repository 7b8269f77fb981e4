"""The routines that lease tasks and grant permits, called with no worker in between."""

import asyncio
import random
from collections import Counter

from driftway.model.ids import new_id
from driftway.store.constants import REMOVE_LIMIT
from driftway.store.reads import demand
from driftway.store.writes import quarantine, queue_limits, tasks, turns, workers

BACKLOG = """
INSERT INTO driftway.tasks
    (run_id, key, generation, step, queue, marker, name, call, limit_key, due_at)
SELECT $1::text::uuid, $1 || ':' || $2 || ':' || n, 0, n, 'q', '', 'a', '{}', $2,
       driftway.now() - interval '1 hour'
FROM generate_series(1, $3) n
"""
INDEX_READS = """
SELECT sum(pg_stat_get_xact_tuples_returned(indexrelid))
       + pg_stat_get_xact_tuples_returned('driftway.tasks'::regclass)
FROM pg_index WHERE indrelid = 'driftway.tasks'::regclass
"""


async def backlog(store, **counts):
    for key, count in counts.items():
        await store.database.fetch(BACKLOG, new_id(), key.strip("_"), count)


async def limit(database, concurrency=None, per_key=None, rate=None, period=None):
    await queue_limits.set_limits(database, "q", concurrency, per_key, rate, period)


async def sweep(database, worker, count=100):
    found = await tasks.sweep(database, worker.id, ["q"], [""], ["a"], count)
    return found.tasks


async def isolate(database, worker):
    found = await quarantine.candidates(database, worker.id, 8)
    return await quarantine.claim_tasks(database, worker.id, [each.key for each in found])


def keys(claimed):
    return [task.key.split(":")[1] for task in claimed]


async def test_a_huge_backlog_neither_starves_other_keys_nor_is_read(store):
    worker, database = await store.join(), store.database
    await limit(database, concurrency=1, per_key=5)
    assert await sweep(database, worker) == []  # Plans are made while the table is empty.
    await backlog(store, big=20_000, _=2, x=2, y=1)
    order = []
    for _ in range(8):
        claimed = await sweep(database, worker)
        order += keys(claimed)
        await queue_limits.release_permits(database, [task.permit for task in claimed])
    assert order == ["", "big", "x", "y", "", "big", "x", "big"]

    await limit(database, concurrency=REMOVE_LIMIT)
    await backlog(store, z=1, _=1)
    async with database.transaction() as transaction:
        [(before,)] = await transaction.fetch(INDEX_READS)
        assert Counter(keys(await sweep(transaction, worker))) == {"big": 5, "z": 1, "": 1}
        [(after,)] = await transaction.fetch(INDEX_READS)
    assert 7 <= after - before < 200


async def test_a_freed_key_is_found_wherever_it_lies_among_full_ones(store):
    worker, database = await store.join(), store.database
    await backlog(store, **dict.fromkeys(("A", "Z", "a", "a b", "ab", "b", "é"), 4))
    claimed = await sweep(database, worker)
    assert len(claimed) == 7
    for freed in ([0], [6], [2, 3], [1, 4, 5], [0, 3, 6]):
        await queue_limits.release_permits(database, [claimed[n].permit for n in freed])
        again = {keys([notice])[0]: notice for notice in await sweep(database, worker)}
        assert set(again) == set(keys([claimed[n] for n in freed]))
        claimed = [again.get(keys([notice])[0], notice) for notice in claimed]


async def test_a_new_limit_counts_a_lease_that_is_not_yet_committed(store):
    worker, database = await store.join(), store.database
    first, second = [await store.load(id) for id in await store.start(2)]
    async with database.transaction() as transaction:
        leasing = type(store)(transaction)
        assert await leasing.commit(worker, store.turn(first, tasks=[1], leased=True)) == [
            turns.TurnOutcome.COMMITTED
        ]
        setting = asyncio.create_task(limit(database, concurrency=1))
        assert not (await asyncio.wait([setting], timeout=0.1))[0]
    await setting
    turn = store.turn(second, tasks=[1], leased=True)
    assert (await turns.commit(database, worker.id, [turn])).withheld
    assert (await tasks.claim(database, worker.id, [f"{second.id}:1"])).needs_sweep
    assert await sweep(database, worker) == []
    assert list(await tasks.held(database, worker.id)) == [f"{first.id}:1"]

    await limit(database, concurrency=REMOVE_LIMIT)
    assert (await turns.commit(database, worker.id, [turn])).withheld  # Resent after a lost reply.


async def test_racing_sweeps_share_one_limit_and_an_ended_lease_frees_its_permits(store):
    fleet, database = [await store.join() for _ in range(5)], store.database
    await limit(database, concurrency=7, per_key=3)
    await backlog(store, a=50, b=50, c=50)
    claims = await asyncio.gather(*(sweep(database, worker, 2) for worker in fleet))
    assert sorted(map(len, claims)) == [0, 1, 2, 2, 2]
    await workers.end_lease(database, fleet[list(map(len, claims)).index(2)].id, crashed=False)
    assert len(await sweep(database, await store.join())) == 2


async def test_a_rate_holds_in_every_window_and_not_only_in_fixed_ones(store):
    worker, database = await store.join(), store.database
    await limit(database, rate=5, period=1000)
    await backlog(store, _=100)
    counts = []
    for count in (2, 100, 100, 100, 100, 100):
        counts.append(len(await sweep(database, worker, count)))
        await database.fetch("UPDATE driftway.clock SET skew = skew + interval '400 seconds'")
    assert counts == [2, 3, 0, 2, 3, 0]


async def test_a_poison_candidate_obeys_the_limit_and_has_a_permit_reserved(store):
    worker, database = await store.join(), store.database
    await limit(database, concurrency=1)
    await backlog(store, _=3)
    [running] = await sweep(database, worker)
    await database.fetch(
        "UPDATE driftway.tasks SET crashes = 2 WHERE key = "
        "(SELECT max(key) FROM driftway.tasks WHERE worker IS NULL)"
    )
    assert await isolate(database, worker) == []
    await queue_limits.release_permits(database, [running.permit])
    assert await sweep(database, worker) == []
    assert len(await isolate(database, worker)) == 1
    assert await sweep(database, worker) == []


async def test_only_work_that_could_get_a_permit_counts_as_demand(store):
    worker, database = await store.join(), store.database

    async def wanted():
        [found] = await demand.read(database)
        return found.ready, found.running, found.soon

    await backlog(store, _=10, a=100, b=100)
    assert await wanted() == (12, 0, 0)
    await limit(database, concurrency=4)
    assert await wanted() == (4, 0, 0)
    await sweep(database, worker)
    assert await wanted() == (0, 4, 0)
    await limit(database, concurrency=REMOVE_LIMIT, rate=1, period=30)
    await sweep(database, worker)
    assert await wanted() == (0, 5, 1)


async def test_poison_candidates_on_a_paused_queue_hide_no_other_queues(store):
    worker, database = await store.join(), store.database
    await limit(database, concurrency=0)
    await backlog(store, _=20, other=1)
    await database.fetch("UPDATE driftway.workers SET queues = '{q,r}'")
    await database.fetch("UPDATE driftway.tasks SET crashes = 3")
    await database.fetch("UPDATE driftway.tasks SET crashes = 2, queue = 'r' WHERE limit_key > ''")
    assert [key.split(":")[1] for key in await isolate(database, worker)] == ["other"]


async def test_a_limit_that_is_set_as_a_lease_ends_leaves_no_permit_behind(store):
    leaving, database = await store.join(), store.database
    await backlog(store, _=1)
    assert len(await sweep(database, leaving)) == 1
    async with database.transaction() as transaction:
        await workers.end_lease(transaction, leaving.id, crashed=False)
        setting = asyncio.create_task(limit(database, concurrency=1))
        await asyncio.wait([setting], timeout=0.1)
    await setting
    assert len(await sweep(database, await store.join())) == 1


async def test_no_permit_is_reserved_for_a_poison_candidate_whose_key_is_full(store):
    worker, database = await store.join(), store.database
    await limit(database, concurrency=3)
    await backlog(store, a=3)
    assert keys(await sweep(database, worker)) == ["a"]
    await database.fetch("UPDATE driftway.tasks SET crashes = 2 WHERE worker IS NULL")
    await backlog(store, b=1, c=1)
    assert keys(await sweep(database, worker)) == ["b", "c"]


async def test_sweeps_fill_every_free_permit_and_exceed_no_limit(store):
    worker, database, chance = await store.join(), store.database, random.Random(7)
    waiting, running = Counter(), []
    for _ in range(25):
        concurrency, per_key = chance.randint(1, 20), chance.randint(1, 5)
        await limit(database, concurrency, per_key)
        added = {key: chance.randint(1, 6) for key in chance.sample(["", *"abcd"], 2)}
        await backlog(store, **added)
        waiting.update(added)
        chance.shuffle(running)
        ended = [running.pop() for _ in range(chance.randint(0, len(running)))]
        await queue_limits.release_permits(database, [task.permit for task in ended])
        await database.fetch(
            "DELETE FROM driftway.tasks WHERE key = ANY ($1)", [task.key for task in ended]
        )

        in_use = Counter(keys(running))
        allowed = Counter({k: min(n, per_key - in_use[k]) if k else n for k, n in waiting.items()})
        expected = max(min((+allowed).total(), concurrency - len(running)), 0)
        leased = []
        while found := await sweep(database, worker, count := chance.randint(1, 12)):
            assert len(found) <= count
            leased += found
        assert len(leased) == expected
        assert Counter(keys(leased)) <= +allowed
        waiting.subtract(keys(leased))
        running += leased


async def test_one_sweep_serves_keys_round_robin_and_each_key_oldest_first(store):
    worker, database = await store.join(), store.database
    await limit(database, per_key=10)
    await backlog(store, a=5, b=5, c=5)
    await database.fetch("UPDATE driftway.tasks SET due_at = now() - step * interval '1 hour'")
    leased = await sweep(database, worker, 4) + await sweep(database, worker, 5)
    order = ["".join(task.key.split(":")[1:]) for task in leased]
    assert order == ["a5", "b5", "c5", "a4", "b4", "c4", "a3", "b3", "c3"]


async def test_a_locked_task_does_not_hold_up_other_keys(store):
    worker, database = await store.join(), store.database
    await backlog(store, a=1, b=1)
    async with database.transaction() as transaction:
        await transaction.fetch("SELECT FROM driftway.tasks WHERE limit_key = 'a' FOR UPDATE")
        assert keys(await sweep(database, worker, 1)) == ["b"]


async def test_only_isolation_leases_a_poison_candidate(store):
    worker, database = await store.join(), store.database
    await backlog(store, _=1)
    [(key,)] = await database.fetch("UPDATE driftway.tasks SET crashes = 2 RETURNING key")
    assert (await tasks.claim(database, worker.id, [key])).tasks == []
    assert await sweep(database, worker) == []
    assert await isolate(database, worker) == [key]
    assert list(await tasks.held(database, worker.id)) == [key]
