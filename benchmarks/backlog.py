"""Show how soon an urgent run, a due timer and a small tenant's run begin behind a backlog.

Each figure is the time until the run's first activity begins, from the start or the timer's due
time. The worker frees a slot every few milliseconds, so that is also the time from a free slot.
"""

import argparse
import asyncio
import statistics
import time
from typing import Any

import uvloop

from benchmarks import backlog_flows
from benchmarks.backlog_flows import FanOut, Job, Timer
from benchmarks.engine import worker
from benchmarks.worker_setup import check_targets
from driftway.client import Client
from driftway.devserver import LocalServers

_SAMPLES = 15
_BATCH = 1000
_SLOTS, _ACTIVITY_SECONDS = 20, 0.1
_TARGET_MS = 100


async def _fill(client: Client, kind: str, count: int, key: str | None) -> None:
    for first in range(0, count, _BATCH):
        size = min(_BATCH, count - first)
        if kind == "runs":
            await asyncio.gather(*(client.start(Job, limit_key=key) for _ in range(size)))
        else:
            await client.start(FanOut, size, _ACTIVITY_SECONDS, limit_key=key)


async def _waiting(client: Client) -> int:
    return sum(row.ready for row in await client.admin.queues())


async def _start_to_begin(client: Client, **options: Any) -> float:
    run = await client.start(Job, **options)
    started = time.time()
    return max(await run.result() - started, 0)


async def _due_to_begin(client: Client) -> float:
    due = time.time() + 0.4
    # Without a key of its own, its first turn would wait for the whole backlog.
    run = await client.start(Timer, due, limit_key="timers")
    return await run.result() - due


async def measure(servers: LocalServers, kind: str, count: int, key: str | None) -> dict[str, bool]:
    urls = {"DW_DATABASE_URL": servers.database_url, "DW_REDIS_URL": servers.redis_url}
    command = ["driftway.cli", "worker", backlog_flows.__name__, "--log-level=warning"]
    if kind == "activities":
        command.append(f"--activity-slots={_SLOTS}")
    async with Client(database_url=servers.database_url, redis_url=servers.redis_url) as client:
        await client.admin.migrate()
        await _fill(client, kind, count, key)
        with worker(*command, **urls):
            await _start_to_begin(client, priority=1)
            while kind == "activities" and await _waiting(client) < count * 0.9:
                await asyncio.sleep(0.5)
            await asyncio.sleep(1)
            samples = [
                await asyncio.gather(
                    _start_to_begin(client, priority=10),
                    _due_to_begin(client),
                    _start_to_begin(client, limit_key="small"),
                )
                for _ in range(_SAMPLES)
            ]
            left = await _waiting(client)
    print(f"Behind {count:,} {kind}, of which {left:,} still waited at the end")
    verdicts = {f"the backlog of {kind} lasted": left > 0}
    probes = ("an urgent run", "a due timer", "a small tenant's run")
    for probe, seconds in zip(probes, zip(*samples, strict=True), strict=True):
        median = 1000 * statistics.median(seconds)
        print(f"  {probe:22}median {median:6.1f} ms, worst {1000 * max(seconds):6.1f} ms")
        verdicts[f"behind {kind}, {probe} begins within {_TARGET_MS} ms"] = median < _TARGET_MS
    return verdicts


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.backlog", description=__doc__)
    parser.add_argument("--size", type=int, default=100_000, help="100,000 by default")
    parser.add_argument("--key", help="a limit key for the backlog, which has none by default")
    parser.add_argument("--of", choices=["runs", "activities"], help="both by default")
    options = parser.parse_args()
    if options.size < 1:
        parser.error("--size must be 1 or more")
    verdicts = {}
    for kind in [options.of] if options.of else ["runs", "activities"]:
        with LocalServers() as servers:
            verdicts |= uvloop.run(measure(servers, kind, options.size, options.key))
    check_targets(verdicts)


if __name__ == "__main__":
    main()
