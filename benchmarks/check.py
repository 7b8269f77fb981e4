"""Time `dw check` and `dw patches` over many open runs of ten steps, and measure their memory."""

import argparse
import asyncio
import os
import subprocess
import sys
import time

import uvloop

from benchmarks.engine import ORDER, Order, count_up
from driftway.client import Client
from driftway.devserver import LocalServers
from driftway.worker import Worker
from driftway.workflow import Workflow, activity, patched, wait_condition

STEPS = 10


@activity
async def step(order: Order) -> Order:
    return count_up(order)


class TenSteps(Workflow):
    async def handle(self, order: Order) -> None:
        for _ in range(STEPS if patched("ten") else 1):
            order = await step(order)
        await wait_condition(lambda: False)


async def fill(count: int) -> None:
    """Fill the database with real runs, each of which ends up waiting."""
    async with Worker(TenSteps), Client() as client:
        for first in range(0, count, 500):
            batch = range(first, min(first + 500, count))
            runs = await asyncio.gather(*(client.start(TenSteps, ORDER | {"n": n}) for n in batch))
            while len(await runs[-1].history()) < 2 * STEPS + 2:
                await asyncio.sleep(0.01)


def timed(command: str) -> None:
    began = time.perf_counter()
    line = [sys.executable, "-m", "driftway.cli", command, "benchmarks.check"]
    _, status, usage = os.wait4(subprocess.Popen(line).pid, 0)
    seconds = time.perf_counter() - began
    if status:
        raise SystemExit(f"dw {command} failed.")
    cpu, peak = usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024
    print(f"dw {command}: {seconds:.1f} s ({cpu:.1f} s of CPU), {peak:.0f} MB at its peak")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.check", description=__doc__)
    parser.add_argument("--runs", type=int, default=100_000)
    parser.add_argument("--fill", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.fill:
        uvloop.run(fill(options.runs))
        return
    with LocalServers() as servers:
        os.environ.update(DW_DATABASE_URL=servers.database_url, DW_REDIS_URL=servers.redis_url)
        # In a process of its own, since a child's peak memory starts from its parent's.
        subprocess.run(
            [sys.executable, "-m", "benchmarks.check", "--fill", *sys.argv[1:]], check=True
        )
        timed("check")
        timed("patches")


if __name__ == "__main__":
    main()
