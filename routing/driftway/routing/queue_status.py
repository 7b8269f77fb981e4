"""The work waiting on each queue and compatibility marker, and the workers that serve it."""

from collections import defaultdict

from msgspec import Struct

from driftway.routing.fleet import capable
from driftway.store.database import Database
from driftway.store.reads import demand
from driftway.store.reads.demand import Demand
from driftway.store.writes import workers
from driftway.store.writes.workers import WorkerInfo


class QueueStatus(Struct, frozen=True, kw_only=True):
    """The work and the workers of one compatibility marker on one queue."""

    queue: str
    marker: str | None
    workers: int
    ready: int
    """Turns and activities that wait for a worker."""
    running: int
    """Activities that a worker is running."""
    soon: int
    """Timers, ticks, retries and timeouts that are due within a minute."""
    demand: int
    """The sum of `ready`, `running` and `soon`."""
    age: float
    """Seconds for which the oldest ready work has been overdue."""
    blocked: int
    unserved: int
    """The part of `ready` that no live worker can take."""
    unserved_names: list[str]
    """Workflows and activities with open work here, due or not, that no live worker can take."""


def _served(row: Demand, live_workers: list[WorkerInfo]) -> bool:
    return bool(capable(live_workers, row.queue, row.marker, **{row.kind: row.name}))


async def queue_statuses(database: Database, limit: int | None = None) -> list[QueueStatus]:
    live_workers = await workers.live(database)
    rows: defaultdict[tuple[str, str], list[Demand]] = defaultdict(list)
    for row in await demand.read(database, limit):
        rows[row.queue, row.marker].append(row)
    own = {(queue, worker.marker) for worker in live_workers for queue in worker.queues}
    found = []
    for queue, marker in sorted({*rows, *own}):
        serving = [worker for worker in live_workers if worker.serves(queue, marker)]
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
                # Leave out work that is only running: a draining worker is not live, but still
                # finishes its activities.
                unserved_names=sorted(r.name for r in unserved if r.ready or not r.running),
            )
        )
    return found
