"""The stored text of the events and blocks that a routine writes on its own initiative.

A routine may close a child or time out a task in the middle of a transaction, where no Python runs.
It knows nothing of JSON: it writes `{{NAME}}` for a text that is encoded here, from the real types,
and at most fills each `%s` in order with a number or with a value that is already encoded.
"""

from typing import Any, Final, cast

from msgspec import Raw

from driftway.model import events as e
from driftway.model.events import to_text
from driftway.model.failures import Failure
from driftway.model.status import Block

_SLOT: Final[Any] = Raw(b"%s")


def _activity_failed(error: str, message: str) -> str:
    return to_text(e.ActivityFailed(_SLOT, Failure(error, message), _SLOT))


TURN_OF_ONE_EVENT: Final = to_text([_SLOT])
"""Takes the event."""

WORKFLOW_CANCELLED: Final = to_text(e.WorkflowCancelled())
CANCELLED_BY_PARENT: Final = to_text(e.CancelRequested("Its parent cancelled it."))
CANCELLED_AS_PARENT_CLOSED: Final = to_text(e.CancelRequested("Its parent closed."))
TERMINATED_AS_PARENT_CLOSED: Final = to_text(e.WorkflowTerminated("Its parent closed."))

CHILD_CLOSED: Final = to_text(e.ChildClosed(_SLOT, _SLOT))
"""Takes the parent's step, and the event that closed the child."""

ACTIVITY_CANCELLED: Final = to_text(e.ActivityCancelled(_SLOT))
"""Takes the step."""

TIMED_OUT_IN_QUEUE: Final = _activity_failed(
    "TimeoutError", "Its total_timeout passed while it waited for a worker."
)
"""Takes the step and the attempt."""

TIMED_OUT_AWAITING_COMPLETION: Final = _activity_failed(
    "TimeoutError", "Its %s passed while it waited to be completed from outside."
)
"""Takes the step, the name of the timeout, and the attempt."""

ACTIVITY_QUARANTINED: Final = _activity_failed("CrashError", _SLOT)
"""Takes the step, the encoded message, and the attempt."""

RUN_QUARANTINED: Final = to_text(Block("CrashError", _SLOT, _SLOT, _SLOT))
"""Takes the encoded message, location and fingerprint."""

SEND_COMPLETED: Final = to_text(e.SendCompleted(_SLOT))
"""Takes the step."""

SEND_FAILED: Final = to_text(e.SendFailed(_SLOT, cast(Any, "%s")))
"""Takes the step and the status."""
