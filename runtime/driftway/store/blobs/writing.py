"""Storing the large payloads of events as blobs, and writing the text that refers to them."""

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

from anyio.to_thread import run_sync
from msgspec import Raw

from driftway.model.blob_references import MENTION_BYTES, Value, mentions, payloads_in
from driftway.model.blobs.recent import RecentValues, most_similar
from driftway.model.events import Start
from driftway.model.limits import INLINE_BYTES
from driftway.store.blobs import rows
from driftway.store.database import Database

if TYPE_CHECKING:
    from driftway.model.blobs.format import StoredBlob


def large_payloads(value: object) -> list[Raw]:
    """Return the payloads that must be blobs, wherever they are stored."""
    if type(value) is Start and not value.carried and value.task is None:  # Only for speed.
        return [value.args] if len(value.args) > INLINE_BYTES else []
    return [payload for _, payload in payloads_in(value) if len(payload) > INLINE_BYTES]


async def write(
    database: Database, value: object, earlier: Iterable[Value] = (), *, in_postgres: bool = False
) -> str:
    """Return the text to store for an event or a start, after storing its large payloads."""
    if not (large := large_payloads(value)):
        return database.envelope.write(value)
    writer = BlobWriter(database, RecentValues(), earlier, in_postgres=in_postgres)
    await writer.store(large)
    return writer.write(value)


async def put(database: Database, data: bytes, run: str | None = None) -> str:
    """Store a `Blob`'s JSON and return its id. With `run`, it is kept at least as long as that."""
    writer, payload = BlobWriter(database, RecentValues(0)), Raw(data)
    await writer.store([payload])
    id = writer.blob_of(payload)
    assert id is not None
    if run is not None:
        await rows.hold(database, run, id)
    return id


class BlobWriter:
    """Stores payloads as blobs, and then writes any number of texts that refer to them.

    A payload that equals one of the `recent` or `loaded` values is not stored again, and one that
    resembles one is stored as a delta. They must all belong to the run that the texts are for.
    """

    def __init__(
        self,
        database: Database,
        recent: RecentValues,
        loaded: Iterable[Value] = (),
        *,
        in_postgres: bool = False,
    ) -> None:
        self._database = database
        self._recent = recent
        self._in_postgres = in_postgres
        self._known = [
            (Raw(v.data), v.id) for v in self._reusable([*recent.values.values(), *loaded])
        ]
        for value in loaded:
            recent.add(value)
        self._stored: dict[int, tuple[Raw, str]] = {}
        """By `id()` of the payload, which is kept so that no other object can get that `id()`."""
        self._unsent: list[StoredBlob] = []
        self._seen: set[str] = set()
        self._mentions: dict[str, set[str]] = {}

    def _reusable(self, values: Iterable[Value]) -> list[Value]:
        """New data must not depend on an old key, or it would outlive that key's rotation."""
        return [value for value in values if value.encoder == self._database.envelope.encoder]

    def write(self, value: object) -> str:
        """Like `PayloadEnvelope.write`, with a reference in place of each stored payload."""
        return self._database.envelope.write_with_blobs(value, self.blob_of)

    def blob_of(self, payload: Raw) -> str | None:
        stored = self._stored.get(id(payload))
        return None if stored is None else stored[1]

    async def store(self, payloads: Sequence[Raw]) -> None:
        for payload in payloads:
            blob = self.blob_of(payload) or next(
                (blob for known, blob in reversed(self._known) if known == payload), None
            )
            if blob is None:
                blob = await self._store(payload)
                self._known.append((payload, blob))
            self._stored[id(payload)] = payload, blob
        await self._send()

    async def _store(self, payload: Raw) -> str:
        from driftway.model.blobs import format  # Most processes never need zstd.

        envelope, view = self._database.envelope, memoryview(payload)
        data, blob = None, None
        if self._recent.would_keep(len(view)):
            data = bytes(view)
            if earlier := self._reusable(self._recent.values.values()):
                blob = await run_sync(self._delta, data, earlier)
        if blob is None and len(view) <= format.PART_BYTES:
            blob = await run_sync(format.whole, view, envelope)
        found: set[str] = set()
        parts: list[str] = []
        for start in range(0, len(view), format.PART_BYTES):
            end = start + format.PART_BYTES
            found |= await run_sync(mentions, view[start : end + MENTION_BYTES])
            if blob is None:
                part = await run_sync(format.whole, view[start:end], envelope)
                parts.append(part.id)
                await self._add(part)
        blob = blob or format.of_parts(parts, envelope)
        self._mentions[blob.id] = found
        await self._add(blob)
        if data is not None:
            self._recent.add(blob.header.value(blob.id, data))
        return blob.id

    def _delta(self, data: bytes, earlier: list[Value]) -> "StoredBlob | None":
        from driftway.model.blobs import format

        base = most_similar(data, earlier)
        if base is None or format.is_too_deep(base):
            return None
        return format.delta(memoryview(data), base, self._database.envelope)

    async def _add(self, blob: "StoredBlob") -> None:
        if blob.id not in self._seen:
            self._seen.add(blob.id)
            self._unsent.append(blob)
            if sum(len(each.data) for each in self._unsent) >= INLINE_BYTES:
                await self._send()

    async def _send(self) -> None:
        if blobs := self._unsent:
            self._unsent = []
            await rows.put(self._database, blobs, self._mentions, in_postgres=self._in_postgres)
