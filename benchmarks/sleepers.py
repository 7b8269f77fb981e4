"""Show what sleeping runs cost: an idle worker's CPU and memory, and a new run's latency."""

import argparse
import asyncio
import statistics
import time

import asyncpg
import uvloop

from benchmarks import flows
from benchmarks.worker_setup import MB, Setup, check_targets, worker_setup
from benchmarks.workloads import seconds_for
from driftway.client import Client
from driftway.devserver import LocalServers

_ROUNDS = 1000
_ORIGINAL = "sleeper"
_COLUMNS = """
SELECT attname FROM pg_attribute
WHERE attrelid = $1::text::regclass AND attnum > 0 AND NOT attisdropped AND attgenerated = ''
"""
# Ordered ids with timestamps in the past, like those of runs that were started earlier.
NTH_ID = "('00000000-0000-7000-8000-' || lpad(to_hex(n), 12, '0'))::uuid"
_ASLEEP = """
SELECT count(*) FROM driftway.runs r JOIN driftway.history h ON h.run_id = r.id
WHERE r.status = 'running' AND r.due_at > now() + '1 day'
"""


async def copy_rows(
    postgres: asyncpg.Connection, table: str, where: str, count: int, **changes: str
) -> None:
    names = [name for (name,) in await postgres.fetch(_COLUMNS, table)]
    await postgres.execute(
        f"INSERT INTO {table} ({', '.join(names)})"
        f" SELECT {', '.join(changes.get(name, name) for name in names)}"
        f" FROM (SELECT * FROM {table} WHERE {where}) original, generate_series(1, $1) n",
        count,
    )


async def fill(servers: LocalServers, count: int) -> None:
    """Put one real run to sleep, and copy its rows."""
    urls = {"database_url": servers.database_url, "redis_url": servers.redis_url}
    async with worker_setup(servers) as (_, _, postgres), Client(**urls) as client:
        run = await client.start(flows.Sleeping, id=_ORIGINAL)
        while not await run.history():
            await asyncio.sleep(0.01)
        equals_original = f"= (SELECT id FROM driftway.runs WHERE workflow_id = '{_ORIGINAL}')"
        await copy_rows(
            postgres, "driftway.history", f"run_id {equals_original}", count - 1, run_id=NTH_ID
        )
        await copy_rows(
            postgres,
            "driftway.runs",
            f"id {equals_original}",
            count - 1,
            id=NTH_ID,
            workflow_id=f"{NTH_ID}::text",
            due_at="due_at + n * interval '1 second'",
        )
        # Real runs would accumulate over days, so vacuum and checkpoint would be long done.
        await postgres.execute("VACUUM ANALYZE driftway.runs, driftway.history")
        await postgres.execute("CHECKPOINT")
        if (asleep := await postgres.fetchval(_ASLEEP)) != count:
            raise AssertionError(f"{asleep} runs are asleep, not {count}.")


async def idle(setups: list[Setup], seconds: float) -> list[float]:
    """Return each worker's CPU use, in percent of a core."""
    await asyncio.sleep(2)
    began, before = time.monotonic(), [sum(r.worker.cpu_times()[:2]) for r in setups]
    await asyncio.sleep(seconds)
    used = [sum(r.worker.cpu_times()[:2]) - was for r, was in zip(setups, before, strict=True)]
    return [100 * cpu / (time.monotonic() - began) for cpu in used]


async def one_run(on: Setup) -> float:
    await asyncio.sleep(0.002)  # Let the previous run's worker go idle.
    return 1000 * await seconds_for(on.engine.in_sequence(3), 3)


async def measure(empty: LocalServers, full: LocalServers, count: int, seconds: float) -> None:
    await fill(full, count)
    async with worker_setup(empty) as without, worker_setup(full) as among:
        setups = [without, among]
        cpu = await idle(setups, seconds)
        memory = [r.worker.memory_info().rss / MB for r in setups]
        # Alternate between the two, so that other load on the machine affects both equally.
        rounds = [[await one_run(r) for r in setups] for _ in range(_ROUNDS)]
    ms = [statistics.median(figures) for figures in zip(*rounds, strict=True)]
    print(f"{'Sleeping runs':28}{0:10}{count:12,}")
    for what, figures in (
        ("Idle worker, % of a core", cpu),
        ("Idle worker, MB", memory),
        ("Latency of a run, median ms", ms),
    ):
        print(f"{what:28}{figures[0]:10.2f}{figures[1]:12.2f}")
    check_targets(
        {
            "under 1% of a core": cpu[1] < 1,
            "under 80 MB": memory[1] < 80,
            f"latency within 20% of an empty database's: {ms[1] / ms[0] - 1:+.0%}": (
                ms[1] <= ms[0] * 1.2
            ),
        }
    )


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.sleepers", description=__doc__)
    parser.add_argument("--runs", type=int, default=1_000_000, help="1,000,000 by default")
    parser.add_argument("--seconds", type=int, default=30, help="to watch the idle workers for")
    options = parser.parse_args()
    if min(options.runs, options.seconds) < 1:
        parser.error("--runs and --seconds must be 1 or more")
    with LocalServers() as empty, LocalServers() as full:
        uvloop.run(measure(empty, full, options.runs, options.seconds))


if __name__ == "__main__":
    main()
