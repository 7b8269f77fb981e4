"""Count over many runs. The time grows with the number of runs, so callers cache the results."""

from datetime import UTC, datetime

import msgspec

from driftway.model.admin import LoadedDefinition, OpenRunCount, TrafficInterval
from driftway.model.changes import ChangePoint
from driftway.model.ids import ordered_id
from driftway.store.database import Database

# A run's id is ordered by its caller's clock, which may be behind Postgres by this many seconds.
_CLOCK_MARGIN = 600
_TRAFFIC = """
SELECT bucket, sum(started)::bigint, sum(completed)::bigint, sum(failed)::bigint FROM (
    SELECT floor((date_part('epoch', started_at) - $1) / $2)::integer, count(*), 0, 0
    FROM driftway.runs WHERE id >= $3 AND started_at >= to_timestamp($1) AND generation = 0
    GROUP BY 1
    UNION ALL
    SELECT floor((date_part('epoch', closed_at) - $1) / $2)::integer, 0,
           count(*) FILTER (WHERE status = 'completed'),
           count(*) FILTER (WHERE status IN ('failed', 'timed_out'))
    FROM driftway.runs WHERE closed_at >= to_timestamp($1) GROUP BY 1
) counted (bucket, started, completed, failed) GROUP BY bucket
"""
_OPEN_RUN_COUNTS = """
SELECT type, fingerprint, coalesce(versions::text, '{}'), count(*)
FROM driftway.runs WHERE closed_at IS NULL GROUP BY type, fingerprint, versions
"""
_CLOSED_SINCE_ROLLOUT = """
SELECT r.queue, r.marker, count(*) FROM driftway.runs r JOIN driftway.rollouts p USING (queue)
WHERE r.closed_at >= (SELECT min(changed_at) FROM driftway.rollouts)
  AND r.closed_at >= p.changed_at AND r.chain IS NULL
GROUP BY r.queue, r.marker
"""
_DEFINITIONS = """
SELECT type, fingerprint, first_loaded_at, change_points FROM driftway.definitions
WHERE type = coalesce($1, type) ORDER BY type, loaded_at DESC
"""


async def traffic(
    database: Database, since: float, step: float, count: int
) -> list[TrafficInterval]:
    """Count the runs in each of `count` intervals of `step` seconds, from `since`."""
    first_id = ordered_id(since - _CLOCK_MARGIN, bytes(9))
    found = {row[0]: row[1:] for row in await database.fetch(_TRAFFIC, since, step, first_id)}
    return [
        TrafficInterval(datetime.fromtimestamp(since + n * step, UTC), *found.get(n, (0, 0, 0)))
        for n in range(count)
    ]


async def open_run_counts(database: Database) -> list[OpenRunCount]:
    return [
        OpenRunCount(type, fingerprint, msgspec.json.decode(versions), count)
        for type, fingerprint, versions, count in await database.fetch(_OPEN_RUN_COUNTS)
    ]


async def closed_since_rollout(database: Database) -> dict[tuple[str, str | None], int]:
    """Count, by queue and compatibility marker, the runs closed since the last policy change."""
    rows = await database.fetch(_CLOSED_SINCE_ROLLOUT)
    return {(queue, marker or None): count for queue, marker, count in rows}


async def definitions(database: Database, type: str | None) -> list[LoadedDefinition]:
    """Return the definitions of one type or of all, by type, the last to be loaded first."""
    decode = msgspec.json.Decoder(dict[str, ChangePoint]).decode
    return [
        LoadedDefinition(row[0], row[1], row[2], decode(row[3]))
        for row in await database.fetch(_DEFINITIONS, type)
    ]
