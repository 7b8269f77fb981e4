"""The "Race rules" of docs/architecture.md, each at the level of the SQL that keeps it."""

import asyncio
import random

from driftway.model.events import WorkflowTerminated
from driftway.model.ids import new_id
from driftway.store.database import Transaction
from driftway.store.results import LeaseLost
from driftway.store.writes import runs, tasks, turns, workers
from driftway.store.writes.runs import MessageRefused
from driftway.store.writes.tasks import FinishedAttempt
from driftway.store.writes.turns import TurnOutcome
from tests.space import until
from tests.store.conftest import Store


async def test_of_two_turns_from_one_state_only_the_first_commits(space, store):
    first, second = await store.join(), await store.join()
    [id] = await store.start()
    row = await store.load(id)
    turn, rival = store.turn(row, tasks=[1]), store.turn(row, tasks=[1])
    assert await store.commit(first, turn) == [TurnOutcome.COMMITTED]
    assert await store.commit(second, rival) == [TurnOutcome.CONFLICT]
    assert await space.sql("SELECT seq, worker::text FROM driftway.history") == [(1, first.id)]
    assert len(await space.sql("SELECT FROM driftway.tasks")) == 1


async def test_a_commit_sent_again_after_a_lost_reply_learns_that_it_won(space, store):
    worker, [id] = await store.join(), await store.start()
    turn = store.turn(await store.load(id), tasks=[1], leased=True)
    await store.commit(worker, turn)
    assert TurnOutcome.CONFLICT not in await store.commit(worker, turn)
    assert len(await space.sql("SELECT FROM driftway.history")) == 1


async def test_a_start_and_a_message_sent_again_count_once(space, store):
    new = runs.NewRun(new_id(), "mine", "W", "q", "", "{}", None, None, reuse="never")
    for _ in range(2):
        assert [n.run for n in (await runs.start(store.database, [new], "w")).values()] == [new.id]
    assert await store.send("mine", "mine", message="m") == ["accepted", "duplicate", "RunReady"]
    worker = await store.join()
    await store.commit(worker, store.turn(await store.load(new.id)))
    assert await store.send("mine", message="m") == ["duplicate"]
    assert await space.sql("SELECT FROM driftway.inbox") == []


async def test_a_message_that_races_a_turn_is_never_left_without_a_due_time(space, store):
    worker, ids = await store.join(), await store.start(200)

    async def race(id):
        turn = store.turn(await store.load(id))
        await asyncio.gather(store.send(id), store.commit(worker, turn))

    for id in ids:
        await race(id)
    unread = await space.sql("SELECT sent - read, due_at IS NOT NULL FROM driftway.runs")
    assert unread == [(1, True)] * 200


async def test_a_close_over_an_unread_message_is_refused_and_gates_senders(store):
    worker, [id] = await store.join(), await store.start()
    turn = store.turn(await store.load(id), close=True)
    await store.send(id)
    assert await store.commit(worker, turn) == [TurnOutcome.UNREAD_MESSAGES]
    assert await store.send(id) == [MessageRefused.RUN_CLOSING]
    assert await store.commit(worker, store.turn(await store.load(id), close=True)) == [
        TurnOutcome.COMMITTED,
        "ResultReady",
    ]
    assert await store.send(id) == [MessageRefused.RUN_CLOSED]


async def test_a_run_is_woken_only_when_its_inbox_stops_being_empty(store):
    worker, [id] = await store.join(), await store.start()
    assert await store.send(id) == ["accepted", "RunReady"]
    turn = store.turn(await store.load(id))
    assert await store.send(id) == ["accepted"]
    assert await store.commit(worker, turn) == [TurnOutcome.COMMITTED_WITH_MORE_INPUT]


async def test_a_message_stays_in_the_inbox_across_continue_as_new(store):
    worker, [id] = await store.join(), await store.start()
    extras = turns.Extras(continuations=[turns.Continuation(id, new_id(), "{}", "{}")])
    turn = store.turn(await store.load(id), extras=extras)
    await store.send(id)
    assert set(await store.commit(worker, turn)) == {TurnOutcome.COMMITTED_WITH_MORE_INPUT}
    row = await store.load(id)
    assert (row.generation, row.inbox) == (1, ["{}"])


async def test_batches_over_the_same_runs_in_any_order_never_deadlock(space, store):
    """A batch is not retried, so a deadlock would raise `LockTimeoutError`."""
    worker, ids = await store.join(), await store.start(30)

    async def shuffle(seed):
        pick = random.Random(seed)
        for _ in range(25):
            chosen = pick.sample(ids, 20)
            if seed % 2:
                await store.send(*chosen)
            else:
                wants = [turns.LoadRequest(id, 10**6, False, None) for id in chosen]
                rows = await turns.load(store.database, wants)
                await store.commit(worker, *map(store.turn, pick.sample(rows, len(rows))))

    await asyncio.gather(*map(shuffle, range(6)))
    assert await space.sql("SELECT sum(sent) FROM driftway.runs") == [(3 * 25 * 20,)]


async def test_postgres_checks_the_marker_at_every_claim_and_commit(store):
    own, other = await store.join(["", "a"]), await store.join(["", "b"])
    [id] = await store.start(marker="a")
    turn = store.turn(await store.load(id), tasks=[1])
    assert await store.commit(other, turn) == [TurnOutcome.CONFLICT]
    assert await store.commit(own, turn) == [TurnOutcome.COMMITTED]
    assert (await tasks.claim(store.database, other.id, [f"{id}:1"])).tasks == []
    assert len((await tasks.claim(store.database, own.id, [f"{id}:1"])).tasks) == 1


async def test_a_worker_whose_lease_has_ended_writes_nothing(space, store):
    late, successor, [id] = await store.join(ttl=0), await store.join(), await store.start()
    await store.commit(late, store.turn(await store.load(id), tasks=[1], leased=True))
    key, database = f"{id}:1", store.database
    await workers.end_lease(database, successor.id, crashed=True)
    await workers.end_lease(database, late.id, crashed=True)
    await tasks.claim(database, successor.id, [key])

    assert await store.commit(late, store.turn(await store.load(id))) == LeaseLost()
    await tasks.finish(database, late.id, [FinishedAttempt(id, key, 1, '"late"', None, None)])
    await tasks.finish(
        database, successor.id, [FinishedAttempt(id, key, 2, '"wrong attempt"', None, None)]
    )
    assert await space.sql("SELECT attempt, crashes FROM driftway.tasks") == [(1, 1)]
    for _ in range(2):
        await tasks.finish(
            database, successor.id, [FinishedAttempt(id, key, 1, '"successor"', None, None)]
        )
    assert (await store.load(id)).inbox == ['"successor"']


async def test_a_terminated_run_fences_the_turn_that_is_in_flight(store):
    worker, [id] = await store.join(), await store.start()
    turn = store.turn(await store.load(id))
    await runs.end(store.database, [id], WorkflowTerminated())
    assert await store.commit(worker, turn) == [TurnOutcome.CONFLICT]


async def test_sweeps_share_overdue_runs_and_leave_fresh_ones_to_the_streams(space, store):
    worker, ids = await store.join(), await store.start(100)

    async def sweep():
        found = await workers.sweep_runs(store.database, worker, [""], 30, 600)
        return found.runs

    await space.sql("UPDATE driftway.runs SET due_at = now() + '1 minute'")
    assert await sweep() == []
    await space.sql("UPDATE driftway.clock SET skew = '2 minutes'")
    claimed = await asyncio.gather(*(sweep() for _ in range(5)))
    assert sorted(id for part in claimed for id in part) == sorted(ids)


FILL = """
WITH run AS (
    INSERT INTO driftway.runs (id, workflow_id, type, queue, marker, started_at, due_at, seq)
    SELECT gen_random_uuid(), n::text, 'W', 'q', '', now(), now() + '1 day', 1
    FROM generate_series(1, 20000) n RETURNING id
), history AS (
    INSERT INTO driftway.history (run_id, at, seq, events) SELECT id, now(), 1, '[]' FROM run
), inbox AS (
    INSERT INTO driftway.inbox (run_id, n, body) SELECT id, 1, '{}' FROM run
), receipts AS (
    INSERT INTO driftway.receipts (run_id, message_id) SELECT id, 'm' FROM run
)
INSERT INTO driftway.tasks (run_id, generation, step, key, queue, marker, name, call, due_at)
SELECT id, 0, 1, id || ':1', 'q', '', 'a', '{}', now() + '1 day' FROM run
"""
ROWS_READ = """
SELECT sum(pg_stat_get_xact_tuples_returned(oid))::bigint FROM pg_class
WHERE relnamespace = $1::text::regnamespace
"""


async def test_plans_made_on_empty_tables_still_read_only_tsuccessor_rows_once_they_are_full(
    space, store
):
    worker = await store.join()
    await space.sql("ANALYZE driftway.runs, driftway.tasks, driftway.inbox, driftway.history")

    async def run_to_completion():
        [id], database = await store.start(), store.database
        await store.send(id)
        await store.commit(worker, store.turn(await store.load(id), tasks=[1, 2]))
        await tasks.claim(database, worker.id, [f"{id}:1"])
        await tasks.load(database, [f"{id}:1"])
        await tasks.held(database, worker.id)
        await tasks.finish(
            database, worker.id, [FinishedAttempt(id, f"{id}:1", 1, "{}", None, None)]
        )
        await tasks.sweep(database, worker.id, ["q"], [""], ["a"], 10)
        await workers.sweep_runs(database, worker, [""], 10, 10)
        await workers.overdue(database, worker.id)
        last = store.turn(
            await store.load(id), close=True, extras=turns.Extras(needs_finalize=[id])
        )
        assert await store.commit(worker, last) == [TurnOutcome.COMMITTED, "ResultReady"]

    async with store.database.connection() as connection:
        store = Store(Transaction(store.database, connection))  # Plans belong to a connection.
        for _ in range(7):
            await run_to_completion()
        await space.sql(FILL)
        async with connection.transaction():
            before = await connection.fetchval(ROWS_READ, space.namespace)
            await run_to_completion()
            assert 0 < await connection.fetchval(ROWS_READ, space.namespace) - before < 500


async def test_a_statement_whose_connection_is_cut_is_sent_again(space, store):
    [id] = await store.start()
    async with store.database.connection() as holder, holder.transaction():
        await holder.execute(f"SELECT FROM {space.namespace}.runs FOR UPDATE")
        sending = asyncio.create_task(store.send(id))
        cut = """
            SELECT pg_terminate_backend(pid) FROM pg_stat_activity
            WHERE $1 = ANY (pg_blocking_pids(pid))
        """
        await until(lambda: space.sql(cut, holder.get_server_pid()))
    assert await sending == ["accepted", "RunReady"]
