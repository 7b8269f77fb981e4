"""What is known about builds: which definitions they have loaded, and which of them are live."""

from collections.abc import Sequence
from datetime import datetime

import msgspec
from msgspec import Struct

from driftway.model.changes import ChangePoint, Points, newest_points
from driftway.store.database import Database


class BuiltDefinition(Struct, frozen=True):
    """A stored definition of a workflow, with the builds that have it."""

    type: str
    fingerprint: str
    change_points: Points
    markers: Sequence[str] = ()
    """The current compatibility markers of the workers that have loaded it."""
    lines: frozenset[int] | None = None
    """`Definition.lines`, or None if a release that did not record them stored it."""
    loaded_at: datetime | None = None
    """When a worker last loaded it."""


class RunGroup(Struct, frozen=True):
    """Open runs that are alike in everything that decides their versions."""

    type: str
    fingerprint: str | None
    marker: str
    versions: dict[str, int]
    count: int
    examples: list[str]


# Workers of schema 9 do not fill in `markers`, but their leases say the same while they last.
_DEFINITIONS = """
SELECT type, fingerprint, change_points,
       markers || ARRAY(SELECT w.marker::text FROM driftway.workers w
                        WHERE w.marker <> '' AND d.fingerprint = ANY (w.fingerprints)),
       CASE WHEN $2 THEN lines END, loaded_at
FROM driftway.definitions d WHERE type = ANY ($1) ORDER BY first_loaded_at, fingerprint
"""
_TYPES_WITH_CHANGES = """
SELECT DISTINCT type FROM driftway.definitions WHERE change_points::jsonb ?| $1
"""
_OPEN_RUNS = """
SELECT type, fingerprint, marker, coalesce(versions::text, '{}'), count(*),
       (array_agg(workflow_id))[:5]
FROM driftway.runs
WHERE closed_at IS NULL AND type = ANY ($1) AND driftway.serves_marker($2, marker)
GROUP BY type, fingerprint, marker, versions
"""


async def definitions(
    database: Database, types: Sequence[str], *, lines: bool = False
) -> list[BuiltDefinition]:
    """Return the stored definitions of these types, the first to be loaded first."""
    decode = msgspec.json.Decoder(dict[str, ChangePoint]).decode
    rows = await database.fetch(_DEFINITIONS, types, lines)
    return [
        BuiltDefinition(type, id, decode(points), markers, frozenset(sums) if sums else None, at)
        for type, id, points, markers, sums, at in rows
    ]


def points_of_build(stored: Sequence[BuiltDefinition], marker: str) -> Points:
    """Return the change points that the build with this compatibility marker is known to have."""
    return newest_points(each.change_points for each in stored if marker in each.markers)


async def types_with_changes(database: Database, change_ids: Sequence[str]) -> list[str]:
    """Return the workflow types that have ever had one of these changes."""
    return [type for (type,) in await database.fetch(_TYPES_WITH_CHANGES, change_ids)]


async def open_runs(
    database: Database, types: Sequence[str], markers: Sequence[str]
) -> list[RunGroup]:
    rows = await database.fetch(_OPEN_RUNS, types, markers)
    return [
        RunGroup(type, fingerprint, marker, msgspec.json.decode(versions), count, examples)
        for type, fingerprint, marker, versions, count, examples in rows
    ]
