"""Compare starts through the HTTP API of a real `dw console` with starts by the Python client."""

import argparse
import asyncio
import os
import secrets
import statistics
import subprocess
import sys
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from itertools import islice
from typing import NamedTuple
from urllib.parse import urlsplit

import psutil
import uvloop
from msgspec.json import encode

from benchmarks.console import postmaster_of
from benchmarks.worker_setup import check_targets
from driftway.client import Client
from driftway.devserver import LocalServers
from driftway.worker import Worker
from driftway.workflow import Workflow

TARGET = 0.5
BATCH = 50
TOKEN = secrets.token_hex()
ORDER = {"order": 123456, "amount": 1250, "items": 3}

Caller = Callable[[Iterator[str]], Awaitable[None]]


class Checkout(Workflow):
    async def handle(self, order: dict[str, int]) -> None:
        pass


class Figures(NamedTuple):
    rate: float
    caller_us: float
    server_us: float
    postgres_us: float


async def by_client(client: Client, ids: Iterator[str]) -> None:
    for id in ids:
        await client.start(Checkout, ORDER, id=id)


async def by_http(port: int, batch: int, ids: Iterator[str]) -> None:
    """Use one kept-alive connection. An HTTP library would take more CPU than the server does."""
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    path, end = ("runs", b"}") if batch == 1 else ("batch/runs", b"]}")
    head = (
        f"POST /api/v1/{path} HTTP/1.1\r\nHost: 127.0.0.1\r\nAuthorization: Bearer {TOKEN}\r\n"
        "Content-Type: application/json\r\nContent-Length: %d\r\n\r\n%b"
    ).encode()
    while runs := [{"type": "Checkout", "args": [ORDER], "id": id} for id in islice(ids, batch)]:
        body = encode(runs[0] if batch == 1 else {"runs": runs})
        writer.write(head % (len(body), body))
        answer = await reader.readuntil(end)
        assert answer.count(b'{"id":') == len(runs), answer
    writer.close()


def cpu_seconds(root: psutil.Process, *, with_children: bool) -> float:
    if not with_children:
        return sum(root.cpu_times()[:2])
    total = 0.0
    for process in (root, *root.children()):
        with suppress(psutil.NoSuchProcess):
            total += sum(process.cpu_times()[:4])
    return total


async def measure(
    caller: Caller, starts: int, callers: int, server: psutil.Process, postgres: psutil.Process
) -> Figures:
    def clocks() -> tuple[float, ...]:
        return (
            time.perf_counter(),
            time.process_time(),
            cpu_seconds(server, with_children=False),
            cpu_seconds(postgres, with_children=True),
        )

    prefix = secrets.token_hex(4)
    ids = (f"{prefix}-{n}" for n in range(starts))
    before = clocks()
    await asyncio.gather(*(caller(ids) for _ in range(callers)))
    seconds, *cpu = (after - began for began, after in zip(before, clocks(), strict=True))
    return Figures(starts / seconds, *(1e6 * each / starts for each in cpu))


@contextmanager
def console(servers: LocalServers) -> Iterator[tuple[int, psutil.Process]]:
    env = {name: value for name, value in os.environ.items() if not name.startswith("DW_")}
    env |= {"DW_DATABASE_URL": servers.database_url, "DW_REDIS_URL": servers.redis_url}
    command = [sys.executable, "-m", "driftway.cli", "console", "--port", "0"]
    command += ["--log-level", "warning"]
    env["DW_CONSOLE_TOKEN"] = TOKEN
    with subprocess.Popen(command, env=env, stdout=subprocess.PIPE, text=True) as server:
        try:
            assert server.stdout is not None
            port = urlsplit(server.stdout.readline().split()[-1]).port
            assert port is not None
            yield port, psutil.Process(server.pid)
        finally:
            server.terminate()


def judge(callers: int, medians: dict[str, Figures]) -> dict[str, bool]:
    """Print the figures, and return whether each way over HTTP meets the target."""
    direct, verdicts = medians["client"], {}
    for name, way in medians.items():
        print(f"{callers:7} {name:8} {way.rate:9,.0f} {'':18}", *(f"{us:6.0f}" for us in way[1:]))
        if way is not direct:
            by_rate = way.rate / direct.rate
            by_cpu = (direct.caller_us + direct.postgres_us) / (way.server_us + way.postgres_us)
            verdict = f"{by_rate:.2f} of the client's rate, and {by_cpu:.2f} by CPU time"
            verdicts[f"{callers} callers, {name}: {verdict}"] = min(by_rate, by_cpu) >= TARGET
    return verdicts


async def compare(servers: LocalServers, options: argparse.Namespace) -> dict[str, bool]:
    urls = {"database_url": servers.database_url, "redis_url": servers.redis_url}
    async with Worker(Checkout, **urls):
        pass  # It has stored the contract, against which the API checks every start.
    postgres, verdicts = await postmaster_of(servers.database_url), {}
    print(f"{'callers':>7} {'through':8} {'starts/s':>9}  CPU us per start: caller server Postgres")
    async with Client(**urls) as client:
        with console(servers) as (port, server):
            for callers in options.callers or (1, 10, 100):
                # Each way has the same number of starts in flight.
                ways = {
                    "client": (partial(by_client, client), callers),
                    "HTTP": (partial(by_http, port, 1), callers),
                }
                if callers >= BATCH:
                    ways["batches"] = partial(by_http, port, BATCH), callers // BATCH
                starts = min(options.starts, 500 * callers)
                rounds = [
                    [await measure(way, starts, n, server, postgres) for way, n in ways.values()]
                    for _ in range(1 + options.repeat)
                ][1:]  # The first round opens the connections.
                medians = {
                    name: Figures(*map(statistics.median, zip(*each, strict=True)))
                    for name, each in zip(ways, zip(*rounds, strict=True), strict=True)
                }
                verdicts |= judge(callers, medians)
    return verdicts


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.http_api", description=__doc__)
    parser.add_argument("--starts", type=int, default=10_000, help="the most in one round")
    parser.add_argument("--callers", type=int, action="append", help="by default 1, 10 and 100")
    parser.add_argument("--repeat", type=int, default=3, help="rounds, of which the median counts")
    options = parser.parse_args()
    if min(options.starts, options.repeat, *(options.callers or ())) < 1:
        parser.error("every number must be 1 or more")
    with LocalServers() as servers:
        check_targets(uvloop.run(compare(servers, options)))


if __name__ == "__main__":
    main()
