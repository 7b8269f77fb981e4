"""The workflows that `dw worker` serves in the wide cases."""

import asyncio

from driftway.client import Client
from driftway.workflow import Workflow, activity, child, query, signal, update, wait_condition

MONTH = 30 * 86400
HOT = "hot"


@activity
async def add_one(n: int) -> int:
    return n + 1


@activity
def add_one_in_a_thread(n: int) -> int:
    return n + 1


class Count(Workflow):
    async def handle(self, n: int, steps: int) -> int:
        for _ in range(steps):
            n = await add_one(n)
        return n


class CountInThreads(Workflow):
    async def handle(self, n: int, steps: int) -> int:
        for _ in range(steps):
            n = await add_one_in_a_thread(n)
        return n


class ThreadsAtOnce(Workflow):
    async def handle(self, width: int) -> list[int]:
        return await asyncio.gather(*map(add_one_in_a_thread, range(width)))


class ChildrenAtOnce(Workflow):
    async def handle(self, width: int) -> list[int]:
        return await asyncio.gather(*(child(Count, n, 1) for n in range(width)))


class ChildrenInSequence(Workflow):
    async def handle(self, count: int) -> list[int]:
        return [await child(Count, n, 1) for n in range(count)]


class Sleep(Workflow):
    async def handle(self, n: int) -> int:
        await asyncio.sleep(MONTH)
        return n + 1


class TimersAtOnce(Workflow):
    async def handle(self, width: int) -> list[int]:
        return await asyncio.gather(*(asyncio.sleep(0.001, n + 1) for n in range(width)))


class Counter(Workflow):
    """Takes its steps, and stays open until it is told to finish."""

    def __init__(self) -> None:
        self.n = 0
        self.finished = False

    @query
    def value(self) -> int:
        return self.n

    @update
    def add(self) -> int:
        self.n += 1
        return self.n

    @signal
    def finish(self) -> None:
        self.finished = True

    async def handle(self, n: int, steps: int) -> int:
        self.n = n
        for _ in range(steps):
            self.n = await add_one(self.n)
        await wait_condition(lambda: self.finished, timeout=MONTH)
        return self.n


class Hot(Workflow):
    """Counts the signals that arrive once and in their sender's order."""

    def __init__(self) -> None:
        self.last: dict[int, int] = {}
        self.received = self.in_order = 0

    @signal
    def receive(self, sender: int, n: int) -> None:
        self.received += 1
        self.in_order += n > self.last.get(sender, -1)
        self.last[sender] = n

    async def handle(self, count: int) -> int:
        await wait_condition(lambda: self.received >= count)
        return self.in_order


@activity
async def send(senders: list[int], total_senders: int, count: int) -> None:
    async with Client() as client:
        run = client.run(HOT)

        async def as_sender(sender: int) -> None:
            for n in range(sender, count, total_senders):
                await run.signal(Hot.receive, sender, n)

        await asyncio.gather(*map(as_sender, senders))


class Send(Workflow):
    async def handle(self, senders: list[int], total_senders: int, count: int) -> None:
        await send(senders, total_senders, count)
