"""Loading the blobs that stored text refers to. Each is checked against its hash."""

import io
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, TypeVar

from anyio.to_thread import run_sync

from driftway.model.blob_references import Value
from driftway.model.envelopes import blobs_of
from driftway.store.blobs import rows
from driftway.store.database import Database

if TYPE_CHECKING:
    from driftway.model.blobs.format import StoredBlob

T = TypeVar("T")

_IDS_PER_FETCH = 200
_QUICK_HASH_BYTES = 32 * 1024
"""Less than this is hashed sooner than a thread could be given the work."""


async def read(database: Database, decoder: Callable[[str], T], text: str) -> T:
    """Like `PayloadEnvelope.read`, for text whose payloads may be in blobs."""
    if not (ids := blobs_of(text)):
        return database.envelope.read(decoder, text)
    return database.envelope.read(decoder, text, await load(database, ids))


async def load(
    database: Database, ids: Iterable[str], known: Mapping[str, Value] = {}
) -> dict[str, Value]:
    """Return the values of these blobs. `known` values are reused, also as the bases of deltas.

    Raises `BlobError` if a blob is missing or corrupt, and `SealedError` if it cannot be decoded.
    """
    wanted = list(dict.fromkeys(ids))
    loader = _Loader(database, dict(known))
    return {id: await loader.value(wanted[n : n + _IDS_PER_FETCH]) for n, id in enumerate(wanted)}


class _Loader:
    def __init__(self, database: Database, values: dict[str, Value]) -> None:
        self._database = database
        self._values = values
        self._fetched: dict[str, bytes] = {}

    async def value(self, ids: list[str]) -> Value:
        """Return the value of the first id. The others will be asked for next."""
        from driftway.model.blobs import format  # Most processes never need zstd.

        id = ids[0]
        if id in self._values:
            return self._values[id]
        chain = [await self._blob([each for each in ids if each not in self._values])]
        while (base := chain[-1].header.base) is not None and base not in self._values:
            chain.append(await self._blob([base]))
        header, data = chain[0].header, b"" if base is None else self._values[base].data
        if chain[-1].header.parts:
            data = await self._join(chain.pop().header.parts)
        if chain:
            data = await run_sync(format.content, chain[::-1], data, self._database.envelope)
        self._values[id] = header.value(id, data)
        return self._values[id]

    async def _join(self, parts: Sequence[str]) -> bytes:
        from driftway.model.blobs import format

        joined = io.BytesIO()  # Unlike a join, it never holds the value twice.
        for n in range(len(parts)):
            part = await self._blob(parts[n:])
            joined.write(await run_sync(format.content, [part], b"", self._database.envelope))
        return joined.getvalue()

    async def _blob(self, ids: Sequence[str]) -> "StoredBlob":
        from driftway.model.blobs import format

        if ids[0] not in self._fetched:
            self._fetched = await rows.get(self._database, ids, self._values)
        data = self._fetched[ids[0]]
        if len(data) < _QUICK_HASH_BYTES:
            return format.checked(ids[0], data)
        return await run_sync(format.checked, ids[0], data)
