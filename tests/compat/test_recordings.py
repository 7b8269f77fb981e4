"""What earlier commits stored must open, replay and finish under this one."""

import gzip
from pathlib import Path

import pytest

from driftway.client import RunFailedError
from driftway.definition import App
from driftway.model.events import TASK_FINGERPRINT
from driftway.model.exports import read_exports
from driftway.release import check, check_histories
from driftway.store import schema
from tests.compat import workflows
from tests.compat.record import NAMESPACE

FOLDERS = sorted(dump.parent for dump in Path(__file__).parent.glob("*/database.sql.gz"))
every_recording = pytest.mark.parametrize("folder", FOLDERS, ids=lambda folder: folder.name)


def test_the_current_schema_has_a_recording():
    assert f"schema_{schema.VERSION}" in [folder.name for folder in FOLDERS]


@every_recording
def test_recorded_histories_replay_with_the_same_arguments_and_fingerprints(folder):
    report = check_histories(folder, workflows, strict=True)
    runs = [run for run in read_exports(folder) if run.fingerprint != TASK_FINGERPRINT]
    assert runs
    assert (report.findings, report.replayed) == ([], len(runs))
    today = App.of(workflows).workflows
    assert all(run.fingerprint == today[run.type].fingerprint for run in runs if run.turns)


async def restore(space, folder):
    dump = gzip.decompress((folder / "database.sql.gz").read_bytes()).decode()
    database = space.database()
    async with database.connection() as connection:
        await connection.execute(dump.replace(NAMESPACE, space.namespace))
        connection.terminate()  # The dump has changed its settings.
    await database.close()


async def restore_and_migrate(space, folder):
    await restore(space, folder)
    await space.migrate()


async def test_a_role_that_had_every_table_gets_those_that_migrating_adds(space):
    await restore(space, Path(__file__).with_name("schema_10"))
    role = f"user_{space.namespace}"
    await space.sql(f"CREATE ROLE {role}")
    await space.sql(f"GRANT SELECT, INSERT ON ALL TABLES IN SCHEMA {space.namespace} TO {role}")
    await space.migrate()
    missing = """SELECT relname FROM pg_class WHERE relnamespace = $1::text::regnamespace
                 AND relkind = 'r' AND NOT has_table_privilege($2::name, oid, 'INSERT')"""
    assert await space.sql(missing, space.namespace, role) == []


@every_recording
async def test_a_recorded_database_opens_whole_and_its_runs_finish(space, folder):
    await restore_and_migrate(space, folder)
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
            if folder.name != "schema_9":
                assert await finish("noted") == ["2027-03-28T09:00:00+02:00", "phone", *"abcd"]
            if folder.name not in ("schema_9", "schema_10"):
                assert await finish("bulky") == ["missing", "hello", "by reference"]
                sizes = [item.value async for item in client.run("bulky").stream(int)]
                assert sizes == [72_894, 72_899, 72_904]
                await client.run("paused").resume()
                assert await finish("paused") == ["from a run", "hello"]
                assert await client.run("task").result() == 4


async def test_the_routines_of_schema_9_work_beside_the_current_ones(space):
    await restore_and_migrate(space, Path(__file__).with_name("schema_9"))
    assert await space.sql("SELECT max(oldest_reader) FROM driftway.migrations") == [(1,)]
    # A quoted name gets no hash, so these are the calls that schema 9 code makes.
    start = """SELECT kind FROM driftway."start_runs"(ARRAY[gen_random_uuid()], '{a}', '{Patient}',
               '{q}', '{""}', ARRAY['{"args":[]}'], '{NULL}', '{NULL}', '{f}', 'watcher', NULL)"""
    send = """SELECT kind
              FROM driftway."send_messages"('{a}', '{NULL}', '{m}', '{x}', '{NULL}', '{9}')"""
    prune = """SELECT driftway."prune_runs"('infinity', '-infinity', gen_random_uuid())"""
    async with space.client() as client:
        assert await space.sql(start) == [("wake",)]
        await client.signal_with_start("Patient", id="a", signal="go", message_id="m")
        assert await space.sql(send) == [("duplicate",)]
        assert await space.sql("""SELECT sum(total) FROM driftway."demand"('q')""") == [(1,)]
        await client.run("a").terminate()
    await space.sql(prune)
    assert await space.sql("SELECT FROM driftway.start_receipts") == []


async def test_the_routines_of_schema_9_neither_claim_nor_release_a_paused_run(space):
    await restore_and_migrate(space, Path(__file__).with_name("schema_9"))
    sweep = """SELECT run FROM driftway."sweep_runs"('{q}', '{""}', '{Patient}', 'old', 10, 0)
               WHERE kind = 'run'"""
    send = """SELECT kind
              FROM driftway."send_messages"('{a}', '{NULL}', '{m}', '{x}', '{NULL}', '{9}')"""
    async with space.client() as client:
        run = await client.start("Patient", id="a", queue="q")
        await run.pause()
        [(chain,)] = await space.sql("SELECT id::text FROM driftway.runs WHERE queue LIKE '%q'")
        assert ("accepted",) in await space.sql(send)
        await space.sql("""SELECT driftway."retry_runs"($1, NULL)""", [chain])
        await space.sql("UPDATE driftway.runs SET due_at = now() WHERE id = $1", chain)
        assert await space.sql(sweep) == []
        await run.resume()
        assert await space.sql(sweep) == [(chain,)]
