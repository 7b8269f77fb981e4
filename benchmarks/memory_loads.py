"""The workflows and the loads that `scripts/memory` gives a worker."""

import asyncio
import random
import time
import zlib
from base64 import b64encode
from collections.abc import Awaitable, Callable

import asyncpg

from benchmarks.support import expect
from driftway.client import Client
from driftway.model.events import ActivityCompleted
from driftway.workflow import Blob, Workflow, activity, child, signal, wait_condition

LARGE = 2_000_000
PIPELINE_BYTES = 100_000_000


@activity
async def download(at: float) -> str:
    await asyncio.sleep(at - time.time())
    return "x" * LARGE


@activity
async def length(text: str) -> int:
    return len(text)


@activity
async def rows(count: int) -> list[dict[str, int]]:
    return [{"a": 1}] * count


class Download(Workflow):
    async def handle(self, count: int, at: float) -> int:
        async def one() -> int:
            return len(await download(at))

        return sum(await asyncio.gather(*(one() for _ in range(count))))


class Scatter(Workflow):
    async def handle(self, text: str, count: int) -> int:
        return sum(await asyncio.gather(*(length(text) for _ in range(count))))


class Length(Workflow):
    async def handle(self, text: str) -> int:
        return len(text)


class ScatterChildren(Workflow):
    async def handle(self, text: str, count: int) -> int:
        return sum(await asyncio.gather(*(child(Length, text) for _ in range(count))))


class Keep(Workflow):
    released = False
    received = 0

    @signal
    def release(self, text: str) -> None:
        self.released = True
        self.received += len(text)

    async def handle(self, count: int) -> int:
        kept = await rows(count) if count else []
        await wait_condition(lambda: self.released)
        return len(kept) + self.received


@activity(timeout=1800)
async def extract(seed: int) -> tuple[Blob[str], int]:
    # Random, and repeating too seldom for zstd to notice, so that 75 MB of each value is stored.
    block = b64encode(random.Random(seed).randbytes(3_750_000)).decode()
    text = block * (PIPELINE_BYTES // len(block))
    checksum = zlib.crc32(text.encode())
    return await Blob.put(text), checksum


@activity(timeout=1800)
async def verify(text: Blob[str]) -> int:
    return zlib.crc32((await text.get()).encode())


class Pipeline(Workflow):
    async def handle(self, count: int) -> list[tuple[int, int]]:
        async def one(seed: int) -> tuple[int, int]:
            text, checksum = await extract(seed)
            return checksum, await verify(text)

        return await asyncio.gather(*map(one, range(count)))


async def large_results(client: Client) -> None:
    """1,000 runs, each with a 2 MB result, all at the same moment"""
    at = time.time() + 5
    runs = await asyncio.gather(*(client.start(Download, 1, at) for _ in range(1000)))
    expect(set(await asyncio.gather(*(run.result() for run in runs))), {LARGE})


async def fan_out(client: Client) -> None:
    """One run with 1,000 results of 2 MB, all at the same moment"""
    expect(await (await client.start(Download, 1000, time.time() + 5)).result(), 1000 * LARGE)


async def cached_runs(client: Client) -> None:
    """10,000 waiting runs, each keeping 1,000 dicts (80 MB of history in all)"""
    runs = await asyncio.gather(*(client.start(Keep, 1000) for _ in range(10_000)))
    for run in runs[::-100]:
        while not any(type(entry.event) is ActivityCompleted for entry in await run.history()):
            await asyncio.sleep(0.2)
    await asyncio.gather(*(run.signal(Keep.release, "") for run in runs))
    expect(set(await asyncio.gather(*(run.result() for run in runs))), {1000})


async def large_turn(client: Client, workflow: type[Scatter | ScatterChildren] = Scatter) -> None:
    """One turn that starts 80 activities with 1.9 MB arguments, beside small runs"""
    text = '{"id":1,"t":"0123456789abcdef"}' * 51_000
    large = asyncio.create_task((await client.start(workflow, text, 80)).result())
    while not large.done():
        expect(await (await client.start(Scatter, "small", 3)).result(), 15)
        await asyncio.wait([large], timeout=0.1)
    expect(large.result(), 80 * len(text))


async def large_children(client: Client) -> None:
    """One turn that starts 80 children with 1.9 MB arguments, beside small runs"""
    await large_turn(client, ScatterChildren)


async def messages(client: Client) -> None:
    """One run that ends with 300 signals of 2 MB in its inbox"""
    run = await client.start(Keep, 0)
    connection = await asyncpg.connect(client.settings.database_url)
    async with connection.transaction():  # So that the signals all arrive at once.
        for _ in range(300):
            await run.signal(Keep.release, "x" * LARGE, connection=connection)
    await connection.close()
    expect(await run.result(), 300 * LARGE)


async def pipeline(client: Client, count: int = 100) -> None:
    """One run that passes {count} values of 100 MB between activities, by reference"""
    run = await client.start(Pipeline, count)
    checksums = await run.result()
    expect(len({made for made, _ in checksums}), count)
    expect([read for _, read in checksums], [made for made, _ in checksums])


LOADS: dict[str, Callable[[Client], Awaitable[None]]] = {
    load.__name__: load
    for load in (
        large_results,
        fan_out,
        cached_runs,
        large_turn,
        large_children,
        messages,
        pipeline,
    )
}
