"""Workers' leases and definitions, and the queries by which workers find overdue work."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from operator import attrgetter
from typing import TYPE_CHECKING

import msgspec
from msgspec import Struct

from driftway.model.changes import ChangePoint
from driftway.model.events import to_text
from driftway.model.names import EVERY_MARKER
from driftway.store.database import Database
from driftway.store.results import Notification, call, columns
from driftway.store.scan_cursor import ScanCursor, scan

if TYPE_CHECKING:
    from driftway.definition import Definition


class WorkerInfo(Struct, frozen=True):
    """One worker session, and what it serves."""

    id: str
    name: str
    code: str
    """The source digest, which identifies the build."""
    marker: str
    """The compatibility marker that it gives to new runs."""
    markers: list[str]
    """The compatibility markers that it serves."""
    queues: list[str]
    workflows: list[str]
    fingerprints: list[str]
    activities: list[str]

    @property
    def types(self) -> list[str]:
        """The types of run that it takes: its workflows, and its activities as plain tasks."""
        return self.workflows + self.activities

    def serves(self, queue: str, marker: str) -> bool:
        return queue in self.queues and (marker in self.markers or EVERY_MARKER in self.markers)


class Quarantined(Struct, frozen=True):
    """A run or one of its tasks crashed a worker while in isolation, and will not be retried."""

    workflow_id: str
    cause: str


class EndedLease(Struct, frozen=True):
    ended_now: bool
    """False if the lease had already ended, and only leftover tasks were released."""
    quarantined: list[Quarantined]
    notifications: list[Notification]


class Rank(Struct, frozen=True, gc=False):
    """What decides a run's place in the order, if it has a priority or a limit key."""

    priority: int
    limit_key: str


class RunSweep(Struct, frozen=True):
    runs: list[str]
    """The overdue runs that were claimed."""
    next_due: float | None
    """Seconds until another run is due, if the sweep saw one."""
    new_starts: frozenset[str] = frozenset()
    """Those of `runs` that have not begun."""
    ranks: dict[str, Rank] = {}
    """For those of `runs` that have a priority or a limit key."""


class Overdue(Struct, frozen=True, kw_only=True):
    """The maintenance that is due. Each list is one page."""

    expired_workers: list[str]
    """Workers whose lease has expired, or has ended with some tasks not yet released."""
    lease_left: float | None
    """Seconds until the caller's own lease expires. None if it has been ended."""
    expired_runs: list[str]
    expired_tasks: list[str]
    refused_runs: list[str]
    """Runs that every live build has refused, and that are not yet marked as blocked."""
    ended_waits: list[str]
    """Runs that have waited long enough for a build that knows their input."""
    has_deferred_deliveries: bool
    has_poison_candidates: bool
    next_tick: float | None
    """Seconds until a schedule is due, if one is due within a second. Negative if overdue."""
    retention: float | None
    """Seconds for which closed runs are kept. None is for ever."""
    oldest_reader: int
    """A worker whose schema version is lower than this must stop."""


_STORE_DEFINITIONS = """
INSERT INTO driftway.definitions (type, fingerprint, queue, change_points)
SELECT * FROM unnest($1::text[], $2::text[], $3::text[], $4::text[]) ORDER BY 1
ON CONFLICT (type, fingerprint) DO UPDATE SET loaded_at = now(), queue = excluded.queue
"""
_RECORD_BUILD = """
WITH locked AS (  -- In one order, because many workers start at once.
    SELECT type, fingerprint, loaded.lines FROM driftway.definitions d
    JOIN unnest($1::text[], $2::text[], $3::text[]) loaded (type, fingerprint, lines)
    USING (type, fingerprint) ORDER BY type FOR UPDATE OF d
)
UPDATE driftway.definitions d
SET lines = locked.lines::bigint[],
    markers = array_remove(array_remove(d.markers, $4::text) || $4::text, '')
FROM locked WHERE d.type = locked.type AND d.fingerprint = locked.fingerprint
"""
_CHANGE_POINTS = """
SELECT change_points FROM driftway.definitions WHERE type = $1 AND fingerprint = $2
"""
_JOIN = """
INSERT INTO driftway.workers
    (id, name, code, marker, markers, queues, workflows, fingerprints, activities, expires_at,
     has_codec, plain_keys)
SELECT $1, $2, $3, $4, $5, $6, $7, $8, $9, clock_timestamp() + make_interval(secs => $10), $11,
       false
WHERE driftway.check_worker_codec($11)
ON CONFLICT DO NOTHING
"""
_RECORD_QUEUES = """
INSERT INTO driftway.queue_markers (queue, marker) SELECT unnest($1::text[]), $2 ORDER BY 1
ON CONFLICT (queue, marker) DO UPDATE SET joined_at = now()
"""
_JOIN_FIELDS = attrgetter(
    "id", "name", "code", "marker", "markers", "queues", "workflows", "fingerprints", "activities"
)
_WITHOUT_CODEC = """
SELECT id::text, name FROM driftway.workers
WHERE NOT has_codec AND (SELECT policy FROM driftway.plaintext) = 'refuse'
"""
_RENEW = """
UPDATE driftway.workers SET expires_at = clock_timestamp() + make_interval(secs => $2)
WHERE id = $1 RETURNING true
"""
_DRAIN = "UPDATE driftway.workers SET draining = true, trial = NULL, isolated = NULL WHERE id = $1"
_RECORD_HUNG = "UPDATE driftway.workers SET hung = $2 WHERE id = $1"
_END_LEASE = "SELECT * FROM driftway.end_lease($1, $2)"
_LIVE = """
SELECT id::text, name, code, marker, markers, queues, workflows, fingerprints, activities
FROM driftway.workers WHERE expires_at > clock_timestamp() AND NOT draining
ORDER BY started_at DESC
"""
_REFUSED_RUNS = """
SELECT id::text FROM driftway.runs
WHERE block IS NOT NULL AND status = $1 AND id > $2
  AND ARRAY[queue] <@ $3 AND ARRAY[type] <@ $4 AND driftway.serves_marker($5, marker)
ORDER BY status, id LIMIT 500
"""
_SWEEP_RUNS = "SELECT * FROM driftway.sweep_runs($1, $2, $3, $4, $5, $6, $7, $8)"
_OVERDUE = "SELECT * FROM driftway.find_overdue($1, $2)"
_MARKERS_IN_USE = "SELECT DISTINCT * FROM driftway.markers_in_use($1)"
_NOW = "SELECT driftway.epoch_seconds(driftway.now())"

FIRST_ID = "00000000-0000-0000-0000-000000000000"


async def store_definitions(database: Database, definitions: Iterable["Definition"]) -> None:
    loaded = list(definitions)
    points = [to_text(dict(definition.change_points)) for definition in loaded]
    await database.fetch(
        _STORE_DEFINITIONS, *columns(loaded, "name", "fingerprint", "queue"), points
    )


async def record_build(
    database: Database, definitions: Iterable["Definition"], marker: str | None
) -> None:
    """Record that the build with this compatibility marker has these stored definitions."""
    loaded = list(definitions)
    lines = ["{" + ",".join(map(str, definition.lines)) + "}" for definition in loaded]
    names, fingerprints = columns(loaded, "name", "fingerprint")
    await database.fetch(_RECORD_BUILD, names, fingerprints, lines, marker or "")


async def change_points(database: Database, type: str, fingerprint: str) -> dict[str, ChangePoint]:
    rows = await database.fetch(_CHANGE_POINTS, type, fingerprint)
    return msgspec.json.decode(rows[0][0], type=dict[str, ChangePoint]) if rows else {}


async def join(database: Database, worker: WorkerInfo, ttl: float) -> None:
    """Take a lease. Raises `SealedError` if the namespace needs a codec and there is none."""
    has_codec = database.envelope.codec is not None
    await database.fetch(_JOIN, *_JOIN_FIELDS(worker), ttl, has_codec)
    await database.fetch(_RECORD_QUEUES, worker.queues, worker.marker)
    if has_codec:
        await evict_without_codec(database)


async def evict_without_codec(database: Database) -> list[str]:
    """If plaintext is refused, end the leases of the workers with no codec. Return their names.

    Turns, outcomes and progress are written only under a lease, so they need no check of their own.
    """
    workers = await database.fetch(_WITHOUT_CODEC)
    for id, _ in workers:
        await end_lease(database, id, crashed=False)  # Sweeps find the tasks that this frees.
    return [name for _, name in workers]


async def renew(database: Database, worker: str, ttl: float) -> bool:
    """Extend a lease. Return False if it has already ended."""
    return bool(await database.fetch(_RENEW, worker, ttl))


async def drain(database: Database, worker: str) -> None:
    """Mark a worker as draining, so that no more work is routed to it."""
    await database.fetch(_DRAIN, worker)


async def record_hung(database: Database, worker: str, activities: Sequence[str]) -> None:
    """Record the name of each hung activity, for `dw doctor`."""
    await database.fetch(_RECORD_HUNG, worker, activities)


async def end_lease(database: Database, worker: str, *, crashed: bool) -> EndedLease | None:
    """End a worker's lease and free its tasks. Return None if there was no such lease to end."""
    rows, notifications = await call(database, _END_LEASE, worker, crashed)
    quarantined = [
        Quarantined(workflow_id, cause)
        for kind, _, cause, workflow_id, _ in rows
        if kind == "set aside"
    ]
    return EndedLease(bool(rows), quarantined, notifications) if rows or notifications else None


async def live(database: Database) -> list[WorkerInfo]:
    """Return the workers that have a lease and are not draining, newest first."""
    return [WorkerInfo(**row) for row in await database.fetch(_LIVE)]


async def refused_runs(
    database: Database, worker: WorkerInfo, status: str, after: str
) -> list[str]:
    """Return a page of the runs that this worker serves and that some build has refused."""
    args = (status, after, worker.queues, worker.types, worker.markers)
    return [run for (run,) in await database.fetch(_REFUSED_RUNS, *args)]


async def sweep_runs(
    database: Database,
    worker: WorkerInfo,
    markers: Sequence[str],
    limit: int,
    claim_seconds: float,
    cursor: ScanCursor | None = None,
    types: Sequence[str] | None = None,
) -> RunSweep:
    """Claim overdue runs, by moving their due time `claim_seconds` ahead."""
    types = worker.types if types is None else types
    cursor = cursor or ScanCursor()
    args = (worker.queues, markers, types, worker.code, limit, claim_seconds, cursor.turns)
    rows = await scan(database, cursor, _SWEEP_RUNS, *args, scope=markers)
    delays = [float(seconds) for kind, _, seconds, *_ in rows if kind == "next"]
    return RunSweep(
        [run for kind, run, *_ in rows if kind == "run"],
        min(delays, default=None),
        frozenset(run for kind, run, item, *_ in rows if kind == "run" and item == "new"),
        {
            run: Rank(int(priority), key)
            for kind, run, _, priority, key in rows
            if kind == "run" and (key or priority != "0")
        },
    )


async def overdue(database: Database, worker: str, cursor: ScanCursor | None = None) -> Overdue:
    rows = await scan(database, cursor, _OVERDUE, worker)
    found: defaultdict[str, list[str]] = defaultdict(list)
    for kind, run, item, *_ in rows:
        found[kind].append(run or item)
    return Overdue(
        expired_workers=found["expired worker"],
        lease_left=min(map(float, found["lease"]), default=None),
        expired_runs=found["expired run"],
        expired_tasks=found["expired task"],
        refused_runs=found["unmovable"],
        ended_waits=found["ended wait"],
        has_deferred_deliveries=bool(found["deferred"]),
        has_poison_candidates=bool(found["suspect"]),
        next_tick=min(map(float, found["tick"]), default=None),
        retention=min(map(float, found["retention"]), default=None),
        oldest_reader=int(found["oldest reader"][0]),
    )


async def markers_in_use(database: Database, queues: Sequence[str]) -> list[str]:
    return [marker for (marker,) in await database.fetch(_MARKERS_IN_USE, queues)]


async def now(database: Database) -> float:
    """Return the namespace's time, in seconds since the epoch."""
    [(seconds,)] = await database.fetch(_NOW)
    return float(seconds)
