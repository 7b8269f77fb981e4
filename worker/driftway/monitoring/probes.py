"""`/healthz`, `/readyz` and `/metrics`, for one worker process or several.

They are served from a thread, so that they answer while an activity blocks the event loop.
"""

import asyncio
import math
import re
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

import anyio
import asyncpg
import uvloop
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4
from prometheus_client.core import Metric
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response
from starlette.routing import Route

from driftway.model.config.settings import Settings
from driftway.model.errors import UnavailableError, UsageError
from driftway.model.log import log
from driftway.model.names import NO_MARKER, trim
from driftway.monitoring import metrics, web
from driftway.monitoring.queues import queue_statuses
from driftway.routing.connection import Link, Redis
from driftway.store.database import Database
from driftway.store.reads import demand
from driftway.worker.lease import LONGEST_STALL
from driftway.worker.metrics import MetricsSnapshot

_ADDRESS = re.compile(r"(?:\[(?P<six>[^\]]+)\]|(?P<host>[^:\s]+)):(?P<port>[0-9]{1,5})")
_FRESH_SECONDS = 1.0
_ANSWER_SECONDS = 5.0
"""Half of the time that Prometheus gives a scrape."""


class Probes:
    """It listens from the moment that it is made. Port 0 is any."""

    def __init__(self, settings: Settings, address: str, processes: int) -> None:
        found = _ADDRESS.fullmatch(trim(address))
        if found is None or int(found["port"]) > 65535:
            raise UsageError(
                f"--http (DW_HTTP) is {address!r}. Give HOST:PORT, such as 127.0.0.1:9464, or "
                "0.0.0.0:9464 to be reached from other machines."
            )
        try:
            self._socket = web.listen(found["six"] or found["host"], int(found["port"]))
        except (OSError, TypeError) as error:  # TypeError is for a name that cannot be encoded.
            cause = str(error).partition(" (while")[0]
            raise UsageError(
                f"The worker cannot listen on {found[0]}: {cause}. Choose another --http."
            ) from None
        self.port: int = self._socket.getsockname()[1]
        self._settings = settings
        self._heard = [(time.monotonic(), MetricsSnapshot(ready=False))] * processes
        self._database = Database(settings, patience=0, connections=1, timeout=_ANSWER_SECONDS)
        self._redis = Link(Redis(settings))
        self._asking = asyncio.Lock()
        self._asked_at = -math.inf
        self._shared: list[Metric] = []

    def hear(self, process: int, reading: MetricsSnapshot) -> None:
        """From any thread."""
        self._heard[process] = time.monotonic(), reading

    @contextmanager
    def in_background(self) -> Iterator[None]:
        routes = {"/healthz": self._health, "/readyz": self._readiness, "/metrics": self._metrics}
        server = web.Server(Starlette(routes=[Route(*route) for route in routes.items()]))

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
        """As long as it takes a worker to give up its lease. A restart cures no server's outage."""
        oldest = min(at for at, _ in self._heard)
        return time.monotonic() - oldest > LONGEST_STALL * self._settings.heartbeat_ttl

    async def _health(self, request: Request) -> Response:
        return PlainTextResponse("stuck\n", 503) if self._stuck() else PlainTextResponse("ok\n")

    async def _readiness(self, request: Request) -> Response:
        if all(reading.ready for _, reading in self._heard) and not self._stuck():
            return PlainTextResponse("ok\n")
        return PlainTextResponse("not ready\n", 503)

    async def _metrics(self, request: Request) -> Response:
        async with self._asking:
            if time.monotonic() - self._asked_at > _FRESH_SECONDS:
                postgres, redis = await asyncio.gather(self._ask_postgres(), self._ask_redis())
                self._shared, self._asked_at = [*postgres, redis], time.monotonic()
        readings = {process: reading for process, (_, reading) in enumerate(self._heard)}
        own = metrics.of_processes(self._settings.compatibility or NO_MARKER, readings)
        return Response(metrics.as_text(*self._shared, *own), media_type=CONTENT_TYPE_PLAIN_0_0_4)

    async def _ask_postgres(self) -> list[Metric]:
        """With no answer there are no figures: old ones, or zeros, would hide a backlog."""
        try:
            with anyio.fail_after(_ANSWER_SECONDS):
                found = await queue_statuses(self._database, demand.COUNTED)
        except (UnavailableError, TimeoutError, asyncpg.PostgresError):
            return [metrics.of_server("postgres", False)]
        figures = metrics.of_lanes(self._settings.namespace, found)
        return [metrics.of_server("postgres", True), *figures]

    async def _ask_redis(self) -> Metric:
        try:
            return metrics.of_server("redis", await self._redis.ask([("PING",)]) == [b"PONG"])
        except UnavailableError:
            return metrics.of_server("redis", False)
