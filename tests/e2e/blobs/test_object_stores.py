"""Blobs in a folder and on a real S3 server."""

import asyncio
import shutil
import socket
import subprocess
import sys
import traceback
from pathlib import Path

import pytest

from benchmarks.object_server import KEY, SECRET, s3_server
from driftway.client import RunBlockedError, UnavailableError
from driftway.model.config.settings import load_settings
from driftway.monitoring.doctor import examine
from driftway.store.objects.stores import open_store
from driftway.workflow import Workflow, activity
from tests.e2e.blobs.documents import Mirror
from tests.e2e.blobs.test_large_values import LARGE, counts, wait_a_day, worker


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "blob store"


@pytest.fixture(scope="module")
def bucket():
    with s3_server() as url:
        yield url


@pytest.fixture(params=["folder", pytest.param("bucket", marks=pytest.mark.long)])
def url(request):
    return str(request.getfixturevalue(request.param))


def files(folder):
    return [file for file in folder.glob("*/*") if not file.name.startswith("store-")]


async def diagnosis(space, url):
    findings = await examine(load_settings(**space.options, blob_url=url))
    return next(finding for finding in findings if finding.check == "blobs")


async def test_the_bytes_are_in_the_store_until_their_run_is_pruned(space, client, url):
    async with space.client(blob_url=url) as own, worker(space, blob_url=url):
        run = await own.start(Mirror, LARGE)
        assert await run.result() == LARGE[::-1]
        rows = await space.sql("SELECT object, data FROM driftway.blobs")
        assert [data for _, data in rows] == [None, None]
        store = open_store(url)
        assert all([await store.get(key) for key, _ in rows])
        await client.admin.prune(0)  # It has no store, and must not forget the objects.
        await own.admin.prune(0)
    assert [await store.get(key) for key, _ in rows] == [None, None]
    assert await space.sql("SELECT key FROM driftway.unused_objects") == []
    await store.delete([key for key, _ in rows])
    assert (await diagnosis(space, url)).status == "ok"


async def test_an_upload_that_got_no_row_is_collected(space, client, folder):
    database = space.database()
    database.objects.store = open_store(str(folder))
    await database.objects.upload(database, {"a" * 32: b"The process died here."})
    await database.close()
    async with space.client(blob_url=str(folder)) as own:
        await own.admin.prune(0)
        assert len(files(folder)) == 1
        await wait_a_day(space)
        await own.admin.prune(0)
    assert files(folder) == []


async def test_a_process_with_no_store_or_another_is_told_and_loses_nothing(
    space, client, folder, tmp_path
):
    other, copy = str(tmp_path / "other"), str(tmp_path / "copy")
    async with space.client(blob_url=str(folder)) as own, space.client(blob_url=other) as wrong:
        run, doomed = await own.start(Mirror, LARGE), await own.start(Mirror, LARGE + "!")
        await doomed.terminate()
        for call in (
            wrong.run(run.id).export,
            lambda: wrong.start(Mirror, LARGE),
            lambda: wrong.admin.prune(0),
        ):
            with pytest.raises(UnavailableError, match=f"not the store.*first put in {folder}"):
                await call()
        with pytest.raises(UnavailableError, match=f"in {folder}.*Set DW_BLOB_URL"):
            await client.run(run.id).export()
    assert [(await diagnosis(space, url)).status for url in ("", other)] == ["problem"] * 2
    assert not Path(other).exists()

    shutil.move(folder, copy)
    async with worker(space):
        assert await (await client.start(Mirror, "ab")).result() == "ba"
        assert (await client.run(run.id).describe()).status == "running"
    async with space.client(blob_url=copy) as moved:
        async with worker(space, blob_url=copy):
            assert await moved.run(run.id).result() == LARGE[::-1]
        await moved.admin.prune(0)
    assert files(Path(copy)) == []
    async with space.client(blob_url=other) as later:  # With no objects left, any store will do.
        await later.start(Mirror, LARGE)
    assert len(files(Path(other))) == 1


async def test_of_two_stores_that_race_to_be_first_one_wins(space, client, tmp_path):
    a, b = (space.client(blob_url=str(tmp_path / name)) for name in "ab")
    async with a, b:
        starts = a.start(Mirror, LARGE), b.start(Mirror, LARGE + "!")
        outcomes = await asyncio.gather(*starts, return_exceptions=True)
    assert sum(isinstance(outcome, UnavailableError) for outcome in outcomes) == 1
    assert len([*tmp_path.glob("[ab]/*/*")]) == 2


async def test_a_lost_object_blocks_its_run_and_storing_it_again_mends_it(space, client, folder):
    async with space.client(blob_url=str(folder)) as own:
        run = await own.start(Mirror, LARGE)
        files(folder)[0].unlink()
        async with worker(space, blob_url=str(folder)):
            with pytest.raises(RunBlockedError, match="is missing"):
                await run.result()
            await (await own.start(Mirror, LARGE)).result()
            await run.repair()
            assert await run.result() == LARGE[::-1]
        await own.admin.prune(0)
    assert (files(folder), await counts(space)) == ([], [0, 0])


CALLS = []


@activity(queue="far")
async def produce() -> str:
    CALLS.append("produce")
    return LARGE


class Produce(Workflow):
    async def handle(self) -> int:
        return len(await produce())


async def test_a_finished_activity_is_not_repeated_because_the_store_failed(space, client, folder):
    folder.write_text("A file, so nothing can be written below it.")
    CALLS.clear()
    async with space.worker(Produce), space.worker(produce, blob_url=str(folder)):
        assert await (await client.start(Produce)).result() == len(LARGE)
    assert CALLS == ["produce"]


@pytest.mark.long
async def test_errors_name_the_cause_and_never_a_credential(space, client, bucket):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        endpoint = f"http://127.0.0.1:{unused.getsockname()[1]}"
        closed = f"s3://blobs?endpoint={endpoint}&{bucket.partition('&')[2]}"
        for url, cause in (
            (bucket + "x", "answered 403"),
            (bucket.replace("s3://blobs", "s3://absent"), "answered 404 NoSuchBucket"),
            (closed, "did not answer"),
        ):
            async with space.client(blob_url=url) as own:
                with pytest.raises(UnavailableError, match=cause) as raised:
                    await own.start(Mirror, LARGE)
            shown = "".join(traceback.format_exception(raised.value))
            assert KEY not in shown and SECRET not in shown
    assert (await diagnosis(space, bucket + "x")).status == "problem"
    assert await client.list() == []


@pytest.mark.long
@pytest.mark.timeout(600)
@pytest.mark.parametrize("flags", [[], ["--s3"]], ids=["postgres", "s3"])
def test_a_pipeline_of_100_mb_values_stays_under_the_memory_cap(flags):
    command = [sys.executable, "-m", "benchmarks.memory", "--only=pipeline", "--count=3", *flags]
    subprocess.run(command, check=True, cwd=Path(__file__).parents[3])
