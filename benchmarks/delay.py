"""A proxy that makes each round trip to Postgres longer. Run as a module, this is the proxy."""

import asyncio
import selectors
import socket
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple
from urllib.parse import parse_qs, quote, urlsplit

import asyncpg
import uvloop

from benchmarks.engine import worker
from benchmarks.support import expect


class Proxy(NamedTuple):
    url: str
    pid: int


class RoundTrips(NamedTuple):
    """The median milliseconds of `SELECT 1`."""

    direct: float
    forwarded: float
    """Through a proxy that adds no delay."""
    delayed: float


@contextmanager
def proxy(database_url: str, milliseconds: float) -> Iterator[Proxy]:
    query = parse_qs(urlsplit(database_url).query)
    [host], [port] = query["host"], query["port"]
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:  # A socket's path must be short.
        proxy_path, postgres_path = (Path(parent, f".s.PGSQL.{port}") for parent in (folder, host))
        with worker(
            __name__, str(proxy_path), str(postgres_path), str(milliseconds / 1000)
        ) as process:
            while not proxy_path.exists():
                if process.poll() is not None:
                    raise ChildProcessError("The proxy did not start.")
                time.sleep(0.01)
            yield Proxy(database_url.replace(quote(host), folder), process.pid)


async def _round_trip(url: str) -> float:
    connection, samples = await asyncpg.connect(url), []
    for _ in range(200):
        began = time.perf_counter()
        expect(await connection.fetchval("SELECT 1"), 1)
        samples.append(time.perf_counter() - began)
    await connection.close()
    return 1000 * statistics.median(samples)


def round_trips(database_url: str, milliseconds: float) -> RoundTrips:
    with proxy(database_url, 0) as forwarding, proxy(database_url, milliseconds) as delaying:
        urls = database_url, forwarding.url, delaying.url
        return RoundTrips(*(uvloop.run(_round_trip(url)) for url in urls))


class _End(asyncio.Protocol):
    """One side of a connection. It writes what it reads to the other side `delay` seconds later."""

    other: "_End"

    def __init__(self, delay: float) -> None:
        self._delay = delay

    def connection_made(self, transport: asyncio.Transport) -> None:
        self.transport = transport

    def data_received(self, data: bytes) -> None:
        if self._delay:
            asyncio.get_running_loop().call_later(self._delay, self.other.transport.write, data)
        else:
            self.other.transport.write(data)

    def connection_lost(self, error: Exception | None) -> None:
        asyncio.get_running_loop().call_later(self._delay, self.other.transport.close)


async def _serve(proxy_path: str, postgres_path: str, delay: float) -> None:
    loop = asyncio.get_running_loop()
    with socket.create_server(f"{proxy_path}.new", family=socket.AF_UNIX) as listener:
        listener.setblocking(False)
        Path(f"{proxy_path}.new").rename(
            proxy_path
        )  # The socket appears only once it is listening.
        while True:
            accepted, _ = await loop.sock_accept(listener)
            # Add the whole delay to requests and none to replies, which halves the number of
            # timers.
            client, postgres = _End(delay), _End(0)
            client.other, postgres.other = postgres, client
            await loop.create_unix_connection(lambda end=postgres: end, postgres_path)
            await loop.connect_accepted_socket(lambda end=client: end, accepted)


if __name__ == "__main__":
    # select() has microsecond timeouts, whereas epoll and uvloop round to a millisecond.
    precise = asyncio.SelectorEventLoop(selectors.SelectSelector())
    precise.run_until_complete(_serve(sys.argv[1], sys.argv[2], float(sys.argv[3])))
