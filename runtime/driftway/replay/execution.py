"""One copy of a run in memory, and the turn function that moves it."""

import asyncio
import sys
from collections import deque
from collections.abc import Sequence
from contextvars import Context
from typing import Any, get_args

from msgspec import Raw

from driftway.model.errors import DefinitionError, NondeterminismError, UsageError
from driftway.model.events import (
    SCHEDULING,
    CancelRequested,
    Event,
    Input,
    Message,
    Outcome,
    Reply,
    SignalReceived,
    TimerFired,
    Turn,
    UpdateReceived,
    VersionMarkerRecorded,
    WorkflowCancelled,
    WorkflowCompleted,
    WorkflowContinuedAsNew,
    WorkflowFailed,
    WorkflowStarted,
)
from driftway.replay.closing import Exit, ending_for, exit_for
from driftway.replay.discard import unwind
from driftway.replay.faults import Blocked, bug_in
from driftway.replay.handlers import Handlers
from driftway.replay.journal import COMMANDS
from driftway.replay.surface import Surface
from driftway.workflow.logs import logger

_INPUTS = frozenset(get_args(Input))
_OUTCOMES = frozenset(get_args(Outcome))


class CancelMissed(Exception):
    """The run finished on a step's result before the code could see a cancel in the same turn.

    Take the turn again, on a new copy, with `cancel_first=True`.
    """


class Execution(Surface):
    """A run, as far as the turns given to it.

    A turn applies its inputs in a fixed order, running the code until it waits after each group:
    the start; then messages and outcomes; then a cancel; then timers, one by one. So a message that
    was waiting beats a deadline, and a step that finished is seen before the cancel that undoes it.

    After `Blocked` or `CancelMissed` the copy is spent. Always end with `discard`.
    """

    instance: Any = None
    replies: list[Reply]
    """The answers to updates that the last live turn gave."""
    carried: tuple[Message, ...] = ()
    """Messages that came after the code chose to continue as new. The next run gets them."""
    closed = False

    _handlers: Handlers | None = None
    _exit: Exit | None = None
    _cancel: CancelRequested | None = None
    _cancel_due: CancelRequested | None = None
    _cleaning_up = False
    _interrupted = False
    _orphans: "tuple[asyncio.Task[Any], ...]" = ()

    @property
    def wake_at(self) -> float | None:
        """When the earliest timer is due."""
        timer = None if self._timers is None or self.closed else self._timers.earliest()
        return None if timer is None else timer.due

    def replay(self, turn: Turn) -> None:
        """Apply a committed turn. Raises `Blocked` unless the code issues its commands again."""
        inputs: list[Any] = []
        expected = self.journal.expected = deque()
        for event in turn.events:
            if type(event) in _INPUTS:
                inputs.append(event)
            elif type(event) in COMMANDS:
                expected.append(event)
            elif type(event) is VersionMarkerRecorded:
                self.versions().markers[event.change_id] = event
        self.journal.replaying = True
        self._turn(turn.at, inputs, False)

    def advance(
        self, at: float, inputs: Sequence[Input], *, timers: bool = True, cancel_first: bool = False
    ) -> list[Event]:
        """Take a new turn and return its events. With `timers`, those that are due fire in it."""
        if len(inputs) > 1:
            inputs = sorted(inputs, key=lambda event: _rank(event, cancel_first))
        journal = self.journal
        journal.replaying, journal.events, self.replies = False, [], []
        before = self.loop.now
        self._turn(max(at, before), inputs, timers)
        if not journal.events:
            self.loop.now = before  # There is nothing to commit, so no replay would see this time.
        return journal.events

    def query(self, name: str, args: Raw) -> bytes:
        interface = self.definition.interface
        handler = interface.handlers.get(("query", name))
        if handler is None:
            raise UsageError(interface.missing("query", name))
        values = handler.signature.decode(args)
        self.journal.replaying = False
        entered = self.loop.enter()
        try:
            result = Context().run(
                self.reading, "a query handler", handler.fn, self.instance, *values
            )
        finally:
            self.loop.leave(entered)
        return handler.signature.result.encode(result)

    def discard(self) -> None:
        loop, main = self.loop, self.main
        loop.halted = True
        unfinished = [] if main is None or main.done() else [main]
        if unfinished or loop.tasks:
            entered = loop.enter()
            try:
                unwind(loop, unfinished)
            finally:
                loop.leave(entered)
        # The parts all point at each other. Without this, only a full collection would free them.
        del self.journal.fail, self.journal.cure
        self.steps.open.clear()
        vars(loop).clear()
        vars(self).clear()
        loop.halted = True

    def _turn(self, at: float, inputs: Sequence[Input], timers: bool) -> None:
        loop = self.loop
        loop.now = at
        entered = loop.enter()
        try:
            self._apply(inputs, timers)
        except (CancelMissed, KeyboardInterrupt):
            raise
        except BaseException as error:
            self.fail(error)
        finally:
            loop.leave(entered)
        if self.block is not None:
            raise Blocked(self.block)

    def _apply(self, inputs: Sequence[Any], timers: bool) -> None:
        journal, steps = self.journal, self.steps
        older_steps = journal.steps
        fired: list[int] = []
        resolved = False
        for event in inputs:
            kind = type(event)
            if self.loop.halted:
                return
            if kind in _OUTCOMES:
                if event.step in steps.open:
                    journal.record(event)
                    steps.resolve(event)
                    resolved = True
            elif kind is WorkflowStarted:
                self._begin(event)
            elif kind is TimerFired:
                fired.append(event.step)
            elif self._exit is not None and self._exit.kind is WorkflowContinuedAsNew:
                journal.record(event)
                self.carried += (event,)
            elif kind is CancelRequested:
                journal.record(event)
                self._cancel_due = self._cancel_due or event
                if not resolved:
                    self._deliver_cancel()
            else:
                self._deliver(event)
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
            if timer.due > self.loop.now or timer.step > older_steps or self._is_over():
                break
            self._fire(timer.step)
        self._end_turn()

    def _begin(self, started: WorkflowStarted) -> None:
        if started.scheduling > SCHEDULING:
            raise DefinitionError("A newer release of Driftway began this run. Upgrade the worker.")
        self.started, self.started_at = started, self.loop.now
        self.journal.record(started)
        interface, context = self.definition.interface, Context()
        args = interface.signature.decode(started.args)
        self.instance = context.run(self.definition.cls)
        self.main = asyncio.Task(
            interface.body(self.instance, *args), loop=self.loop, context=context
        )
        # The body goes first, so that it cannot overwrite what an early message has set.
        self._drain()

    def _deliver(self, message: SignalReceived | UpdateReceived) -> None:
        if self._handlers is None:
            self._handlers = Handlers(self)
        self._handlers.deliver(message)

    def _fire(self, step: int) -> None:
        if self.loop.halted:
            return
        if not self.timers().fire(step):
            raise NondeterminismError(f"Step {step}: a timer fired that the code has cancelled.")
        self.journal.record(TimerFired(step))
        self._drain()

    def _drain(self) -> None:
        self.loop.drain()
        main = self.main
        if self._exit is None and main is not None and main.done():
            try:
                self._exit = Exit(WorkflowCompleted, main.result())
            except BaseException as error:
                self.raised(error)

    def raised(self, error: BaseException) -> None:
        """An error left the body or a handler."""
        if (exit := exit_for(error, self._cancel)) is None:
            self.fail(error)
        self._exit = self._exit or exit

    def task_ended(self, task: "asyncio.Task[Any]") -> None:
        if getattr(task, "_log_traceback", False) and not self.silent:
            self._orphans += (task,)

    def _report_orphans(self) -> None:
        """Tasks that raised in this turn, and whose error nothing has looked at."""
        orphans, self._orphans = list(self._orphans), ()
        while orphans:
            task = orphans.pop()
            error = getattr(task, "_exception", None)
            if error is None or not getattr(task, "_log_traceback", False):
                continue
            # Held only by this function, so nothing can ever await it.
            if sys.getrefcount(task) <= 2 and exit_for(error, None) is None:
                self.fail(error)
            elif exit_for(error, None) is None or sys.getrefcount(task) <= 2:
                logger.warning("A task that nothing awaits has raised %r", bug_in(error))

    def cancel_is_next(self) -> bool:
        if self._cancel_due is None or asyncio.current_task() is not self.main:
            return False
        return self._deliver_cancel()

    def _deliver_cancel(self) -> bool:
        cancel, self._cancel_due = self._cancel_due, None
        if self._cleaning_up:
            return False  # Asking twice must not interrupt the clean-up that asking once began.
        self._cancel, self._cleaning_up, self.steps.holding = cancel, True, True
        self.loop.on_wait = self._note_clean_up
        assert self.main is not None
        return self.main.cancel() or self._interrupt()

    def _note_clean_up(self) -> None:
        if asyncio.current_task() is self.main:
            self._cleaning_up = isinstance(sys.exception(), asyncio.CancelledError)

    def _unfinished(self) -> "list[asyncio.Task[Any]]":
        """The tasks that a run which has decided to end still waits for."""
        assert self._exit is not None and self.main is not None
        tasks = [] if self._handlers is None else list(self._handlers.running)
        if self._exit.kind is WorkflowFailed and not self.main.done():
            tasks.append(self.main)  # A handler failed the run, and the body may have to undo.
        return tasks

    def _interrupt(self) -> bool:
        if self._exit is not None and not self._interrupted:
            self._interrupted = True
            for task in self._unfinished():
                task.cancel()
        return False

    def _is_over(self) -> bool:
        return self.loop.halted or (self._exit is not None and not self._unfinished())

    def _can_wake(self) -> bool:
        return bool(self.steps.open or (self._timers and self._timers.open))

    def _end_turn(self) -> None:
        exit, journal = self._exit, self.journal
        if exit is not None and self._unfinished():
            if exit.kind in (WorkflowFailed, WorkflowCancelled) or not self._can_wake():
                self._interrupt()
                self._drain()
        if self._orphans:
            self._report_orphans()
        if self.loop.halted:
            return
        if exit is not None and not self.closed and (self._is_over() or not self._can_wake()):
            self.closed = True
            if journal.replaying:
                journal.match(exit.kind)
            else:
                signature = self.definition.interface.signature
                journal.events.append(ending_for(exit, signature, self.undo_failures))
        journal.check_all_issued()
        if self._versions is not None and not self.loop.halted:
            self._versions.end_turn()


def _rank(event: Input, cancel_first: bool) -> int:
    if isinstance(event, CancelRequested):
        return 2 if cancel_first else 4
    if isinstance(event, WorkflowStarted):
        return 0
    return 3 if type(event) in _OUTCOMES else 1
