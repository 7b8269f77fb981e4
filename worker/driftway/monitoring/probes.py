"""`/healthz`, `/readyz` and `/metrics`, for one worker process or several.

They are served from a thread, so that they answer while an activity blocks the event loop.
"""

import asyncio
import math
import re
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import anyio
import asyncpg
import uvloop
from prometheus_client.core import Metric
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response
from starlette.routing import Route

from driftway.model.config.settings import Settings
from driftway.model.errors import UnavailableError, UsageError
from driftway.model.log import log
from driftway.model.names import NO_MARKER, trim
from driftway.monitoring import http_server, metrics
from driftway.routing.connection import RedisConnection, RedisServer
from driftway.routing.queue_status import queue_statuses
from driftway.store.database import Database
from driftway.store.reads import demand
from driftway.worker.lease import LONGEST_STALL
from driftway.worker.metrics import MetricsSnapshot

_ADDRESS = re.compile(r"(?:\[(?P<ipv6>[^\]]+)\]|(?P<host>[^:\s]+)):(?P<port>[0-9]{1,5})")
_CACHE_SECONDS = 1.0
_TIMEOUT_SECONDS = 5.0
"""Half of Prometheus's default scrape timeout."""


class Probes:
    """The HTTP server of `dw worker --http`. It owns the latest snapshot of each worker process.

    The socket is bound on construction. Port 0 picks a free port.
    """

    def __init__(
        self,
        settings: Settings,
        address: str,
        processes: int,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        found = _ADDRESS.fullmatch(trim(address))
        if found is None or int(found["port"]) > 65535:
            raise UsageError(
                f"--http (DW_HTTP) is {address!r}. Give HOST:PORT, such as 127.0.0.1:9464, or "
                "0.0.0.0:9464 to be reached from other machines."
            )
        try:
            self._socket = http_server.listen(found["ipv6"] or found["host"], int(found["port"]))
        except (OSError, TypeError) as error:  # TypeError is for a name that cannot be encoded.
            cause = str(error).partition(" (while")[0]
            raise UsageError(
                f"The worker cannot listen on {found[0]}: {cause}. Choose another --http."
            ) from None
        self.port: int = self._socket.getsockname()[1]
        self._settings = settings
        self._clock = clock
        self._snapshots = [(self._clock(), MetricsSnapshot(ready=False))] * processes
        self._database = Database(
            settings, retry_seconds=0, connections=1, timeout=_TIMEOUT_SECONDS
        )
        self._redis = RedisConnection(RedisServer(settings))
        self._refresh_lock = asyncio.Lock()
        self._refreshed_at = -math.inf
        self._server_metrics: list[Metric] = []

    def record(self, process: int, snapshot: MetricsSnapshot) -> None:
        """Store a process's latest snapshot. Any thread may call this."""
        self._snapshots[process] = self._clock(), snapshot

    @contextmanager
    def in_background(self) -> Iterator[None]:
        routes = {"/healthz": self._health, "/readyz": self._readiness, "/metrics": self._metrics}
        server = http_server.HttpServer(
            Starlette(routes=[Route(*route) for route in routes.items()])
        )

        async def run() -> None:
            try:
                await server.serve([self._socket])
            finally:
                await self._database.close()
                await self._redis.close()

        log().info("Serving probes and metrics", port=self.port)
        thread = threading.Thread(target=lambda: uvloop.run(run()), name="driftway-http")
        thread.start()
        try:
            yield
        finally:
            server.should_exit = True
            thread.join()

    def _stuck(self) -> bool:
        """Return whether a process has been silent for long enough to give up its lease.

        An outage of Postgres or Redis does not count, because a restart would not fix it.
        """
        oldest = min(at for at, _ in self._snapshots)
        return self._clock() - oldest > LONGEST_STALL * self._settings.heartbeat_ttl

    async def _health(self, request: Request) -> Response:
        if any(snapshot.locked_out for _, snapshot in self._snapshots):
            # Unlike an outage, a restart can fix this: the new process reads the new secret.
            return PlainTextResponse("Postgres refuses the login\n", 503)
        if any(pool.exhausted for _, snapshot in self._snapshots for pool in snapshot.slots):
            return PlainTextResponse("hung activities\n", 503)
        return PlainTextResponse("stuck\n", 503) if self._stuck() else PlainTextResponse("ok\n")

    async def _readiness(self, request: Request) -> Response:
        if all(snapshot.ready for _, snapshot in self._snapshots) and not self._stuck():
            return PlainTextResponse("ok\n")
        return PlainTextResponse("not ready\n", 503)

    async def _metrics(self, request: Request) -> Response:
        async with self._refresh_lock:
            if self._clock() - self._refreshed_at > _CACHE_SECONDS:
                postgres, redis = await asyncio.gather(
                    self._postgres_metrics(), self._redis_metric()
                )
                self._server_metrics, self._refreshed_at = [*postgres, redis], self._clock()
        snapshots = {process: snapshot for process, (_, snapshot) in enumerate(self._snapshots)}
        own = metrics.process_metrics(self._settings.compatibility or NO_MARKER, snapshots)
        return Response(
            metrics.as_text(self._settings.namespace, *self._server_metrics, *own),
            media_type="text/plain; version=0.0.4; charset=utf-8",
        )

    async def _postgres_metrics(self) -> list[Metric]:
        """Read the queue gauges. If Postgres is down omit them: stale ones would hide a backlog."""
        try:
            with anyio.fail_after(_TIMEOUT_SECONDS):
                found = await queue_statuses(self._database, demand.COUNT_LIMIT)
        except (UnavailableError, TimeoutError, asyncpg.PostgresError):
            return [metrics.server_up("postgres", False)]
        gauges = metrics.queue_metrics(found)
        return [metrics.server_up("postgres", True), *gauges]

    async def _redis_metric(self) -> Metric:
        try:
            return metrics.server_up("redis", await self._redis.request([("PING",)]) == [b"PONG"])
        except UnavailableError:
            return metrics.server_up("redis", False)
