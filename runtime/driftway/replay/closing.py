"""Decides when a run whose code has returned or raised may close, and closes it.

The run first waits for sagas that are undoing and for tasks that are cleaning up after a cancel.
Unless it failed or was cancelled, it also waits for its handlers. Then it cancels the remaining
tasks, closes its async generators, waits for their clean-up, and records its ending.
"""

from driftway.model.errors import UsageError
from driftway.model.events import ActivityScheduled, WorkflowCompleted, WorkflowContinuedAsNew
from driftway.replay.exits import Exit, ending_for
from driftway.replay.handlers import Handlers
from driftway.replay.runtime import WorkflowRuntime
from driftway.workflow.logs import logger


class Closer:
    """One attempt to close a run. `Execution` makes one at the end of each turn after the exit."""

    __slots__ = ("_exit", "_handlers", "_runtime")

    def __init__(self, runtime: WorkflowRuntime, handlers: Handlers | None, exit: Exit) -> None:
        self._runtime = runtime
        self._handlers = handlers
        self._exit = exit

    def try_close(self, stay_open: bool = False) -> bool:
        """Go as far towards closing as this turn allows. Return whether the run has closed."""
        runtime = self._runtime
        loop, lifecycle = runtime.loop, runtime.lifecycle
        unfinished = loop.tasks or not lifecycle.body_ended or loop.generators is not None
        if unfinished and not lifecycle.tasks_cancelled and self.is_ready():
            with runtime.steps.leaving_children_open():
                lifecycle.cancel_remaining_tasks()
        while loop.generators is not None and self.is_ready() and loop.close_all_generators():
            pass
        if stay_open or runtime.state.halted or not self.is_ready():
            return False
        self._record_ending()
        return True

    def is_ready(self) -> bool:
        """Whether there is nothing left that the run should wait for."""
        runtime = self._runtime
        loop, steps, timers = runtime.loop, runtime.steps, runtime.timers
        if runtime.state.halted:
            return True
        if runtime.sagas_undoing:
            return False
        if not (steps.open or (timers and timers.open)):
            return not self._waits_for_message()  # Only a message could wake any task now.
        if loop.cleaning_up or steps.stopping_with_run:
            return False
        if runtime.lifecycle.tasks_cancelled and loop.generators and loop.generators.closing:
            return False
        return not self._waits_for_handlers()

    def _waits_for_handlers(self) -> bool:
        kind, lifecycle = self._exit.kind, self._runtime.lifecycle
        if self._handlers is None or not self._handlers.running or lifecycle.cancelled_after_exit:
            return False
        if kind not in (WorkflowCompleted, WorkflowContinuedAsNew):
            return False
        # A message can still start a handler while the cancelled tasks are cleaning up.
        return not lifecycle.tasks_cancelled or (
            kind is WorkflowCompleted and self._runtime.state.uses_scheduling(2)
        )

    def _waits_for_message(self) -> bool:
        """Whether the run stays open for a handler that only a later message can wake."""
        if self._handlers is None or not self._waits_for_handlers():
            return False
        state = self._runtime.state
        if self._exit.kind is WorkflowCompleted:
            return state.uses_scheduling(2)
        # An update's caller gets an error. A signal's sender would never learn of the loss.
        if state.live and (name := self._handlers.unfinished_signal()):
            raise UsageError(
                f"continue_as_new() would drop the handler of the signal {name!r}: it waits for "
                "a message, and messages now go to the next run. Wait for the handler to finish "
                "first, or keep its work on `self` and pass that to the next run."
            )
        return False

    def _record_ending(self) -> None:
        runtime, exit = self._runtime, self._exit
        state = runtime.state
        if self._handlers is not None:
            self._handlers.fail_unfinished_updates()
        if state.replaying:
            runtime.journal.match(exit.kind)
            if state.on_replayed_result is not None:
                state.on_replayed_result(ending_for(exit, state.definition, runtime.undo_failures))
        else:
            if runtime.steps.open:
                self._warn_of_unstarted_activity()
            state.record(ending_for(exit, state.definition, runtime.undo_failures))

    def _warn_of_unstarted_activity(self) -> None:
        open_steps = self._runtime.steps.open
        for event in self._runtime.state.events:
            step = open_steps.get(event.step) if type(event) is ActivityScheduled else None
            if step is not None and not step.cancel_requested:
                logger.warning(
                    "The run closed before %s could start. Is an await missing?", step.command.name
                )
                return
