"""The errors that client calls raise, and the functions that word their messages."""

from typing import Any

from driftway.model.errors import DriftwayError, UsageError
from driftway.model.events import Closing, WorkflowCancelled, WorkflowFailed
from driftway.model.failures import ApplicationError, CausedError
from driftway.model.status import Block, Status, explain, failure_in, status_after
from driftway.store.reads.run_rows import RunRow


class RunFailedError(CausedError):
    """The run closed without a result. `status` says how, and `cause` says why."""

    cause: ApplicationError
    id: str
    status: Status


class RunBlockedError(DriftwayError):
    """No live worker's code can continue the run. It stays open; `block` says why and where."""

    id: str
    block: Block


class RunNotFoundError(DriftwayError, LookupError):
    """No run has this workflow id."""


class RunClosedError(DriftwayError):
    """The run has closed, so it accepts no more messages."""


class AlreadyStartedError(DriftwayError):
    """Another run has this workflow id, or has had it. Nothing was started.

    ```python
    try:
        run = await client.start(Pay, order, id=event.id)
    except AlreadyStartedError as error:
        run = error.run
    ```
    """

    run: Any
    """A handle on that run: a `Run`, or from a `SyncClient` a `SyncRun`."""
    status: Status
    """Its status when the call was refused."""


class MessageIdConflictError(UsageError):
    """The message was refused, because its id was already used for another handler."""


class ActivityClosedError(DriftwayError):
    """The token's activity has ended, so it accepts no outcome or heartbeat."""


class InboxFullError(DriftwayError):
    """The run has too many unread messages. This one was not accepted."""


class ResetRefusedError(DriftwayError):
    """A reset was refused, because no live worker supports the run's version of a change.

    The run is as it was.

    ```python
    try:
        await run.reset(0)
    except ResetRefusedError:
        await client.start(Order, order, id=run.id, reuse="always")
    ```
    """


class ActionRefusedError(DriftwayError):
    """An operator's action does not apply to the run as it is now. Nothing was changed.

    ```python
    with contextlib.suppress(ActionRefusedError):
        await run.pause()  # It may be paused already.
    ```
    """

    why: str
    """The cause, without the run's id."""


class SignalRefusedError(UsageError):
    """No known build of the workflow accepts the signal's name or arguments. Nothing was sent.

    ```python
    await run.signal("aprove")  # Raises SignalRefusedError: ... Did you mean 'approve'?
    ```
    """


class UpdateRefusedError(CausedError):
    """The update's validator refused it, or no handler matches it. The run did not change."""

    cause: ApplicationError


class UpdateFailedError(CausedError):
    """The update's handler raised a failure, or the run closed before the handler finished."""

    cause: ApplicationError


class UpdateNotFoundError(DriftwayError, LookupError):
    """The run has no update with this message id."""


class QueryFailedError(CausedError):
    """The query's handler raised an exception, which `cause` describes."""

    cause: ApplicationError


class NoWorkerError(DriftwayError):
    """No compatible worker is live, or none answered the query in time."""


def run_failed(id: str, closing: Closing) -> RunFailedError:
    error = RunFailedError(f"Run {id} {explain(closing)}", failure_in(closing))
    error.id, error.status = id, status_after(closing)
    if isinstance(closing, WorkflowFailed | WorkflowCancelled):
        for undo in closing.undo_failures:
            error.add_note(f"An undo step failed: {undo}")
    return error


def run_blocked(id: str, block: Block) -> RunBlockedError:
    error = RunBlockedError(f"Run {id} is blocked by {block}")
    error.id, error.block = id, block
    return error


def already_started(message: str, run: object, status: Status) -> AlreadyStartedError:
    error = AlreadyStartedError(message)
    error.run, error.status = run, status
    return error


def not_found(id: str) -> RunNotFoundError:
    return RunNotFoundError(f"No run has the id {id!r}. `dw workflow:list` shows the ids in use.")


def closed(id: str) -> RunClosedError:
    return RunClosedError(f"Run {id} has closed. `dw workflow:describe` shows how.")


def retired(marker: str) -> UsageError:
    return UsageError(
        f"The compatibility marker {marker!r} is retired, so no run may get it. "
        "Use another, or bring it back with `dw rollout:promote`."
    )


def no_worker_advice(run: RunRow) -> str:
    marker = f" and the compatibility marker {run.marker!r}" if run.marker else ""
    return (
        f"It is waiting for a compatible worker. Start one that has {run.type} and serves the "
        f"queue {run.queue!r}{marker}."
    )
