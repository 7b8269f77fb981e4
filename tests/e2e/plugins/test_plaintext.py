"""Once a worker has a codec, a process that has none cannot write payloads."""

import asyncio

import asyncpg
import pytest

from driftway.client import SealedError
from tests.console.support import Page, serving
from tests.console.test_pages import act
from tests.e2e.plugins import vault
from tests.e2e.plugins.keys import OLD, SECRET
from tests.e2e.plugins.test_codec import SPY, monitored
from tests.e2e.plugins.vault import TOKENS, Asks, Box, Echo
from tests.space import until

REFUSAL = "requires a payload codec.*DW_PAYLOAD_CODEC.*dw db:plaintext allow"


async def test_a_client_that_connected_earlier_is_refused_on_every_path(space, client):
    async with space.worker(vault):
        box = await client.start(Box, "", id="box")
        await box.query(Box.peek, "")
        await client.start(Asks)
        token = await until(lambda: TOKENS and TOKENS.pop())
    await space.sql(SPY)
    selected = await client.select(id="box")
    own = await asyncpg.connect(space.servers.database_url)
    async with own.transaction(isolation="repeatable_read"):
        await own.execute("SELECT 1")
        with monitored(space) as commands:
            async with space.worker(vault, payload_codec=OLD):
                for call in (
                    client.start(Echo, SECRET),
                    client.start(Echo, SECRET, connection=own),
                    client.signal_with_start(Box, SECRET, id="new", signal="put"),
                    client.schedules.create("hourly", Echo, SECRET, every=3600),
                    client.complete_activity(token, SECRET),
                    client.fail_activity(token, SECRET),
                    client.heartbeat_activity(token, SECRET),
                    box.signal(Box.put, SECRET),
                    box.update(Box.swap, SECRET),
                    box.query(Box.peek, SECRET),
                    box.cancel(SECRET),
                    box.terminate(SECRET),
                    box.reset(1, SECRET),
                    selected.signal(Box.put, SECRET),
                    selected.cancel(SECRET),
                    box.signal(Box.put, SECRET, connection=own),
                ):
                    with pytest.raises(SealedError, match=REFUSAL):
                        await call
    await own.close()
    with serving(space) as web:
        page = Page(act(web, "signal", "box", name="put", args=f'"{SECRET}"'), 400)
    assert "requires a payload codec" in page.text
    assert await space.sql("SELECT FROM driftway.spied WHERE strpos(value, $1) > 0", SECRET) == []
    assert not [command for command in commands if SECRET in command]

    # What carries no payload needs no key, even in a batch with something that does.
    await client.heartbeat_activity(token)
    both = await asyncio.gather(box.signal(Box.put, SECRET), box.cancel(), return_exceptions=True)
    assert [type(outcome) for outcome in both] == [SealedError, type(None)]
    await box.terminate()


async def test_a_worker_with_no_codec_is_stopped_and_cannot_start(space, client):
    plain = asyncio.create_task(space.worker(vault, heartbeat_ttl=1).run())
    box = await client.start(Box, "plain")
    await until(lambda: space.sql("SELECT FROM driftway.history"))
    async with space.worker(vault, payload_codec=OLD), space.client(payload_codec=OLD) as keyed:
        for running in (plain, space.worker(vault).run()):
            with pytest.raises(SealedError, match=REFUSAL):
                await running
        await keyed.run(box.id).signal(Box.put, "end")
        assert await keyed.run(box.id).result() == ["plain", "end"]


async def test_one_command_allows_plaintext_until_it_is_refused_again(space, client):
    async with space.worker(vault, payload_codec=OLD):
        pass
    assert "is allowed" in space.dw("db:plaintext", " Allow").stdout
    async with space.worker(vault, payload_codec=OLD):
        await client.start(Echo, "plain")
    plain = asyncio.create_task(space.worker(vault, heartbeat_ttl=1).run())
    await until(lambda: space.sql("SELECT FROM driftway.workers"))
    assert "has no codec, and will stop" in space.dw("db:plaintext", "refuse").stdout
    for refused in (plain, client.start(Echo, SECRET)):
        with pytest.raises(SealedError, match=REFUSAL):
            await refused
