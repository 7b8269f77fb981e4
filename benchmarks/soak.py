"""Run the throughput workload for long, and check that its rate holds and memory stays flat."""

import argparse
import asyncio
import statistics
import time
from typing import NamedTuple

import uvloop
from redis.asyncio import Redis

from benchmarks.worker_setup import MB, check_targets, worker_setup
from benchmarks.workloads import IN_FLIGHT, seconds_for
from driftway.devserver import LocalServers

WINDOW = 10
FEWEST_WINDOWS = 4
_AUTOVACUUMS = """
SELECT coalesce(sum(autovacuum_count), 0)::integer FROM pg_stat_user_tables
WHERE schemaname = 'driftway'
"""


class Window(NamedTuple):
    rate: float
    autovacuums: int
    """Since the start."""
    worker: float
    redis: float


async def soak(servers: LocalServers, count: int) -> list[Window]:
    finished, windows = 0, []
    async with (
        worker_setup(servers) as (engine, worker, postgres),
        Redis.from_url(servers.redis_url) as redis,
        asyncio.TaskGroup() as group,
    ):

        async def keep_one_in_flight() -> None:
            nonlocal finished
            while len(windows) < count:
                await seconds_for(engine.in_sequence(3), 3)
                finished += 1

        for _ in range(IN_FLIGHT):
            group.create_task(keep_one_in_flight())
        print("seconds   runs/s  autovacuums  worker MB  Redis MB")
        while len(windows) < count:
            began, before = time.perf_counter(), finished
            await asyncio.sleep(WINDOW)
            window = Window(
                (finished - before) / (time.perf_counter() - began),
                await postgres.fetchval(_AUTOVACUUMS),
                worker.memory_info().rss / MB,
                (await redis.info("memory"))["used_memory"] / MB,
            )
            windows.append(window)
            row = "{:7} {:8,.0f} {:12} {:10.1f} {:9.2f}"
            print(row.format(len(windows) * WINDOW, *window), flush=True)
    return windows


def flatness(what: str, sizes: list[float], noise: float) -> tuple[str, bool]:
    """Compare the last quarter with the second, since the first is warm-up."""
    quarter = len(sizes) // 4
    early, late = map(statistics.median, (sizes[quarter : 2 * quarter], sizes[-quarter:]))
    most = early + max(early * 0.05, noise)
    return (
        f"{what} memory is flat: {early:.2f} MB, then {late:.2f} (at most {most:.2f})",
        late <= most,
    )


def verdicts(windows: list[Window]) -> dict[str, bool]:
    median = statistics.median(window.rate for window in windows)
    lowest = min(window.rate for window in windows)
    steady = f"no window is below half the median: {lowest:,.0f} runs/s against {median:,.0f}"
    return dict(
        [
            (steady, lowest >= median / 2 > 0),
            flatness("worker", [window.worker for window in windows], 2),
            flatness("Redis", [window.redis for window in windows], 0.5),
        ]
    )


def main() -> None:
    parser = argparse.ArgumentParser(prog="scripts/soak", description=__doc__)
    parser.add_argument("--seconds", type=int, default=600, help="600 by default")
    count = parser.parse_args().seconds // WINDOW
    if count < FEWEST_WINDOWS:
        parser.error(f"--seconds must be at least {FEWEST_WINDOWS * WINDOW}, to show any trend")
    with LocalServers() as servers:
        windows = uvloop.run(soak(servers, count))
    print(f"\nAutovacuum ran {windows[-1].autovacuums} times")
    check_targets(verdicts(windows))


if __name__ == "__main__":
    main()
