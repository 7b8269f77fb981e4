"""Run the code of admitted activities, each in an asyncio task of its own."""

import asyncio
import contextvars
import math
import time
from collections.abc import Callable

import anyio

from driftway.model.events import ActivityCompleted, ActivityFailed
from driftway.model.interceptors import InterceptorChain
from driftway.model.log import log
from driftway.worker.activities.attempt import ActivityTask
from driftway.worker.activities.blobs import ActivityBlobs
from driftway.worker.activities.emitted_items import ItemWriter
from driftway.worker.activities.loop_lag import LoopLag
from driftway.worker.activities.processes.pool import ProcessPool
from driftway.worker.activities.reporter import OutcomeReporter
from driftway.worker.clock import Clock
from driftway.worker.metrics import Meter


class ActivityExecutor:
    """Owns the asyncio tasks in which activities run, and routes each attempt's outcome.

    Only `Admission` starts tasks here, after it has found them a slot.
    """

    def __init__(
        self,
        reporter: OutcomeReporter,
        clock: Clock,
        interceptors: InterceptorChain | None,
        meter: Meter | None,
        processes: ProcessPool,
        blobs: ActivityBlobs,
        items: ItemWriter,
    ) -> None:
        self.items = items
        self._reporter = reporter
        self._clock = clock
        self._interceptors = interceptors
        self._meter = meter
        self._processes = processes
        self._blobs = blobs
        self._loop = asyncio.get_running_loop()
        self._loop_lag = LoopLag()
        self._threads = anyio.CapacityLimiter(math.inf)  # Slots already limit the threads.
        self._context = contextvars.copy_context()
        self.running: dict[ActivityTask, asyncio.Task[None]] = {}
        """The tasks whose code has not stopped, even if they timed out or were abandoned."""

    def start(self, task: ActivityTask, on_stopped: Callable[[ActivityTask], None]) -> None:
        """Run the task in the background, and call `on_stopped` when its code has stopped."""
        # Copy the context, so that no activity sees a context variable that another has set.
        context = self._context.copy()
        self.running[task] = self._loop.create_task(self._run(task, on_stopped), context=context)

    def abandon_all(self) -> list[asyncio.Task[None]]:
        """Ask all activities to stop with no outcome. Return the asyncio tasks to wait for."""
        for task in self.running:
            task.abandon()
        return list(self.running.values())

    async def _run(self, task: ActivityTask, on_stopped: Callable[[ActivityTask], None]) -> None:
        try:
            await task.perform(
                self._clock.now,
                self._threads,
                self._processes,
                self._loop_lag,
                self._on_end,
                self._interceptors,
                self._blobs,
            )
        finally:
            del self.running[task]
            if task in self.items.buffers:
                self.items.discard(task)
            on_stopped(task)

    def _on_end(self, task: ActivityTask) -> None:
        if task in self.items.buffers:
            self.items.finish(task, self._on_end)
            return
        if task.deferred:
            self._reporter.defer(task)
            return
        if self._meter is not None:
            _measure(self._meter, task)
        if type(task.outcome) is ActivityCompleted:
            task.reserve_result(len(task.outcome.result))
        elif type(task.outcome) is ActivityFailed:
            log().warning(
                "An activity failed",
                activity=task.call.name,
                workflow_id=task.attempt.workflow_id,
                attempt=task.attempt.attempt,
                cause=str(task.outcome.failure),
                retry_in=task.retry_delay,
                exc_info=task.error,
            )
            task.error = None  # Its frames hold the activity's local variables.
        # Once a token is issued, its holder may have completed the activity already. Only the
        # task's row can tell, so that outcome must not go straight into a turn.
        if task.deliver is not None and task.retry_delay is None and not task.attempt.token_issued:
            task.deliver(task)
        else:
            self._reporter.report(task)


def _measure(meter: Meter, task: ActivityTask) -> None:
    name = task.call.name
    meter.attempt(name, time.monotonic() - task.started_at)
    if type(task.outcome) is ActivityFailed:
        meter.count("activity_failures" if task.retry_delay is None else "activity_retries", name)
