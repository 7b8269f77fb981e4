"""Time, chance, waiting and other runs, in forms that replay."""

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
    check_queue,
    check_timeout,
    check_volatile,
    to_seconds,
)
from driftway.workflow.declare import Handles, workflow_of
from driftway.workflow.runtime import ChildCall, Info, Pending, current

R = TypeVar("R")
Ts = TypeVarTuple("Ts")


async def wait_condition(predicate: Callable[[], object], timeout: Duration | None = None) -> None:
    """Wait until the predicate is true. Raises `TimeoutError` after `timeout`.

    await wait_condition(lambda: self.decision is not None, timeout=timedelta(days=7))
    """
    met = current("wait_condition").condition(predicate)
    if timeout is None or met.done():
        return await met
    async with asyncio.timeout(to_seconds(timeout)):
        return await met


async def sleep(duration: Duration) -> None:
    """`asyncio.sleep`, which is durable in a workflow, but it also takes a `timedelta`."""
    await asyncio.sleep(to_seconds(duration))


def now() -> datetime:
    """The time of this turn, in UTC. It stands still until the code next waits."""
    return datetime.fromtimestamp(current("now").time(), UTC)


def random() -> Random:
    """The run's own generator: `random().choice(couriers)`. Not for secrets."""
    return current("random").random()


def uuid4() -> UUID:
    """A UUID that is the same on every replay. Not for secrets."""
    return UUID(int=current("uuid4").random().getrandbits(128), version=4)


def info() -> Info:
    """The run's ids, type and queue: `info().id`."""
    return current("info").info()


def side_effect(fn: Callable[[], R], annotation: Any = None) -> R:
    """Call a quick function once, and give its recorded result on every replay.

    The result is stored by `annotation`, or else by the function's own.

        region = side_effect(lambda: os.environ["REGION"])
    """
    result: R = current("side_effect").side_effect(fn, annotation)
    return result


def set_attributes(attributes: Mapping[str, Given | None] = {}, /, **named: Given | None) -> None:
    """Set search attributes, or with None remove them. It takes no step, so it needs no patch.

    set_attributes(stage="review", amount=order.total)
    """
    current("set_attributes").set_attributes(check_changes(attributes) | check_changes(named))


def continue_as_new(*args: object) -> NoReturn:
    """End this run, and begin the same workflow again with these arguments and an empty history.

    if info().history_is_long:
        continue_as_new(self.balance)
    """
    current("continue_as_new").continue_as_new(args)


class ChildOptions(TypedDict, total=False):
    id: str | None
    queue: str | None
    """By default the child's own queue if it declares one, or else the parent's."""
    timeout: Duration | None
    on_parent_close: ParentClose
    """For a child that is still open: `cancel` (the default), `terminate` or `abandon`."""
    volatile: Collection[str]
    """Parameters and fields, such as a timestamp, that replay does not compare with history."""


@overload
def child(
    workflow: Callable[[], Handles[*Ts, R]], /, *args: *Ts, **options: Unpack[ChildOptions]
) -> Pending[R]: ...
@overload
def child(workflow: str, /, *args: object, **options: Unpack[ChildOptions]) -> Pending[Any]: ...
def child(workflow: Any, /, *args: *Ts, **options: Any) -> Pending[Any]:
    """Start another workflow. Await it for its result, or a `ChildError`.

    label = await child(ShipOrder, order, id=f"ship-{order.id}")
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
    )
    return current("child").start_child(call)
