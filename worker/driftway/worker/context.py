"""What the parts of one incarnation of a worker share."""

from dataclasses import dataclass

from driftway.definition import App
from driftway.model.interceptors import InterceptorChain
from driftway.routing.fleet import FleetView
from driftway.routing.publisher import Publisher
from driftway.store.database import Database
from driftway.store.writes.workers import WorkerInfo
from driftway.worker.clock import Clock
from driftway.worker.dispatcher import Dispatcher
from driftway.worker.metrics import Meter
from driftway.worker.status import SessionStatus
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
    dispatcher: Dispatcher
    status: SessionStatus
    meter: Meter | None = None
    interceptors: InterceptorChain | None = None
