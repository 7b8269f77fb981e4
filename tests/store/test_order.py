"""The order in which sweeps take runs and tasks, with no worker in between."""

import asyncio
import random
from collections import Counter

import pytest

from driftway.model.events import WorkflowTerminated
from driftway.model.ids import new_id
from driftway.store.constants import AGEING_PERIOD, AGEING_SECONDS
from driftway.store.database import Transaction
from driftway.store.scan_cursor import ScanCursor
from driftway.store.writes import queue_limits, runs, tasks, workers

RUNS = """
INSERT INTO driftway.runs
    (id, workflow_id, type, queue, marker, start, started_at, due_at, priority, limit_key)
SELECT id, id, 'W', 'q', $6, CASE WHEN $5 THEN '{}' END, now(),
       now() - make_interval(secs => $4), $2, $3
FROM unnest($1::uuid[]) id
"""
TASKS = """
INSERT INTO driftway.tasks
    (run_id, key, generation, step, queue, marker, name, call, due_at, priority, {}, is_new)
SELECT id, id, 0, 1, 'q', $6, 'a', '{{}}', now() - make_interval(secs => $4), $2, $3, $5
FROM unnest($1::uuid[]) id
"""
INDEX_READS = """
SELECT sum(pg_stat_get_xact_tuples_returned(indexrelid)) FROM pg_index
WHERE indrelid IN ('driftway.tasks'::regclass, 'driftway.runs'::regclass)
"""
KINDS = ["runs", "tasks", "tasks of a limited queue", "tasks with a limit key"]
MARKERS = ["", "other"]


class Backlog:
    """Waiting work of one kind, in which each run or task has a label."""

    def __init__(self, database, worker, kind):
        self.database, self.worker, self.kind = database, worker, kind
        self.labels, self.cursor = {}, ScanCursor()

    async def add(self, label, count, priority=0, key="", age=1, new=True, marker=""):
        ids = [new_id() for _ in range(count)]
        self.labels |= dict.fromkeys(ids, label)
        column = "limit_key" if self.kind == "tasks with a limit key" else "run_key"
        insert = RUNS if self.kind == "runs" else TASKS.format(column)
        await self.database.fetch(insert, ids, priority, key, age, new, marker)

    async def take(self, count, database=None):
        database, worker = database or self.database, self.worker
        if self.kind == "runs":
            found = await workers.sweep_runs(database, worker, MARKERS, count, 600, self.cursor)
            return [self.labels[id] for id in found.runs]
        claim = await tasks.sweep(database, worker.id, ["q"], MARKERS, ["a"], count, self.cursor)
        return [self.labels[task.key] for task in claim.tasks]


async def backlog_of(store, kind):
    if kind in KINDS[2:]:
        await queue_limits.set_limits(store.database, "q", 10_000, 10_000, None, None)
    return Backlog(store.database, await store.join(MARKERS), kind)


async def set_key(store, key, concurrency=None, rate=None, open_runs=None, weight=None):
    period = rate and 3600
    await queue_limits.set_key_limits(
        store.database, "q", key, concurrency, rate, period, open_runs, weight
    )


@pytest.mark.parametrize("kind", KINDS)
async def test_no_sweep_takes_work_while_a_higher_priority_waits(store, kind):
    backlog, chance = await backlog_of(store, kind), random.Random(kind)
    for _ in range(25):
        priority, key = chance.choice([-100, -3, 0, 1, 100]), chance.choice(["", "a", "b"])
        new, marker = chance.random() < 0.5, chance.choice(MARKERS)
        await backlog.add(priority, chance.randint(1, 6), priority, key, 1, new, marker)
    taken = []
    while batch := await backlog.take(chance.randint(1, 9)):
        taken += sorted(batch, reverse=True)
    assert taken == sorted(backlog.labels.values(), reverse=True)


@pytest.mark.parametrize("kind", KINDS)
async def test_a_low_priority_that_has_waited_long_gets_a_share(store, kind):
    backlog = await backlog_of(store, kind)
    await backlog.add("aged", 5, -10, "a", age=AGEING_SECONDS + 1)
    await backlog.add("high", 40, 10, "a")
    taken = [label for _ in range(2 * AGEING_PERIOD) for label in await backlog.take(1)]
    assert taken == (["high"] * (AGEING_PERIOD - 1) + ["aged"]) * 2


@pytest.mark.parametrize("kind", KINDS)
async def test_keys_share_by_weight_whatever_the_size_of_a_sweep(store, kind):
    backlog = await backlog_of(store, kind)
    await set_key(store, "heavy", weight=3)
    for age, key in enumerate(["", "light", "heavy"], 1):
        await backlog.add(key, 200, key=key, age=age)
    for size, sweeps in (1, 10), (2, 5), (50, 1), (7, 5):
        taken = Counter([label for _ in range(sweeps) for label in await backlog.take(size)])
        share = size * sweeps // 5
        assert taken == {"": share, "light": share, "heavy": 3 * share}


async def test_tasks_of_runs_that_have_begun_go_first_and_new_starts_keep_a_share(store):
    backlog = await backlog_of(store, "tasks")
    await backlog.add("new", 50, age=9)
    await backlog.add("begun", 50, new=False)
    assert Counter(await backlog.take(8)) == {"begun": 6, "new": 2}


@pytest.mark.parametrize("kind", KINDS[:2])
async def test_finding_work_does_not_read_the_backlog_that_it_overtakes(store, kind):
    backlog = await backlog_of(store, kind)
    await backlog.add("low", 1000, -1, age=9)
    await backlog.add("big", 1000, key="big", age=9)
    for label, priority, key in ("urgent", 5, ""), ("small", 0, "small"), ("plain", 0, ""):
        await backlog.add(label, 1, priority, key)
    async with store.database.connection() as connection, connection.transaction():
        transaction = Transaction(store.database, connection)
        [(before,)] = await transaction.fetch(INDEX_READS)
        taken = await backlog.take(1, transaction) + await backlog.take(3, transaction)
        [(after,)] = await transaction.fetch(INDEX_READS)
    assert Counter(taken) == {"urgent": 1, "small": 1, "plain": 1, "big": 1}
    assert after - before < 100


async def test_racing_sweeps_never_open_more_of_a_keys_runs_than_it_may(store):
    backlog = await backlog_of(store, "runs")
    await queue_limits.set_limits(store.database, "q", None, None, None, None, open_runs=2)
    await set_key(store, "own", open_runs=5)
    for key in ("own", "default", ""):
        await backlog.add(key, 20, key=key)
    batches = [*await asyncio.gather(*(backlog.take(8) for _ in range(6))), await backlog.take(99)]
    assert sum(map(Counter, batches), Counter()) == {"own": 5, "default": 2, "": 20}

    rows = [await store.load(id) for id, key in backlog.labels.items() if key == "default"]
    assert Counter(row.status for row in rows) == {"running": 2, "delayed": 18}
    first = next(row.id for row in rows if row.status == "running")
    await runs.end(store.database, [first], WorkflowTerminated())
    assert await backlog.take(99) == ["default"]

    # A worker died with its claims. Those runs fill the limit, and must be claimed again.
    await store.database.fetch("UPDATE driftway.clock SET skew = '1 hour'")
    assert Counter(await backlog.take(99)) == {"own": 5, "default": 2, "": 20}


async def test_a_keys_own_concurrency_and_rate_replace_the_queues_limit_per_key(store):
    backlog = Backlog(store.database, await store.join(MARKERS), "tasks with a limit key")
    await set_key(store, "wide", concurrency=4)
    await set_key(store, "paused", concurrency=0)
    await set_key(store, "rated", concurrency=9, rate=3)
    for key in ("a", "wide", "paused", "rated"):
        await backlog.add(key, 10, key=key)
    taken = [label for _ in range(12) for label in await backlog.take(1)]
    assert Counter(taken) == {"a": 1, "wide": 4, "rated": 3}
    assert [limits.held for limits in await queue_limits.limits(store.database)] == [32]
    await store.database.fetch("UPDATE driftway.clock SET skew = '61 minutes'")
    assert await backlog.take(99) == ["rated"] * 3
