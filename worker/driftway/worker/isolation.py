"""Finding out which of the work that was caught in two crashes is the cause of them."""

import contextlib
import time
from collections.abc import Callable

import anyio

from driftway.store.writes import quarantine
from driftway.store.writes.quarantine import PoisonCandidate
from driftway.worker.activities.attempt import ActivityTask
from driftway.worker.activities.executor import ActivityExecutor
from driftway.worker.context import WorkerContext
from driftway.worker.workflows.processor import WorkflowProcessor

_SETTLE_SECONDS = 0.1
_SETTLE_STRUCK_SECONDS = 1.0
_FIRST_TRIAL_SECONDS = 0.5
_LONGEST_TRIAL = 600.0
_TURN_TRIAL_SECONDS = 30.0


class Isolation:
    """A suspect gets the worker to itself: until it ends, or for long enough to show its hand.

    Most suspects are bystanders. So a first trial is brief and interrupts nobody, and each further
    crash makes the next one four times as long.
    """

    def __init__(
        self,
        station: WorkerContext,
        turns: WorkflowProcessor,
        activities: ActivityExecutor,
        claim: float,
    ):
        self._station = station
        self._turns = turns
        self._activities = activities
        self._claim_seconds = claim + _SETTLE_STRUCK_SECONDS

    async def hold_all(self) -> None:
        while True:
            began = time.monotonic()
            suspect, task = await self._activities.claim_suspect(self._claim_seconds)
            if suspect is None:
                return
            if suspect.kind == "run" or task is not None:
                with contextlib.ExitStack() as quiet:
                    quiet.enter_context(self._turns.paused())
                    for pool in self._activities.pools:
                        quiet.enter_context(pool.room.shut())
                    await self._hold(suspect, task)
            await anyio.sleep(min(time.monotonic() - began, 1))  # Other work gets its share.

    async def _hold(self, suspect: PoisonCandidate, task: ActivityTask | None) -> None:
        database, me = self._station.database, self._station.member.id
        try:
            await quarantine.set_trial(database, me, suspect.key, await self._clear(suspect, task))
        except BaseException:
            if task is not None:
                self._activities.drop(task)
            raise
        if task is None:
            self._turns.put_on_trial(suspect.key)
            await _until(lambda: not self._turns.on_trial(suspect.key), _TURN_TRIAL_SECONDS)
        else:
            self._activities.start(task)
            seconds = _FIRST_TRIAL_SECONDS * 4 ** min(suspect.crashes - quarantine.CRASHES, 10)
            await _until(lambda: task.ended, min(seconds, _LONGEST_TRIAL))
        await quarantine.set_trial(database, me, None)

    async def _clear(self, suspect: PoisonCandidate, task: ActivityTask | None) -> bool:
        """Let other work end. False if some goes on."""

        def alone() -> bool:
            return self._turns.idle and self._activities.only(task)

        if not suspect.struck:
            return await _until(alone, _SETTLE_SECONDS)
        if not await _until(alone, _SETTLE_STRUCK_SECONDS):
            # They are likely to die with it, and on a busy fleet it would never be alone.
            self._activities.evict(but=task)
        return await _until(alone, _SETTLE_STRUCK_SECONDS)


async def _until(check: Callable[[], bool], seconds: float) -> bool:
    pause = 0.001
    with anyio.move_on_after(seconds):
        while not check():
            await anyio.sleep(pause)
            pause = min(pause * 2, 0.05)
    return check()
