"""Deleting closed runs, and the retention policy under which workers do so."""

import time
from datetime import UTC, datetime

import anyio

from driftway.model.ids import ordered_id
from driftway.store.blobs import rows as blobs
from driftway.store.database import Database
from driftway.store.writes.workers import FIRST_ID

_CUTOFF = "SELECT driftway.now() - make_interval(secs => $1)"
_PRUNE = "SELECT * FROM driftway.prune_runs($1, $2, $3)"
_PRUNE_LEFTOVERS = "SELECT driftway.prune_leftovers($1)"
_POLICY = "SELECT seconds FROM driftway.retention"
_SET_POLICY = "UPDATE driftway.retention SET seconds = $1"


async def prune(database: Database, older_than: float) -> int:
    """Delete the runs that closed over this many seconds ago, with their blobs. Count the runs."""
    [(before,)] = await database.fetch(_CUTOFF, older_than)
    total, cursor = 0, [datetime(1970, 1, 1, tzinfo=UTC), FIRST_ID]
    while True:
        began = time.monotonic()
        if not (rows := await database.fetch(_PRUNE, before, *cursor)):
            break
        deleted, *cursor = rows[0]
        total += deleted
        await anyio.sleep(time.monotonic() - began)  # Leave Postgres half the time for live work.
    before_id = ordered_id(max(before.timestamp(), 0), bytes(9))
    while (await database.fetch(_PRUNE_LEFTOVERS, before_id))[0][0]:
        await anyio.sleep(0)
    await blobs.collect(database)
    return total


async def policy(database: Database) -> float | None:
    """Return the seconds for which workers keep a closed run. None means forever."""
    seconds: float | None = (await database.fetch(_POLICY))[0][0]
    return seconds


async def set_policy(database: Database, seconds: float | None) -> None:
    await database.fetch(_SET_POLICY, seconds)
