import contextlib
import sys

import anyio
import pytest

from driftway import release
from driftway.client import (
    QueryFailedError,
    RunBlockedError,
    RunFailedError,
    SealedError,
    UpdateFailedError,
    UpdateRefusedError,
)
from driftway.client.client import connector_of
from driftway.testing import WorkflowEnvironment, replay
from driftway.worker.activities import attempt
from driftway.worker.workflows import commit_plan
from tests.console.support import Page, serving
from tests.e2e.plugins import vault
from tests.e2e.plugins.keys import BOTH, NEW, OLD, OLD_KEY, SECRET
from tests.e2e.plugins.vault import (
    TOKENS,
    Asks,
    Box,
    Buggy,
    Echo,
    Fails,
    Lingers,
    Parent,
    Remote,
    Tour,
)
from tests.space import signal_unchecked, until

# Rows come and go, so each version of each row is copied to a table that keeps them.
SPY = """
DO $$ DECLARE _table text; BEGIN
    CREATE TABLE driftway.spied (place text, value text);
    CREATE FUNCTION driftway.spy() RETURNS trigger LANGUAGE plpgsql AS $f$ BEGIN
        INSERT INTO driftway.spied SELECT TG_TABLE_NAME || '.' || key, value
        FROM jsonb_each_text(to_jsonb(NEW)) WHERE value IS NOT NULL;
        RETURN NULL;
    END $f$;
    FOR _table IN SELECT oid::regclass::text FROM pg_class
        WHERE relkind = 'r' AND relname <> 'spied' AND relnamespace =
            (SELECT relnamespace FROM pg_class WHERE oid = 'driftway.runs'::regclass)
    LOOP
        EXECUTE 'CREATE TRIGGER spy AFTER INSERT OR UPDATE ON ' || _table
            || ' FOR EACH ROW EXECUTE FUNCTION driftway.spy()';
    END LOOP;
END $$
"""
ALLOW_PLAINTEXT = "UPDATE driftway.plaintext SET policy = 'allow'"
PLACES = {
    "action_log.note",
    *("history.events", "inbox.body", "receipts.reply", "runs.start", "runs.outcome"),
    *("runs.block", "tasks.call", "tasks.failure", "tasks.progress", "schedules.start"),
    *("redis.Ask", "redis.Answer", "redis.Told"),
}


@contextlib.contextmanager
def monitored(space):
    commands = []
    with space.redis() as server, server.monitor() as monitor:
        yield commands
        server.echo(end := f"{space.namespace} ends")
        while end not in (command := monitor.next_command()["command"]):
            commands.append(command)


async def plant_everywhere(space, client):
    tour = await client.start(Tour, SECRET, headers={"token": SECRET})
    parent = await client.start(Parent, SECRET)
    lingers = await client.start(Lingers, SECRET)
    assert await tour.result() == [SECRET] * 4
    await client.schedules.create("hourly", Echo, SECRET, every=3600)
    assert await (await client.schedules.trigger("hourly")).result() == SECRET
    with pytest.raises(RunFailedError, match=SECRET):
        await (await client.start(Fails, SECRET)).result()
    with pytest.raises(RunBlockedError, match=SECRET):
        await (await client.start(Buggy, SECRET)).result()

    box = await client.signal_with_start(Box, SECRET, id="box", signal="put", signal_args=[SECRET])
    await signal_unchecked(client, box.id, "no_such_handler", SECRET)
    assert await box.update(Box.swap, SECRET) == SECRET
    with pytest.raises(UpdateFailedError, match=SECRET):
        await box.update(Box.swap, SECRET, True)
    with pytest.raises(UpdateRefusedError):
        await box.update("swap", SECRET, SECRET)
    assert (await box.query(Box.peek, SECRET))[-2:] == [SECRET] * 2
    with pytest.raises(QueryFailedError, match=SECRET):
        await box.query(Box.peek, SECRET, True)
    for turn in (1, 0):
        await box.reset(turn, SECRET)
        assert (await box.query(Box.peek, ""))[-2:] == [SECRET, ""]

    async def token_of_a_new_run():
        return await client.start(Asks), await until(lambda: TOKENS and TOKENS.pop())

    asks, token = await token_of_a_new_run()
    await client.heartbeat_activity(token, SECRET)
    await client.complete_activity(token, SECRET)
    assert await asks.result() == SECRET
    asks, token = await token_of_a_new_run()
    await client.fail_activity(token, SECRET)
    with pytest.raises(RunFailedError, match=SECRET):
        await asks.result()

    saved = "SELECT FROM driftway.tasks WHERE progress IS NOT NULL HAVING count(*) = 2"
    await until(lambda: space.sql(saved))
    await client.run("lingering-child").terminate(SECRET)
    assert await parent.result() == SECRET
    await lingers.cancel(SECRET)
    with pytest.raises(RunFailedError, match=SECRET):
        await lingers.result()


@pytest.mark.parametrize(("codec", "leaks"), [(OLD, set()), (None, PLACES)], ids=["on", "off"])
async def test_no_plaintext_reaches_postgres_or_redis(space, codec, leaks):
    await space.migrate()
    await space.sql(SPY)
    with monitored(space) as commands:
        async with (
            space.client(payload_codec=codec) as client,
            space.worker(vault, payload_codec=codec, cache=0),
        ):
            await plant_everywhere(space, client)
    rows = await space.sql("SELECT place FROM driftway.spied WHERE strpos(value, $1) > 0", SECRET)
    found = {place for (place,) in rows}
    for command in filter(lambda command: SECRET in command, commands):
        found |= {f"redis.{k}" for k in ("Ask", "Answer", "Told") if k in command} or {command}
    assert found == leaks


async def test_a_run_goes_from_no_codec_through_two_keys(space):
    await space.migrate()
    for codec, item in ((None, "plain"), (OLD, "old"), (BOTH, "new")):
        async with (
            space.client(payload_codec=codec) as client,
            space.worker(vault, payload_codec=codec),
        ):
            box = await client.signal_with_start(Box, "", id="b", signal="put", signal_args=[item])
            seen = await box.query(Box.peek, "")
    assert [item for item in seen if item] == ["plain", "old", "new"]
    [(last,)] = await space.sql(
        "SELECT events FROM driftway.history WHERE events LIKE '%Signal%' ORDER BY seq DESC LIMIT 1"
    )
    async with space.client(payload_codec=NEW) as client:
        assert '["new"]' in client.settings.envelope.open(last)


@pytest.mark.parametrize(("codec", "cause"), [(None, "has no codec"), (NEW, "needs the key")])
async def test_a_worker_without_the_key_blocks_the_run_and_harms_nothing(space, codec, cause):
    await space.migrate()
    await space.sql(ALLOW_PLAINTEXT)
    async with space.client(payload_codec=OLD) as client:
        async with space.worker(vault, payload_codec=OLD):
            begun = await client.start(Box, SECRET)
            await until(lambda: holds(begun, SECRET))
        async with space.worker(vault, payload_codec=codec):
            await begun.signal(Box.put, "end")
            new = await client.start(Echo, SECRET)
            for run in (begun, new):
                with pytest.raises(RunBlockedError, match=f"SealedError.*{cause}"):
                    await run.result()
            async with space.worker(vault, payload_codec=OLD):
                assert await begun.result() == [SECRET, "end"]
                assert await new.result() == SECRET
                others = [await client.start(Box, str(n)) for n in range(4)]
                for n, run in enumerate(others):
                    await run.signal(Box.put, "end")
                    assert await run.result() == [str(n), "end"]
                    assert await holds(run, str(n))


async def holds(box, item):
    return item in await box.query(Box.peek, "")


async def test_an_activity_waits_unharmed_for_a_worker_with_the_key(space, monkeypatch):
    monkeypatch.setattr(attempt, "MISMATCH_RETRY_SECONDS", 0.05)
    await space.migrate()
    async with space.client(payload_codec=OLD) as client, space.worker(vault, payload_codec=OLD):
        run = await client.start(Remote, SECRET)

        async def failed_by(type):
            pending = (await run.describe()).pending_activities
            return any(task.last_failure and task.last_failure.type == type for task in pending)

        async with space.worker(vault, queues=["remote"], payload_codec=OLD):
            await until(lambda: failed_by("OSError"))
        await space.sql("UPDATE driftway.tasks SET due_at = now()")
        async with space.worker(vault, queues=["remote"], payload_codec=NEW):
            await until(lambda: failed_by("SealedError"))
        async with space.worker(vault, queues=["remote"], payload_codec=OLD):
            assert await run.result() == f"{SECRET} on attempt 2"


async def test_a_codec_that_fails_blocks_the_run_and_stores_nothing(space):
    class Picky:
        decode = OLD.decode

        def encode(self, data):
            if SECRET.encode() in data:
                raise OSError(data)
            return OLD.encode(data)

    await space.migrate()
    async with space.client(payload_codec=OLD) as client, space.worker(vault, payload_codec=Picky):
        with pytest.raises(RunBlockedError, match="codec raised OSError") as caught:
            await (await client.start(Echo, SECRET)).result()
    assert SECRET not in repr(caught.value.block)


async def test_a_client_without_the_key_describes_what_it_can_and_refuses_the_rest(space, client):
    async with space.client(payload_codec=OLD) as keyed, space.worker(vault, payload_codec=OLD):
        await (await keyed.start(Tour, SECRET, id="tour")).result()
        await keyed.start(Box, SECRET, id="box")
        with pytest.raises(SealedError):
            await client.run("box").query(Box.peek, "")
        run, seen = client.run("tour"), await keyed.run("tour").describe()
        shown = await run.describe()
        assert (seen.args, seen.result) == ([SECRET], [SECRET] * 4)
        assert (shown.status, shown.args, shown.result) == ("completed", ["(sealed)"], "(sealed)")
        assert [entry.type for entry in shown.timeline] == [entry.type for entry in seen.timeline]
        for call in (run.result, run.export, lambda: run.reset(1)):
            with pytest.raises(SealedError, match="Set DW_PAYLOAD_CODEC"):
                await call()
        with pytest.raises(SealedError, match="Run box cannot be replayed"):
            await release.check(client, vault)
        assert await run.describe() == shown


async def test_the_console_shows_payloads_only_with_the_key(space):
    await space.migrate()
    async with space.client(payload_codec=OLD) as client, space.worker(vault, payload_codec=OLD):
        await (await client.start(Tour, SECRET, id="tour")).result()
    for codec, shown, hidden in ((None, "(sealed)", SECRET), (OLD, SECRET, "(sealed)")):
        space.options["payload_codec"] = codec
        with serving(space) as web:
            text = Page(web.get("/runs/tour")).text
        assert shown in text and hidden not in text and "stumble" in text


async def test_a_sealed_cancel_takes_a_run_past_a_limit(space, monkeypatch):
    monkeypatch.setattr(commit_plan, "HISTORY_EVENTS", 1)
    await space.migrate()
    async with space.client(payload_codec=OLD) as client, space.worker(vault, payload_codec=OLD):
        run = await client.start(Box, SECRET)
        with pytest.raises(RunBlockedError, match="LimitError"):
            await run.result()
        monkeypatch.setattr(commit_plan, "HISTORY_EVENTS", 100)
        await run.cancel(SECRET)
        with pytest.raises(RunFailedError, match=SECRET):
            await run.result()


async def test_release_tools_work_through_the_codec(space):
    await space.migrate()
    async with space.client(payload_codec=OLD, compatibility="a") as client:
        async with space.worker(vault, payload_codec=OLD, compatibility="a"):
            box = await client.start(Box, SECRET)
            await until(lambda: holds(box, SECRET))
        await box.signal(Box.put, "end")
        report = await release.check(client, vault)
        assert (report.ok, report.replayed) == (True, 1)
        assert replay(await box.export(), vault) == 1
        assert (await release.upgrade(client, vault, from_marker="a", to="b")).moved == 1
        async with space.worker(vault, payload_codec=OLD, compatibility="b"):
            assert await box.result() == [SECRET, "end"]

    space.write("ours", f"from {type(OLD).__module__} import *\ncodec = Encryption({OLD_KEY!r})")
    command = ["-P", "-m", "driftway.cli", "workflow:result", box.id]
    env = space.env() | {"DW_PAYLOAD_CODEC": " ours:codec\r"}
    done = await anyio.run_process([sys.executable, *command], cwd=space.folder, env=env)
    assert SECRET in done.stdout.decode()


async def test_the_test_kit_takes_a_codec(shared_servers):
    async with WorkflowEnvironment(vault, servers=shared_servers, payload_codec=OLD) as env:
        run = await env.client.start(Echo, SECRET)
        assert await run.result() == SECRET
        database = await connector_of(env.client).database()
        assert SECRET not in str(await database.fetch("SELECT events FROM driftway.history"))
