"""Failures: errors that are an expected outcome of a workflow, and the form that stores them."""

import traceback
from typing import Any, Literal

from msgspec import UNSET, Raw, Struct, UnsetType

from driftway.model.errors import DriftwayError, PayloadError
from driftway.model.limits import ERROR_TEXT
from driftway.model.payloads.serializer import UNTYPED, encode_untyped

_CAUSES_KEPT = 8
_CUT = " [...] "


class Failure(Struct, frozen=True, omit_defaults=True):
    """An error as history stores it. It holds only text and JSON, and never a pickled object.

    ```python
    try:
        await charge(order)
    except ActivityError as error:
        logger.warning("%s: %s", error.failure.type, error.failure.message)
    ```
    """

    type: str
    message: str
    details: Raw | UnsetType = UNSET
    traceback: str = ""
    cause: "Failure | None" = None
    retryable: bool = True

    def __str__(self) -> str:
        return f"{self.type}: {self.message}" if self.message else self.type


class ApplicationError(DriftwayError):
    """An expected failure. Raised in workflow code it fails the run, whereas a bug blocks the run.

    `details` is any JSON value, and reaches whoever awaits the activity, child or run. `type`
    defaults to the name of the class. With `retryable=False`, an activity is not retried.

    ```python
    raise ApplicationError("Card declined", retryable=False, details={"code": 51})
    ```
    """

    # For subclasses whose own __init__ does not call this one.
    retryable = True
    details: Any = None
    type: str | None = None

    def __init__(
        self,
        message: str = "",
        *,
        retryable: bool = True,
        details: Any = None,
        type: str | None = None,
    ) -> None:
        super().__init__(message)
        self.retryable = retryable
        self.details = details
        self.type = type or self.__class__.__name__


class CausedError(DriftwayError):
    """An error that reports a stored failure.

    `cause` is that failure as an `ApplicationError`, whose `type` names the original class.
    """

    def __init__(self, message: str, failure: Failure | None = None) -> None:
        super().__init__(message)
        self.failure = failure
        self.cause = self.__cause__ = None if failure is None else _rebuild(failure)


class ActivityError(CausedError):
    """An activity failed and will not be retried.

    `activity` is its name, `attempts` is how often it ran, and `cause` is its last error.

    ```python
    try:
        await charge(order)
    except ActivityError as error:
        if error.cause.type == "CardDeclined":
            await notify(order)
    ```
    """

    cause: ApplicationError
    activity: str
    attempts: int


class ChildError(CausedError):
    """A child workflow closed without completing.

    `id` is its workflow id, `status` says how it closed, and `cause` says why.

    ```python
    try:
        await child(Shipment, order)
    except ChildError as error:
        logger.warning("%s is %s: %s", error.id, error.status, error.cause)
    ```
    """

    cause: ApplicationError
    id: str
    status: str


SendStatus = Literal["missing", "closed", "full"]


class SendError(DriftwayError):
    """A signal or a cancel from workflow code was not delivered.

    `id` is the other run's workflow id. `status` is `missing`, `closed`, or `full` if that run has
    too many unread messages.

    ```python
    with contextlib.suppress(SendError):
        await cancel_run(f"reminder-{order.id}")
    ```
    """

    id: str
    status: SendStatus


_FAILURES = (ApplicationError, ActivityError, ChildError, SendError, TimeoutError)


def is_failure(error: BaseException) -> bool:
    """Return whether the error fails a run. Any other error is a bug, and blocks the run."""
    if isinstance(error, BaseExceptionGroup):
        return all(is_failure(member) for member in error.exceptions)
    return isinstance(error, _FAILURES)


def storable(text: str) -> str:
    """Truncate the text, and escape NUL and lone surrogates, which Postgres rejects."""
    text = text.encode(errors="backslashreplace").decode().replace("\0", "\\x00")
    if len(text) <= ERROR_TEXT:
        return text
    half = (ERROR_TEXT - len(_CUT)) // 2
    return text[:half] + _CUT + text[-half:]


def message_of(error: BaseException) -> str:
    try:
        return storable(str(error))
    except Exception:
        return "(the error's __str__ failed)"


def traceback_of(error: BaseException) -> str:
    return storable("".join(traceback.format_exception(error)))


def failure_of(error: BaseException, depth: int = 0) -> Failure:
    """Convert an exception, with its chain of causes, to the stored form."""
    while isinstance(error, BaseExceptionGroup) and len(error.exceptions) == 1:
        error = error.exceptions[0]
    kind, message, cause = type(error).__name__, message_of(error), None
    details: Raw | UnsetType = UNSET
    retryable = True
    if depth < _CAUSES_KEPT:
        if isinstance(error, BaseExceptionGroup):
            members = [failure_of(member, depth + 1) for member in error.exceptions]
            message, cause = storable("; ".join(map(str, members))), members[0]
        elif error.__cause__ is not None:
            cause = failure_of(error.__cause__, depth + 1)
    if isinstance(error, ApplicationError):
        kind, retryable = storable(str(error.type or kind)), bool(error.retryable)
        if error.details is not None:
            try:
                details = Raw(encode_untyped(error.details, "Its details"))
            except PayloadError as problem:
                message = storable(f"{message} ({problem})")
    return Failure(kind, message, details, "" if depth else traceback_of(error), cause, retryable)


def _rebuild(failure: Failure) -> ApplicationError:
    details = UNTYPED.decode(failure.details) if failure.details else None
    error = ApplicationError(
        failure.message, retryable=failure.retryable, details=details, type=failure.type
    )
    if failure.cause is not None:
        error.__cause__ = _rebuild(failure.cause)
    return error
