"""The tasks that `dw worker` serves."""

from benchmarks.engine import Order, count_up
from driftway.workflow import activity


@activity
def in_thread(order: Order) -> Order:
    return count_up(order)


@activity
async def on_loop(order: Order) -> Order:
    return count_up(order)
