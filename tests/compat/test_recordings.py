"""What earlier commits stored must open, replay and finish under this one."""

import gzip
from pathlib import Path

import pytest

from driftway.client import RunFailedError
from driftway.definition import App
from driftway.model.exports import read_exports
from driftway.release import check, check_histories
from tests.compat import workflows
from tests.compat.record import NAMESPACE

FOLDERS = sorted(dump.parent for dump in Path(__file__).parent.glob("*/database.sql.gz"))
every_recording = pytest.mark.parametrize("folder", FOLDERS, ids=lambda folder: folder.name)


def test_something_is_kept():
    assert FOLDERS


@every_recording
def test_kept_histories_replay_with_the_same_arguments_and_fingerprints(folder):
    report = check_histories(folder, workflows, strict=True)
    assert (report.findings, report.replayed) == ([], len(list(folder.glob("*.json"))))
    today = App.of(workflows).workflows
    assert all(
        run.fingerprint == today[run.type].fingerprint for run in read_exports(folder) if run.turns
    )


@every_recording
async def test_a_kept_database_opens_whole_and_its_runs_finish(space, folder):
    dump = gzip.decompress((folder / "database.sql.gz").read_bytes()).decode()
    database = space.database()
    async with database.connection() as connection:
        await connection.execute(dump.replace(NAMESPACE, space.namespace))
        connection.terminate()  # The dump has changed its settings.
    await database.close()
    await space.migrate()

    async with space.client() as client:
        exports = list(read_exports(folder))
        listed = list(reversed(await client.list()))
        assert [(run.run_id, run.status) for run in listed] == [
            (e.run_id, e.status) for e in exports
        ]
        for run, export in zip(listed, exports, strict=True):
            assert (
                await client.run(run.id).export(generation=run.generation)
            ).turns == export.turns
        assert (await check(client, workflows, markers="*", closed=True, strict=True)).ok

        async def finish(id):
            await client.run(id).signal("tell", "hello", message_id="hello")
            await client.run(id).signal("go")
            return await client.run(id).result(timeout=30)

        async with space.worker(workflows, compatibility="two", queues=["default", "remote"]):
            assert (await finish("concurrent-open"))[-4:] == ["refused", "late", "hello", "hoho"]
            assert await finish("versioned-open") == ["version 2"]
            with pytest.raises(RunFailedError, match=r"too late.*undo failed"):
                await finish("undone-open")
            assert await finish("reset") == ["again", "hello"]
            assert await finish("unbegun") == ["hello"]
            assert await finish("child") == ["unread", "hello"]
            assert await client.run("family").result(30) == ["timed_out", "unread", "hello"]
            assert await client.run("remote").result(30) == "farfar"
