"""Time runs' streams: from `emit` to a reader, and the items a second that one worker carries.

The worker, the reader and the servers are separate processes. Every item is checked.
"""

import argparse
import asyncio
import statistics
import time
from functools import partial
from itertools import chain

import psutil
import uvloop

from benchmarks.engine import clear_settings, worker
from benchmarks.support import expect, number, positive, require_durability, scaled, table
from driftway.client import Client
from driftway.devserver import LocalServers
from driftway.workflow import Workflow, activity, current_activity, emit, sleep

MEDIAN_MS = 10
ITEMS_PER_SECOND = 20_000


@activity
async def paced(count: int) -> None:
    for _ in range(count):
        await asyncio.sleep(0.02)
        current_activity().emit(time.time())


@activity
async def tokens(count: int) -> None:
    for n in range(count):
        current_activity().emit(f"token {n}")
        await asyncio.sleep(0)  # As when each comes from a socket.


@activity
def tokens_in_thread(count: int) -> None:
    for n in range(count):
        current_activity().emit(f"token {n}")


@activity(executor="process")
def tokens_in_process(count: int) -> None:
    tokens_in_thread.fn(count)


class Emitter(Workflow):
    async def handle(self, source: str, count: int) -> None:
        if source != "workflow":
            return await ACTIVITIES[source](count)
        for n in range(count):
            emit(f"token {n}")
            if n % 1000 == 999:
                await sleep(0.001)
        return None


ACTIVITIES = {
    "paced": paced,
    "async": tokens,
    "thread": tokens_in_thread,
    "process": tokens_in_process,
}
LOADS = [
    ("async", 1),
    ("async", 100),
    ("async", 1000),
    ("thread", 1),
    ("process", 1),
    ("workflow", 1),
]


async def delays(client: Client, count: int) -> list[float]:
    run = await client.start(Emitter, "paced", count)
    found = [1000 * (time.time() - item.value) async for item in run.stream(float)]
    expect(len(found), count)
    return found


async def read_all(client: Client, source: str, count: int) -> None:
    run, seen = await client.start(Emitter, source, count), 0
    async for item in run.stream():
        expect(item.value, f"token {seen}")
        seen += 1
    expect(seen, count)


async def measure(servers: LocalServers, scale: float) -> bool:
    await require_durability(servers.database_url)
    urls = {"DW_DATABASE_URL": servers.database_url, "DW_REDIS_URL": servers.redis_url}
    async with Client(database_url=servers.database_url, redis_url=servers.redis_url) as client:
        await client.admin.migrate()
        with worker("driftway.cli", "worker", __spec__.name, **urls) as process:
            cpu = psutil.Process(process.pid).cpu_times
            await read_all(client, "process", 1)  # Wait for the worker and its process to start.
            medians, rows = [], []
            for runs in (1, 20, scaled(400, scale)):
                each_run = (delays(client, scaled(250, scale)) for _ in range(runs))
                ms = sorted(chain.from_iterable(await asyncio.gather(*each_run)))
                medians.append(statistics.median(ms))
                rows.append([f"{runs:,}", number(medians[-1]), number(ms[len(ms) * 99 // 100])])
            print(table(["Runs, each at 50 items a second", "Median, ms", "99th percentile"], rows))
            print()
            rows, rates = [], []
            for source, runs in LOADS:
                count = scaled(200_000 // runs, scale)
                read = partial(read_all, client, source, count)
                began, cpu_before = time.perf_counter(), sum(cpu()[:2])
                await asyncio.gather(*(read() for _ in range(runs)))
                rates.append(count * runs / (time.perf_counter() - began))
                each = 1e6 * (sum(cpu()[:2]) - cpu_before) / (count * runs)
                rows.append([source, f"{runs:,}", number(rates[-1]), number(each)])
    print(table(["Source", "Runs", "Items a second", "Worker's CPU for each, µs"], rows))
    return medians[0] < MEDIAN_MS and min(rates) >= ITEMS_PER_SECOND


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.run_streams", description=__doc__)
    parser.add_argument("--scale", type=positive, default=1, help="multiplies the number of items")
    options = parser.parse_args()
    clear_settings()
    with LocalServers() as servers:
        if not uvloop.run(measure(servers, options.scale)):
            raise SystemExit(
                f"The targets are {MEDIAN_MS} ms and {ITEMS_PER_SECOND:,} items a second."
            )


if __name__ == "__main__":
    main()
