"""The turn function: applies inputs to one run in memory, and returns the events to commit."""

from collections.abc import Callable, Collection, Iterable, Sequence
from contextvars import Context
from types import FrameType
from typing import Any, get_args

from msgspec import Raw
from msgspec.structs import replace

from driftway.definition import Definition
from driftway.model.attributes import Value
from driftway.model.errors import NondeterminismError, UsageError
from driftway.model.events import (
    AttributesSet,
    CancelRequested,
    Command,
    Event,
    GeneratorClosed,
    HistoryGrewLarge,
    InboxPageRead,
    Input,
    Message,
    MessageRejected,
    Outcome,
    Reply,
    SchedulingRaised,
    SignalReceived,
    TimerFired,
    Turn,
    VersionMarkerRecorded,
    WorkflowContinuedAsNew,
    WorkflowFailed,
    WorkflowReset,
    WorkflowStarted,
    WorkflowUpgraded,
)
from driftway.model.reuse import FinishedSteps
from driftway.model.stacks import Stack
from driftway.model.status import Block
from driftway.replay.blocks import Blocked
from driftway.replay.closing import Closer
from driftway.replay.commands.matching import Difference
from driftway.replay.commands.steps import Step
from driftway.replay.commands.timers import Timers
from driftway.replay.handlers import Handlers
from driftway.replay.lifecycle import Lifecycle
from driftway.replay.loop.finalizers import finalizing_context
from driftway.replay.loop.task_errors import TaskErrors
from driftway.replay.loop.unwind import unwind
from driftway.replay.plain_tasks import start_task
from driftway.replay.process import patch_process
from driftway.replay.runtime import WorkflowRuntime
from driftway.replay.stack import entry_point, waiting_frames
from driftway.replay.state import ExecutionState, ResultListener, Skipped
from driftway.replay.task_stacks import TaskStacks
from driftway.replay.versions import Deployment

_INPUTS = frozenset(get_args(Input))
_OUTCOMES = frozenset(get_args(Outcome))
_COMMANDS = frozenset(get_args(Command))


class CancelMissed(Exception):
    """The run finished on a step's result before the code could see a cancel in the same turn.

    Take the turn again, on a new `Execution`, with `cancel_first=True`.
    """


class Execution:
    """One run in memory. It owns the run's state, its `WorkflowRuntime` and its handlers.

    Workers, queries and release checks call `replay_all` with the run's history, and then `advance`
    or `query`. After `Blocked` or `CancelMissed` the execution is unusable. Always end with
    `discard`.

    A turn applies its inputs in a fixed order, and after each group runs the code until it waits:
    the start; then messages and step outcomes; then a cancel; then timers, one at a time. So a
    waiting message wins over a deadline, and the code sees a finished step before a cancel.

    `on_difference` is called for each replayed step whose arguments an edit has changed harmlessly.
    """

    def __init__(
        self,
        definition: Definition,
        deployment: Deployment,
        on_difference: Callable[[Difference], None] | None = None,
    ) -> None:
        self.definition = definition
        self.closed = False
        self.reading_inbox = False
        """Whether the run is waiting for the last `InboxPageRead`."""
        self.finished: FinishedSteps | None = None
        """In a retried run: the steps that need not run again. Give it each live turn's events."""
        self._state = ExecutionState(definition, deployment)
        self._runtime = WorkflowRuntime(self._state, on_difference)
        self._handlers: Handlers | None = None
        self._carried: list[Message] = []
        self._offered_set_aside = False
        self._discarded = False

    @property
    def started(self) -> WorkflowStarted:
        return self._state.started

    @property
    def started_at(self) -> float:
        return self._state.started_at

    @property
    def now(self) -> float:
        """The time of the latest turn."""
        return self._state.now

    @property
    def instance(self) -> Any:
        """The object of the workflow class."""
        return self._state.instance

    @property
    def replies(self) -> list[Reply]:
        """The replies to updates in the latest live turn."""
        return self._state.replies

    def take_emitted(self) -> list[bytes] | None:
        """Return the stream items of the latest live turn, and free them."""
        emitted, self._state.emitted = self._state.emitted, None
        return emitted

    @property
    def running_updates(self) -> list[str]:
        """The ids of the updates that have been accepted, and have no reply yet."""
        running = () if self._handlers is None or self.closed else self._handlers.running.values()
        return [message.id for message in running if type(message) is not SignalReceived]

    @property
    def carried(self) -> tuple[Message, ...]:
        """What the next run gets after continue-as-new: signals set aside, then later messages."""
        return (*self.set_aside, *self._carried)

    @property
    def set_aside(self) -> Collection[SignalReceived]:
        """The signals that no build has accepted yet, oldest first."""
        return (self._state.set_aside or {}).values()

    @property
    def skipped(self) -> Sequence[Skipped] | None:
        """The input that the latest live turn went without. Another build may know it."""
        return self._state.skipped

    @property
    def cancelled(self) -> bool:
        """Whether a cancel request has been delivered."""
        return self._runtime.lifecycle.cancel is not None

    @property
    def wake_at(self) -> float | None:
        """When the earliest timer is due."""
        timers = self._runtime.timers
        timer = None if timers is None or self.closed else timers.earliest()
        return None if timer is None else timer.due

    @property
    def open_steps(self) -> Collection[int]:
        """The numbers of the activities, children and sent messages that have no outcome yet."""
        return self._runtime.steps.open.keys()

    @property
    def open_calls(self) -> Collection[Step]:
        """The same steps, with their commands."""
        return self._runtime.steps.open.values()

    @property
    def search_attributes(self) -> dict[str, Value]:
        return self._runtime.ensure_attributes().stored

    @property
    def version_answers(self) -> dict[str, int]:
        """The run's version of each change that its code has asked about."""
        return self._state.ensure_versions().answers

    @property
    def waiting_line(self) -> int | None:
        """The line at which `handle` itself is waiting, if it is."""
        main = self._state.main
        frame = getattr(None if main is None else main.get_coro(), "cr_frame", None)
        is_body = frame is not None and frame.f_code is self.definition.interface.body.__code__
        return frame.f_lineno if frame is not None and is_body else None

    @property
    def history_is_large(self) -> bool:
        """Whether the run has had its `HistoryGrewLarge`."""
        return self._state.history_is_large

    @property
    def block(self) -> Block | None:
        return self._state.block

    @property
    def error(self) -> BaseException | None:
        """The cause of `block`."""
        return self._state.error

    @property
    def failure(self) -> BaseException | None:
        """The error with which the code fails the run, if it has raised one."""
        exit = self._runtime.lifecycle.exit
        return exit.value if exit is not None and exit.kind is WorkflowFailed else None

    @property
    def changed_by_query(self) -> bool:
        """Whether a query made a change that cannot be undone. If so, discard the execution."""
        return self._runtime.irreversible_change is not None

    def waiting_frames(self) -> list[list[FrameType]]:
        """Return the stack of each task that waits in the user's code, outermost frame first."""
        tasks = (self._state.main, *self._runtime.loop.tasks.values())
        stacks = (waiting_frames(task.get_coro(), self.definition) for task in tasks if task)
        return [stack for stack in stacks if stack]

    def stack(self) -> Stack:
        """Report where each task waits. After `Blocked`, that includes where the error arose."""
        return TaskStacks(self._runtime, self._handlers.running if self._handlers else {}).stack()

    def watch_steps(self, on_step: Callable[[int], None]) -> None:
        """Have `on_step` called with each step's number, from the code that asks for the step."""
        self._state.watch_steps(on_step)

    def take_decisions(self) -> Sequence[tuple[str, int]]:
        """Return the change ids and versions that live turns have decided since the last call."""
        versions = self._state.versions
        return () if versions is None else versions.take_decisions()

    def take_draws(self) -> str:
        """Return the random draws since the last call. Replay notes them only with `on_result`."""
        draws, self._state.draws = self._state.draws, ""
        return draws

    def decode_result(self, step: int, result: Raw) -> object:
        """Decode a result as the open step would, without delivering it."""
        return self._runtime.steps.open[step].serializer.decode(result)

    def fail(self, error: BaseException) -> None:
        """Block the run for a reason that the caller found, such as a turn that takes too long."""
        self._state.fail(error)

    def replay(self, turn: Turn, on_result: ResultListener | None = None) -> None:
        """Apply a committed turn. Raise `Blocked` unless the code issues the same commands.

        With `on_result`, replay also computes the run's ending and its replies, and passes them.
        """
        self._state.begin_replay(on_result)
        self._run_in_loop(self._replay_turns, (turn,))

    def replay_all(self, turns: Iterable[Turn], on_result: ResultListener | None = None) -> None:
        """Replay many turns at less cost. The iterator must do no I/O: the guards apply to it."""
        self._state.begin_replay(on_result)
        self._run_in_loop(self._replay_turns, turns)

    def advance(
        self, at: float, inputs: Sequence[Input], *, timers: bool = True, cancel_first: bool = False
    ) -> list[Event]:
        """Take a live turn and return its events. With `timers`, timers that are due fire in it."""
        if len(inputs) > 1:
            inputs = sorted(inputs, key=lambda event: _delivery_order(event, cancel_first))
        state = self._state
        if state.set_aside and not self._offered_set_aside:
            self._offered_set_aside = True  # Once is enough: an execution's code never changes.
            exit = self._runtime.lifecycle.exit
            if exit is None or exit.kind is not WorkflowContinuedAsNew:
                inputs = [*self.set_aside, *inputs]
        state.begin_live_turn()
        before = state.now
        self._run_in_loop(self._apply, at, inputs, timers)
        if not state.events:
            state.now = before  # There is nothing to commit, so no replay would see this time.
        elif state.draws:
            first = next(n for n, event in enumerate(state.events) if type(event) in _INPUTS)
            state.events[first] = replace(state.events[first], draws=state.draws)
        return state.events

    @entry_point
    def query(self, name: str, args: Raw) -> bytes:
        """Call a query handler, undo what it changed, and return its encoded result."""
        state, loop, interface = self._state, self._runtime.loop, self.definition.interface
        handler = interface.handlers.get(("query", name))
        if handler is None:
            raise UsageError(interface.missing("query", name))
        values = handler.signature.decode(args)
        state.replaying, state.querying = False, True
        outer = loop.enter()
        try:
            with self._runtime.undoing_changes(handler.fn):
                result = Context().run(
                    state.call_read_only, "a query handler", handler.fn, state.instance, *values
                )
                return handler.signature.result.encode(result)
        finally:
            state.querying = False
            loop.leave(outer)

    @entry_point
    def discard(self) -> None:
        """Unwind the run's unfinished coroutines, with no effect, and free its memory."""
        if self._discarded:
            return
        state, loop = self._state, self._runtime.loop
        state.halted = True
        if loop.tasks or not (state.main is None or state.main.done()):
            outer = loop.enter()
            try:
                Context().run(unwind, loop)
            finally:
                loop.leave(outer)
        self._discarded = True
        finalizing_context().run(self._release)

    def _release(self) -> None:
        """Break the reference cycles, which only a full garbage collection would free."""
        self._runtime.release()
        self._handlers = None
        self._state.release()

    @entry_point
    def _run_in_loop(self, work: Callable[..., None], *args: object) -> None:
        patch_process()
        state, loop = self._state, self._runtime.loop
        outer = loop.enter()
        try:
            work(*args)
        except (CancelMissed, KeyboardInterrupt):
            raise
        except BaseException as error:
            state.fail(error)
        finally:
            loop.leave(outer)
        if state.block is not None:
            raise Blocked(state.block)

    def _replay_turns(self, turns: Iterable[Turn]) -> None:
        state, runtime = self._state, self._runtime
        expected = runtime.journal.expected
        for turn in turns:
            inputs: list[Any] = []
            attributes = None
            for event in turn.events:
                kind = type(event)
                if kind in _INPUTS:
                    inputs.append(event)
                elif kind in _COMMANDS:
                    expected.append(event)
                elif type(event) is VersionMarkerRecorded:
                    state.ensure_versions().expect(event)
                elif isinstance(event, WorkflowUpgraded | WorkflowReset):
                    runtime.apply_operator_change(event)
                    if isinstance(event, WorkflowReset):
                        self.finished = FinishedSteps(event.finished) if event.finished else None
                elif type(event) is AttributesSet:
                    attributes = event
                elif type(event) is GeneratorClosed:
                    runtime.loop.ensure_generators().expect(event)
                elif type(event) is SchedulingRaised:
                    state.set_scheduling(event.scheduling)
                elif type(event) is MessageRejected and event.set_aside:
                    state.set_signal_aside(event)
                elif type(event) is MessageRejected and event.withdrawn and state.set_aside:
                    state.set_aside.pop(event.id, None)
            if self.finished is not None:
                self.finished.take(turn.events)
            if not inputs and state.main is None:
                expected.clear()  # The run was cancelled during its start delay, so no code ran.
            self._apply(turn.at, inputs, False)
            if state.halted:
                return
            if attributes is not None:
                runtime.ensure_attributes().apply_recorded(attributes)

    def _apply(self, at: float, inputs: Sequence[Any], fire_due_timers: bool) -> None:
        """Run one turn, live or replayed."""
        state, runtime = self._state, self._runtime
        loop, steps, lifecycle = runtime.loop, runtime.steps, runtime.lifecycle
        loop.begin_turn()
        if at > state.now:
            state.now = at
        last_step_before_turn = state.steps
        fired: list[int] = []
        resolved = woken = False
        for event in inputs:
            kind = type(event)
            if state.halted:
                return
            if kind in _OUTCOMES:
                if event.step in steps.open:
                    if not state.replaying:
                        state.events.append(event)
                    steps.resolve(event)
                    resolved = woken = True
            elif kind is WorkflowStarted:
                if self.definition.activity is None:
                    lifecycle.start(event)
                else:
                    start_task(runtime, event)
            elif kind is TimerFired:
                fired.append(event.step)
            elif kind is HistoryGrewLarge:
                state.record(event)
                state.history_is_large = woken = True
            elif kind is InboxPageRead:
                state.record(event)
                self.reading_inbox, woken = not event.last, True
            elif lifecycle.exit is not None and lifecycle.exit.kind is WorkflowContinuedAsNew:
                state.record_message(event)
                self._carried.append(event)
            elif kind is CancelRequested:
                state.record(event)
                lifecycle.request_cancel(event)
                woken = True
                if not resolved:
                    lifecycle.deliver_cancel()
            else:
                self._handlers = self._handlers or Handlers(runtime)
                woken |= self._handlers.deliver(event)
        # Without an input, time alone could make a condition true, in a turn that is not recorded.
        if woken and (resolved or not self.reading_inbox):
            lifecycle.run_code()
        if lifecycle.pending_cancel is not None:
            if lifecycle.exit is not None and state.live and lifecycle.cancel is None:
                raise CancelMissed
            lifecycle.deliver_cancel()
            lifecycle.run_code()
        loop.cancelling_run = False
        for step in fired:
            self._fire_timer(step)
        if fire_due_timers and runtime.timers is not None:
            self._fire_due_timers(runtime.timers, last_step_before_turn)
        self._end_turn()

    def _fire_due_timers(self, timers: Timers, last_step_before_turn: int) -> None:
        """Fire the due timers that earlier turns started."""
        state, runtime = self._state, self._runtime
        while timer := timers.earliest():
            if timer.due > state.now or timer.step > last_step_before_turn or state.halted:
                return
            exit = runtime.lifecycle.exit
            if exit is not None and Closer(runtime, self._handlers, exit).is_ready():
                return
            self._fire_timer(timer.step)

    def _fire_timer(self, step: int) -> None:
        state, runtime = self._state, self._runtime
        if state.halted:
            return
        if runtime.timers is None or not runtime.timers.fire(step):
            raise NondeterminismError(f"Step {step}: a timer fired that the code has cancelled.")
        state.record(TimerFired(step))
        runtime.lifecycle.run_code()

    def _end_turn(self) -> None:
        state, runtime = self._state, self._runtime
        exit = runtime.lifecycle.exit
        if exit is not None and not self.closed and not state.halted:
            closer = Closer(runtime, self._handlers, exit)
            self.closed = closer.try_close(stay_open=self.reading_inbox)
        task_errors = runtime.loop.task_errors
        if task_errors is not None and (task_errors.new or self.closed):
            self._check_task_errors(task_errors)
        if state.halted:
            return
        if runtime.journal.expected:
            raise runtime.journal.missing_command()
        if state.versions is not None:
            state.versions.end_turn()
        attributes, events = runtime.attributes, state.events
        if attributes is not None and state.live and events and (event := attributes.flush()):
            events.insert(len(events) - self.closed, event)  # An ending stays last.

    def _check_task_errors(self, task_errors: TaskErrors) -> None:
        state, loop, timers = self._state, self._runtime.loop, self._runtime.timers
        if state.live:
            callbacks = [(timer.fn, timer.args) for timer in timers.open.values()] if timers else []
            roots = state.instance, state.main, loop.tasks, loop.conditions, callbacks
            engine = Execution, WorkflowRuntime, Lifecycle, ExecutionState
            if (bug := task_errors.find_lost_bug(roots, engine, self.closed)) is not None:
                state.fail(bug)
        task_errors.end_turn(recheck_at_close=state.scheduling > 1)


def _delivery_order(event: Input, cancel_first: bool) -> int:
    if isinstance(event, CancelRequested):
        return 2 if cancel_first else 4
    if isinstance(event, WorkflowStarted | InboxPageRead | HistoryGrewLarge):
        return 0
    return 3 if type(event) in _OUTCOMES else 1
