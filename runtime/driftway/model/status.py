"""The statuses of a run, and the reason that a run is blocked or has closed."""

from typing import Literal, assert_never, get_args

import msgspec
from msgspec import Struct

from driftway.model.events import (
    Closing,
    WorkflowCancelled,
    WorkflowCompleted,
    WorkflowContinuedAsNew,
    WorkflowFailed,
    WorkflowTerminated,
    WorkflowTimedOut,
)
from driftway.model.failures import Failure

Status = Literal[
    "running", "blocked", "completed", "failed", "cancelled", "terminated", "timed_out", "continued"
]
Reuse = Literal["never", "if_failed", "always"]
"""Whether a workflow id whose last run has closed may start another run."""
STATUSES: tuple[Status, ...] = get_args(Status)
OPEN: tuple[Status, ...] = ("running", "blocked")
RETRYABLE: tuple[Status, ...] = ("failed", "timed_out")


class Block(Struct, frozen=True):
    """Why a run is blocked: the error that one build of its code raised."""

    error: str
    """The class of the error, such as `NondeterminismError`."""
    message: str
    location: str
    """`file:line` in the workflow's code."""
    fingerprint: str
    """The fingerprint of the definition that raised the error."""
    traceback: str = ""
    message_id: str = ""
    """The unread signal or update that caused the error, if that is known."""

    def __str__(self) -> str:
        return f"{self.error} at {self.location}: {self.message}"


decode_block = msgspec.json.Decoder(Block).decode


def status_after(closing: Closing) -> Status:
    """Return the status of a run that has closed with this event."""
    match closing:
        case WorkflowCompleted():
            return "completed"
        case WorkflowFailed():
            return "failed"
        case WorkflowCancelled():
            return "cancelled"
        case WorkflowContinuedAsNew():
            return "continued"
        case WorkflowTerminated():
            return "terminated"
        case WorkflowTimedOut():
            return "timed_out"
        case _:
            assert_never(closing)


def failure_in(closing: Closing) -> Failure:
    """Return the reason that a run closed without a result, as a `Failure`."""
    if isinstance(closing, WorkflowFailed):
        return closing.failure
    reason = closing.reason if isinstance(closing, WorkflowCancelled | WorkflowTerminated) else ""
    return Failure(type(closing).__name__, reason)


def explain(closing: Closing) -> str:
    """Describe how a run closed without a result, as in "was cancelled: out of stock"."""
    status = status_after(closing)
    text = {"failed": "failed", "timed_out": "timed out"}.get(status, f"was {status}")
    failure = failure_in(closing)
    if reason := str(failure) if status == "failed" else failure.message:
        text += f": {reason}"
    if isinstance(closing, WorkflowFailed | WorkflowCancelled):
        text += "".join(f" (undo failed: {undo.message})" for undo in closing.undo_failures)
    return text
