"""The types, activities and base class that generated programs use.

This is user code. Under plain asyncio, its `driftway.workflow` is the stand-in in `on_asyncio.py`.
"""

import asyncio
import contextvars
from collections import defaultdict
from dataclasses import dataclass
from datetime import datetime, timedelta

from pydantic import BaseModel

from driftway.workflow import ActivityError, ApplicationError, Workflow, activity, signal
from tests.replay.programs.world import describe

ROLE = contextvars.ContextVar("role", default="nobody")
FAILURES = (ActivityError, ApplicationError, TimeoutError)
WORDS = ("rope", "piano", "anvil", "kite", "lamp")


class Patch(BaseModel):
    name: str | None = None
    email: str | None = None
    photo: bytes = b""


@dataclass
class Order:
    name: str
    items: set[str]
    shelves: dict[str, list[frozenset[str]]]
    due: datetime
    patch: Patch
    blob: bytes


def order_for(name, due):
    shelves = {"top": [frozenset(WORDS[:3]), frozenset(WORDS[3:])]}
    return Order(name, set(WORDS[:4]), shelves, due, Patch(email=None), b"\xff\x00" + name.encode())


@activity
async def work(label: str, amount: int = 0, *, unit: str = "kg") -> str:
    return f"{label}: {amount} {unit}"


@activity
async def broken(label: str) -> None:
    raise ApplicationError(label, retryable=False)


@activity
async def price(label: str, item: str) -> str:
    """It takes no time, so that the order of a set does not show in when things happen."""
    return f"price of {item}"


@activity
async def basket(label: str) -> set[str]:
    return {f"{word} {label}" for word in WORDS[:3]}


@activity
async def bundles(label: str) -> set[frozenset[str]]:
    return {frozenset((word, label)) for word in WORDS[:2]}


@activity
async def postpone(label: str, at: datetime, days: int) -> datetime:
    return at + timedelta(days=days)


@activity
async def edit(label: str, patch: Patch) -> Patch:
    return Patch(**patch.model_dump(exclude_unset=True) | {"name": label})


@activity
async def reverse(label: str, data: bytes) -> bytes:
    return data[::-1]


class Program(Workflow):
    def __init__(self):
        self.notes = defaultdict(list)
        self.approved = []
        self.stock = defaultdict(int, rope=2)
        self.kept = []
        self.paid = False

    @signal
    def approve(self, role: str) -> None:
        self.approved.append(role)

    @signal
    def pay(self) -> None:
        self.paid = True

    def begin(self, order):
        self.order, self.began = order, asyncio.get_running_loop().time()

    def label(self, place):
        return f"{self.order.name}.{place}"

    def note(self, place, value):
        """Keep a value with its time. Within one instant, only the order at one place counts."""
        self.notes[place].append([asyncio.get_running_loop().time() - self.began, describe(value)])

    def report(self):
        return {place: list(notes) for place, notes in self.notes.items()}
