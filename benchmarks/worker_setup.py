"""One `dw worker`, one client and a Postgres connection, for benchmarks that inspect them."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import NamedTuple

import asyncpg
import psutil

from benchmarks.on_driftway import Driftway, running
from benchmarks.workloads import MB
from driftway.devserver import LocalServers

__all__ = ["MB", "Setup", "check_targets", "worker_setup"]


class Setup(NamedTuple):
    engine: Driftway
    worker: psutil.Process
    postgres: asyncpg.Connection


@asynccontextmanager
async def worker_setup(servers: LocalServers) -> AsyncIterator[Setup]:
    async with running(servers.database_url, servers.redis_url, "throughput") as engine:
        await engine.in_sequence(1)
        worker = psutil.Process(engine.pids["worker"])
        postgres = await asyncpg.connect(servers.database_url)
        try:
            yield Setup(engine, worker, postgres)
        finally:
            await postgres.close()


def check_targets(verdicts: dict[str, bool]) -> None:
    """Print each target, and exit with 1 if any was missed."""
    for target, met in verdicts.items():
        print("met   " if met else "MISSED", target)
    if not all(verdicts.values()):
        raise SystemExit(1)
