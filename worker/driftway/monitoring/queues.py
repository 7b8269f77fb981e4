"""Demand on each queue and marker, beside the workers that serve it."""

from collections import defaultdict

from msgspec import Struct

from driftway.routing.fleet import capable
from driftway.store.database import Database
from driftway.store.reads import demand
from driftway.store.reads.demand import Demand
from driftway.store.writes import workers
from driftway.store.writes.workers import WorkerInfo


class QueueStatus(Struct, frozen=True, kw_only=True):
    """One compatibility marker on one queue."""

    queue: str
    marker: str | None
    workers: int
    ready: int
    """Turns and activities that wait for a worker."""
    running: int
    """Activities that a worker holds."""
    soon: int
    """Timers, ticks, retries and timeouts that are due within a minute."""
    demand: int
    """The sum of those three."""
    age: float
    """Seconds for which the oldest ready work has been overdue."""
    blocked: int
    unserved: int
    """Of the ready work, that which no live worker can take."""
    unserved_names: list[str]
    """Workflows and activities with open work here, even asleep, that no live worker can take."""


def _served(row: Demand, members: list[WorkerInfo]) -> bool:
    return bool(capable(members, row.queue, row.marker, **{row.kind: row.name}))


async def queue_statuses(database: Database, most: int | None = None) -> list[QueueStatus]:
    members = await workers.live(database)
    rows: defaultdict[tuple[str, str], list[Demand]] = defaultdict(list)
    for row in await demand.read(database, most):
        rows[row.queue, row.marker].append(row)
    own = {(queue, member.marker) for member in members for queue in member.queues}
    found = []
    for queue, marker in sorted({*rows, *own}):
        serving = [member for member in members if member.serves(queue, marker)]
        here = rows[queue, marker]
        unserved = [row for row in here if not _served(row, serving)]
        found.append(
            QueueStatus(
                queue=queue,
                marker=marker or None,
                workers=len(serving),
                ready=sum(row.ready for row in here),
                running=sum(row.running for row in here),
                soon=sum(row.soon for row in here),
                demand=sum(row.total for row in here),
                age=max((row.age for row in here), default=0.0),
                blocked=sum(row.blocked for row in here),
                unserved=sum(row.ready for row in unserved),
                # A draining worker is not live, and still finishes what it holds.
                unserved_names=sorted(r.name for r in unserved if r.ready or not r.running),
            )
        )
    return found
