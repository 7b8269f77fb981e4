"""Start runs, send them messages and read their results. A client needs no workflow code."""

from driftway.client.actions.performing import ActionResult
from driftway.client.admin import Admin
from driftway.client.client import Client
from driftway.client.errors import (
    ActionRefusedError,
    ActivityClosedError,
    AlreadyStartedError,
    InboxFullError,
    MessageIdConflictError,
    NoWorkerError,
    QueryFailedError,
    ResetRefusedError,
    RunBlockedError,
    RunClosedError,
    RunFailedError,
    RunNotFoundError,
    SignalRefusedError,
    UpdateFailedError,
    UpdateNotFoundError,
    UpdateRefusedError,
)
from driftway.client.history_pages import EventPosition, HistoryPage
from driftway.client.run import Run
from driftway.client.schedules import (
    Schedule,
    ScheduleDescription,
    ScheduleExistsError,
    ScheduleNotFoundError,
)
from driftway.client.selection import PartlyDoneError, Selection, Tally
from driftway.client.snapshot import RunSnapshot
from driftway.client.sync import SyncClient, SyncRun, SyncUpdateHandle
from driftway.client.updates import UpdateHandle
from driftway.client.views import Description, HistoryEvent, LoggedAction, RunPage, RunSummary
from driftway.model.admin import (
    KeyLimits,
    LoadedDefinition,
    OpenRunCount,
    PlaintextPolicy,
    QueueLimits,
    TrafficInterval,
    WorkerStatus,
)
from driftway.model.blob_references import BlobError
from driftway.model.envelopes import PayloadCodec, SealedError
from driftway.model.errors import (
    DefinitionError,
    DriftwayError,
    PayloadError,
    SchemaError,
    UnavailableError,
    UsageError,
)
from driftway.model.interceptors import ActivityCall, ClientCall, ClosedRun, Interceptor
from driftway.model.stacks import Stack
from driftway.model.stream_items import StreamItem
from driftway.routing.queue_status import QueueStatus

__all__ = [
    "ActionRefusedError",
    "ActionResult",
    "ActivityCall",
    "ActivityClosedError",
    "Admin",
    "AlreadyStartedError",
    "BlobError",
    "Client",
    "ClientCall",
    "ClosedRun",
    "DefinitionError",
    "Description",
    "DriftwayError",
    "EventPosition",
    "HistoryEvent",
    "HistoryPage",
    "InboxFullError",
    "Interceptor",
    "KeyLimits",
    "LoadedDefinition",
    "LoggedAction",
    "MessageIdConflictError",
    "NoWorkerError",
    "OpenRunCount",
    "PartlyDoneError",
    "PayloadCodec",
    "PayloadError",
    "PlaintextPolicy",
    "QueryFailedError",
    "QueueLimits",
    "QueueStatus",
    "ResetRefusedError",
    "Run",
    "RunBlockedError",
    "RunClosedError",
    "RunFailedError",
    "RunNotFoundError",
    "RunPage",
    "RunSnapshot",
    "RunSummary",
    "Schedule",
    "ScheduleDescription",
    "ScheduleExistsError",
    "ScheduleNotFoundError",
    "SchemaError",
    "SealedError",
    "Selection",
    "SignalRefusedError",
    "Stack",
    "StreamItem",
    "SyncClient",
    "SyncRun",
    "SyncUpdateHandle",
    "Tally",
    "TrafficInterval",
    "UnavailableError",
    "UpdateFailedError",
    "UpdateHandle",
    "UpdateNotFoundError",
    "UpdateRefusedError",
    "UsageError",
    "WorkerStatus",
]
