"""Turn errors into problem details (RFC 9457)."""

from collections.abc import Mapping
from http import HTTPStatus
from typing import Final

from msgspec import Struct

from driftway import client
from driftway.model.errors import DriftwayError
from driftway.model.failures import CausedError, Failure, storable
from driftway.model.status import Block, Status

PROBLEM_JSON: Final = "application/problem+json"

_ABOUT_A_RUN = (client.AlreadyStartedError, client.RunFailedError)


class Problem(Struct, frozen=True, omit_defaults=True):
    """An error, in the form of RFC 9457. Programs should branch on `type`."""

    type: str
    title: str
    status: int
    detail: str
    run_status: Status | None = None
    failure: Failure | None = None
    block: Block | None = None


class Refusal(DriftwayError):
    """The request was refused before any client call was made."""

    def __init__(
        self, status: int, name: str, detail: str, headers: Mapping[str, str] | None = None
    ) -> None:
        super().__init__(detail)
        self.status, self.name, self.headers = status, name, headers


ERRORS: Final[Mapping[type[DriftwayError], tuple[int, str]]] = {
    client.UsageError: (400, "invalid-request"),
    client.RunNotFoundError: (404, "run-not-found"),
    client.UpdateNotFoundError: (404, "update-not-found"),
    client.ScheduleNotFoundError: (404, "schedule-not-found"),
    client.AlreadyStartedError: (409, "already-started"),
    client.ScheduleExistsError: (409, "schedule-exists"),
    client.RunClosedError: (409, "run-closed"),
    client.RunFailedError: (409, "run-failed"),
    client.RunBlockedError: (409, "run-blocked"),
    client.UpdateFailedError: (409, "update-failed"),
    client.QueryFailedError: (409, "query-failed"),
    client.ActivityClosedError: (409, "activity-closed"),
    client.NoWorkerError: (409, "no-worker"),
    client.ActionRefusedError: (409, "action-refused"),
    DriftwayError: (409, "refused"),
    client.PayloadError: (422, "invalid-payload"),
    client.SignalRefusedError: (422, "signal-refused"),
    client.UpdateRefusedError: (422, "update-refused"),
    client.MessageIdConflictError: (422, "idempotency-key-reused"),
    client.InboxFullError: (429, "inbox-full"),
    client.UnavailableError: (503, "unavailable"),
    client.SchemaError: (503, "schema-mismatch"),
    client.BlobError: (409, "blob-unreadable"),
    client.SealedError: (503, "codec-missing"),
}
"""The status and the problem's name for each error of the client. The nearest base class counts."""


def problem_of(error: DriftwayError) -> Problem:
    if isinstance(error, Refusal):
        status, name = error.status, error.name
    else:
        status, name = next(ERRORS[cls] for cls in type(error).__mro__ if cls in ERRORS)
    return Problem(
        f"urn:driftway:{name}",
        HTTPStatus(status).phrase,
        status,
        # A message may quote the caller's input, which need not be valid Unicode.
        storable(str(error)),
        run_status=error.status if isinstance(error, _ABOUT_A_RUN) else None,
        failure=error.failure if isinstance(error, CausedError) else None,
        block=error.block if isinstance(error, client.RunBlockedError) else None,
    )
