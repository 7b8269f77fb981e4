"""Measure what a transcript that is passed whole to each of 300 calls takes on disk and to replay.

The text is random, so compression alone saves only a quarter. The disk figure is the growth of
every table and index in the namespace, including dead rows.
"""

import argparse
import random
import time
from base64 import b64encode

import asyncpg
import psutil
import uvloop

from benchmarks.engine import clear_settings, worker
from benchmarks.support import expect, number, positive, scaled, table
from driftway.client import Client
from driftway.devserver import LocalServers
from driftway.workflow import Workflow, activity, query

CALLS = 300
TARGET = 5
_DISK = """
SELECT sum(pg_total_relation_size(relid))::bigint FROM pg_stat_user_tables
WHERE schemaname = 'driftway'
"""


@activity
async def answer(transcript: list[str], size: int) -> str:
    return b64encode(random.Random(len(transcript)).randbytes(size)).decode()[:size]


class Chat(Workflow):
    def __init__(self) -> None:
        self.transcript: list[str] = []

    async def handle(self, calls: int, size: int) -> None:
        for _ in range(calls):
            self.transcript.append(await answer(self.transcript, size))

    @query
    def length(self) -> int:
        return sum(map(len, self.transcript))


async def measure(servers: LocalServers, sizes: list[int]) -> bool:
    urls = {"DW_DATABASE_URL": servers.database_url, "DW_REDIS_URL": servers.redis_url}
    postgres, rows, ratios = await asyncpg.connect(servers.database_url), [], []
    async with Client(database_url=servers.database_url, redis_url=servers.redis_url) as client:
        await client.admin.migrate()
        with worker("driftway.cli", "worker", __spec__.name, **urls) as started:
            process = psutil.Process(started.pid)
            await (await client.start(Chat, 1, 1)).result()
            for size in sizes:
                disk, began = await postgres.fetchval(_DISK), time.perf_counter()
                run = await client.start(Chat, CALLS, size)
                await run.result()
                ended = time.perf_counter()
                expect(await run.query(Chat.length, timeout=600), CALLS * size)  # This replays it.
                replay = time.perf_counter() - ended
                ratios.append((await postgres.fetchval(_DISK) - disk) / (CALLS * size))
                memory = process.memory_info().rss / 2**20
                figures = CALLS * size / 1e6, ratios[-1], ended - began, replay, memory
                rows.append(list(map(number, figures)))
    await postgres.close()
    print(
        table(["Final size, MB", "Times that on disk", "Run, s", "Replay, s", "Worker, MiB"], rows)
    )
    return max(ratios) < TARGET


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.transcripts", description=__doc__)
    parser.add_argument("--scale", type=positive, default=1, help="multiplies the sizes")
    scale = parser.parse_args().scale
    clear_settings()
    with LocalServers() as servers:
        sizes = [scaled(size, scale) for size in (1000, 7000, 40_000)]
        if not uvloop.run(measure(servers, sizes)):
            raise SystemExit(f"The target is under {TARGET} times the final size.")


if __name__ == "__main__":
    main()
