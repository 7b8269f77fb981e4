"""The engine's side of the calls in `driftway.workflow`, such as `now()` and an activity call."""

import asyncio
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import Context, ContextVar, copy_context
from datetime import UTC, datetime
from functools import partial
from random import Random
from types import FrameType
from typing import Any, NoReturn

from driftway.model.attributes import Value
from driftway.model.changes import ChangeKind
from driftway.model.errors import DriftwayError
from driftway.model.events import WorkflowReset, WorkflowUpgraded
from driftway.model.failures import Failure, is_failure
from driftway.replay.asyncio_compat.timeouts import ConditionTimeout
from driftway.replay.commands.attributes import SearchAttributes
from driftway.replay.commands.journal import Journal
from driftway.replay.commands.matching import CallMatcher, Difference
from driftway.replay.commands.side_effects import run_side_effect
from driftway.replay.commands.steps import Steps
from driftway.replay.commands.timers import Timer, Timers
from driftway.replay.draws import note_draw
from driftway.replay.exits import ContinueAsNew, exit_for
from driftway.replay.lifecycle import Lifecycle
from driftway.replay.loop.event_loop import Future, Loop
from driftway.replay.snapshots import Snapshot
from driftway.replay.state import ExecutionState
from driftway.replay.versions import VersionCall
from driftway.workflow.runtime import UNDOING, ChildCall, Info, Schedulable, SignalCall, Target

CURRENT_HANDLER: ContextVar[str | None] = ContextVar("current_handler", default=None)
"""Describes the handler that the code runs in, as in "a signal handler". Its tasks inherit this."""


class WorkflowRuntime:
    """Implements `driftway.workflow.runtime.Runtime` for one run.

    It owns the run's event loop and its commands. Workflow code finds it on the running loop, and
    `Execution` feeds each turn's inputs to its parts.
    """

    def __init__(
        self, state: ExecutionState, on_difference: Callable[[Difference], None] | None
    ) -> None:
        self.state = state
        self.loop = loop = Loop(state, self)  # type: ignore[abstract]
        self.lifecycle = Lifecycle(state, loop)
        self.journal = journal = Journal(state)
        self._matcher = CallMatcher(state, journal, on_difference)
        self.steps = Steps(state, loop, journal, self._matcher)
        # Most runs never need these three, so they are created on first use.
        self.timers: Timers | None = None
        self.attributes: SearchAttributes | None = None
        self._random: Random | None = None
        self.sagas_undoing = 0
        """The run stays open until this is zero."""
        self.undo_failures: tuple[Failure, ...] = ()
        self.irreversible_change: str | None = None
        """The type of an object that a validator or a query changed, and that was not restored."""
        self._own_lock_holders: dict[int, object] = {}

    # Called by workflow code. The `Runtime` protocol documents these.

    @property
    def live(self) -> bool:
        # A simulated turn is never committed, so it must not log or trace either.
        return self.state.live and self.state.deployment.stub_side_effect is None

    def info(self) -> Info:
        state, started = self.state, self.state.started
        return Info(
            id=started.workflow_id,
            run_id=started.run_id,
            type=started.workflow_type,
            queue=started.queue,
            started_at=datetime.fromtimestamp(state.started_at, UTC),
            parent_id=started.parent_id,
            steps=state.steps,
            attributes=dict(started.attributes or {}),
            messages=state.messages,
            history_is_large=state.history_is_large,
        )

    def time(self) -> float:
        return self.state.now

    def random(self) -> Random:
        self.state.require_writable("random() or uuid4()")
        if self._random is None:
            self._random = Random(self.state.started.run_id)
        if self.state.live or self.state.on_replayed_result is not None:
            note_draw(self.state, self._random)
        return self._random

    def version(
        self, kind: ChangeKind, change_id: str, low: int, high: int, in_flight: bool, at: FrameType
    ) -> int:
        state = self.state
        if state.halted:
            return high
        if inside := state.read_only or CURRENT_HANDLER.get():
            raise RuntimeError(
                f"{kind}({change_id!r}) belongs in the workflow body, not in {inside}. "
                "Call it in `handle` and keep the result on `self`."
            )
        call = VersionCall(kind, change_id, low, high, in_flight)
        try:
            version, marker = state.ensure_versions().ask(state.started, call, at, state.replaying)
        except DriftwayError as error:
            raise state.fail(error) from None
        if marker is not None:
            state.record(marker)
        return version

    def schedule(
        self, activity: Schedulable, args: Sequence[Any], keywords: Mapping[str, Any]
    ) -> Any:
        if self.state.halted:
            return self.loop.create_future()
        if self.sagas_undoing and UNDOING.get():
            return self.steps.schedule(activity.as_undo_step(), args, keywords, undo=True)
        return self.steps.schedule(activity, args, keywords)

    def start_child(self, call: ChildCall) -> Any:
        if self.state.halted:
            return self.loop.create_future()
        return self.steps.start_child(call, undo=bool(self.sagas_undoing and UNDOING.get()))

    def send_signal(self, target: Target, call: SignalCall) -> Any:
        if self.state.halted:
            return self.loop.create_future()
        return self.steps.send_signal(target, call)

    def send_cancel(self, target: Target, reason: str) -> Any:
        if self.state.halted:
            return self.loop.create_future()
        return self.steps.send_cancel(target, reason)

    def start_timer(
        self, delay: float, fn: Callable[..., object], args: tuple[Any, ...], context: Context
    ) -> Timer:
        if self.timers is None:
            self.timers = Timers(self.state, self.loop, self.journal, self._matcher)
        return self.timers.start(delay, fn, args, context)

    def side_effect(self, fn: Callable[[], Any], annotation: Any) -> Any:
        if self.state.halted:
            self.loop.abort_caller()
        return run_side_effect(self.state, self.journal, self._matcher, fn, annotation)

    def set_attributes(self, changes: Mapping[str, Value | None]) -> None:
        self.state.require_writable("set_attributes()")
        self.ensure_attributes().set(changes)

    def emit(self, value: object) -> None:
        self.state.emit(value)

    def condition(self, predicate: Callable[[], object]) -> Future:
        if not callable(predicate):
            raise TypeError("wait_condition takes a function: wait_condition(lambda: self.done).")
        loop = self.loop
        future = loop.create_future()
        if not self.state.halted and not loop.check_condition(future, predicate):
            context = copy_context()
            run = partial(self._run_predicate, context) if context else context.run
            loop.add_condition(future, partial(run, predicate))
        return future

    def condition_timeout(self, seconds: float) -> asyncio.Timeout:
        return ConditionTimeout(self.state.now + seconds)

    def _run_predicate(self, context: Context, predicate: Callable[[], object]) -> object:
        # Under scheduling 1, a predicate did not see its waiter's context variables.
        return (context if self.state.uses_scheduling(2) else Context()).run(predicate)

    def continue_as_new(self, args: Sequence[Any]) -> NoReturn:
        self.state.require_writable("continue_as_new()")
        raise ContinueAsNew(args)

    def keeps_builtin_set_order(self, depends_on_seed: bool) -> bool:
        """A run that began under scheduling 1 has looped over decoded sets in Python's order."""
        if self.state.started.scheduling > 1:
            return False
        if depends_on_seed:
            self._matcher.note_hash_seed_dependence()
        return True

    def take_pending_cancel(self) -> bool:
        return self.lifecycle.deliver_cancel_to_caller()

    def should_undo(self, error: BaseException) -> bool:
        if is_failure(error) or isinstance(error, asyncio.CancelledError):
            return not self.state.halted
        if exit_for(error, None) is None:
            self.state.fail(error)
        return False

    def begin_undo(self) -> None:
        self.sagas_undoing += 1

    def end_undo(self) -> None:
        self.sagas_undoing -= 1

    async def wait_for_steps(self, scope: object) -> None:
        await self.steps.wait_for_scope(scope)

    def undo_failed(self, failure: Failure) -> None:
        self.undo_failures += (failure,)

    # Called by `Execution` and `Handlers`.

    def ensure_attributes(self) -> SearchAttributes:
        if self.attributes is None:
            self.attributes = SearchAttributes(self.state.started.attributes or {})
        return self.attributes

    def apply_operator_change(self, event: WorkflowUpgraded | WorkflowReset) -> None:
        self.state.apply_operator_change(event)
        if isinstance(event, WorkflowReset):
            self._random = None  # It is seeded again, from the new run id.

    @contextmanager
    def undoing_changes(self, handler: Callable[..., object]) -> Iterator[None]:
        """Undo what a query or a validator changes, or else set `irreversible_change`."""
        snapshot = Snapshot(self.state.instance, handler, self._own_lock_holders)
        scheduled = self._scheduled_callbacks()
        try:
            yield
        finally:
            self.irreversible_change = snapshot.restore() or self.irreversible_change
            if self._scheduled_callbacks() != scheduled:
                self.irreversible_change = "task, future or timer"

    def _scheduled_callbacks(self) -> tuple[int, int]:
        return len(self.loop.ready), len(self.timers.open) if self.timers else 0

    def release(self) -> None:
        self.steps.release()
        self._own_lock_holders.clear()
        self.loop.release()
        self.lifecycle.release()
        if self.timers is not None:
            self.timers.open.clear()
