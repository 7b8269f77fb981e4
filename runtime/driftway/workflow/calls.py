"""The functions that workflow code calls for time, randomness, waiting and child workflows."""

import asyncio
from collections.abc import Callable, Collection, Mapping
from datetime import UTC, datetime
from random import Random
from typing import Any, NoReturn, TypedDict, TypeVar, TypeVarTuple, Unpack, get_args, overload
from uuid import UUID

from driftway.model.attributes import Given, check_changes
from driftway.model.errors import UsageError
from driftway.model.events import ParentClose
from driftway.model.names import (
    Duration,
    check_name,
    check_priority,
    check_queue,
    check_timeout,
    check_volatile,
    to_seconds,
)
from driftway.workflow.attempt import ATTEMPT
from driftway.workflow.declare import Handles, workflow_of
from driftway.workflow.runtime import ChildCall, Info, Pending, current, running

R = TypeVar("R")
Ts = TypeVarTuple("Ts")


async def wait_condition(predicate: Callable[[], object], timeout: Duration | None = None) -> None:
    """Wait until the predicate returns true. Raise `TimeoutError` if `timeout` passes first.

    The predicate is called whenever the run's state may have changed, and must only read.

    ```python
    await wait_condition(lambda: self.decision is not None, timeout=timedelta(days=7))
    ```
    """
    runtime = current("wait_condition")
    met = runtime.condition(predicate)
    if timeout is None or met.done():
        return await met
    async with runtime.condition_timeout(to_seconds(timeout)):
        return await met


async def sleep(duration: Duration) -> None:
    """Wait on a durable timer, for a number of seconds or a `timedelta`.

    `asyncio.sleep` is equally durable in workflow code, but takes only seconds.

    ```python
    await sleep(timedelta(days=30))
    ```
    """
    await asyncio.sleep(to_seconds(duration))


def now() -> datetime:
    """Return the time of the current turn, in UTC. It does not advance until the code waits.

    ```python
    deadline = now() + timedelta(hours=1)
    ```
    """
    return datetime.fromtimestamp(current("now").time(), UTC)


def random() -> Random:
    """Return the run's random generator, which repeats on replay. Do not use it for secrets.

    ```python
    courier = random().choice(couriers)
    ```
    """
    return current("random").random()


def uuid4() -> UUID:
    """Return a random UUID that is the same on every replay. Do not use it for secrets.

    ```python
    await create_invoice(order, invoice_id=uuid4())
    ```
    """
    return UUID(int=current("uuid4").random().getrandbits(128), version=4)


def info() -> Info:
    """Return the run's ids, type, queue and size.

    ```python
    await notify(f"Order {info().id} has shipped")
    ```
    """
    return current("info").info()


def side_effect(fn: Callable[[], R], annotation: Any = None) -> R:
    """Call a quick, nondeterministic function once, and return its recorded result on replay.

    The result is encoded and decoded as `annotation`, which defaults to the function's return
    annotation. For anything slow, or that can fail, use an activity.

    ```python
    region = side_effect(lambda: os.environ["REGION"])
    ```
    """
    result: R = current("side_effect").side_effect(fn, annotation)
    return result


def emit(value: object) -> None:
    """Append a value to the run's stream, which clients read with `Run.stream`.

    The item is stored with the current turn, so it appears once. It is no part of history, and you
    can add or remove a call while runs are open. In an activity, use `current_activity().emit`.

    ```python
    emit({"stage": "paid"})
    ```
    """
    if ATTEMPT.get() is not None and running() is None:
        raise RuntimeError("emit() belongs in workflow code. Use current_activity().emit() here.")
    current("emit").emit(value)


def set_attributes(attributes: Mapping[str, Given | None] = {}, /, **named: Given | None) -> None:
    """Set search attributes on the run. A value of None removes the attribute.

    The call takes no step, so adding or removing it needs no `patched()`.

    ```python
    set_attributes(stage="review", amount=order.total)
    ```
    """
    current("set_attributes").set_attributes(check_changes(attributes) | check_changes(named))


def continue_as_new(*args: object) -> NoReturn:
    """End this run, and start the same workflow again with these arguments and an empty history.

    ```python
    if info().history_is_long:
        continue_as_new(self.balance)
    ```
    """
    current("continue_as_new").continue_as_new(args)


class ChildOptions(TypedDict, total=False):
    """The keyword options of `child`."""

    id: str | None
    queue: str | None
    """The default is the queue that the child declares, or else the parent's queue."""
    timeout: Duration | None
    priority: int | None
    """From -100 to 100. Higher goes first. The default is the parent's priority."""
    on_parent_close: ParentClose
    """What to do if the parent closes first: `cancel` (the default), `terminate` or `abandon`."""
    volatile: Collection[str]
    """Parameters and fields, such as a timestamp, that replay does not compare with history."""


@overload
def child(
    workflow: Callable[[], Handles[*Ts, R]], /, *args: *Ts, **options: Unpack[ChildOptions]
) -> Pending[R]: ...
@overload
def child(workflow: str, /, *args: object, **options: Unpack[ChildOptions]) -> Pending[Any]: ...
def child(workflow: Any, /, *args: *Ts, **options: Any) -> Pending[Any]:
    """Start a child workflow, given as a class or a name, and return a future of its result.

    Awaiting the future raises `ChildError` if the child does not complete. The options are `id`,
    `queue`, `timeout`, `priority`, `on_parent_close` and `volatile`.

    ```python
    label = await child(ShipOrder, order, id=f"ship-{order.id}")
    ```
    """
    if unknown := options.keys() - ChildOptions.__annotations__.keys():
        known = ", ".join(ChildOptions.__annotations__)
        raise UsageError(f"child() has no option {min(unknown)!r}. It has: {known}.")
    name, signature, own_queue = workflow_of(workflow)
    id, queue = options.get("id"), options.get("queue")
    policy = options.get("on_parent_close", "cancel")
    if policy not in get_args(ParentClose):
        raise UsageError(f"on_parent_close is {policy!r}. Use one of {get_args(ParentClose)}.")
    call = ChildCall(
        name,
        signature,
        args,
        None if id is None else check_name(id, "workflow id"),
        own_queue if queue is None else check_queue(queue),
        check_timeout(options.get("timeout")),
        policy,
        check_volatile(options.get("volatile", ())),
        "name" if signature is None else "stub" if workflow.workflow_stub else "code",
        check_priority(options.get("priority")),
    )
    return current("child").start_child(call)
