"""Exports, resets, checks and displays of runs whose payloads are in blobs."""

import asyncio
import json
import re
import tracemalloc

import httpx
import pytest

from driftway.api import Api
from driftway.client import RunFailedError, UsageError
from driftway.model.exports import read_export
from driftway.model.limits import MIB
from driftway.release import check, patches, upgrade
from driftway.testing import replay
from driftway.workflow import ApplicationError, Workflow, activity, child, patched, wait_condition
from tests.api.support import TOKEN, bearer
from tests.e2e.blobs import documents
from tests.e2e.blobs.documents import Chat, Folder, Mirror, noise
from tests.e2e.blobs.test_large_values import LARGE, counts, crc, wait_a_day, worker
from tests.space import until

MEDIUM = noise(100_000, 1)


async def test_smaller_payloads_are_shown_and_larger_ones_can_be_fetched(space, client):
    async with worker(space):
        medium, large = await client.start(Mirror, MEDIUM), await client.start(Mirror, LARGE)
        await medium.result(), await large.result()
        placeholder = (await large.describe()).result
    for limit in (None, 5):
        assert (await medium.describe(limit=limit)).args == [MEDIUM]
    assert json.loads(bytes((await medium.history())[0].event.args)) == [MEDIUM]
    [id] = re.findall("[0-9a-f]{32}", placeholder)
    assert json.loads(await large.blob_json(f" {id.upper()} ")) == LARGE[::-1]
    with pytest.raises(UsageError, match="has no blob"):
        await medium.blob_json(id)

    printed = await asyncio.to_thread(space.dw, "workflow:blob", large.id, id)
    assert json.loads(printed.stdout) == LARGE[::-1]

    transport = httpx.ASGITransport(Api(client, token=TOKEN))
    async with httpx.AsyncClient(transport=transport, base_url="http://test/api/v1") as api:
        found = await api.get(f"/runs/{large.id}/blobs/{id}", headers=bearer(TOKEN))
    assert found.json() == {"value": LARGE[::-1]}

    await space.sql("DELETE FROM driftway.blobs")
    assert (await medium.describe()).args[0].startswith("(blob ")


async def test_an_export_of_many_payloads_replays_offline_and_is_never_all_in_memory(
    space, client, monkeypatch, tmp_path
):
    monkeypatch.setattr("driftway.store.blobs.whole_runs.IN_MEMORY_BYTES", MIB)
    monkeypatch.setattr("driftway.store.blobs.whole_runs._BATCH_BYTES", MIB // 4)
    async with worker(space):
        run = await client.start(Chat, 60, 10_000)
        await run.result()
    file = tmp_path / "chat.json"
    tracemalloc.start()
    try:
        with file.open("wb") as out:
            out.writelines((await run.export()).json_parts())
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < file.stat().st_size / 2
    assert read_export(file) == await run.export()
    assert replay(file, documents) == 1
    assert (await check(client, documents, closed=True, strict=True)).ok


class Keeper(Workflow):
    async def handle(self, text: str) -> None:
        if text:
            await child(Keeper, "")
        await wait_condition(lambda: False)
        patched("later")


async def test_a_missing_blob_affects_only_its_run_in_release_tools(space, client):
    async with space.client(compatibility="a") as old:
        lost = await old.start(Keeper, LARGE + "?")
        await old.schedules.create("lost", Keeper, LARGE + "?", every=10**7)
        await space.sql("DELETE FROM driftway.blobs")
        await old.schedules.create("whole", Keeper, LARGE, every=10**7)
        await old.start(Keeper, LARGE)
        async with space.worker(Keeper, compatibility="a"):
            await until(lambda: has_runs(client, 3))
        report = await check(old, Keeper)
    assert {finding.kind for finding in report.findings} == {"unreadable blob"}
    assert (report.ok, report.failed, report.replayed) == (False, 1, 2)
    assert [patch.change_id for patch in await patches(client, Keeper)] == ["later"]
    done = await upgrade(client, Keeper, from_marker="a", to="b")
    assert (done.moved, list(done.reasons)) == (2, [lost.id])


async def has_runs(client, count):
    return len(await client.list()) == count


async def test_a_reset_needs_no_blob_and_copies_none(space, client):
    async with worker(space):
        run = await client.start(Folder)
        await run.signal(Folder.put, LARGE)
        await run.query(Folder.sums)
        [(id, data)] = await space.sql(
            "SELECT replace(id::text, '-', ''), data FROM driftway.blobs"
        )
        lookalike = f"(blob {id}, 12 bytes)"
        await run.signal(Folder.put, lookalike)
        await run.query(Folder.sums)
    await space.sql("UPDATE driftway.blobs SET data = 'corrupt'")
    await run.reset(0)
    await space.sql("UPDATE driftway.blobs SET data = $1", data)
    await wait_a_day(space)
    assert await client.admin.prune(0) == 1
    assert await counts(space) == [1, 1]
    async with worker(space):
        assert await run.query(Folder.sums) == [crc(LARGE), crc(lookalike)]


CALLS = []


@activity
async def flaky() -> None:
    CALLS.append("flaky")
    if CALLS.count("flaky") == 1:
        raise ApplicationError("Not yet.", retryable=False)


@activity
async def double(text: str) -> str:
    CALLS.append("double")
    return text * 2


class Both(Workflow):
    async def handle(self, text: str) -> int:
        [failure] = await asyncio.gather(flaky(), return_exceptions=True)
        doubled = await double(text)
        if failure is not None:
            raise failure
        return crc(doubled)


async def test_a_retry_reuses_a_finished_step_whose_payloads_are_blobs(space, client):
    CALLS.clear()
    async with space.worker(Both, flaky, double):
        run = await client.start(Both, MEDIUM)
        with pytest.raises(RunFailedError):
            await run.result()
        await run.retry()
        await client.admin.prune(0)
        assert await client.run(run.id).result() == crc(MEDIUM * 2)
    assert CALLS == ["flaky", "double", "flaky"]
