"""The fence holds when Postgres gives out turn and inbox numbers a second time."""

from driftway.model.ids import new_id
from driftway.model.status import Block
from driftway.store.routines import current_routines
from driftway.store.writes import runs, turns
from driftway.store.writes.turns import RefusalOutcome, TurnOutcome


async def test_a_turn_that_follows_a_lost_turn_is_rejected(space, store):
    worker, [id] = await store.join(), await store.start()
    first = await store.load(id)
    await store.commit(worker, store.turn(first))
    stale = await store.load(id)
    await space.sql("WITH lost AS (DELETE FROM driftway.history) UPDATE driftway.runs SET seq = 0")
    await store.commit(worker, store.turn(first))

    assert await store.commit(worker, store.turn(stale)) == [TurnOutcome.CONFLICT]
    block = Block("Error", "message", "file:1", "f")
    outcomes, _ = await turns.refuse(store.database, "code", [(stale, block)])
    assert outcomes == {id: RefusalOutcome.CONFLICT}
    assert await store.commit(worker, store.turn(await store.load(id))) == [TurnOutcome.COMMITTED]


async def test_a_turn_that_read_a_lost_message_does_not_consume_another(space, store):
    worker, [id] = await store.join(), await store.start()
    await store.send(id)
    stale = store.turn(await store.load(id))
    await space.sql("WITH lost AS (DELETE FROM driftway.inbox) UPDATE driftway.runs SET sent = 0")
    assert await store.commit(worker, stale) == [TurnOutcome.CONFLICT]
    await store.send(id)
    assert await store.commit(worker, stale) == [TurnOutcome.CONFLICT]
    assert len((await store.load(id)).inbox) == 1


LAST_LOCKER = "SELECT xmax::text FROM driftway.clock"
"""A commit waits for standbys only if it wrote, and `await_standbys` writes by locking this row."""


async def test_a_repeated_start_writes_so_that_it_waits_for_standbys(space, store):
    id = new_id()
    new = [runs.NewRun(id, id, "W", "q", "", '{"args":[]}', None, None)]
    before = await space.sql(LAST_LOCKER)
    await runs.start(store.database, new, "watcher")
    assert await space.sql(LAST_LOCKER) == before
    await runs.start(store.database, new, "watcher")
    assert await space.sql(LAST_LOCKER) != before


async def test_a_write_resent_after_a_lost_connection_waits_for_standbys(space, store):
    await space.sql("CREATE SEQUENCE driftway.attempts")
    before = await space.sql(LAST_LOCKER)
    # It changes nothing, and its first attempt ends its own connection.
    await store.database.fetch("""
        WITH nothing AS (DELETE FROM driftway.inbox)
        SELECT pg_terminate_backend(pg_backend_pid()), pg_sleep(10)
        WHERE nextval('driftway.attempts') = 1""")
    assert await space.sql(LAST_LOCKER) != before


def test_reads_are_told_from_writes():
    routines = current_routines()

    def writes(statement):
        return routines.may_write(routines.qualify(statement, "shop"))

    assert writes("SELECT * FROM driftway.finish_tasks($1)")
    assert writes("DELETE FROM driftway.schedules")
    assert not writes("SELECT * FROM driftway.poll_results($1, $2)")
    assert not writes("SELECT driftway.epoch_seconds(driftway.now())")
