"""The workflows that the HTTP API's tests call."""

from dataclasses import dataclass
from pathlib import Path

from driftway.workflow import (
    ActivityError,
    ApplicationError,
    Workflow,
    activity,
    current_activity,
    emit,
    query,
    signal,
    update,
    wait_condition,
)


@dataclass
class Item:
    name: str
    count: int


class Cart(Workflow):
    def __init__(self) -> None:
        self.items: list[Item] = []
        self.paid = False

    @signal
    def add(self, item: Item) -> None:
        self.items.append(item)

    @signal
    def pay(self) -> None:
        self.paid = True

    @update
    def put(self, item: Item) -> int:
        if item.count < 0:
            raise ApplicationError("No returns", details={"count": item.count})
        self.items.append(item)
        return len(self.items)

    @update
    async def receipt(self) -> str:
        await wait_condition(lambda: len(self.items) > 0)
        return self.items[0].name

    @query
    def names(self) -> list[str]:
        return [item.name for item in self.items]

    async def handle(self, owner: str) -> dict[str, int]:
        await wait_condition(lambda: self.paid)
        return {owner: sum(item.count for item in self.items)}


@activity
async def ask(path: str) -> bool:
    this = current_activity()
    Path(path).write_text(this.token())
    this.complete_later()


@activity
async def scale(number: int, *, by: int) -> int:
    return number * by


class Signature(Workflow):
    async def handle(self, path: str) -> object:
        try:
            return await ask(path)
        except ActivityError as error:
            return [error.cause.type, str(error.cause), error.cause.details]


class Echo(Workflow):
    async def handle(self, value: object = None) -> object:
        return value


class Buggy(Workflow):
    async def handle(self) -> None:
        raise KeyError("a bug")


class Radio(Workflow):
    off = False

    @signal
    def say(self, text: str) -> None:
        emit({"text": text})
        self.off = text == "off"

    async def handle(self) -> None:
        await wait_condition(lambda: self.off)
