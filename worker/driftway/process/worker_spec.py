"""The description of a worker that a command hands to a process, and that worker's reporting."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Literal

from msgspec import Struct
from msgspec.structs import asdict

from driftway.process import app_loader, hash_seed, logs
from driftway.worker import Worker
from driftway.worker.metrics import Meter, MetricsSnapshot

_REPORT_SECONDS = 1.0
_UNREADY_REPORT_SECONDS = 0.05


class WorkerOptions(Struct, frozen=True, kw_only=True):
    """Keyword arguments for `Worker`. None leaves an argument at its default."""

    queues: list[str] | None = None
    queue_slots: dict[str, int] | None = None
    only: Literal["workflows", "activities"] | None = None
    migrate: bool | None = None
    memory: int | None = None
    cache: int | None = None
    activity_slots: int | None = None
    thread_slots: int | None = None
    process_slots: int | None = None
    drain: float | None = None


class WorkerSpec(Struct, frozen=True):
    """Everything that a process needs to build its worker. A child receives it as JSON."""

    app: str
    options: WorkerOptions
    log_level: logs.Level
    collect_metrics: bool = False

    def build(self) -> Worker:
        given = {name: value for name, value in asdict(self.options).items() if value is not None}
        meter = Meter() if self.collect_metrics else None
        return Worker(
            app_loader.load(self.app, hash_seed.worker_need(self.options.migrate)),
            meter=meter,
            **given,
        )


class ReportingWorker:
    """Runs a worker and reports its metrics.

    The reports come from the worker's event loop, so they also show that the loop is not blocked.
    """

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
            snapshot = self._worker.metrics()
            await self._report(snapshot)
            await asyncio.sleep(_REPORT_SECONDS if snapshot.ready else _UNREADY_REPORT_SECONDS)
