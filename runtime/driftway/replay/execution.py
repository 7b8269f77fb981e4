"""One copy of a run in memory, and the turn function that moves it."""

import asyncio
from collections.abc import Callable, Collection, Iterable, Sequence
from contextvars import Context
from typing import Any, get_args

from msgspec import Raw

from driftway.model.attributes import Value
from driftway.model.errors import DefinitionError, NondeterminismError, UsageError
from driftway.model.events import (
    SCHEDULING,
    ActivityCompleted,
    ActivityScheduled,
    AttributesSet,
    CancelRequested,
    Ending,
    Event,
    GeneratorClosed,
    Input,
    Message,
    Outcome,
    Reply,
    SchedulingRaised,
    SignalReceived,
    TimerFired,
    Turn,
    UpdateReceived,
    VersionMarkerRecorded,
    WorkflowCompleted,
    WorkflowContinuedAsNew,
    WorkflowReset,
    WorkflowStarted,
    WorkflowUpgraded,
)
from driftway.model.limits import TURN_CALLBACKS
from driftway.replay.closing import Exit, ending_for, exit_for
from driftway.replay.discard import unwind
from driftway.replay.faults import Blocked
from driftway.replay.finalizers import finalizing_context, isolate_finalizers
from driftway.replay.guards import install_guards
from driftway.replay.handlers import Handlers
from driftway.replay.instances import instantiate
from driftway.replay.journal import COMMANDS
from driftway.replay.orphans import Orphans, unseen_error
from driftway.replay.pinning import pin_asyncio
from driftway.replay.surface import Surface
from driftway.workflow.logs import logger

_INPUTS = frozenset(get_args(Input))
_OUTCOMES = frozenset(get_args(Outcome))

pin_asyncio()
isolate_finalizers()


class CancelMissed(Exception):
    """The run finished on a step's result before the code could see a cancel in the same turn.

    Take the turn again, on a new copy, with `cancel_first=True`.
    """


class Execution(Surface):
    """A run, as far as the turns given to it.

    A turn applies its inputs in a fixed order, running the code until it waits after each group:
    the start; then messages and outcomes; then a cancel; then timers, one by one. So a message that
    was waiting beats a deadline, and a step that finished is seen before the cancel that undoes it.

    Once the body has ended, the run waits for sagas that are undoing and for tasks that are
    cleaning up; unless it failed or was cancelled, for its handlers too. Then it cancels the tasks
    that are left, closes its async generators, waits for their clean-up, and closes.

    After `Blocked` or `CancelMissed` the copy is spent. Always end with `discard`.
    """

    replies: list[Reply]
    """The answers to updates that the last live turn gave."""
    closed = False
    on_replayed_result: Callable[[Ending | Reply], None] | None = None
    """If set, replay also works out the run's ending and each update's reply, and passes them."""

    _handlers: Handlers | None = None
    _exit: Exit | None = None
    _cancel: CancelRequested | None = None
    _cancel_due: CancelRequested | None = None
    _carried: list[Message] | None = None
    _body_ended = False
    _hurried = False
    _swept = False
    _orphans: Orphans | None = None
    _pauses = 0
    """How often in this turn every task has been waiting."""

    @property
    def now(self) -> float:
        return self.loop.now

    @property
    def open_steps(self) -> Collection[int]:
        return self.steps.open.keys()

    @property
    def search_attributes(self) -> dict[str, Value]:
        return self.attributes().stored

    @property
    def version_answers(self) -> dict[str, int]:
        return self.versions().answers

    def decode_result(self, step: int, result: Raw) -> object:
        return self.steps.open[step].codec.decode(result)

    @property
    def carried(self) -> tuple[Message, ...]:
        """Messages that came after the code chose to continue as new. The next run gets them."""
        return tuple(self._carried or ())

    @property
    def cancelled(self) -> bool:
        """Whether the code has been asked to stop."""
        return self._cancel is not None

    @property
    def wake_at(self) -> float | None:
        """When the earliest timer is due."""
        timer = None if self._timers is None or self.closed else self._timers.earliest()
        return None if timer is None else timer.due

    def replay(self, turn: Turn) -> None:
        """Apply a committed turn. Raises `Blocked` unless the code issues its commands again."""
        self.replay_all((turn,))

    def replay_all(self, turns: Iterable[Turn]) -> None:
        """`replay` for each, at less cost. Iterating must do no I/O: it counts as workflow code."""
        self.journal.replaying = True
        self._turn(self._replay, turns)

    def _replay(self, turns: Iterable[Turn]) -> None:
        expected = self.journal.expected
        for turn in turns:
            inputs: list[Any] = []
            attributes = None
            for event in turn.events:
                kind = type(event)
                if kind in _INPUTS:
                    inputs.append(event)
                elif kind in COMMANDS:
                    expected.append(event)
                elif type(event) is VersionMarkerRecorded:
                    self.versions().markers[event.change_id] = event
                elif isinstance(event, WorkflowUpgraded | WorkflowReset):
                    self.redirect(event)
                elif type(event) is AttributesSet:
                    attributes = event
                elif type(event) is GeneratorClosed:
                    self.generators().recorded.append(event)
                elif type(event) is SchedulingRaised:
                    self._set_scheduling(event.scheduling)
            if not inputs and self.main is None:
                expected.clear()  # It was cancelled during its delay, with none of its code run.
            self._apply(turn.at, inputs, False)
            if self.loop.halted:
                return
            if attributes is not None:
                self.attributes().replayed(attributes)

    def advance(
        self, at: float, inputs: Sequence[Input], *, timers: bool = True, cancel_first: bool = False
    ) -> list[Event]:
        """Take a new turn and return its events. With `timers`, those that are due fire in it."""
        if len(inputs) > 1:
            inputs = sorted(inputs, key=lambda event: _rank(event, cancel_first))
        journal = self.journal
        journal.replaying, journal.events, self.replies = False, [], []
        before = self.loop.now
        self._turn(self._apply, at, inputs, timers)
        if not journal.events:
            self.loop.now = before  # There is nothing to commit, so no replay would see this time.
        return journal.events

    def query(self, name: str, args: Raw) -> bytes:
        interface = self.definition.interface
        handler = interface.handlers.get(("query", name))
        if handler is None:
            raise UsageError(interface.missing("query", name))
        values = handler.signature.decode(args)
        self.journal.replaying, self.querying = False, True
        entered = self.loop.enter()
        try:
            with self.leaving_no_trace(handler.fn):
                result = Context().run(
                    self.reading, "a query handler", handler.fn, self.instance, *values
                )
                return handler.signature.result.encode(result)
        finally:
            self.querying = False
            self.loop.leave(entered)

    def discard(self) -> None:
        if not vars(self):
            return
        loop, main = self.loop, self.main
        loop.halted = True
        unfinished = [] if main is None or main.done() else [main]
        if unfinished or loop.tasks:
            entered = loop.enter()
            try:
                Context().run(unwind, loop, unfinished)
            finally:
                loop.leave(entered)
        del main, unfinished
        finalizing_context().run(self._release)

    def _release(self) -> None:
        loop = self.loop
        # The parts all point at each other. Without this, only a full collection would free them.
        del self.journal.fail, self.journal.cure
        self.steps.clear()
        # Replaced whole, so that the finalizers which this sets off already find the loop halted.
        loop.__dict__ = {"halted": True}
        vars(self).clear()

    def _turn(self, work: Callable[..., None], *args: object) -> None:
        install_guards()
        loop = self.loop
        entered = loop.enter()
        try:
            work(*args)
        except (CancelMissed, KeyboardInterrupt):
            raise
        except BaseException as error:
            self.fail(error)
        finally:
            loop.leave(entered)
        if self.block is not None:
            raise Blocked(self.block)

    def _apply(self, at: float, inputs: Sequence[Any], timers: bool) -> None:
        loop, journal, steps = self.loop, self.journal, self.steps
        loop.budget, self._pauses = TURN_CALLBACKS, 0
        if at > loop.now:
            loop.now = at
        older_steps = journal.steps
        fired: list[int] = []
        resolved = woken = False
        for event in inputs:
            kind = type(event)
            if loop.halted:
                return
            if kind in _OUTCOMES:
                if event.step in steps.open:
                    if kind is ActivityCompleted and event.outside:
                        event = steps.vet(event)
                    journal.record(event)
                    steps.resolve(event)
                    resolved = woken = True
            elif kind is WorkflowStarted:
                self._begin(event)
            elif kind is TimerFired:
                fired.append(event.step)
            elif self._exit is not None and self._exit.kind is WorkflowContinuedAsNew:
                journal.record(event)
                self._carried = self._carried or []
                self._carried.append(event)
            elif kind is CancelRequested:
                journal.record(event)
                self._cancel_due = self._cancel_due or event
                woken = True
                if not resolved:
                    self._deliver_cancel()
            elif self._deliver(event):
                woken = True
        # With no input, time alone could make a condition true, in a turn that history lacks.
        if woken:
            self._drain()
        if self._cancel_due is not None:
            if self._exit is not None and not self.silent and self._cancel is None:
                raise CancelMissed
            self._deliver_cancel()
            self._drain()
        steps.holding = False
        for step in fired:
            self._fire(step)
        while timers and self._timers is not None and (timer := self._timers.earliest()):
            if timer.due > loop.now or timer.step > older_steps or self._may_close():
                break
            self._fire(timer.step)
        self._end_turn()

    def _set_scheduling(self, scheduling: int) -> None:
        if scheduling > SCHEDULING:
            raise DefinitionError("A newer release of Driftway wrote this run. Upgrade the worker.")
        self.scheduling = scheduling

    def _begin(self, started: WorkflowStarted) -> None:
        if started.scheduling != SCHEDULING:
            self._set_scheduling(max(started.scheduling, vars(self).get("scheduling", 0)))
        if self.main is not None:  # The first body would be left to the garbage collector.
            raise NondeterminismError("The history is damaged: it starts twice. Reset the run.")
        self.started, self.started_at = started, self.loop.now
        self.journal.record(started)
        interface, context = self.definition.interface, Context()
        args = interface.signature.decode(started.args)
        self.instance = context.run(instantiate, self.definition)
        self.main = self.loop.new_task(interface.body(self.instance, *args), 0, context)
        # The body goes first, so that it cannot overwrite what an early message has set.
        self._drain()

    def _deliver(self, message: SignalReceived | UpdateReceived) -> bool:
        if self._handlers is None:
            self._handlers = Handlers(self)
        return self._handlers.deliver(message)

    def _fire(self, step: int) -> None:
        if self.loop.halted:
            return
        if not self.timers().fire(step):
            raise NondeterminismError(f"Step {step}: a timer fired that the code has cancelled.")
        self.journal.record(TimerFired(step))
        self._drain()

    def _drain(self) -> None:
        self.loop.drain()
        self._pauses += 1
        while self._generators is not None and self._close_generators(everything=False):
            pass
        main = self.main
        if main is None or not main.done() or self._body_ended:
            return
        self._body_ended = True
        self.loop.cleaning.pop(main, None)
        try:
            result = main.result()
        except BaseException as error:
            if not (self._swept and main.cancelled()):
                self.raised(error)
        else:
            self._exit = self._exit or Exit(WorkflowCompleted, result)

    def _close_generators(self, everything: bool) -> bool:
        if self.loop.halted or not self.generators().close_due(self._pauses, everything):
            return False
        self.loop.drain()
        self._pauses += 1
        return True

    def raised(self, error: BaseException) -> None:
        """An error left the body or a handler."""
        if (exit := exit_for(error, self._cancel)) is None:
            self.fail(error)
        self._exit = self._exit or exit

    def task_ended(self, task: "asyncio.Task[Any]") -> None:
        # A history of scheduling 1 may have gone past such an error, and must still finish.
        if unseen_error(task) is not None and (self.scheduling > 1 or not self.silent):
            if self._orphans is None:
                self._orphans = Orphans()
            self._orphans.new.append(task)

    def _check_orphans(self, orphans: Orphans) -> None:
        loop = self.loop
        if not self.silent:
            roots = self.instance, self.main, loop.tasks, loop.conditions, self._timer_callbacks()
            if (bug := orphans.lost_bug(roots, self.closed)) is not None:
                self.fail(bug)
        if self.scheduling > 1:
            orphans.carry_over()
        else:
            self._orphans = None

    def _timer_callbacks(self) -> list[object]:
        return [(t.fn, t.args) for t in self._timers.open.values()] if self._timers else []

    def cancel_is_next(self) -> bool:
        if self._cancel_due is None or asyncio.current_task() is not self.main:
            return False
        return self._deliver_cancel()

    def _deliver_cancel(self) -> bool:
        cancel, self._cancel_due = self._cancel_due, None
        main = self.main
        assert main is not None
        if self._cancel is not None and main in self.loop.cleaning:
            return False  # Asking twice must not interrupt the clean-up that asking once began.
        self._cancel = cancel
        if self._exit is not None:
            self._hurried = True
            return False
        self.steps.holding = True
        self.loop.cleaning.setdefault(main, None)
        return main.cancel()

    def _may_close(self) -> bool:
        """Whether the run has decided to end, and has nothing left that it should wait for."""
        if self.loop.halted:
            return True
        if self._exit is None or self.undoing:
            return False
        if not (self.steps.open or (self._timers and self._timers.open)):
            return not self._awaits_message()  # Nothing else could wake whatever still waits.
        if self.loop.cleaning or self.steps.held:
            return False
        if self._swept and self._generators is not None and self._generators.closing:
            return False
        return not self._awaits_handlers()

    def _awaits_handlers(self) -> bool:
        assert self._exit is not None
        patient = self._exit.kind in (WorkflowCompleted, WorkflowContinuedAsNew)
        handling = self._handlers is not None and bool(self._handlers.running)
        if not (patient and handling) or self._hurried:
            return False
        # A message can still start a handler while the tasks that were left are cleaning up.
        return not self._swept or (self._exit.kind is WorkflowCompleted and self.follows(2))

    def _awaits_message(self) -> bool:
        """Whether the run stays open for a handler that only a later message can wake."""
        if self._handlers is None or not self._awaits_handlers():
            return False
        assert self._exit is not None
        if self._exit.kind is WorkflowCompleted:
            return self.follows(2)
        # An update's caller is told that it was cut short. A signal's sender would never know.
        if not self.silent and (name := self._handlers.waiting_signal()):
            raise UsageError(
                f"continue_as_new() would drop the handler of the signal {name!r}: it waits for "
                "a message, and messages now go to the next run. Wait for the handler to finish "
                "first, or keep its work on `self` and pass that to the next run."
            )
        return False

    def _sweep(self) -> None:
        """Cancel the tasks that are left, as `asyncio.run` does, so that they clean up."""
        assert self.main is not None
        self._swept = self.steps.closing = True
        closing = () if self._generators is None else self._generators.closing
        for task in (self.main, *self.loop.tasks.values()):
            if task not in closing:
                task.cancel()
        self._drain()
        self.steps.closing = False

    def _close(self, exit: Exit) -> None:
        journal = self.journal
        self.closed = True
        if self._handlers is not None:
            self._handlers.abandon()
        if journal.replaying:
            journal.match(exit.kind)
            if self.on_replayed_result is not None:
                self.on_replayed_result(ending_for(exit, self.definition, self.undo_failures))
        else:
            if self.steps.open:
                self._report_unstarted()
            journal.events.append(ending_for(exit, self.definition, self.undo_failures))

    def _report_unstarted(self) -> None:
        for event in self.journal.events:
            step = self.steps.open.get(event.step) if type(event) is ActivityScheduled else None
            if step is not None and not step.stopping:
                logger.warning(
                    "The run closed before %s could start. Is an await missing?", step.command.name
                )
                return

    def _end_turn(self) -> None:
        loop, exit = self.loop, self._exit
        if exit is not None and not self.closed and not loop.halted:
            left = loop.tasks or not self._body_ended or self._generators is not None
            if not self._swept and left and self._may_close():
                self._sweep()
            while self._generators is not None and self._may_close():
                self._pauses += 1  # Or replay would close them in the pause before.
                if not self._close_generators(everything=True):
                    break
            if not loop.halted and self._may_close():
                self._close(exit)
        if self._orphans is not None and (self._orphans.new or self.closed):
            self._check_orphans(self._orphans)
        if loop.halted:
            return
        if self.journal.expected:
            self.journal.check_all_issued()
        if self._versions is not None and not loop.halted:
            self._versions.end_turn()
        live = self._attributes is not None and not self.silent and self.journal.events
        if live and (record := self.attributes().catch_up()):
            events = self.journal.events
            events.insert(len(events) - self.closed, record)  # An ending stays last.


def _rank(event: Input, cancel_first: bool) -> int:
    if isinstance(event, CancelRequested):
        return 2 if cancel_first else 4
    if isinstance(event, WorkflowStarted):
        return 0
    return 3 if type(event) in _OUTCOMES else 1
