"""Read runs' streams. Nothing here takes a lock."""

from collections.abc import Sequence

from msgspec import Struct

from driftway.model.limits import MIB
from driftway.store.database import Database

_PAGE_BYTES = MIB
_READ_BYTES = 16 * MIB
"""What one statement returns, shared equally among its requests."""

_READ = "SELECT * FROM driftway.read_streams($1, $2, $3)"
# A batch has at least one item, so the last $2 batches are enough.
_BEFORE_LAST = """
SELECT min(last_cursor - least(count, $2 - later_items)) FROM (
    SELECT last_cursor, count, sum(count) OVER newer - count AS later_items,
           sum(bytes) OVER newer - bytes AS later_bytes
    FROM (SELECT last_cursor, count, octet_length(items) AS bytes FROM driftway.stream_batches
          WHERE run_id = $1 ORDER BY last_cursor DESC LIMIT $2::bigint) newest
    WINDOW newer AS (ORDER BY last_cursor DESC)
) b WHERE later_items < $2 AND later_bytes < $3
"""


class StoredBatch(Struct, frozen=True, gc=False):
    """Items with one source and consecutive cursors."""

    last_cursor: int
    count: int
    generation: int
    activity: str | None
    step: int | None
    attempt: int | None
    items: str


class StreamPage(Struct, frozen=True):
    closed: bool
    newest: int | None
    """The cursor of the stream's last item."""
    batches: list[StoredBatch]
    """The first may begin with items that are not after the requested cursor."""

    @property
    def has_more(self) -> bool:
        return bool(self.batches) and self.batches[-1].last_cursor != self.newest


async def read(
    database: Database, runs: Sequence[str], cursors: Sequence[int]
) -> dict[int, StreamPage]:
    """Return the page after each cursor, by the request's position. A pruned run has none."""
    pages: dict[int, StreamPage] = {}
    page_bytes = min(_PAGE_BYTES, _READ_BYTES // len(runs))
    for request, closed, newest, *batch in await database.fetch(_READ, runs, cursors, page_bytes):
        if request in pages:
            pages[request].batches.append(StoredBatch(*batch))
        else:
            pages[request] = StreamPage(closed, newest, [])
    return pages


async def cursor_before_last(database: Database, run: str, count: int) -> int:
    """Return the cursor that the last `count` items follow, or fewer if they are large."""
    [(cursor,)] = await database.fetch(_BEFORE_LAST, run, count, _READ_BYTES)
    return int(cursor or 0)
