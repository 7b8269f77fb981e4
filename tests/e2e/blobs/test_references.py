"""`Blob[T]`, which workflows pass on and never load."""

import anyio
import pytest

from driftway.client import BlobError, DriftwayError, SyncClient, UsageError
from driftway.workflow import Blob
from tests.e2e.blobs import pipeline
from tests.e2e.blobs.pipeline import Forward, Index, Prepare, Row, Total
from tests.e2e.blobs.test_large_values import counts, wait_a_day
from tests.e2e.plugins.keys import OLD


@pytest.mark.long
async def test_blobs_keep_their_types_and_last_as_long_as_any_run_that_has_one(space, client):
    async with space.worker(pipeline):
        blob = await (await client.start(Prepare, [3, 0, 4])).result()
    index = await client.get_blob(blob)
    assert type(index) is Index
    assert await client.get_blob(index.parts[0]) == [Row(0), Row(2), Row(4)]

    run = await client.start(Total, blob, 2)
    await wait_a_day(space)
    assert await client.admin.prune(0) == 4
    assert (await counts(space))[0] == 3  # The index, and the two parts that it names.
    async with space.worker(pipeline):
        assert await run.result() == 18
    await client.admin.prune(0)
    assert await counts(space) == [0, 0]
    with pytest.raises(BlobError, match="missing"):
        await client.get_blob(blob)


async def test_workflow_code_passes_a_blob_without_loading_it(space, client):
    def put_and_get():
        with SyncClient(**space.options) as blocking:
            blob = blocking.put_blob("text")
            assert blocking.get_blob(blob) == "text"
            return blob

    blob = await anyio.to_thread.run_sync(put_and_get)
    await space.sql("UPDATE driftway.blobs SET data = 'unreadable'")
    async with space.worker(Forward):
        assert await (await client.start(Forward, blob, False)).result() == blob
        with pytest.raises(DriftwayError, match="pass the blob to an activity"):
            await (await client.start(Forward, blob, True)).result()


async def test_an_activity_that_is_called_directly_needs_no_store(client):
    assert await (await pipeline.extract(2)).get() == [Row(0), Row(1)]
    assert await pipeline.total(Blob.in_memory(Index([Blob.in_memory([Row(7)])]))) == 7
    with pytest.raises(UsageError, match=r"client\.put_blob"):
        await Blob.put("outside an activity")
    with pytest.raises(BlobError, match="not the id of a stored blob"):
        await client.get_blob(Blob.in_memory(1))


@pytest.mark.parametrize("codec", [None, pytest.param(OLD, marks=pytest.mark.long)])
async def test_a_blob_that_is_only_in_a_stream_or_in_progress_lasts_as_long_as_the_run(
    space, codec
):
    async with space.client(payload_codec=codec) as client:
        await client.admin.migrate()
        blobs = {text: await client.put_blob(text) for text in ("emitted", "progress", "later")}
        pipeline.OUTSIDE.update(blobs)
        async with space.worker(pipeline.Announce, pipeline.announce, payload_codec=codec):
            run = await client.start(pipeline.Announce)
            item = await anext(run.stream(dict[str, Blob[str]]))
        await client.heartbeat_activity(pipeline.TOKENS.get_nowait(), blobs["later"])
        await wait_a_day(space)
        await client.admin.prune(0)
        assert await client.get_blob(item.value["report"]) == "emitted"
        assert [await client.get_blob(blob) for blob in blobs.values()] == list(blobs)
        [pending] = (await run.describe()).pending_activities
        assert pending.progress["id"] == blobs["later"].id
        await run.terminate()
        await client.admin.prune(0)
        assert await counts(space) == [0, 0]
