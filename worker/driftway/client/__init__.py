"""Starting runs, sending them messages and reading their results. It needs no workflow code."""

from driftway.client.client import Client
from driftway.client.errors import (
    AlreadyStartedError,
    InboxFullError,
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
from driftway.client.sync import SyncClient, SyncRun
from driftway.client.views import Description, HistoryEvent, RunSummary
from driftway.model.errors import DriftwayError, PayloadError, UnavailableError, UsageError

__all__ = [
    "AlreadyStartedError",
    "Client",
    "Description",
    "DriftwayError",
    "HistoryEvent",
    "InboxFullError",
    "NoWorkerError",
    "PayloadError",
    "QueryFailedError",
    "Run",
    "RunBlockedError",
    "RunClosedError",
    "RunFailedError",
    "RunNotFoundError",
    "RunSummary",
    "SyncClient",
    "SyncRun",
    "UnavailableError",
    "UpdateFailedError",
    "UpdateRefusedError",
    "UsageError",
]
