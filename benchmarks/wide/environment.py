"""The environment of one case: an empty schema, a client, and workers and commands on demand."""

import asyncio
import os
import subprocess
import sys
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import asynccontextmanager
from typing import Any, NamedTuple, Self

import asyncpg
from redis.asyncio import Redis

from benchmarks.engine import worker
from benchmarks.support import expect
from benchmarks.wide import flows
from driftway.client import Client
from driftway.devserver import LocalServers
from driftway.store import schema
from driftway.store.database import Database

_WORKERS = "SELECT array_agg(id) FROM driftway.workers"
# Ordered by an index, so that the query is cheap however many runs have closed.
_ANY_OPEN = """
SELECT true FROM driftway.runs WHERE closed_at IS NULL ORDER BY queue, marker, type, due_at LIMIT 1
"""
_WAITING = """
SELECT count(*) FROM driftway.runs WHERE status = 'running' AND due_at > now() + '1 day'
"""
_CORRECT_RESULTS = """
SELECT count(*) FROM driftway.runs
WHERE status = 'completed' AND (outcome::json ->> 'result')::integer = workflow_id::integer + 1
"""


class Timing(NamedTuple):
    seconds: float
    items: int
    item: str
    limit: float | None = None
    """The seconds that it should stay under, if it has a target."""


Timings = dict[str, Timing]


async def timed(call: Awaitable[Any], expected: object) -> float:
    began = time.perf_counter()
    found = await call
    seconds = time.perf_counter() - began
    expect(found, expected)
    return seconds


async def each(count: int, concurrency: int, call: Callable[[int], Awaitable[object]]) -> float:
    """Make `count` calls, `concurrency` at a time, and return the seconds taken."""
    numbers = iter(range(count))

    async def call_repeatedly() -> None:
        for n in numbers:
            await call(n)

    began = time.perf_counter()
    async with asyncio.TaskGroup() as group:
        for _ in range(min(concurrency, count)):
            group.create_task(call_repeatedly())
    return time.perf_counter() - began


async def until(check: Callable[[], Awaitable[object]], share: float = 0.02) -> float:
    """Poll with back-off, and return the seconds waited, which are at most `share` too high."""
    began = time.perf_counter()
    while not await check():
        await asyncio.sleep(max(0.005, share * (time.perf_counter() - began)))
    return time.perf_counter() - began


class CaseEnvironment:
    def __init__(self, servers: LocalServers) -> None:
        self.urls = {"database_url": servers.database_url, "redis_url": servers.redis_url}
        self.variables = {f"DW_{name.upper()}": url for name, url in self.urls.items()}
        self.client = Client(**self.urls)
        self.database = Database(self.client.settings, retry_seconds=0)

    async def __aenter__(self) -> Self:
        await schema.drop(self.database)
        await schema.migrate(self.database)
        async with Redis.from_url(self.urls["redis_url"]) as redis:
            await redis.flushdb()
        self.postgres = await asyncpg.connect(self.urls["database_url"])
        # So that no case pays for the previous one's writes.
        await self.postgres.execute("CHECKPOINT")
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.client.close()
        await self.database.close()
        await self.postgres.close()

    @asynccontextmanager
    async def worker(
        self, app: str = flows.__name__, queues: Sequence[str] = ()
    ) -> AsyncIterator[None]:
        """Start a `dw worker` on its defaults, and enter the block once it has registered."""
        others = set(await self.postgres.fetchval(_WORKERS) or ())
        options = ["--log-level=error", *(f"--queue={queue}" for queue in queues)]
        with worker("driftway.cli", "worker", app, *options, **self.variables) as process:
            while others.issuperset(await self.postgres.fetchval(_WORKERS) or ()):
                if process.poll() is not None:
                    raise ChildProcessError("dw worker ended before it was ready.")
                await asyncio.sleep(0.005)
            yield

    async def dw(self, *arguments: str) -> tuple[float, bytes]:
        """Run a command in a new process, and return its duration and its output."""
        command = [sys.executable, "-m", "driftway.cli", *arguments]
        began = time.perf_counter()
        done = await asyncio.to_thread(
            subprocess.run, command, env=os.environ | self.variables, capture_output=True
        )
        if done.returncode:
            raise ChildProcessError(f"dw {arguments[0]}: {(done.stderr or done.stdout).decode()}")
        return time.perf_counter() - began, done.stdout

    async def result(self, workflow: Any, *args: object) -> Any:
        return await (await self.client.start(workflow, *args)).result()

    async def start_many(self, count: int, workflow: Any, *args: object) -> float:
        """Start `count` runs, each with its number as its id and as its first argument."""
        return await each(count, 1000, lambda n: self.client.start(workflow, n, *args, id=str(n)))

    async def all_waiting(self, count: int, share: float = 0.1) -> None:
        """Wait until `count` runs have nothing to do but wait for a distant timer."""

        async def all_asleep() -> bool:
            return await self.postgres.fetchval(_WAITING) == count

        await until(all_asleep, share)

    async def drained(self, count: int) -> float:
        """Return the seconds until every run of `start_many` has the right result."""

        async def all_closed() -> bool:
            return not await self.postgres.fetchval(_ANY_OPEN)

        seconds = await until(all_closed)
        expect(await self.postgres.fetchval(_CORRECT_RESULTS), count)
        return seconds
