"""Loading many of one run's blobs at once, in bounded memory, for exports, checks and display."""

import mmap
import tempfile
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import suppress
from typing import TypeVar, cast

from anyio.to_thread import run_sync

from driftway.model.blob_references import BlobError, Value, placeholders_in, with_values
from driftway.model.blobs.recent import RecentValues
from driftway.model.envelopes import SealedError, blobs_of
from driftway.model.errors import UnavailableError
from driftway.model.limits import INLINE_BYTES, MIB
from driftway.store.blobs import loading
from driftway.store.database import Database

T = TypeVar("T")

IN_MEMORY_BYTES = 64 * MIB
_BATCH_BYTES = 8 * MIB

_HELD = """
SELECT replace(blob::text, '-', '') FROM driftway.blob_references
WHERE holder = $1 AND blob = ANY ($2)
"""


def sizes_in(texts: Sequence[str]) -> dict[str, int]:
    return {id: size for text in texts for id, size in blobs_of(text).items()}


async def read_all(
    database: Database, decoder: Callable[[str], T], texts: Sequence[str]
) -> list[T]:
    """Decode stored texts with all of their payloads."""
    values = await load(database, sizes_in(texts))
    return [database.envelope.read(decoder, text, values) for text in texts]


async def load(database: Database, sizes: Mapping[str, int]) -> dict[str, Value]:
    """Like `loading.load`. Many values go to a mapped file, which the kernel can page out.

    They stay in memory if there is a codec, so that decrypted data is never written to a disk.
    """
    if sum(sizes.values()) <= IN_MEMORY_BYTES or database.envelope.codec is not None:
        return await loading.load(database, sizes)
    spans: dict[str, slice] = {}
    try:
        with tempfile.TemporaryFile() as file:
            async for value in _each(database, sizes):
                spans[value.id] = slice(file.tell(), file.tell() + len(value.data))
                await run_sync(file.write, value.data)
            file.flush()
            mapped = memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
    except UnavailableError:
        raise
    except OSError as error:
        raise UnavailableError(
            f"Cannot hold {sum(sizes.values()) // MIB:,} MiB of a run's payloads in a temporary "
            f"file: {error.strerror}. Point TMPDIR at a disk that has room."
        ) from None
    return {id: Value(id, cast(bytes, mapped[span])) for id, span in spans.items()}


async def _each(database: Database, sizes: Mapping[str, int]) -> AsyncIterator[Value]:
    recent, left = RecentValues(), list(sizes)[::-1]
    while left:
        batch, room = list[str](), _BATCH_BYTES
        while left and room > 0:
            batch.append(left.pop())
            room -= sizes[batch[-1]]
        for value in (await loading.load(database, batch, recent.values)).values():
            recent.add(value)
            yield value


async def held_by(database: Database, chain: str, ids: Sequence[str]) -> set[str]:
    """Return those of the blobs that a run refers to."""
    return {id for (id,) in await database.fetch(_HELD, chain, ids)}


async def reveal(database: Database, chain: str, shown: T) -> T:
    """Put the smaller payloads back into events that were decoded for display.

    The placeholder stays for one that is large, cannot be read, or is past `IN_MEMORY_BYTES`.
    """
    sizes = {id: size for id, size in placeholders_in(shown).items() if size <= INLINE_BYTES}
    if not sizes:
        return shown
    held = await held_by(database, chain, list(sizes))  # A user's text can look like a placeholder.
    values: dict[str, Value] = {}
    room = IN_MEMORY_BYTES
    with suppress(UnavailableError):
        for id, size in sizes.items():
            if id in held and size <= room:
                with suppress(BlobError, SealedError):
                    values |= await loading.load(database, [id], values)
                    room -= size
    return with_values(shown, {id: value.data for id, value in values.items()})
