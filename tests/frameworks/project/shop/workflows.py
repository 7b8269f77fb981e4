import asyncio

from driftway.workflow import Retry, Workflow, activity, signal
from shop.models import Order

ONCE = Retry(max_attempts=1)


@activity(retry=ONCE)
def pack(name: str) -> int:
    return Order.objects.filter(name=name).update(state="packed")


@activity(retry=ONCE)
async def ship(name: str) -> int:
    return await Order.objects.filter(name=name, state="packed").aupdate(state="shipped")


@activity(retry=ONCE, executor="process")
def count_orders() -> int:
    return Order.objects.count()


class Fulfil(Workflow):
    def __init__(self) -> None:
        self.notes: list[str] = []

    @signal
    def note(self, text: str) -> None:
        self.notes.append(text)

    async def handle(self, name: str, wait: float = 0) -> list[int | str]:
        packed = await pack(name)
        await asyncio.sleep(wait)
        return [packed, await ship(name), *self.notes]
