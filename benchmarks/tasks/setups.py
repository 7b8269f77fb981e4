"""Each way of running the tasks: a worker process, and a client that keeps it busy."""

import asyncio
import gc
import time
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any, NamedTuple
from urllib.parse import unquote, urlsplit

import uvloop

from benchmarks.engine import ORDER, count_up, worker
from benchmarks.support import expect
from benchmarks.tasks import driftway_app
from driftway.client import Client, SyncClient
from driftway.devserver import LocalServers

_PATIENCE = 60
_EXPECTED = count_up(ORDER)


class Running(NamedTuple):
    keep_busy: Callable[[int, float], int]
    """Keeps that many tasks in flight for that many seconds, and counts those that finished."""
    pids: dict[str, int]


Setup = Callable[[LocalServers], AbstractContextManager[Running]]


def _from_one_thread(start: Callable[[], Callable[[], Any]], in_flight: int, seconds: float) -> int:
    """`start` sends a task, and returns a call that waits for its result."""
    end, finished = time.perf_counter() + seconds, 0
    waiting = deque(start() for _ in range(in_flight))
    while waiting:
        expect(waiting.popleft()(), _EXPECTED)
        finished += 1
        if time.perf_counter() < end:
            waiting.append(start())
    return finished


@contextmanager
def _celery(servers: LocalServers, pool: str, concurrency: int) -> Iterator[Running]:
    from benchmarks.tasks import celery_app

    socket = unquote(urlsplit(servers.redis_url).path)
    command = ["celery", "--quiet", "--app", celery_app.__name__, "worker", "--loglevel=error"]
    command += [f"--pool={pool}", f"--concurrency={concurrency}"]
    command += ["--without-gossip", "--without-mingle", "--without-heartbeat"]
    variables = {celery_app.SOCKET_VARIABLE: socket, "PYTHONWARNINGS": "ignore"}
    with worker(*command, **variables) as process, celery_app.app_on(socket) as app:
        step = app.tasks["step"]
        with app.producer_or_acquire() as producer:  # Faster than taking one for each task.

            def start() -> Callable[[], Any]:
                return partial(step.apply_async((ORDER,), producer=producer).get, _PATIENCE)

            pids = {"worker": process.pid, "redis": servers.redis.pid}
            yield Running(partial(_from_one_thread, start), pids)
        gc.collect()  # A result unsubscribes when it is collected, which needs Redis.


@contextmanager
def _driftway_worker(servers: LocalServers) -> Iterator[dict[str, int]]:
    with SyncClient(database_url=servers.database_url, redis_url=servers.redis_url) as client:
        client.admin.migrate()
    command = ["driftway.cli", "worker", driftway_app.__name__, "--log-level=warning"]
    urls = {"DW_DATABASE_URL": servers.database_url, "DW_REDIS_URL": servers.redis_url}
    with worker(*command, **urls) as process:
        yield {"worker": process.pid, "redis": servers.redis.pid, "postgres": servers.postgres.pid}


@contextmanager
def _driftway(servers: LocalServers, task: Any) -> Iterator[Running]:
    client = Client(database_url=servers.database_url, redis_url=servers.redis_url)

    async def keep_one_in_flight(end: float) -> int:
        finished = 0
        while not finished or time.perf_counter() < end:
            run = await client.start(task, ORDER)
            expect(await run.result(), _EXPECTED)
            finished += 1
        return finished

    async def keep_busy(in_flight: int, seconds: float) -> int:
        end = time.perf_counter() + seconds
        async with asyncio.timeout(seconds + _PATIENCE):
            return sum(await asyncio.gather(*(keep_one_in_flight(end) for _ in range(in_flight))))

    with (
        _driftway_worker(servers) as pids,
        asyncio.Runner(loop_factory=uvloop.new_event_loop) as runner,
    ):
        try:
            yield Running(lambda *load: runner.run(keep_busy(*load)), pids)
        finally:
            runner.run(client.close())


@contextmanager
def _driftway_sync(servers: LocalServers, threads: int) -> Iterator[Running]:
    with (
        _driftway_worker(servers) as pids,
        SyncClient(database_url=servers.database_url, redis_url=servers.redis_url) as client,
        ThreadPoolExecutor(threads) as pool,
    ):

        def start() -> Callable[[], Any]:
            return partial(client.start(driftway_app.in_thread, ORDER).result, _PATIENCE)

        def keep_busy(in_flight: int, seconds: float) -> int:
            share = partial(_from_one_thread, start, max(1, in_flight // threads))
            return sum(pool.map(share, [seconds] * threads))

        yield Running(keep_busy, pids)


HEADLINE = "Driftway, def"
"""The setup that the target applies to: the same kind of function as Celery runs."""

SETUPS: dict[str, Setup] = {
    HEADLINE: partial(_driftway, task=driftway_app.in_thread),
    "Driftway, async def": partial(_driftway, task=driftway_app.on_loop),
    "Driftway, def, SyncClient in 1 thread": partial(_driftway_sync, threads=1),
    "Driftway, def, SyncClient in 20 threads": partial(_driftway_sync, threads=20),
    "Celery, solo": partial(_celery, pool="solo", concurrency=1),
    "Celery, 2 processes": partial(_celery, pool="prefork", concurrency=2),
    "Celery, 8 threads": partial(_celery, pool="threads", concurrency=8),
}
