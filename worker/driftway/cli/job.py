"""What one worker process is to do, and doing it."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Literal

from msgspec import Struct
from msgspec.structs import asdict

from driftway.cli import logs, seeding, serving
from driftway.worker import Worker
from driftway.worker.metrics import Meter, MetricsSnapshot

_REPORT_SECONDS = 1.0
_WATCH_SECONDS = 0.05


class Keywords(Struct, frozen=True, kw_only=True):
    """For `Worker`. None leaves it the default."""

    queues: list[str] | None = None
    queue_slots: dict[str, int] | None = None
    only: Literal["workflows", "activities"] | None = None
    migrate: bool | None = None
    cache: int | None = None
    activity_slots: int | None = None
    thread_slots: int | None = None
    drain: float | None = None


class Job(Struct, frozen=True):
    app: str
    keywords: Keywords
    log_level: logs.Level
    metered: bool = False

    def worker(self) -> Worker:
        given = {name: value for name, value in asdict(self.keywords).items() if value is not None}
        worker = Worker(
            serving.load(self.app, seeding.need_of_worker(self.keywords.migrate)), **given
        )
        if self.metered:
            worker.meter = Meter()
        return worker


class Reporting:
    """A worker that says how it is. The reports come from its loop, and so show that it turns."""

    def __init__(
        self, worker: Worker, report: Callable[[MetricsSnapshot], Awaitable[None]]
    ) -> None:
        self._worker = worker
        self._report = report
        self.stop = worker.stop

    async def run(self) -> None:
        reporting = asyncio.create_task(self._keep_reporting())
        try:
            await self._worker.run()
        finally:
            reporting.cancel()

    async def _keep_reporting(self) -> None:
        while True:
            reading = self._worker.reading()
            await self._report(reading)
            await asyncio.sleep(_REPORT_SECONDS if reading.ready else _WATCH_SECONDS)
