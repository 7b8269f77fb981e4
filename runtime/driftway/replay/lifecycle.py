"""Starts a run's body (its `handle` method), delivers its cancellation, and records its exit."""

import asyncio
from contextvars import Context
from typing import Any

from driftway.definition import Definition
from driftway.model.errors import NondeterminismError, UsageError
from driftway.model.events import CancelRequested, WorkflowCompleted, WorkflowStarted
from driftway.model.payloads.unknown_fields import without_fields
from driftway.replay.exits import Exit, exit_for
from driftway.replay.loop.event_loop import Loop
from driftway.replay.state import ExecutionState


class Lifecycle:
    """Owns a run's exit and its cancellation.

    `Execution` starts the body and runs the code through it. `Handlers` reports uncaught errors to
    it, and `Closer` reads it to decide when the run may close.
    """

    def __init__(self, state: ExecutionState, loop: Loop) -> None:
        self._state = state
        self._loop = loop
        self.exit: Exit | None = None
        """How the run will end. The first exit wins."""
        self.body_ended = False
        self.cancel: CancelRequested | None = None
        """The cancel request that has been delivered."""
        self.pending_cancel: CancelRequested | None = None
        """A cancel request of this turn that has not been delivered yet."""
        self.cancelled_after_exit = False
        """If so, the run no longer waits for its handlers."""
        self.tasks_cancelled = False
        """Whether `cancel_remaining_tasks` has been called."""

    def start(self, started: WorkflowStarted) -> None:
        state = self._state
        if state.main is not None:
            raise NondeterminismError("The history is damaged: it starts twice. Reset the run.")
        if started.task is not None:
            raise UsageError(
                f"This run was started as the activity {started.workflow_type}, and this build has "
                'a workflow of that name. Give one of them another name="...".'
            )
        interface, context = state.definition.interface, Context()
        if not state.replaying and (started := state.with_ignored_fields(started)).ignored:
            state.note_ignored_fields(interface.signature, started.ignored)
        state.start(started)
        args = interface.signature.decode(without_fields(started.args, started.ignored))
        state.instance = context.run(_instantiate, state.definition)
        state.main = self._loop.new_task(interface.body(state.instance, *args), 0, context)
        # The body runs before any message, so that it cannot overwrite what a handler has set.
        self.run_code()

    def run_code(self) -> None:
        """Run until every task is waiting, and record the exit if the body has ended."""
        self._loop.run_until_idle()
        main = self._state.main
        if main is None or not main.done() or self.body_ended:
            return
        self.body_ended = True
        self._loop.cleaning_up.pop(main, None)
        try:
            result = main.result()
        except BaseException as error:
            if not (self.tasks_cancelled and main.cancelled()):
                self.raised(error)
        else:
            self.exit = self.exit or Exit(WorkflowCompleted, result)

    def raised(self, error: BaseException) -> None:
        """Handle an error that left the body or a handler: it ends the run, or blocks it."""
        if (exit := exit_for(error, self.cancel)) is None:
            self._state.fail(error)
        self.exit = self.exit or exit

    def request_cancel(self, request: CancelRequested) -> None:
        self.pending_cancel = self.pending_cancel or request

    def deliver_cancel(self) -> bool:
        """Deliver the pending cancel request. Return whether it will interrupt the body."""
        request, self.pending_cancel = self.pending_cancel, None
        main = self._state.main
        assert main is not None
        if self.cancel is not None and main in self._loop.cleaning_up:
            return False  # A second request must not interrupt the clean-up that the first began.
        self.cancel = request
        if self.exit is not None:
            self.cancelled_after_exit = True
            return False
        return self._loop.cancel_run(main)

    def deliver_cancel_to_caller(self) -> bool:
        """Deliver a pending cancel request now, provided that the body itself is calling."""
        if self.pending_cancel is None or asyncio.current_task() is not self._state.main:
            return False
        return self.deliver_cancel()

    def cancel_remaining_tasks(self) -> None:
        """Cancel the tasks that outlive the exit, as `asyncio.run` does, so that they clean up."""
        loop, main = self._loop, self._state.main
        assert main is not None
        self.tasks_cancelled = True
        closing_generators = () if loop.generators is None else loop.generators.closing
        for task in (main, *loop.tasks.values()):
            if task not in closing_generators:
                task.cancel()
        self.run_code()

    def release(self) -> None:
        """Drop the result or the error, whose traceback refers back to this object."""
        self.exit = None


def _instantiate(definition: Definition) -> Any:
    """Create the workflow object. `__init__` sees the run's own copies of mutable attributes."""
    cls = definition.cls
    if definition.mutable_attributes is None:
        return cls()
    instance: Any = cls.__new__(cls)
    vars(instance).update(definition.mutable_attributes.copy_for_run(cls))
    instance.__init__()
    return instance
