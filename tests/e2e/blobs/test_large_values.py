"""Large payloads, from the call that sends one to the pruning of its last run."""

import hashlib
import zlib

import asyncpg
import pytest

from driftway.client import BlobError, RunBlockedError, SealedError
from driftway.model.limits import MIB, PAYLOAD_BYTES
from tests.e2e.blobs import documents
from tests.e2e.blobs.documents import Chat, Folder, Mirror, Relay, UntilLong, noise
from tests.e2e.plugins.keys import OLD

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


async def test_a_schedule_keeps_its_arguments_and_so_do_its_runs(space, client):
    await client.schedules.create("daily", Mirror, LARGE, every=10**7)
    await wait_a_day(space)
    await client.admin.prune(0)
    run = await client.schedules.trigger("daily")
    await client.schedules.delete("daily")
    await client.admin.prune(0)
    async with worker(space):
        assert await client.run(run.id).result() == LARGE[::-1]
    await client.admin.prune(0)
    assert await counts(space) == [0, 0]


@pytest.mark.parametrize("isolation", ["read_committed", "repeatable_read"])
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


async def stored_bytes(space):
    tables = [f"driftway.{table}" for table in (*TABLES, "history")]
    sizes = " + ".join(f"pg_total_relation_size('{table}')" for table in tables)
    return (await space.sql(f"SELECT {sizes}"))[0][0]


@pytest.mark.parametrize(
    ("size", "codec"),
    [
        (1000, None),
        pytest.param(1000, OLD, marks=pytest.mark.long, id="encrypted"),
        pytest.param(10_000, None, marks=pytest.mark.long),
    ],
)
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
async def test_the_largest_value(space, client):
    text = noise(MIB) * 255 + "x" * (MIB - len('[""]'))
    assert len(text) + len('[""]') == PAYLOAD_BYTES
    async with worker(space):
        assert crc(await (await client.start(Mirror, text)).result()) == crc(text[::-1])


async def test_history_is_long_counts_bytes_but_not_those_of_the_start(space, client):
    async with worker(space):
        run = await client.start(UntilLong, "x" * 33 * MIB, 8 * MIB)
        assert await run.result() == 5  # The turn after the fourth result has passed the limit.
        assert await run.query(UntilLong.count) == 5
