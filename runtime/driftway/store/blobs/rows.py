"""The bytes of blobs, in Postgres or in the object store, and their rows."""

from collections.abc import Collection, Mapping, Sequence
from typing import TYPE_CHECKING

import anyio

from driftway.model.blob_references import BlobError
from driftway.model.limits import MIB
from driftway.store.database import Database, Transaction

if TYPE_CHECKING:
    from driftway.model.blobs.format import StoredBlob

_OBJECT_BYTES = 32 * 1024
"""A smaller blob, such as most deltas, stays in Postgres even if there is an object store."""
_FETCH_BYTES = 4 * MIB

_STORE = "SELECT driftway.store_blobs($1, $2, $3, $4, $5, $6, $7)"
_FETCH = "SELECT * FROM driftway.read_blobs($1, $2, $3)"
_HOLD = "SELECT driftway.hold_blob_for_run($1, $2)"
_COLLECT = "SELECT driftway.collect_blobs()"


async def put(
    database: Database,
    blobs: Sequence["StoredBlob"],
    mentions: Mapping[str, Collection[str]],
    *,
    in_postgres: bool,
) -> None:
    """Store blobs. `mentions` has, by blob id, the ids of the `Blob` objects in its value."""
    keys: dict[str, str] = {}
    # A rollback would erase the note by which an unused object is collected.
    in_postgres = in_postgres or database.objects.store is None or isinstance(database, Transaction)
    if not in_postgres and (
        large := {blob.id: blob.data for blob in blobs if len(blob.data) >= _OBJECT_BYTES}
    ):
        keys = await database.objects.upload(database, large)
    links = {(blob.id, id): False for blob in blobs for id in mentions.get(blob.id, ())}
    for blob in blobs:
        links |= {(blob.id, id): True for id in blob.header.parts}
    async with database.blob_statements:
        await database.fetch(
            _STORE,
            [blob.id for blob in blobs],
            [blob.header.base for blob in blobs],
            [None if blob.id in keys else blob.data for blob in blobs],
            [keys.get(blob.id) for blob in blobs],
            [holder for holder, _ in links],
            [id for _, id in links],
            list(links.values()),
            payloads=True,
        )


async def get(database: Database, ids: Sequence[str], known: Collection[str]) -> dict[str, bytes]:
    """Return the first of these blobs, unchecked, and as many more as make a few megabytes.

    Those include the bases of each delta, back to one that is `known`.
    """
    async with database.blob_statements:
        rows = await database.fetch(_FETCH, ids, list(known), _FETCH_BYTES)
    found = {}
    for id, data, key in rows:
        if key is not None:
            data = await _download(database, id, key)
        if data is not None:
            found[id] = data
    if ids[0] not in found:
        raise BlobError(
            f"The blob {ids[0]} is missing. If a run needs it, restore it from a backup, then "
            "repair the run."
        )
    return found


async def _download(database: Database, id: str, key: str) -> bytes | None:
    while (data := await database.objects.download(database, key)) is None:
        # Someone may have just stored the value again, which deletes the earlier copy.
        rows = await database.fetch(_FETCH, [id], [], 0)
        if not rows or rows[0][2] in (key, None):
            return rows[0][1] if rows else None
        key = rows[0][2]
    return data


async def hold(database: Database, run: str, id: str) -> None:
    """Keep a blob for as long as the run, even though none of the run's rows refers to it yet."""
    await database.fetch(_HOLD, run, id)


async def collect(database: Database) -> None:
    """Delete the blobs that nothing refers to, and their objects."""
    while (await database.fetch(_COLLECT))[0][0]:
        await anyio.sleep(0)
    await database.objects.collect(database)
