"""The namespace's objects, and the check that this process has the store that holds them.

Postgres records the id of the namespace's store, and that store has an object named after the id.
URLs are not compared: one path is a different folder on each machine, and one bucket may have many
addresses. A process with no store, or with another, raises `UnavailableError`, so that a worker
leaves the run to other workers and does not block it.
"""

import time
import uuid
from collections.abc import Mapping
from typing import Any, Protocol

from driftway.model.errors import UnavailableError
from driftway.store.objects.stores import ObjectStore

_TRUST_SECONDS = 10
"""How long uploads rely on one check. A folder can be unmounted at any time."""

_RECORDED = "SELECT id, address FROM driftway.object_store"
_IN_USE = "SELECT driftway.has_objects()"
_ADOPT = "SELECT driftway.adopt_object_store($1, $2, $3)"
_EXPECT = "SELECT driftway.expect_objects($1, $2)"
_ANY_UNUSED = "SELECT FROM driftway.unused_objects WHERE delete_at <= driftway.now() LIMIT 1"
_CLAIM_UNUSED = "SELECT * FROM driftway.claim_unused_objects()"
_FORGET = "DELETE FROM driftway.unused_objects WHERE key = ANY ($1)"


class _Database(Protocol):
    namespace: str

    async def fetch(self, statement: str, /, *args: Any, payloads: bool = False) -> list[Any]: ...


class Objects:
    """A `Database`'s object store, if it has one. `store.blobs.rows` and `dw doctor` call it."""

    def __init__(self, store: ObjectStore | None) -> None:
        self.store = store
        self._trusted_id = ""
        self._trusted_until = 0.0

    async def upload(self, database: _Database, blobs: Mapping[str, bytes]) -> dict[str, str]:
        """Return each blob's key, by its id. An object that no blob comes to name is collected."""
        assert self.store is not None
        # A key of its own for each upload, so that deleting an earlier copy cannot hit this one.
        keys = {id: f"{database.namespace}/{id}-{uuid.uuid4().hex}" for id in blobs}
        while True:
            if time.monotonic() >= self._trusted_until:
                self._trusted_id = await self._adopt(database, self.store)
                self._trusted_until = time.monotonic() + _TRUST_SECONDS
            expected = [self._trusted_id, list(keys.values())]
            if (await database.fetch(_EXPECT, *expected, payloads=True))[0][0]:
                break
            self._trusted_until = 0
        for id, data in blobs.items():
            await self.store.put(keys[id], data)
        return keys

    async def download(self, database: _Database, key: str) -> bytes | None:
        """Return None only if the namespace's own store lacks the object."""
        data = None if self.store is None else await self.store.get(key)
        if data is None:
            await self.check(database)
        return data

    async def collect(self, database: _Database) -> None:
        """Delete the objects that no blob names. A process with no store leaves that to others."""
        if self.store is not None and await database.fetch(_ANY_UNUSED):
            await self.check(database)  # Another store would report success, and leave orphans.
            while keys := [key for (key,) in await database.fetch(_CLAIM_UNUSED)]:
                await self.store.delete(keys)
                await database.fetch(_FORGET, keys)

    async def check(self, database: _Database) -> None:
        """Raise `UnavailableError` if the namespace has objects that this process cannot reach."""
        await self._recorded(database)

    async def _recorded(self, database: _Database) -> tuple[str, bool]:
        """Return the id of the namespace's store, and whether that is this process's store."""
        [(id, address)] = await database.fetch(_RECORDED)
        if self.store is not None and await self.store.get(_label(database, id)) is not None:
            return id, True
        if not (await database.fetch(_IN_USE))[0][0]:
            return id, False
        if [(id, address)] != [tuple(row) for row in await database.fetch(_RECORDED)]:
            return await self._recorded(database)  # Another process has just made the first upload.
        if self.store is None:
            raise UnavailableError(
                f"This namespace keeps blobs in {address}, and this process has no object store. "
                "Set DW_BLOB_URL."
            )
        raise UnavailableError(
            f"{self.store.address} is not the store that has this namespace's blobs, since it "
            f"lacks {_label(database, id)}. They were first put in {address}. Point DW_BLOB_URL at "
            "that store or at a whole copy of it, and if it is a folder, mount it on every machine."
        )

    async def _adopt(self, database: _Database, store: ObjectStore) -> str:
        """Return the store's id. A namespace with no objects accepts any store."""
        while True:
            old, is_ours = await self._recorded(database)
            if is_ours:
                return old
            new = uuid.uuid4().hex
            await store.put(_label(database, new), b"Driftway recognises its store by this file.\n")
            if (await database.fetch(_ADOPT, old, new, store.address))[0][0] == new:
                return new
            await store.delete([_label(database, new)])


def _label(database: _Database, id: str) -> str:
    return f"{database.namespace}/store-{id}"
