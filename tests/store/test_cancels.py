"""A cancel retries a run that is blocked at a limit, whichever release wrote the rows."""

import pytest

from driftway.model.status import Block
from driftway.store.writes import turns

STATUS = "SELECT status FROM driftway.runs"


async def refuse(store, row, error):
    await turns.refuse(store.database, "code", [(row, Block(error, "message", "file:1", "f"))])


@pytest.mark.parametrize(("error", "status"), [("LimitError", "running"), ("KeyError", "blocked")])
async def test_a_cancel_retries_only_a_block_at_a_limit(space, store, error, status):
    [id] = await store.start()
    await refuse(store, await store.load(id), error)
    assert await space.sql(STATUS) == [("blocked",)]
    await store.send(id)  # With no limit on unread messages, it counts as a cancel.
    assert await space.sql(STATUS) == [(status,)]


async def test_a_cancel_retries_a_block_that_schema_9_code_has_replaced(space, store):
    [id] = await store.start()
    await refuse(store, await store.load(id), "KeyError")
    await space.sql("UPDATE driftway.runs SET block = replace(block, 'KeyError', 'LimitError')")
    await store.send(id)
    assert await space.sql(STATUS) == [("running",)]


@pytest.mark.parametrize(
    ("is_cancel", "error", "status"),
    [
        (True, "LimitError", "running"),
        (False, "LimitError", "blocked"),
        (None, "LimitError", "running"),  # As schema 9 code writes every message.
        (None, "KeyError", "blocked"),
    ],
)
async def test_a_cancel_that_arrives_after_the_load_prevents_the_block(
    space, store, is_cancel, error, status
):
    [id] = await store.start()
    row = await store.load(id)
    await store.send(id)
    if not is_cancel:
        await space.sql("UPDATE driftway.inbox SET is_cancel = $1", is_cancel)
    await refuse(store, row, error)
    assert await space.sql(STATUS) == [(status,)]
