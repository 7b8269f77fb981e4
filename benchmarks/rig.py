"""Throwaway servers, one `dw worker` and one client, for measures that look inside them."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import NamedTuple

import asyncpg
import psutil

from benchmarks import flows
from benchmarks.on_driftway import Driftway, running
from driftway.local import LocalServers

MB = 1_000_000


class Rig(NamedTuple):
    engine: Driftway
    worker: psutil.Process
    postgres: asyncpg.Connection


@asynccontextmanager
async def rig(servers: LocalServers) -> AsyncIterator[Rig]:
    before = set(psutil.Process().children())
    async with running(servers.database_url, servers.redis_url, "throughput") as engine:
        await engine.in_sequence(1)
        [worker] = [
            process
            for process in set(psutil.Process().children()) - before
            if flows.__name__ in process.cmdline()
        ]
        postgres = await asyncpg.connect(servers.database_url)
        try:
            yield Rig(engine, worker, postgres)
        finally:
            await postgres.close()


def judge(verdicts: dict[str, bool]) -> None:
    """Print each target, and exit with 1 if any was missed."""
    for target, met in verdicts.items():
        print("met   " if met else "MISSED", target)
    if not all(verdicts.values()):
        raise SystemExit(1)
