"""Workflows that signal and cancel other runs."""

import asyncio

from driftway.workflow import (
    ChildError,
    SendError,
    Workflow,
    cancel_run,
    child,
    signal,
    signal_run,
    wait_condition,
)


class Mailbox(Workflow):
    def __init__(self) -> None:
        self.got: list[str] = []

    @signal
    def put(self, item: str) -> None:
        self.got.append(item)

    async def handle(self, count: int) -> list[str]:
        await wait_condition(lambda: len(self.got) >= count)
        return self.got


class Peer(Mailbox):
    async def handle(self, other: str, count: int) -> list[str]:
        for n in range(0, count, 2):
            await asyncio.gather(*(signal_run(other, Mailbox.put, f"#{n + k}") for k in (0, 1)))
        return await super().handle(count)


class Parent(Workflow):
    async def handle(self, text: str) -> list[str]:
        first, second = child(Mailbox, 2, id="first"), child(Mailbox, 1)
        signal_run(first, Mailbox.put, text)
        await signal_run("first", "put", "by id")
        await cancel_run(second, text)
        seen = await first
        try:
            await second
        except ChildError as error:
            seen.append(str(error).rpartition(": ")[2])
        for target in first, "nobody":
            try:
                await cancel_run(target)
            except SendError as error:
                seen.append(f"{error.id} is {error.status}")
        return seen


class Notifier(Workflow):
    async def handle(self, target: str) -> None:
        await signal_run(target, Mailbox.put, "hello")


class Canceller(Workflow):
    async def handle(self, target: str) -> None:
        await cancel_run(target, "Not needed")


class Flood(Workflow):
    async def handle(self, target: str) -> int:
        for sent in range(100_000):
            try:
                await signal_run(target, Mailbox.put, "more")
            except SendError:
                return sent
        return -1
