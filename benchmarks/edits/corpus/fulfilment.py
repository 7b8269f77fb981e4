"""A parent that starts a child for each parcel, and handles a child's failure."""

from dataclasses import dataclass

from benchmarks.edits.world import effect
from driftway.workflow import ApplicationError, ChildError, Workflow, activity, child, info, sleep

MAX_KILOS = 30


@dataclass
class Parcel:
    code: str
    kilos: int = 1
    fragile: bool = False


@dataclass
class Delivered:
    code: str
    signed_by: str = "nobody"


@activity
async def pack(code: str, fragile: bool) -> None:
    await effect("pack", code, fragile)


@activity
async def hand_over(code: str, warehouse: str) -> str:
    await effect("hand over", code, warehouse)
    return "porter"


@activity
async def tell_customer(text: str) -> None:
    await effect("tell", text)


class Delivery(Workflow):
    async def handle(self, parcel: Parcel, warehouse: str) -> Delivered:
        await pack(parcel.code, parcel.fragile)
        if parcel.kilos > MAX_KILOS:
            raise ApplicationError("Too heavy")
        await sleep(43200)
        signer = await hand_over(parcel.code, warehouse)
        return Delivered(code=parcel.code, signed_by=signer)


class Fulfilment(Workflow):
    async def handle(self, parcels: list[Parcel], warehouse: str = "north") -> list[str]:
        await tell_customer("We are preparing your parcels")
        report = []
        for parcel in parcels:
            try:
                done = await child(Delivery, parcel, warehouse, id=f"{info().id}/{parcel.code}")
                report.append(f"{done.code}:{done.signed_by}")
            except ChildError:
                await tell_customer(f"We could not send the parcel {parcel.code}")
        await tell_customer("Your order is complete")
        return report
