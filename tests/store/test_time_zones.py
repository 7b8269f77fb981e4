"""The session's time zone changes no stored time."""

import pytest

from driftway.store.database import Transaction
from tests.store.conftest import Store

DAY = 86_400
ALLOWED = "SELECT extract(epoch FROM deadline - started_at)::float8 FROM driftway.runs"
CANCEL = "SELECT driftway.cancel_delayed(array_agg(id), array_agg('{}'::text)) FROM driftway.runs"


@pytest.mark.parametrize(
    "days", [120, 240]
)  # At least one of these crosses a change of the clocks.
async def test_a_delay_does_not_change_how_long_a_run_may_take(store, days):
    async with store.database.connection() as connection, connection.transaction():
        await connection.execute("SET LOCAL timezone = 'Europe/Berlin'")
        database = Transaction(store.database, connection)
        await Store(database).start()
        await database.fetch("UPDATE driftway.runs SET deadline = started_at + '30 minutes'")
        await database.fetch(
            "SELECT driftway.apply_start_options(ARRAY[id], json_build_array("
            "json_build_object('run', id, 'delay', $1::integer)), started_at) FROM driftway.runs",
            days * DAY,
        )
        assert await database.fetch(ALLOWED) == [(1800,)]

        # A run with a message is not closed by a cancel. Its delay ends instead.
        for message in "ab":
            await database.fetch(
                "INSERT INTO driftway.receipts SELECT id, $1 FROM driftway.runs", message
            )
        assert await database.fetch(CANCEL)
        assert await database.fetch(ALLOWED) == [(1800,)]
