"""What any worker does for all, since it needs no workflow code."""

import contextlib
import time
from collections.abc import Awaitable, Callable
from typing import Any

import anyio
from anyio.abc import TaskGroup

from driftway.model.events import WorkflowTimedOut
from driftway.model.log import log
from driftway.store import schema
from driftway.store.database import NOWAIT, LockTimeoutError
from driftway.store.results import (
    Notification,
)
from driftway.store.writes import retention, runs, tasks, turns, workers
from driftway.worker.context import WorkerContext
from driftway.worker.isolation import Isolation
from driftway.worker.pacing import Wakeup
from driftway.worker.scheduler import Scheduler

_DUTY_SECONDS = 1.0
_GAP = 0.002
_PRUNE_SECONDS = 60.0


async def _past_held(work: Callable[[list[str]], Awaitable[None]], found: list[str]) -> None:
    """Those whose runs a long transaction holds are left for a later round."""
    with contextlib.suppress(LockTimeoutError):
        await work(found)
        return
    token = NOWAIT.set(True)
    for each in found:
        with contextlib.suppress(LockTimeoutError):
            await work([each])
    NOWAIT.reset(token)


class Maintenance:
    """Each kind goes on by itself, so that one which meets a held row holds up no other."""

    def __init__(self, station: WorkerContext, trials: Isolation) -> None:
        self._station = station
        self._trials = trials
        self._ticking = Scheduler(station.database)
        self._doing: set[object] = set()
        self._calm_from = 0.0
        self.alarm = Wakeup()

    async def run(self, each_round: Callable[[], Awaitable[None]]) -> None:
        station, last = self._station, time.monotonic()
        async with anyio.create_task_group() as group:
            while True:
                due = await workers.overdue(station.database, station.member.id)
                if due.oldest_reader > schema.VERSION:
                    await schema.check(station.database)
                now = time.monotonic()
                if now - last > 2 * _DUTY_SECONDS:
                    # Postgres may have been away, and then nobody could renew. Give them time to.
                    self._calm_from = now + 2 * _DUTY_SECONDS
                last = now
                if due.expired_workers and now >= self._calm_from:
                    self._start(group, self._end_leases, due.expired_workers)
                if due.expired_runs:
                    self._start(group, self._time_out_runs, due.expired_runs)
                if due.expired_tasks:
                    self._start(group, self._time_out_tasks, due.expired_tasks)
                if due.refused_runs:
                    self._start(group, self._hand_off_runs, due.refused_runs)
                if due.has_poison_candidates:
                    self._start(group, self._trials.hold_all)
                if due.retention is not None:
                    self._start(group, self._prune, due.retention)
                if due.next_tick is not None and due.next_tick > 0:
                    self.alarm.expect(due.next_tick)
                elif due.next_tick is not None:
                    self._start(group, self._fire_schedules)
                await each_round()
                await self.alarm.sleep(_DUTY_SECONDS)

    def _start(self, group: TaskGroup, job: Callable[..., Awaitable[None]], *args: Any) -> None:
        """Start a job, unless it is still running from an earlier pass."""

        async def run() -> None:
            await job(*args)
            self._doing.remove(job)

        if job not in self._doing:
            self._doing.add(job)
            group.start_soon(run)

    def _dispatch(self, notifications: list[Notification], progressed: bool) -> None:
        self._station.dispatcher.dispatch(notifications)
        if progressed:
            self.alarm.expect(_GAP)  # There may be another page.

    async def _end_leases(self, expired: list[str]) -> None:
        for worker in expired:
            if ended := await workers.end_lease(self._station.database, worker, crashed=True):
                log().warning("A worker fell silent; its tasks are free again", worker=worker)
                for work in ended.quarantined:
                    log().error("Work is set aside", workflow_id=work.workflow_id, cause=work.cause)
                self._station.dispatcher.dispatch(ended.notifications)
        self.alarm.expect(_GAP)

    async def _time_out_runs(self, expired: list[str]) -> None:
        async def end(ids: list[str]) -> None:
            ended = await runs.end(self._station.database, ids, WorkflowTimedOut())
            self._dispatch(ended.notifications, bool(ended.runs))

        await _past_held(end, expired)

    async def _time_out_tasks(self, expired: list[str]) -> None:
        async def expire(keys: list[str]) -> None:
            notifications = await tasks.expire(self._station.database, keys)
            self._dispatch(notifications, bool(notifications))

        await _past_held(expire, expired)

    async def _hand_off_runs(self, refused: list[str]) -> None:
        changed = await turns.hand_on(self._station.database, refused)
        self._dispatch(changed.notifications, bool(changed.runs))

    async def _fire_schedules(self) -> None:
        fired = await self._ticking.fire_due()
        self._dispatch(fired.notifications, fired.count > 0)

    async def _prune(self, seconds: float) -> None:
        # In spells, so that a policy which is withdrawn soon stops being applied.
        with anyio.move_on_after(_PRUNE_SECONDS):
            if count := await retention.prune(self._station.database, seconds):
                log().info("Pruned closed runs", runs=count)
            await anyio.sleep(_PRUNE_SECONDS)
