"""A basket of lines that goes from the client to a workflow, to an activity, and back."""

import statistics
from dataclasses import dataclass
from typing import Any

from pydantic import BaseModel

from benchmarks.wide.environment import CaseEnvironment, Timing, Timings, timed
from driftway.workflow import Workflow, activity

_LINES_PER_KB = 10
_SAMPLES = 9


@dataclass
class Line:
    sku: str
    title: str
    quantity: int
    price: float
    tags: list[str]


@dataclass
class Basket:
    lines: list[Line]


class LineModel(BaseModel):
    sku: str
    title: str
    quantity: int
    price: float
    tags: list[str]


class BasketModel(BaseModel):
    lines: list[LineModel]


@activity
async def reverse(basket: Basket) -> Basket:
    return Basket(basket.lines[::-1])


@activity
async def reverse_model(basket: BasketModel) -> BasketModel:
    return BasketModel(lines=basket.lines[::-1])


class Reverse(Workflow):
    async def handle(self, basket: Basket) -> Basket:
        return await reverse(basket)


class ReverseModel(Workflow):
    async def handle(self, basket: BasketModel) -> BasketModel:
        return await reverse_model(basket)


def _fields(n: int) -> dict[str, Any]:
    """Return one line's fields, which take 100 bytes as JSON, including the separating comma."""
    title = "Three-strand hemp rope 1m"
    return {"sku": f"sku-{n:06}", "title": title, "quantity": 2, "price": 19.99, "tags": ["a", "b"]}


async def round_trips(env: CaseEnvironment, kilobytes: int) -> Timings:
    timings = {}
    async with env.worker(__name__):
        for label, workflow, basket, line in (
            ("dataclasses", Reverse, Basket, Line),
            ("pydantic", ReverseModel, BasketModel, LineModel),
        ):
            lines = [line(**_fields(n)) for n in range(kilobytes * _LINES_PER_KB)]
            sent, expected = basket(lines=lines), basket(lines=lines[::-1])
            samples = [await timed(env.result(workflow, sent), expected) for _ in range(_SAMPLES)]
            timings[label] = Timing(statistics.median(samples), kilobytes, "KB")
    return timings
