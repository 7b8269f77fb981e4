"""What any worker does for all, since it needs no workflow code."""

import contextlib
import time
from collections.abc import Awaitable, Callable

import anyio

from driftway.model.events import WorkflowTimedOut
from driftway.model.log import log
from driftway.store import schema
from driftway.store.database import NOWAIT, LockTimeoutError
from driftway.store.notices import Notice
from driftway.store.writes import retention, runs, tasks, turns, workers
from driftway.worker.context import WorkerContext
from driftway.worker.isolation import Isolation
from driftway.worker.pacing import Wakeup
from driftway.worker.scheduler import Scheduler

_DUTY_SECONDS = 1.0
_GAP = 0.002
_PRUNE_SECONDS = 60.0


async def _past_held(
    work: Callable[[list[str]], Awaitable[list[Notice]]], found: list[str]
) -> list[Notice]:
    """Those whose runs a long transaction holds are left for a later round."""
    with contextlib.suppress(LockTimeoutError):
        return await work(found)
    notices, token = [], NOWAIT.set(True)
    for each in found:
        with contextlib.suppress(LockTimeoutError):
            notices += await work([each])
    NOWAIT.reset(token)
    return notices


class Maintenance:
    """Each kind goes on by itself, so that one which meets a held row holds up no other."""

    def __init__(self, station: WorkerContext, trials: Isolation) -> None:
        self._station = station
        self._trials = trials
        self._ticking = Scheduler(station.database)
        self._doing: set[str] = set()
        self._calm_from = 0.0
        self.alarm = Wakeup()

    async def run(self, each_round: Callable[[], Awaitable[None]]) -> None:
        station, last = self._station, time.monotonic()
        async with anyio.create_task_group() as group:
            while True:
                due: dict[str, list[str]] = {}
                for notice in await workers.overdue(station.database, station.member.id):
                    due.setdefault(notice.kind, []).append(notice.run or notice.item)
                if int(due.pop("oldest reader")[0]) > schema.VERSION:
                    await schema.check(station.database)
                now = time.monotonic()
                if now - last > 2 * _DUTY_SECONDS:
                    # Postgres may have been away, and then nobody could renew. Give them time to.
                    self._calm_from = now + 2 * _DUTY_SECONDS
                if now < self._calm_from:
                    due.pop("expired worker", None)
                last = now
                if "tick" in due and float(due["tick"][0]) > 0:
                    self.alarm.expect(float(due.pop("tick")[0]))
                for kind in due.keys() - self._doing:
                    self._doing.add(kind)
                    group.start_soon(self._do, kind, due[kind])
                await each_round()
                await self.alarm.sleep(_DUTY_SECONDS)

    async def _do(self, kind: str, found: list[str]) -> None:
        station, database = self._station, self._station.database
        notices = []
        if kind == "expired worker":
            for worker in found:
                if ended := await workers.end_lease(database, worker, crashed=True):
                    log().warning("A worker fell silent; its tasks are free again", worker=worker)
                station.heed_all(ended)
            self.alarm.expect(_GAP)
        elif kind == "expired run":
            notices = await _past_held(
                lambda ids: runs.end(database, ids, WorkflowTimedOut()), found
            )
        elif kind == "expired task":
            notices = await _past_held(lambda keys: tasks.expire(database, keys), found)
        elif kind == "unmovable":
            notices = await turns.hand_on(database, found)
        elif kind == "tick":
            notices = await self._ticking.fire_due()
        elif kind == "suspect":
            await self._trials.hold_all()
        elif kind == "retention":
            await self._prune(float(found[0]))
        station.heed_all(notices)
        self._doing.remove(kind)
        if notices:
            self.alarm.expect(_GAP)  # There may be another page.

    async def _prune(self, seconds: float) -> None:
        # In spells, so that a policy which is withdrawn soon stops being applied.
        with anyio.move_on_after(_PRUNE_SECONDS):
            if count := await retention.prune(self._station.database, seconds):
                log().info("Pruned closed runs", runs=count)
            await anyio.sleep(_PRUNE_SECONDS)
