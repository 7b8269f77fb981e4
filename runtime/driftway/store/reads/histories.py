"""Read whole runs in bulk, for the release tools that replay them."""

from collections.abc import Container, Iterator, Mapping, Sequence
from uuid import UUID

from msgspec import Struct
from msgspec.structs import astuple

from driftway.model.blob_references import BlobError, Value
from driftway.model.envelopes import SealedError
from driftway.model.limits import MIB
from driftway.model.status import Status
from driftway.store.database import Database

PAGE_RUNS = 500
_PAGE_BYTES = 8 * MIB
_ID_BYTES = 16


class RunScope(Struct, frozen=True, kw_only=True):
    """Which runs to read: those with one of `markers`, and one of `types` or work on `queues`."""

    markers: Sequence[str]
    types: Sequence[str] = ()
    queues: Sequence[str] = ()
    other_types: bool = True
    """Include an open run of any other type if it is on one of `queues`."""
    activities: bool = False
    """Include a run if it has an activity on one of `queues`, or may be an unstarted task."""
    everything: bool = False
    """Ignore `types` and `queues`."""
    only: Sequence[str] = ()
    """If not empty, exclude the runs of every other type."""
    closed: bool = False
    """Include closed runs."""


class RunSelection:
    """A list of run ids, packed as bytes so that a million of them take 16 MB."""

    def __init__(self, packed: bytes) -> None:
        self._packed = packed

    def __len__(self) -> int:
        return len(self._packed) // _ID_BYTES

    def __iter__(self) -> Iterator[str]:
        for at in range(0, len(self._packed), _ID_BYTES):
            yield str(UUID(bytes=self._packed[at : at + _ID_BYTES]))

    def without(self, ids: Container[str]) -> "RunSelection":
        return (
            RunSelection(b"".join(UUID(id).bytes for id in self if id not in ids)) if ids else self
        )


class StoredRun(Struct, frozen=True, gc=False):
    id: str
    workflow_id: str
    type: str
    queue: str
    marker: str
    status: Status
    generation: int
    seq: int
    fingerprint: str | None
    start: str | None
    times: list[float]
    turns: list[str]
    unread: list[str]
    values: Mapping[str, Value] = {}
    """The payloads that those texts keep in blobs, once they are loaded."""
    error: BlobError | SealedError | None = None
    """Why they could not be loaded."""


_IN_SCOPE = """
FROM driftway.runs
WHERE {state} AND {served} driftway.serves_marker($1, marker)
  AND ($6 OR type = ANY ($2)
       OR ($4 AND driftway.own_queue(queue) = ANY ($3) AND closed_at IS NULL)
       OR ($5 AND start IS NOT NULL AND driftway.own_queue(queue) = ANY ($3) AND closed_at IS NULL)
       OR ($5 AND id IN (SELECT run_id FROM driftway.tasks
                            WHERE driftway.own_queue(queue) = ANY ($3))))
  AND (cardinality($7::text[]) = 0 OR type = ANY ($7))
"""
_SELECT = """
SELECT string_agg(uuid_send(id), '' ORDER BY id) FROM (SELECT id {scope} {sample}) chosen
"""
_EXCLUDED_BY_MARKER = "SELECT marker, count(*) {scope} GROUP BY marker ORDER BY marker"
_RECENTLY_CLOSED = """
SELECT string_agg(uuid_send(id), '' ORDER BY id) FROM (
    SELECT id, row_number() OVER (PARTITION BY type, status ORDER BY closed_at DESC) AS number
    FROM (SELECT id, type, status, marker, closed_at FROM driftway.runs WHERE closed_at IS NOT NULL
          ORDER BY closed_at DESC LIMIT 100000) recent
    WHERE type = ANY ($2) AND driftway.serves_marker($1, marker)
) ranked WHERE number <= $3
"""
_READ = "SELECT * FROM driftway.read_histories($1, $2)"
_LOCK_RUNS = "SELECT driftway.lock_runs($1)"
_DECLARED = """
SELECT DISTINCT type, queue FROM driftway.definitions WHERE type = ANY ($1) AND queue IS NOT NULL
UNION
SELECT name COLLATE "default", queue FROM driftway.contracts
WHERE name = ANY ($1) AND queue IS NOT NULL
"""
# A worker stores all of its definitions in one statement, so they get the same time.
_LOADED_TOGETHER = """
WITH loads AS (
    SELECT type, unnest(ARRAY[first_loaded_at, loaded_at]) AS at FROM driftway.definitions
)
SELECT type, bool_or(at IN (SELECT at FROM loads WHERE type = ANY ($1))) FROM loads GROUP BY type
"""
# A child of an earlier generation is left out, because its parent will never get its result.
_FAMILY = """
WITH RECURSIVE family (id) AS (
    SELECT $1::uuid
    UNION
    SELECT next.id FROM family f
    JOIN driftway.runs r ON r.id = f.id AND r.closed_at IS NULL AND r.marker = $2
    CROSS JOIN LATERAL (
        SELECT id, marker FROM driftway.runs
        WHERE id = r.parent AND generation = r.parent_generation AND closed_at IS NULL
        UNION ALL
        SELECT id, marker FROM driftway.runs
        WHERE parent = r.id AND parent_generation = r.generation AND closed_at IS NULL
    ) next
    WHERE next.marker = $2
)
SELECT id::text FROM family
"""
_WITH_RELATIVES = """
SELECT id::text FROM driftway.runs r
WHERE id = ANY ($1::uuid[]) AND (
    parent IS NOT NULL
    OR EXISTS (SELECT FROM driftway.runs c WHERE c.parent = r.id AND c.closed_at IS NULL))
"""


async def select(database: Database, scope: RunScope, sample: int | None = None) -> RunSelection:
    """Return the ids of the runs in the scope, or of a random `sample` of them."""
    state = "chain IS NULL" if scope.closed else "closed_at IS NULL"
    statement = _SELECT.format(
        scope=_IN_SCOPE.format(state=state, served=""),
        sample="" if sample is None else f"ORDER BY random() LIMIT {min(sample, 2**62):d}",
    )
    [(packed,)] = await database.fetch(statement, *astuple(scope)[:-1])
    return RunSelection(packed or b"")


async def recently_closed(
    database: Database, markers: Sequence[str], types: Sequence[str], count: int
) -> RunSelection:
    """Return the ids of the last `count` runs of each type that closed with each status."""
    [(packed,)] = await database.fetch(_RECENTLY_CLOSED, markers, types, count)
    return RunSelection(packed or b"")


async def excluded_by_marker(database: Database, scope: RunScope) -> dict[str, int]:
    """Count, by compatibility marker, the open runs that are out of scope only because of it."""
    statement = _EXCLUDED_BY_MARKER.format(
        scope=_IN_SCOPE.format(state="closed_at IS NULL", served="NOT")
    )
    return dict(await database.fetch(statement, *astuple(scope)[:-1]))


async def read(database: Database, ids: Sequence[str]) -> tuple[list[StoredRun], int]:
    """Read a page of these runs. Return them, and how many of the ids the page has used up."""
    rows = await database.fetch(_READ, ids, _PAGE_BYTES)
    return [StoredRun(*row[1:]) for row in rows], rows[-1][0] if rows else len(ids)


async def lock_runs(transaction: Database, runs: Sequence[str]) -> None:
    """Lock the runs' rows until the transaction ends, so that no turn commits meanwhile."""
    await transaction.fetch(_LOCK_RUNS, runs)


async def with_relatives(database: Database, runs: Sequence[str]) -> set[str]:
    """Return those of the runs that have a parent or an open child."""
    return {id for (id,) in await database.fetch(_WITH_RELATIVES, runs)}


async def family(database: Database, run: str, marker: str) -> set[str]:
    """Return the run, and all open runs with `marker` that are linked to it as parent or child."""
    return {id for (id,) in await database.fetch(_FAMILY, run, marker)}


async def loaded_together(database: Database, types: Sequence[str]) -> dict[str, bool]:
    """For each stored workflow type: whether its first or last load also had one of `types`."""
    return dict(await database.fetch(_LOADED_TOGETHER, types))


async def declared_queues(database: Database, types: Sequence[str]) -> set[tuple[str, str]]:
    """Return each (type, queue) pair that a stored definition of these types has declared."""
    return {(type, queue) for type, queue in await database.fetch(_DECLARED, types)}
