"""The interface between workflow code and the engine. `driftway.replay` implements it."""

import asyncio
from collections.abc import Callable, Coroutine, Mapping, Sequence
from contextvars import ContextVar
from datetime import datetime
from random import Random
from types import FrameType
from typing import TYPE_CHECKING, Any, NoReturn, Protocol, Self, TypeAlias, TypeVar

from msgspec import Struct

from driftway.model.attributes import SCHEDULE, Value
from driftway.model.changes import ChangeKind
from driftway.model.events import GivenAs, ParentClose
from driftway.model.failures import Failure
from driftway.model.ids import tick_in
from driftway.model.payloads.signatures import Signature
from driftway.model.retry import ActivityPolicy

R = TypeVar("R")

if TYPE_CHECKING:

    class Pending(asyncio.Future[R], Coroutine[Any, Any, R]):
        """A future that `TaskGroup.create_task` also takes: the loop returns it unchanged."""

else:
    Pending = asyncio.Future

Target: TypeAlias = "str | asyncio.Future[Any]"
"""Another run: its workflow id, or the future that `child()` returned."""

SCOPES: ContextVar[tuple[object, ...]] = ContextVar("scopes", default=())
"""The sagas that the running task is inside. Each step remembers them."""

UNDOING: ContextVar[bool] = ContextVar("undoing", default=False)
"""Whether the running task is one of a saga's undo steps, or was started by one."""

FINALIZING: ContextVar[bool] = ContextVar("finalizing", default=False)
"""Whether the garbage collector, or the eviction of a run, started the running code."""


class FinalizerExit(GeneratorExit):
    """Stops a finalizer at a workflow call. It ends an abandoned generator without a warning."""


class Info(Struct, frozen=True):
    """Facts about the current run, as `info()` returns them.

    ```python
    if info().parent_id is None:
        await notify_customer(order)
    ```
    """

    id: str
    """The workflow id."""
    run_id: str
    """Unique to this run: a later start with the same id, or a continuation, has another."""
    type: str
    queue: str
    started_at: datetime
    parent_id: str | None
    steps: int
    """Activities, timers, children, sent messages and side effects so far."""
    attributes: Mapping[str, Value]
    """The search attributes that the run began with."""

    @property
    def scheduled_for(self) -> datetime | None:
        """The scheduled time of this run, however late it began. None if no schedule started it."""
        return tick_in(self.id, self.attributes.get(SCHEDULE))

    messages: int
    """Signals and updates handled so far."""
    history_is_large: bool = False
    """Whether history has passed 32 MiB since the first turn, counting each payload in full."""

    @property
    def history_is_long(self) -> bool:
        """Whether it is time to continue as new: history is large, or has many events."""
        # Workflows branch on this, so the sum and its bound can never change.
        return self.history_is_large or 2 * self.steps + self.messages >= 20_000


class ChildCall(Struct, frozen=True):
    """The checked arguments of a call to `child()`."""

    name: str
    signature: Signature | None
    """None for a child that is named by a string."""
    args: Sequence[Any]
    id: str | None
    queue: str | None
    timeout: float | None
    on_parent_close: ParentClose
    volatile: frozenset[str]
    given: GivenAs
    priority: int | None


class SignalCall(Struct, frozen=True):
    """The signal in a call to `signal_run()`."""

    name: str
    signature: Signature | None
    """None for a signal that is named by a string."""
    args: Sequence[Any]


class Schedulable(Protocol):
    """What the engine needs to know about an activity in order to schedule it."""

    name: str
    aliases: tuple[str, ...]
    queue: str | None
    policy: ActivityPolicy
    stub: bool
    volatile: frozenset[str]

    @property
    def signature(self) -> Signature: ...

    def as_undo_step(self) -> Self: ...

    def instance_error(self) -> Exception | None: ...


class Runtime(Protocol):
    """The engine, as one run's code calls it."""

    @property
    def live(self) -> bool:
        """False while the run is being replayed, is blocked, or is being evicted from memory."""

    def info(self) -> Info: ...

    def time(self) -> float: ...

    def random(self) -> Random: ...

    def version(
        self, kind: ChangeKind, change_id: str, low: int, high: int, in_flight: bool, at: FrameType
    ) -> int: ...

    def schedule(
        self, activity: Schedulable, args: Sequence[Any], keywords: Mapping[str, Any]
    ) -> "Pending[Any]": ...

    def start_child(self, call: ChildCall) -> "Pending[Any]": ...

    def send_signal(self, target: Target, call: SignalCall) -> "Pending[None]": ...

    def send_cancel(self, target: Target, reason: str) -> "Pending[None]": ...

    def side_effect(self, fn: Callable[[], Any], annotation: Any) -> Any: ...

    def set_attributes(self, changes: Mapping[str, Value | None]) -> None: ...

    def emit(self, value: object) -> None: ...

    def condition(self, predicate: Callable[[], object]) -> "asyncio.Future[None]": ...

    def condition_timeout(self, seconds: float) -> asyncio.Timeout: ...

    def continue_as_new(self, args: Sequence[Any]) -> NoReturn: ...

    def take_pending_cancel(self) -> bool:
        """Deliver this turn's cancel request now, if the calling task is the body.

        Return whether it did. The task's next `await` then raises `CancelledError`.
        """

    def should_undo(self, error: BaseException) -> bool:
        """Whether a saga must undo after this error. A bug blocks the run instead."""

    def begin_undo(self) -> None:
        """Keep the run open until `end_undo`, even if its body ends."""

    def end_undo(self) -> None: ...

    async def wait_for_steps(self, scope: object) -> None:
        """Wait until no activity or child that began inside the scope is still running."""

    def undo_failed(self, failure: Failure) -> None: ...


def running() -> Runtime | None:
    """Return the runtime of the current run, or None outside workflow code."""
    return getattr(asyncio._get_running_loop(), "runtime", None)


def refuse_in_finalizer(call: str) -> None:
    """Raise if the garbage collector started the calling code."""
    if FINALIZING.get():
        raise FinalizerExit(
            f"{call}() was called during garbage collection, which belongs to no run, so it did "
            "nothing. Clean up in a `with` block or a `finally` of the workflow's own code."
        )


def current(call: str) -> Runtime:
    """Return the runtime of the current run. Outside one, raise an error that names `call`."""
    runtime = running()
    if runtime is None:
        refuse_in_finalizer(call)
        raise RuntimeError(
            f"{call}() belongs in workflow code. It cannot be called from an activity, "
            "or outside a workflow."
        )
    return runtime
