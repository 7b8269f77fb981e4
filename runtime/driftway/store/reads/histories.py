"""Reading whole runs in bulk, for the tools that replay them."""

from collections.abc import Container, Iterator, Sequence
from typing import NamedTuple
from uuid import UUID

import msgspec
from msgspec import Struct
from msgspec.structs import astuple

from driftway.model.changes import ChangePoint
from driftway.model.limits import MIB
from driftway.model.status import Status
from driftway.store.database import Database

PAGE = 500
_PAGE_BYTES = 8 * MIB
_ID_BYTES = 16


class Scope(Struct, frozen=True, kw_only=True):
    """The runs with one of `markers` that are of one of `types`, or have work on `queues`."""

    markers: Sequence[str]
    types: Sequence[str] = ()
    queues: Sequence[str] = ()
    strangers: bool = True
    """Whether a run of another type counts for being on one of `queues`."""
    activities: bool = False
    """Whether it counts for having an activity on one."""
    everything: bool = False
    only: Sequence[str] = ()
    """If any are given, runs of no other type."""
    closed: bool = False


class RunSelection:
    """Run ids, packed: a million take 16 MB."""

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


class StoredDefinition(NamedTuple):
    type: str
    fingerprint: str
    change_points: dict[str, ChangePoint]


_IN_SCOPE = """
FROM driftway.runs
WHERE {state} AND {served} driftway.serves_marker($1, marker)
  AND ($6 OR type = ANY ($2) OR ($4 AND queue = ANY ($3) AND closed_at IS NULL)
       OR ($5 AND id IN (SELECT run_id FROM driftway.tasks WHERE queue = ANY ($3))))
  AND (cardinality($7::text[]) = 0 OR type = ANY ($7))
"""
_SELECT = """
SELECT string_agg(uuid_send(id), '' ORDER BY id) FROM (SELECT id {scope} {sample}) chosen
"""
_LEFT_OUT = "SELECT marker, count(*) {scope} GROUP BY marker ORDER BY marker"
_READ = "SELECT * FROM driftway.read_histories($1, $2)"
_HOLD_STILL = "SELECT driftway.lock_runs($1)"
_DEFINITIONS = """
SELECT type, fingerprint, change_points FROM driftway.definitions WHERE type = ANY ($1)
ORDER BY first_loaded_at, fingerprint
"""
_DECLARED = """
SELECT DISTINCT type, queue FROM driftway.definitions WHERE type = ANY ($1) AND queue IS NOT NULL
"""


async def select(database: Database, scope: Scope, sample: int | None = None) -> RunSelection:
    state = "chain IS NULL" if scope.closed else "closed_at IS NULL"
    statement = _SELECT.format(
        scope=_IN_SCOPE.format(state=state, served=""),
        sample="" if sample is None else f"ORDER BY random() LIMIT {min(sample, 2**62):d}",
    )
    [(packed,)] = await database.fetch(statement, *astuple(scope)[:-1])
    return RunSelection(packed or b"")


async def left_out(database: Database, scope: Scope) -> dict[str, int]:
    """The open runs that only their marker keeps out of the scope, by marker."""
    statement = _LEFT_OUT.format(scope=_IN_SCOPE.format(state="closed_at IS NULL", served="NOT"))
    return dict(await database.fetch(statement, *astuple(scope)[:-1]))


async def read(database: Database, ids: Sequence[str]) -> tuple[list[StoredRun], int]:
    """As many of these runs as make a page, and how many of the ids that has dealt with."""
    rows = await database.fetch(_READ, ids, _PAGE_BYTES)
    return [StoredRun(*row[1:]) for row in rows], rows[-1][0] if rows else len(ids)


async def hold_still(transaction: Database, runs: Sequence[str]) -> None:
    await transaction.fetch(_HOLD_STILL, runs)


async def declared_queues(database: Database, types: Sequence[str]) -> set[tuple[str, str]]:
    """Each of these types with each queue that a stored definition of it has named."""
    return {(type, queue) for type, queue in await database.fetch(_DECLARED, types)}


async def definitions(database: Database, types: Sequence[str]) -> list[StoredDefinition]:
    """In the order that they were first loaded."""
    decode = msgspec.json.Decoder(dict[str, ChangePoint]).decode
    rows = await database.fetch(_DEFINITIONS, types)
    return [StoredDefinition(type, fingerprint, decode(text)) for type, fingerprint, text in rows]
