"""A run that collects signals until a deadline, with an async signal handler."""

from dataclasses import dataclass

from benchmarks.edits.world import effect
from driftway.workflow import Workflow, activity, query, signal, sleep

MINIMUM_RAISE = 5


@dataclass
class Lot:
    title: str
    seller: str
    reserve: int = 0


@activity
async def announce(text: str) -> None:
    await effect("announce", text)


@activity
async def confirm_bid(bidder: str, amount: int) -> None:
    await effect("confirm", bidder, amount)


@activity
async def settle(buyer: str, seller: str, amount: int) -> None:
    await effect("settle", buyer, seller, amount)


class Auction(Workflow):
    def __init__(self) -> None:
        self.leader = ""
        self.highest = 0

    @signal
    async def bid(self, bidder: str, amount: int, tip: int = 0) -> None:
        if amount + tip >= self.highest + MINIMUM_RAISE:
            self.leader = bidder
            self.highest = amount + tip
            await confirm_bid(bidder, self.highest)

    @query
    def standing(self) -> int:
        return self.highest

    async def handle(self, lot: Lot) -> str:
        await announce(f"Bidding is open for {lot.title}")
        await sleep(604800)
        if self.highest < lot.reserve:
            await announce(f"There was no sale of {lot.title}")
            return "unsold"
        await settle(self.leader, lot.seller, self.highest)
        await announce(f"We have sold {lot.title}")
        return self.leader
