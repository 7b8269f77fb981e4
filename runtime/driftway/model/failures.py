"""Failures: errors that are an expected outcome of a workflow, and the form that stores them."""

import traceback
from datetime import timedelta
from typing import Any, Literal

from msgspec import UNSET, Raw, Struct, UnsetType
from msgspec.structs import replace

from driftway.model.errors import DriftwayError, PayloadError, UsageError
from driftway.model.limits import ERROR_TEXT
from driftway.model.names import Duration, check_duration
from driftway.model.payloads.serializer import UNTYPED, encode_inline

_CAUSES_KEPT = 8
_MOST_CAUSES_READ = 10_000
"""Ends a chain of causes that has a cycle."""
_STORED_TRACEBACK = "_driftway_traceback"
"""The attribute that marks an error as rebuilt from a `Failure`, and holds its traceback."""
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

    @property
    def chain(self) -> "list[Failure]":
        """This failure, followed by its causes."""
        return [self, *(self.cause.chain if self.cause else ())]

    @property
    def origin(self) -> "Failure":
        """The innermost of this failure and its causes that has a traceback, or else this one.

        For a run that failed because an activity did, this is the activity's own error.
        """
        return next((link for link in reversed(self.chain) if link.traceback), self)

    def __str__(self) -> str:
        return f"{self.type}: {self.message}" if self.message else self.type


class ApplicationError(DriftwayError):
    """An expected failure. Raised in workflow code it fails the run, whereas a bug blocks the run.

    `details` is any JSON value, and reaches whoever awaits the activity, child or run. `type`
    defaults to the name of the class. With `retryable=False`, an activity is not retried.
    `retry_after` sets the delay before its next attempt, in place of the retry policy's.

    ```python
    raise ApplicationError("Card declined", retryable=False, details={"code": 51})
    ```
    """

    # For subclasses whose own __init__ does not call this one.
    retryable = True
    retry_after: Duration | None = None
    details: Any = None
    type: str | None = None

    def __init__(
        self,
        message: str = "",
        *,
        retryable: bool = True,
        retry_after: Duration | None = None,
        details: Any = None,
        type: str | None = None,
    ) -> None:
        super().__init__(message)
        self.retryable = retryable
        if retry_after is not None:
            self.retry_after = _check_retry_after(retry_after)
        self.details = details
        self.type = type or self.__class__.__name__


def _check_retry_after(delay: Duration) -> float:
    # A delay that was computed from a date in a Retry-After header may have passed already.
    if isinstance(delay, timedelta | int | float):
        seconds = delay.total_seconds() if isinstance(delay, timedelta) else delay
        if seconds < 0:
            return 0.0
    return check_duration(delay, "retry_after", allow_zero=True)


def retry_delay_of(error: BaseException) -> float | None:
    """Return the seconds after which the error asks to be retried, or None if it does not ask."""
    if not isinstance(error, ApplicationError) or error.retry_after is None:
        return None
    try:
        return _check_retry_after(error.retry_after)
    except UsageError:  # A subclass has an attribute of this name with a meaning of its own.
        return None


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


_failures: list[type[Exception]] = [
    ApplicationError,
    ActivityError,
    ChildError,
    SendError,
    TimeoutError,
]


def register_failure(kind: type[Exception]) -> None:
    """Make a library's error fail a run instead of blocking it. Integrations call this."""
    _failures.append(kind)


def is_failure(error: BaseException) -> bool:
    """Return whether the error fails a run. Any other error is a bug, and blocks the run."""
    if isinstance(error, BaseExceptionGroup):
        return all(is_failure(member) for member in error.exceptions)
    return isinstance(error, tuple(_failures))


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


def _report_of(error: BaseException) -> traceback.TracebackException:
    """Begin at the first frame outside the engine, or keep every frame if there is none."""
    first = error.__traceback__
    while first and str(first.tb_frame.f_globals.get("__name__")).startswith("driftway."):
        first = first.tb_next
    first = first or error.__traceback__
    return traceback.TracebackException(type(error), error, first, compact=True)


def traceback_of(error: BaseException) -> str:
    return storable("".join(_report_of(error).format()))


def _stored_traceback(error: BaseException) -> str | None:
    # Not `getattr`: some libraries' errors answer for any attribute.
    return vars(error).get(_STORED_TRACEBACK)


def _own_traceback(error: BaseException) -> str:
    """Format the traceback down to the first rebuilt cause, whose `Failure` has its own."""
    report = link = _report_of(error)
    while error.__cause__ is not None and link.__cause__ is not None:
        if _stored_traceback(error.__cause__) is not None:
            link.__cause__ = None
            break
        error, link = error.__cause__, link.__cause__
    return storable("".join(report.format()))


def failure_of(error: BaseException) -> Failure:
    """Convert an exception, with its chain of causes, to the stored form."""
    chain = _chain_of(error)
    traced = (n for n, link in enumerate(chain) if _stored_traceback(link))
    origin = max(traced, default=0)
    if origin > _CAUSES_KEPT:
        # Drop the middle, and keep the error that began it all with the one that names its source.
        chain = chain[: _CAUSES_KEPT // 2] + chain[origin - 1 :]
    failure = None
    for link in reversed(chain[1 : _CAUSES_KEPT + 1]):
        failure = _one_failure(link, failure)
    failure = _one_failure(chain[0], failure)
    return failure if failure.traceback else replace(failure, traceback=_own_traceback(chain[0]))


def _chain_of(error: BaseException | None) -> list[BaseException]:
    """Return the error and its causes. The cause of a group is its first member."""
    chain: list[BaseException] = []
    while error is not None and len(chain) < _MOST_CAUSES_READ:
        error = _ungrouped(error)
        chain.append(error)
        error = error.exceptions[0] if isinstance(error, BaseExceptionGroup) else error.__cause__
    return chain


def _ungrouped(error: BaseException) -> BaseException:
    while isinstance(error, BaseExceptionGroup) and len(error.exceptions) == 1:
        error = error.exceptions[0]
    return error


def _one_failure(error: BaseException, cause: Failure | None, depth: int = 0) -> Failure:
    kind, message, retryable = type(error).__name__, message_of(error), True
    details: Raw | UnsetType = UNSET
    if isinstance(error, BaseExceptionGroup) and depth < _CAUSES_KEPT:
        members = (_one_failure(_ungrouped(each), None, depth + 1) for each in error.exceptions)
        message = storable("; ".join(map(str, members)))
    if isinstance(error, ApplicationError):
        kind, retryable = storable(str(error.type or kind)), bool(error.retryable)
        if error.details is not None:
            try:
                details = Raw(encode_inline(error.details, "Its details"))
            except PayloadError as problem:
                message = storable(f"{message} ({problem})")
    return Failure(kind, message, details, _stored_traceback(error) or "", cause, retryable)


def _rebuild(failure: Failure) -> ApplicationError:
    details = UNTYPED.decode(failure.details) if failure.details else None
    error = ApplicationError(
        failure.message, retryable=failure.retryable, details=details, type=failure.type
    )
    setattr(error, _STORED_TRACEBACK, failure.traceback)
    if failure.traceback:  # Python, pytest and error trackers all print an exception's notes.
        error.add_note(f"It was raised at:\n{failure.traceback.rstrip()}")
    if failure.cause is not None:
        error.__cause__ = _rebuild(failure.cause)
    return error
