"""A saga: reserve, charge and ship an order, and undo all of it if shipping fails."""

from dataclasses import dataclass

from benchmarks.edits.world import effect
from driftway.workflow import ApplicationError, Saga, Workflow, activity, sleep

SHIPPING_CENTS = 500


@dataclass
class Order:
    sku: str
    cents: int
    address: str = ""
    discount: int = 0
    currency: str = "USD"
    channel: str = "web"


@activity
async def reserve_stock(sku: str) -> None:
    await effect("reserve", sku)


@activity
async def release_stock(sku: str) -> None:
    await effect("release", sku)


@activity
async def charge(cents: int, currency: str) -> str:
    await effect("charge", cents, currency)
    return "receipt-1"


@activity
async def refund(cents: int, currency: str) -> None:
    await effect("refund", cents, currency)


@activity
async def ship(order: Order) -> str:
    await effect("ship", order.sku, order.address)
    if not order.address:
        raise ApplicationError("The order has no address", retryable=False)
    return f"parcel-{order.sku}"


@activity
async def email(text: str) -> None:
    await effect("email", text)


class Checkout(Workflow):
    async def handle(self, order: Order) -> str:
        total = order.cents * (100 - order.discount) // 100 + SHIPPING_CENTS
        async with Saga() as saga:
            saga.undo(release_stock, order.sku)
            await reserve_stock(order.sku)
            saga.undo(refund, total, order.currency)
            receipt = await charge(total, order.currency)
            await email(f"We have your order, and its receipt is {receipt}")
            await sleep(43200)
            parcel = await ship(order)
        await email(f"Your order is on its way as {parcel}")
        return parcel
