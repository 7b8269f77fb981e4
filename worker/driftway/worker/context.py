"""What the parts of one incarnation of a worker share."""

import asyncio
import random
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from driftway.definition import App
from driftway.model.interceptors import InterceptorChain
from driftway.routing.fleet import FleetView, capable
from driftway.routing.messages import Handoff, StreamEntry
from driftway.routing.publisher import Publisher
from driftway.store.database import Database
from driftway.store.notices import Notice
from driftway.store.writes.workers import WorkerInfo
from driftway.worker.clock import Clock
from driftway.worker.metrics import Meter
from driftway.worker.workflows.cache import Definitions


@dataclass(slots=True)
class WorkerContext:
    app: App
    member: WorkerInfo
    database: Database
    outbox: Publisher
    fleet: FleetView
    definitions: Definitions
    clock: Clock
    heed: Callable[[Notice], None]
    """Act on a notice here, or pass it on."""
    meter: Meter | None = None
    interceptors: InterceptorChain | None = None
    draining: bool = False
    retired: bool = False
    """Its own marker is retired, so it gives that to no new run."""
    dead: asyncio.Event = field(default_factory=asyncio.Event)
    """Set once the lease has ended. Nothing that this incarnation writes counts after that."""

    def heed_all(self, notices: Iterable[Notice]) -> None:
        for notice in notices:
            self.heed(notice)

    def hand_over(
        self,
        members: Iterable[WorkerInfo],
        queue: str,
        marker: str,
        entry: StreamEntry,
        workflow: str = "",
    ) -> None:
        """Give work that this worker cannot do to one that can. With none, it waits in Postgres."""
        able = capable(members, queue, marker, workflow=workflow, activity=entry.activity)
        if able := [member for member in able if member.id != self.member.id]:
            self.outbox.post(random.choice(able).id, Handoff(entry, queue))
