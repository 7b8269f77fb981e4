"""Large payloads, from the call that sends one to the pruning of its last run."""

import hashlib
import zlib

import asyncpg
import pytest
from msgspec import Raw

from driftway.client import BlobError, RunBlockedError, SealedError
from driftway.model.events import Start
from driftway.model.ids import new_id
from driftway.model.limits import MIB, PAYLOAD_BYTES
from driftway.store.blobs import writing
from driftway.store.writes import runs
from tests.e2e.blobs import documents
from tests.e2e.blobs.documents import Again, Chat, Courier, Folder, Mirror, Relay, UntilLong, noise
from tests.e2e.plugins.keys import BOTH, NEW, OLD
from tests.space import until

LARGE = noise(2 * MIB + 1)
TABLES = ("blobs", "blob_references")


def crc(text):
    return zlib.crc32(text.encode())


async def counts(space):
    return [(await space.sql(f"SELECT count(*) FROM driftway.{table}"))[0][0] for table in TABLES]


async def wait_a_day(space):
    await space.sql("UPDATE driftway.clock SET skew = skew + '25 hours'")


def worker(space, **options):
    return space.worker(documents, queues=["default", "far"], **options)


@pytest.mark.long
async def test_a_large_value_passes_through_every_kind_of_step(space, client, cache):
    text = noise(5 * MIB)
    async with (
        space.worker(documents, queues=["default"], cache=cache),
        space.worker(documents.reverse_far, queues=["far"]),
    ):
        run = await client.start(Relay, text, True)
        assert await run.result() == text[::-1]
    [(longest,)] = await space.sql("SELECT max(octet_length(events)) FROM driftway.history")
    assert longest < 2000
    assert "(blob " in (await run.describe()).result
    assert bytes((await run.export()).turns[-1].events[-1].result) == f'"{text[::-1]}"'.encode()
    await client.admin.prune(0)
    assert await counts(space) == [0, 0]


@pytest.mark.long
async def test_messages_are_encrypted_and_their_ids_reveal_nothing(space):
    other = LARGE[::-1]
    async with space.client(payload_codec=OLD) as client, worker(space, payload_codec=OLD):
        runs = [await client.start(Folder) for _ in range(2)]
        for run in runs:
            await run.signal("put", LARGE)
        assert await run.update(Folder.swap, other) == LARGE
        assert await run.query(Folder.sums) == [crc(other)]
        async with space.client() as keyless:
            with pytest.raises(SealedError):
                await keyless.run(run.id).export()
            with pytest.raises(SealedError):
                await keyless.start(Mirror, LARGE)
    blobs = await space.sql("SELECT replace(id::text, '-', ''), data FROM driftway.blobs")
    assert len(blobs) == 4  # Even the two equal signals look unrelated.
    for id, data in blobs:
        assert id == hashlib.sha256(data).hexdigest()[:32]
        assert OLD.decode(data.partition(b"\n")[2])


async def test_a_shared_blob_goes_with_its_last_run(space, client):
    first, second = [await client.start(Mirror, LARGE) for _ in range(2)]
    assert await counts(space) == [1, 2]
    await first.terminate()
    await wait_a_day(space)
    await client.admin.prune(0)
    assert await counts(space) == [1, 1]
    async with worker(space):
        assert await second.result() == LARGE[::-1]
    await client.admin.prune(0)
    assert await counts(space) == [0, 0]


@pytest.mark.parametrize("earlier_release", [False, True])
@pytest.mark.long
async def test_a_schedule_keeps_its_arguments_and_so_do_its_runs(space, client, earlier_release):
    await client.schedules.create("daily", Mirror, LARGE, every=10**7)
    await wait_a_day(space)
    await client.admin.prune(0)
    run = await client.schedules.trigger("daily")
    if earlier_release:  # It starts the run, and records no reference.
        await space.sql(
            "DELETE FROM driftway.blob_references USING driftway.runs WHERE holder = id"
        )
    await client.schedules.delete("daily")
    await client.admin.prune(0)
    async with worker(space):
        assert await client.run(run.id).result() == LARGE[::-1]
    await client.admin.prune(0)
    assert await counts(space) == [0, 0]


@pytest.mark.parametrize("isolation", ["read_committed", "repeatable_read"])
@pytest.mark.long
async def test_an_open_transaction_keeps_its_blob_and_a_rollback_leaves_none(
    space, client, isolation
):
    connection = await asyncpg.connect(space.servers.database_url)
    try:
        async with connection.transaction(isolation=isolation):
            await connection.execute("SELECT 1")
            run = await client.start(Mirror, LARGE, connection=connection)
            await wait_a_day(space)
            await client.admin.prune(0)
        undone = connection.transaction(isolation=isolation)
        await undone.start()
        await client.start(Mirror, LARGE + "!", connection=connection)
        await undone.rollback()
    finally:
        await connection.close()
    await client.admin.prune(0)
    assert await counts(space) == [2, 1]
    await wait_a_day(space)
    await client.admin.prune(0)
    assert await counts(space) == [1, 1]
    assert bytes((await run.export()).start.args) == f'["{LARGE}"]'.encode()


@pytest.mark.long
async def test_a_reset_run_keeps_what_the_pruned_one_had(space, client):
    async with worker(space):
        run = await client.start(Folder)
        for text in (LARGE, LARGE[::-1]):
            await run.signal(Folder.put, text)
            await run.query(Folder.sums)
    turns = (await run.history())[-1].turn
    await run.reset(turns - 1)
    await wait_a_day(space)
    assert await client.admin.prune(0) == 1
    async with worker(space):
        assert await run.query(Folder.sums) == [crc(LARGE), crc(LARGE[::-1])]


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        ("DELETE FROM driftway.blobs", "missing"),
        ("UPDATE driftway.blobs SET data = 'x'", "corrupt"),
    ],
)
async def test_a_damaged_blob_blocks_only_its_run_until_it_is_restored(
    space, client, damage, cause
):
    run = await client.start(Mirror, LARGE)
    await space.sql(damage)
    others = [await client.start(Mirror, text) for text in ("ab", LARGE + "!")]
    async with worker(space):
        with pytest.raises(RunBlockedError, match=f"The blob [0-9a-f]+ is {cause}"):
            await run.result()
        assert [await each.result() for each in others] == ["ba", "!" + LARGE[::-1]]
        with pytest.raises(BlobError, match=cause):
            await run.export()
        await client.start(Mirror, LARGE)  # The same value has the same blob.
        await run.repair()
        assert await run.result() == LARGE[::-1]


@pytest.mark.long
async def test_tasks_completions_and_signals_between_runs_take_large_values(space, client):
    documents.TOKENS.clear()
    async with worker(space):
        task = await client.start(documents.reverse_far, kwargs={"text": LARGE})
        assert await task.result() == LARGE[::-1]
        folder = await client.signal_with_start(Folder, id="f", signal="put", signal_args=[LARGE])
        courier = await client.start(Courier, "f")
        [token] = await until(lambda: documents.TOKENS)
        await client.complete_activity(token, LARGE + "!")
        await courier.result()
    await wait_a_day(space)
    assert await client.admin.prune(0) == 2
    async with worker(space):
        assert await folder.query(Folder.sums) == [crc(LARGE), crc(LARGE + "!")]


@pytest.mark.long
async def test_an_unread_message_outlives_the_run_that_it_was_sent_to(space, client):
    async with worker(space):
        run = await client.start(Folder)
        await run.query(Folder.sums)
    await run.signal(Folder.put, LARGE)
    # A turn continues as new without having seen the message.
    await space.sql(
        "SELECT FROM driftway.runs, driftway.continue_run(id, gen_random_uuid(), '', $1, now())",
        '{"args":[]}',
    )
    await wait_a_day(space)
    assert await client.admin.prune(0) == 1
    async with worker(space):
        assert await run.query(Folder.sums) == [crc(LARGE)]


@pytest.mark.long
async def test_an_activity_whose_argument_is_missing_waits_and_uses_no_attempt(space, client):
    async def failure():
        pending = (await run.describe()).pending_activities
        return pending and pending[0].last_failure and pending[0]

    async with space.worker(documents, queues=["default"]):
        run = await client.start(Relay, noise(100_000), True)
        await until(lambda: space.sql("SELECT FROM driftway.tasks"))
    await space.sql("DELETE FROM driftway.blobs")
    async with space.worker(documents.reverse_far, queues=["far"]):
        waiting = await until(failure)
    assert (waiting.attempt, waiting.last_failure.type) == (1, "BlobError")


async def test_a_reference_to_a_collected_blob_is_refused(space, client):
    await client.list()
    database = space.database()
    try:
        start = await writing.write(database, Start(Raw(f'["{LARGE}"]')))
        await wait_a_day(space)
        await client.admin.prune(0)
        new = runs.NewRun(new_id(), "late", "Mirror", "default", "", start, None, None)
        with pytest.raises(BlobError, match="Send it again"):
            await runs.start(database, [new], "nobody")
    finally:
        await database.close()
    assert await space.sql("SELECT FROM driftway.runs") == []


@pytest.mark.long
async def test_a_continuation_does_not_need_the_key_of_the_run_before_it(space):
    await space.migrate()
    async with space.client(payload_codec=OLD) as client:
        run = await client.start(Again, LARGE, 1)
    async with space.client(payload_codec=BOTH) as client, worker(space, payload_codec=BOTH):
        await client.run(run.id).result()
    async with space.client(payload_codec=NEW) as client:
        assert LARGE.encode() in bytes((await client.run(run.id).export()).turns[0].events[0].args)


async def stored_bytes(space):
    tables = [f"driftway.{table}" for table in (*TABLES, "history")]
    sizes = " + ".join(f"pg_total_relation_size('{table}')" for table in tables)
    return (await space.sql(f"SELECT {sizes}"))[0][0]


@pytest.mark.parametrize(
    ("size", "codec"),
    [(1000, OLD), (10_000, None)],
)
@pytest.mark.long
async def test_a_transcript_takes_under_five_times_its_size(space, size, codec):
    async with space.client(payload_codec=codec) as client:
        async with worker(space, payload_codec=codec):
            before = await stored_bytes(space)
            run = await client.start(Chat, 300, size)
            assert await run.result() == 300 * size
            ratio = (await stored_bytes(space) - before) / (300 * size)
            assert await run.query(Chat.length) == 300 * size  # This replays it.
            assert ratio < 5
        await client.admin.prune(0)
    assert await counts(space) == [0, 0]


@pytest.mark.long
@pytest.mark.timeout(300)
async def test_the_largest_value(space, client):
    text = noise(MIB) * 255 + "x" * (MIB - len('[""]'))
    assert len(text) + len('[""]') == PAYLOAD_BYTES
    async with worker(space):
        assert crc(await (await client.start(Mirror, text)).result()) == crc(text[::-1])


@pytest.mark.long
async def test_history_is_long_counts_bytes_but_not_those_of_the_start(space, client):
    async with worker(space):
        run = await client.start(UntilLong, "x" * 33 * MIB, 8 * MIB)
        assert await run.result() == 5  # The turn after the fourth result has passed the limit.
        assert await run.query(UntilLong.count) == 5
