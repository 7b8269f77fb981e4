"""The functions with which workflow code signals or cancels another run."""

from collections.abc import Callable
from typing import Any, TypeVarTuple, overload

from driftway.model.failures import storable
from driftway.workflow.declare import handler_of
from driftway.workflow.runtime import Pending, SignalCall, Target, current

Ts = TypeVarTuple("Ts")


@overload
def signal_run(
    target: Target, handler: Callable[[Any, *Ts], object], /, *args: *Ts
) -> Pending[None]: ...
@overload
def signal_run(target: Target, handler: str, /, *args: object) -> Pending[None]: ...
def signal_run(target: Target, handler: Any, /, *args: Any) -> Pending[None]:  # type: ignore[misc]
    """Send a signal to another run, given as a workflow id or as the future that `child` returned.

    The signal is stored when this turn commits, so it arrives once and in order. Awaiting the
    future raises `SendError` if the run does not exist, has closed, or has a full inbox.

    ```python
    await signal_run(f"order-{id}", Order.paid, receipt)
    ```
    """
    runtime = current("signal_run")
    return runtime.send_signal(target, SignalCall(*handler_of(handler, "signal"), args))


def cancel_run(target: Target, /, reason: str = "") -> Pending[None]:
    """Ask another run to stop. It is sent like `signal_run`, and does not wait for the close.

    ```python
    shipment = child(Ship, order)
    await cancel_run(shipment, "The customer withdrew the order")
    ```
    """
    return current("cancel_run").send_cancel(target, storable(reason))
