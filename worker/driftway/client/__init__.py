"""Starting runs, sending them messages and reading their results. It needs no workflow code."""

from driftway.client.client import Client
from driftway.client.errors import (
    ActivityClosedError,
    AlreadyStartedError,
    InboxFullError,
    MessageIdConflictError,
    NoWorkerError,
    QueryFailedError,
    RunBlockedError,
    RunClosedError,
    RunFailedError,
    RunNotFoundError,
    UpdateFailedError,
    UpdateRefusedError,
)
from driftway.client.run import Run
from driftway.client.schedules import (
    Schedule,
    ScheduleDescription,
    ScheduleExistsError,
    ScheduleNotFoundError,
)
from driftway.client.selection import Selection, Tally
from driftway.client.sync import SyncClient, SyncRun
from driftway.client.views import Description, HistoryEvent, RunSummary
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
from driftway.store.writes.queue_limits import QueueLimits

__all__ = [
    "ActivityCall",
    "ActivityClosedError",
    "AlreadyStartedError",
    "Client",
    "ClientCall",
    "ClosedRun",
    "DefinitionError",
    "Description",
    "DriftwayError",
    "HistoryEvent",
    "InboxFullError",
    "Interceptor",
    "MessageIdConflictError",
    "NoWorkerError",
    "PayloadCodec",
    "PayloadError",
    "QueryFailedError",
    "QueueLimits",
    "Run",
    "RunBlockedError",
    "RunClosedError",
    "RunFailedError",
    "RunNotFoundError",
    "RunSummary",
    "Schedule",
    "ScheduleDescription",
    "ScheduleExistsError",
    "ScheduleNotFoundError",
    "SchemaError",
    "SealedError",
    "Selection",
    "SyncClient",
    "SyncRun",
    "Tally",
    "UnavailableError",
    "UpdateFailedError",
    "UpdateRefusedError",
    "UsageError",
]
