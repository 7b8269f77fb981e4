"""An order reserves stock, takes payment and ships. If a step fails, the earlier ones are undone.

Watch one order ship and one fail:

    python examples/order_saga.py

Or serve it with `dw dev examples/order_saga.py`, and in another terminal:

    dw workflow:start PlaceOrder '{"id": "o-1", "total": "30", "address": "1 Quay"}' --wait
"""

import asyncio
from dataclasses import dataclass
from decimal import Decimal

from driftway.workflow import ApplicationError, Retry, Saga, Workflow, activity

UNTIL_IT_WORKS = Retry(max_attempts=None)


@dataclass
class Order:
    id: str
    total: Decimal
    address: str


# Each activity may run twice, and an undo may run for a step that had no effect. A real activity
# would pass the order's id to its service, so that the service can detect both cases.


@activity
async def reserve_stock(order: Order) -> None:
    print(f"{order.id}: stock reserved")


@activity(retry=UNTIL_IT_WORKS)
async def release_stock(order: Order) -> None:
    print(f"{order.id}: stock released")


@activity(timeout=30)
async def charge(order: Order) -> None:
    print(f"{order.id}: charged {order.total}")


@activity(retry=UNTIL_IT_WORKS, timeout=30)
async def refund(order: Order) -> None:
    print(f"{order.id}: refunded {order.total}")


@activity
async def ship(order: Order) -> str:
    if not order.address.strip():
        raise ApplicationError("The order has no address.", retryable=False)
    return f"parcel-{order.id}"


class PlaceOrder(Workflow):
    async def handle(self, order: Order) -> str:
        async with Saga() as saga:
            # Register the undo first: a charge that timed out may still have gone through.
            saga.undo(release_stock, order)
            await reserve_stock(order)
            saga.undo(refund, order)
            await charge(order)
            return await ship(order)


async def main() -> None:
    from driftway.client import RunFailedError
    from driftway.testing import WorkflowEnvironment

    async with WorkflowEnvironment(PlaceOrder) as env:
        for order in Order("o-1", Decimal(30), "1 Quay"), Order("o-2", Decimal(45), ""):
            run = await env.client.start(PlaceOrder, order, id=order.id)
            try:
                print(f"{order.id}: shipped as {await run.result()}")
            except RunFailedError as error:
                print(error)


if __name__ == "__main__":
    asyncio.run(main())
