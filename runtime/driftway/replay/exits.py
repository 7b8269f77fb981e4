"""Maps the way that a run's code exits to the event that ends the run."""

import asyncio
from collections.abc import Sequence
from typing import Any

from msgspec import Raw, Struct
from msgspec.structs import replace

from driftway.definition import Definition
from driftway.model.events import (
    CancelRequested,
    Ending,
    WorkflowCancelled,
    WorkflowCompleted,
    WorkflowContinuedAsNew,
    WorkflowFailed,
)
from driftway.model.failures import Failure, failure_of, is_failure
from driftway.replay.stack import locate


class ContinueAsNew(BaseException):
    """Raised by `continue_as_new()`. `except Exception` does not catch it."""

    def __init__(self, arguments: Sequence[Any]) -> None:
        self.arguments = arguments


class Exit(Struct, frozen=True):
    """How the run will end, once `Closer` finds nothing left to wait for."""

    kind: type[Ending]
    value: Any
    """The result, the error, the cancel's reason or the next run's arguments."""


def exit_for(error: BaseException, cancel: CancelRequested | None) -> Exit | None:
    """Return the exit for an uncaught error, or None for a bug, which blocks the run instead."""
    if is_failure(error):
        return Exit(WorkflowFailed, error)
    if isinstance(error, ContinueAsNew):
        return Exit(WorkflowContinuedAsNew, error.arguments)
    if isinstance(error, asyncio.CancelledError) and cancel is not None:
        return Exit(WorkflowCancelled, cancel.reason)
    if isinstance(error, BaseExceptionGroup) and len(error.exceptions) == 1:
        return exit_for(error.exceptions[0], cancel)
    return None


def ending_for(exit: Exit, definition: Definition, undo_failures: tuple[Failure, ...]) -> Ending:
    signature = definition.interface.signature
    if definition.activity is not None:  # A plain task ends with its activity's own outcome.
        if exit.kind is WorkflowCompleted:
            return WorkflowCompleted(exit.value)
        if exit.kind is WorkflowFailed:
            return WorkflowFailed(exit.value.failure)
    if exit.kind is WorkflowCompleted:
        return WorkflowCompleted(Raw(signature.result.encode(exit.value)), undo_failures)
    if exit.kind is WorkflowFailed:
        failure = failure_of(exit.value)
        if type(exit.value) is TimeoutError and not failure.message:
            where = locate(exit.value, definition, None)
            failure = replace(failure, message=f"The wait at {where} ran out of time")
        return WorkflowFailed(failure, undo_failures)
    if exit.kind is WorkflowCancelled:
        return WorkflowCancelled(exit.value, undo_failures)
    return WorkflowContinuedAsNew(signature.encode(exit.value), undo_failures)
