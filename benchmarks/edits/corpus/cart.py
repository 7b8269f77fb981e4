"""A cart that is driven by updates, with pydantic models and a validator."""

from pydantic import BaseModel

from benchmarks.edits.world import effect
from driftway.workflow import Workflow, activity, query, signal, update, wait_condition

TAX_PERCENT = 20
MAX_QUANTITY = 10


class Item(BaseModel):
    sku: str
    cents: int
    quantity: int = 1
    gift_note: str | None = None


@activity
async def hold_item(item: Item) -> None:
    await effect("hold", item.sku, item.quantity, item.gift_note)


@activity
async def take_payment(card: str, cents: int) -> None:
    await effect("pay", card, cents)


@activity
async def remind(shopper: str, text: str) -> None:
    await effect("remind", shopper, text)


class Cart(Workflow):
    def __init__(self) -> None:
        self.items: list[Item] = []
        self.card = ""
        self.quoted = 0

    @update
    async def add(self, item: Item) -> int:
        self.items.append(item)
        await hold_item(item)
        return len(self.items)

    @add.validator
    def can_add(self, item: Item) -> None:
        if item.quantity > MAX_QUANTITY:
            raise ValueError("Too many")

    @update
    def quote(self, coupon: int = 0) -> int:
        net = sum(item.cents * item.quantity for item in self.items) - coupon
        self.quoted = net + net * TAX_PERCENT // 100
        return self.quoted

    @signal
    def pay(self, card: str) -> None:
        self.card = card

    @query
    def skus(self) -> list[str]:
        return [item.sku for item in self.items]

    async def handle(self, shopper: str) -> int:
        try:
            await wait_condition(lambda: self.card != "", timeout=86400)
        except TimeoutError:
            await remind(shopper, "You left something in your cart")
            return 0
        await take_payment(self.card, self.quoted)
        await remind(shopper, "Thank you for your order")
        return self.quoted
