"""The engine as workflow code sees it: the calls of `driftway.workflow.runtime.Runtime`."""

import asyncio
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import Context, copy_context
from datetime import UTC, datetime
from functools import partial
from random import Random
from types import FrameType
from typing import Any, NoReturn, TypeVar

from msgspec.structs import replace

from driftway.definition import Definition
from driftway.model.attributes import Value
from driftway.model.changes import ChangeKind
from driftway.model.errors import DriftwayError
from driftway.model.events import (
    SCHEDULING,
    SchedulingRaised,
    WorkflowReset,
    WorkflowStarted,
    WorkflowUpgraded,
)
from driftway.model.failures import Failure, is_failure
from driftway.model.status import Block
from driftway.replay.attributes import Attributes
from driftway.replay.closing import ContinueAsNew, exit_for
from driftway.replay.discard import stop_code
from driftway.replay.effects import side_effect
from driftway.replay.faults import block_for
from driftway.replay.generators import Generators
from driftway.replay.handlers import HANDLING
from driftway.replay.journal import Journal
from driftway.replay.loop import Future, Loop, Task
from driftway.replay.matching import CallMatcher
from driftway.replay.snapshots import Snapshot
from driftway.replay.steps import Steps
from driftway.replay.timers import Timers
from driftway.replay.versions import Deployment, Versions
from driftway.workflow.activities import Activity
from driftway.workflow.runtime import UNDOING, ChildCall, Info

E = TypeVar("E", bound=BaseException)
R = TypeVar("R")


class Surface:
    started: WorkflowStarted
    started_at: float

    # Most runs never need these, so they start as class attributes and cost nothing.
    main: Task | None = None
    block: Block | None = None
    error: BaseException | None = None
    """The cause of `block`."""
    instance: Any = None
    scheduling = SCHEDULING
    querying = False
    spoiled: str | None = None
    """The type of an object that a validator or a query has changed for good."""
    messages = 0
    undoing = 0
    """Sagas that are undoing. The run does not close over them."""
    undo_failures: tuple[Failure, ...] = ()
    _timers: Timers | None = None
    _versions: Versions | None = None
    _generators: Generators | None = None
    _random: Random | None = None
    _attributes: Attributes | None = None

    def __init__(self, definition: Definition, deployment: Deployment) -> None:
        self.definition = definition
        self.deployment = deployment
        self.loop = Loop(self)  # type: ignore[abstract, arg-type]
        self.journal = Journal(self.fail, self._cure)
        self.matcher = CallMatcher(definition, self.journal)
        self.steps = Steps(self.loop, self.journal, self.matcher)

    def fail(self, error: E) -> E:
        """Block the run. The loop halts, so it does not matter whether the code catches this."""
        if not self.loop.halted:
            self.loop.halted = True
            self.error = error
            self.block = block_for(error, self.definition, self.main and self.main.get_coro())
        return error

    def _cure(self) -> str:
        return (self._versions and self._versions.cure()) or (
            "Guard the change with patched(), or go back to the code that began this run."
        )

    def redirect(self, event: WorkflowUpgraded | WorkflowReset) -> None:
        self.started = replace(self.started, compatibility=event.compatibility)
        if isinstance(event, WorkflowReset):
            # So that what it draws and starts from here on differs from the run that it replaces.
            self.started, self._random = replace(self.started, run_id=event.run_id), None

    def timers(self) -> Timers:
        if self._timers is None:
            self._timers = Timers(self.loop, self.journal, self.matcher)
        return self._timers

    def generators(self) -> Generators:
        if self._generators is None:
            self._generators = Generators(self.loop, self.journal)
        return self._generators

    def follows(self, scheduling: int) -> bool:
        """Whether the run is on these scheduling rules. Ask wherever they differ from older ones.

        An older run moves to them in the first live turn that asks. Up to that point the turn was
        the same under both, so replay can apply them to all of it.
        """
        if self.querying and not self.journal.replaying:
            return True
        if self.scheduling < scheduling and not self.silent:
            self.scheduling = scheduling
            self.journal.record(SchedulingRaised(scheduling))
        return self.scheduling >= scheduling

    def keeps_builtin_set_order(self, depends_on_seed: bool) -> bool:
        """A run that began under scheduling 1 has looped over decoded sets in Python's order."""
        if self.started.scheduling > 1:
            return False
        self.matcher.depends_on_hash_seed |= depends_on_seed
        return True

    def versions(self) -> Versions:
        if self._versions is None:
            self._versions = Versions(self.definition, self.deployment, self.journal)
        return self._versions

    def take_decisions(self) -> Sequence[tuple[str, int]]:
        """The change ids that were first asked for since the last call, and their versions."""
        if self._versions is None:
            return ()
        decided, self._versions.decided = self._versions.decided, []
        return decided

    def attributes(self) -> Attributes:
        if self._attributes is None:
            self._attributes = Attributes(self.started.attributes or {})
        return self._attributes

    def reading(self, reader: str, fn: Callable[..., R], *args: Any) -> R:
        """Call code that replay may skip or repeat, and that must therefore issue nothing."""
        outer, self.journal.reader = self.journal.reader, reader
        try:
            return fn(*args)
        finally:
            self.journal.reader = outer

    @contextmanager
    def leaving_no_trace(self, handler: Callable[..., object]) -> Iterator[None]:
        """Undo what a handler that replay skips does to the run's state, or else set `spoiled`."""
        snapshot, pending = Snapshot(self.instance, handler), self._pending()
        try:
            yield
        finally:
            self.spoiled = snapshot.restore() or self.spoiled
            if self._pending() != pending:
                self.spoiled = "task, future or timer"

    def _pending(self) -> tuple[int, int]:
        return len(self.loop.ready), len(self._timers.open) if self._timers else 0

    @property
    def silent(self) -> bool:
        return self.journal.replaying or self.loop.halted

    def info(self) -> Info:
        run = self.started
        return Info(
            id=run.workflow_id,
            run_id=run.run_id,
            type=run.workflow_type,
            queue=run.queue,
            started_at=datetime.fromtimestamp(self.started_at, UTC),
            parent_id=run.parent_id,
            steps=self.journal.steps,
            attributes=dict(run.attributes or {}),
            messages=self.messages,
        )

    def time(self) -> float:
        return self.loop.now

    def random(self) -> Random:
        self.journal.writable("random() or uuid4()")
        if self._random is None:
            self._random = Random(self.started.run_id)
        return self._random

    def version(
        self, kind: ChangeKind, change_id: str, low: int, high: int, in_flight: bool, at: FrameType
    ) -> int:
        if self.loop.halted:
            return high
        if inside := self.journal.reader or HANDLING.get():
            raise RuntimeError(
                f"{kind}({change_id!r}) belongs in the workflow body, not in {inside}. "
                "Ask in `handle` and keep the answer on `self`."
            )
        try:
            return self.versions().ask(self.started, kind, change_id, low, high, in_flight, at)
        except DriftwayError as error:
            raise self.fail(error) from None

    def schedule(
        self, activity: Activity[..., Any], args: Sequence[Any], keywords: Mapping[str, Any]
    ) -> Any:
        if self.loop.halted:
            return self.loop.create_future()
        if self.undoing and UNDOING.get():
            activity = activity.as_undo_step()
        return self.steps.schedule(activity, args, keywords)

    def start_child(self, call: ChildCall) -> Any:
        if self.loop.halted:
            return self.loop.create_future()
        return self.steps.start_child(call, self.started)

    def side_effect(self, fn: Callable[[], Any], annotation: Any) -> Any:
        if self.loop.halted:
            stop_code(self.loop)
        return side_effect(self, fn, annotation)

    def set_attributes(self, changes: Mapping[str, Value | None]) -> None:
        self.journal.writable("set_attributes()")
        self.attributes().set(changes)

    def condition(self, predicate: Callable[[], object]) -> Future:
        if not callable(predicate):
            raise TypeError("wait_condition takes a function: wait_condition(lambda: self.done).")
        future = self.loop.create_future()
        if not self.loop.halted and not self.loop.check(future, predicate):
            context = copy_context()
            ask = partial(self._ask_in, context) if context else context.run
            self.loop.conditions[id(future)] = future, partial(ask, predicate)
        return future

    def _ask_in(self, context: Context, predicate: Callable[[], object]) -> object:
        return (context if self.follows(2) else Context()).run(predicate)

    def continue_as_new(self, args: Sequence[Any]) -> NoReturn:
        self.journal.writable("continue_as_new()")
        raise ContinueAsNew(args)

    def should_undo(self, error: BaseException) -> bool:
        if is_failure(error) or isinstance(error, asyncio.CancelledError):
            return not self.loop.halted
        if exit_for(error, None) is None:
            self.fail(error)
        return False

    def begin_undo(self) -> None:
        self.undoing += 1

    def end_undo(self) -> None:
        self.undoing -= 1

    async def settle(self, scope: object) -> None:
        await self.steps.settle(scope)

    def undo_failed(self, failure: Failure) -> None:
        self.undo_failures += (failure,)
