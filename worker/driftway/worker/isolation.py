"""Retry poison candidates in isolation, to find out which one is crashing workers.

A crash takes down every run and task on the worker, and nearly all of them are innocent. Work that
has been through `CRASH_THRESHOLD` crashes is therefore only a candidate. It is quarantined if it
crashes a worker twice in isolation, the second time with nothing else running. Postgres makes that
decision when the dead worker's lease ends: see `store/sql/routines/quarantine.sql`.
"""

import time
from collections.abc import Callable

import anyio

from driftway.store.constants import CRASH_THRESHOLD
from driftway.store.database import Database
from driftway.store.writes import quarantine
from driftway.store.writes.quarantine import PoisonCandidate
from driftway.worker.activities.admission import Admission
from driftway.worker.activities.attempt import ActivityTask
from driftway.worker.activities.claims import TaskClaimer
from driftway.worker.workflows.run_table import RunTable

_FIRST_DRAIN_SECONDS = 0.1
"""How long other work gets to finish before a candidate's first isolation."""
_REPEAT_DRAIN_SECONDS = 1.0
"""The same, for a candidate that has already crashed a worker in isolation."""
_FIRST_TASK_ISOLATION_SECONDS = 0.5
_MAX_TASK_ISOLATION_SECONDS = 600.0
_RUN_ISOLATION_SECONDS = 30.0


class Isolation:
    """Pauses other work and runs one poison candidate at a time. `Maintenance` calls it.

    A candidate has the worker to itself until it ends or its isolation period is over. Most
    candidates are innocent, so a task's first period is short and interrupts no other work. Each
    further crash makes the period four times as long.
    """

    def __init__(
        self,
        database: Database,
        worker_id: str,
        run_table: RunTable,
        admission: Admission,
        claimer: TaskClaimer,
        run_claim_seconds: float,
    ) -> None:
        self._database = database
        self._worker_id = worker_id
        self._run_table = run_table
        self._admission = admission
        self._claimer = claimer
        self._claim_seconds = run_claim_seconds + _REPEAT_DRAIN_SECONDS

    async def run_candidates(self) -> None:
        """Run every poison candidate that this worker can claim, one after another."""
        while True:
            started_at = time.monotonic()
            candidate, task = await self._claimer.claim_poison_candidate(self._claim_seconds)
            if candidate is None:
                return
            if candidate.kind == "run" or task is not None:
                with self._run_table.paused(), self._admission.paused():
                    await self._run_isolated(candidate, task)
            # Leave ordinary work its share of the worker's time.
            await anyio.sleep(min(time.monotonic() - started_at, 1))

    async def _run_isolated(self, candidate: PoisonCandidate, task: ActivityTask | None) -> None:
        try:
            alone = await self._drain_other_work(candidate, task)
            await quarantine.begin_isolation(self._database, self._worker_id, candidate.key, alone)
        except BaseException:
            if task is not None:
                self._admission.drop(task)
            raise
        if task is None:
            run = candidate.key
            self._run_table.isolate(run)
            await _wait_until(lambda: not self._run_table.is_isolated(run), _RUN_ISOLATION_SECONDS)
        else:
            self._admission.start(task)
            extra_crashes = min(candidate.crashes - CRASH_THRESHOLD, 10)
            seconds = _FIRST_TASK_ISOLATION_SECONDS * 4**extra_crashes
            await _wait_until(lambda: task.ended, min(seconds, _MAX_TASK_ISOLATION_SECONDS))
        await quarantine.end_isolation(self._database, self._worker_id)

    async def _drain_other_work(
        self, candidate: PoisonCandidate, task: ActivityTask | None
    ) -> bool:
        """Give other work time to finish. Return whether the candidate is now alone."""
        admission = self._admission

        def alone() -> bool:
            return (
                self._run_table.idle and admission.holds_only(task) and not self._claimer.claiming
            )

        if not candidate.crashed_in_isolation:
            return await _wait_until(alone, _FIRST_DRAIN_SECONDS)
        if not await _wait_until(alone, _REPEAT_DRAIN_SECONDS):
            # Other activities would probably die in the next crash anyway, and on a busy fleet
            # the candidate would never be alone. They are retried with no attempt used.
            admission.evict(other for other in admission.confirmed_tasks() if other is not task)
        return await _wait_until(alone, _REPEAT_DRAIN_SECONDS)


async def _wait_until(condition: Callable[[], bool], timeout: float) -> bool:
    """Poll the condition for up to `timeout` seconds, and return its last value."""
    pause = 0.001
    with anyio.move_on_after(timeout):
        while not condition():
            await anyio.sleep(pause)
            pause = min(pause * 2, 0.05)
    return condition()
