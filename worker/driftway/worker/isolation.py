"""Retry poison candidates in isolation, by halves, to find out which one is crashing workers.

A crash takes down every run and task on the worker, and nearly all of them are innocent. Work that
has been through `CRASH_THRESHOLD` crashes is therefore only a candidate. Half of the candidates are
retried together. If the worker survives, the other half follows. If not, that half is halved again.
A candidate is quarantined if it crashes a worker twice in a group of one, the second time with
nothing else running. Postgres makes that decision when the dead worker's lease ends: see
`store/sql/routines/quarantine.sql`.
"""

import contextlib
import math
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence

import anyio

from driftway.store.constants import CRASH_THRESHOLD
from driftway.store.database import Database
from driftway.store.writes import quarantine
from driftway.store.writes.quarantine import PoisonCandidate
from driftway.worker.activities.admission import Admission
from driftway.worker.activities.attempt import ActivityTask
from driftway.worker.activities.claims import TaskClaimer
from driftway.worker.activities.slots import SlotPool
from driftway.worker.workflows.run_table import RunTable

MAX_GROUP = 500
_FEW = 8
"""So few candidates are tried one by one, if that is quick: each halving can cost another crash."""
_FIRST_DRAIN_SECONDS = 0.1
"""How long other work gets to finish before a group starts."""
_REPEAT_DRAIN_SECONDS = 1.0
"""The same, for a candidate that has already crashed a worker by itself."""
_PAUSE_SECONDS = 1.0
"""The longest that a worker takes no new work for a group, unless that may end in quarantine."""
_SLOT_WAIT_SECONDS = 30.0
_FIRST_TASK_ISOLATION_SECONDS = 0.5
_MAX_TASK_ISOLATION_SECONDS = 600.0
"""A task that has run for this long is also cleared of all earlier crashes."""
_RUN_ISOLATION_SECONDS = 30.0
_CLEAR_EVERY_SECONDS = 60.0


def split(cohort: Sequence[PoisonCandidate]) -> Iterator[Sequence[PoisonCandidate]]:
    """Divide candidates that have the same record of crashes into the groups to isolate."""
    first = cohort[0]
    suspects = first.crash_group or len(cohort)
    quick = first.kind == "run" or first.crashes == CRASH_THRESHOLD
    one_by_one = first.crashed_by_itself or (suspects <= _FEW and quick)
    size = 1 if one_by_one else min(math.ceil(suspects / 2), MAX_GROUP)
    return (cohort[start : start + size] for start in range(0, len(cohort), size))


class Isolation:
    """Runs one group of poison candidates at a time. `Maintenance` calls it.

    A group is isolated until it ends or its period is over. Most candidates are innocent, so a
    task's first period is short, and the task goes on running afterwards. Each crash that comes
    after a period makes the next one four times as long.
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

    async def clear_long_running_tasks(self) -> None:
        """Until cancelled, forget the crashes of tasks that have outlived the longest period."""
        while True:
            await anyio.sleep(_CLEAR_EVERY_SECONDS)
            cutoff = time.monotonic() - _MAX_TASK_ISOLATION_SECONDS
            held = self._admission.confirmed_tasks()
            if keys := [task.key for task in held if task.started_at and task.started_at < cutoff]:
                await quarantine.clear_suspicion(self._database, self._worker_id, keys)

    async def run_candidates(self) -> None:
        """Run every poison candidate that this worker can claim, one cohort after another."""
        while True:
            for pool, cohort in await self._cohorts():
                if await self._run_cohort(pool, cohort):
                    break  # Time has passed, and likelier culprits may be waiting.
            else:
                return

    async def _cohorts(self) -> list[tuple[SlotPool | None, list[PoisonCandidate]]]:
        """Sort the candidates by their pool (None for runs) and their record of crashes.

        The likeliest culprits come first, so that their next crash spares the others.
        """
        found = await quarantine.candidates(self._database, self._worker_id, 2 * MAX_GROUP)
        found.sort(key=lambda c: (not c.crashed_by_itself, c.crash_group or math.inf, -c.crashes))
        cohorts: defaultdict[tuple[SlotPool | None, object], list[PoisonCandidate]]
        cohorts = defaultdict(list)
        for each in found:
            record = each.crashed_by_itself, each.crash_group
            if each.kind == "run":
                cohorts[None, record].append(each)
            elif pool := self._admission.pool_for(each.queue, each.name):
                cohorts[pool, (record, each.crashes)].append(each)
        return [(pool, cohort) for (pool, _), cohort in cohorts.items()]

    async def _run_cohort(self, pool: SlotPool | None, cohort: list[PoisonCandidate]) -> bool:
        """Return whether any of the candidates could be claimed."""
        claimed_any = False
        for group in split(cohort):
            started_at = time.monotonic()
            if await (self._try_runs(group) if pool is None else self._try_tasks(pool, group)):
                claimed_any = True
                # Leave ordinary work its share of the worker's time.
                await anyio.sleep(min(time.monotonic() - started_at, _PAUSE_SECONDS))
        return claimed_any

    async def _try_runs(self, group: Sequence[PoisonCandidate]) -> bool:
        table, decisive = self._run_table, group[0].crashed_by_itself
        ids = [each.key for each in group]
        if not (runs := await quarantine.claim_runs(self._database, ids, self._claim_seconds)):
            return False

        def finished() -> bool:
            return not any(map(table.is_isolated, runs))

        with self._paused():
            await self._begin(runs, [], decisive)
            for run in runs:
                table.isolate(run)
            await _wait_until(finished, _RUN_ISOLATION_SECONDS if decisive else _PAUSE_SECONDS)
        if not decisive:
            await _wait_until(finished, _RUN_ISOLATION_SECONDS)
        await quarantine.end_isolation(self._database, self._worker_id, runs)
        return True

    async def _try_tasks(self, pool: SlotPool, group: Sequence[PoisonCandidate]) -> bool:
        decisive, free = group[0].crashed_by_itself, pool.capacity.free
        # A busy pool never has free slots, so a few candidates may queue for the next ones.
        room = 1 if decisive else max(free, min(free, 0) + math.ceil(pool.usage().size / 8))
        keys = [each.key for each in group[: max(room, 0)]]
        if not keys or not (tasks := await self._claimer.claim_poison_tasks(pool, keys)):
            return False

        def finished() -> bool:
            return all(task.ended for task in tasks)

        growth = 4 ** min(group[0].crashes - CRASH_THRESHOLD, 10)
        period = min(_FIRST_TASK_ISOLATION_SECONDS * growth, _MAX_TASK_ISOLATION_SECONDS)
        with self._paused():
            try:
                await self._begin([task.key for task in tasks], tasks, decisive)
            except BaseException:
                for task in tasks:
                    self._admission.drop(task)
                raise
            for task in tasks:
                self._admission.start(task)
            await _wait_until(finished, period if decisive else min(period, _PAUSE_SECONDS))
        await _wait_until(lambda: all(t.started_at or t.ended for t in tasks), _SLOT_WAIT_SECONDS)
        ends_at = max(task.started_at for task in tasks) + period
        await _wait_until(finished, ends_at - time.monotonic())
        await quarantine.end_isolation(self._database, self._worker_id, [])
        return True

    @contextlib.contextmanager
    def _paused(self) -> Iterator[None]:
        with self._run_table.paused(), self._admission.paused():
            yield

    async def _begin(self, keys: list[str], tasks: list[ActivityTask], decisive: bool) -> None:
        """Give other work time to finish, and record the group.

        `decisive` means that a crash quarantines the candidate, which must therefore be alone.
        """
        admission = self._admission

        def alone() -> bool:
            return (
                self._run_table.idle and admission.holds_only(tasks) and not self._claimer.claiming
            )

        if not decisive:
            await _wait_until(alone, _FIRST_DRAIN_SECONDS)
        elif not await _wait_until(alone, _REPEAT_DRAIN_SECONDS):
            # Other activities would probably die in the next crash anyway, and on a busy fleet
            # the candidate would never be alone. They are retried with no attempt used.
            admission.evict(other for other in admission.confirmed_tasks() if other not in tasks)
            await _wait_until(alone, _REPEAT_DRAIN_SECONDS)
        await quarantine.begin_isolation(
            self._database, self._worker_id, keys, decisive and alone()
        )


async def _wait_until(condition: Callable[[], bool], timeout: float) -> bool:
    """Poll the condition for up to `timeout` seconds, and return its last value."""
    pause = 0.001
    with anyio.move_on_after(timeout):
        while not condition():
            await anyio.sleep(pause)
            pause = min(pause * 2, 0.05)
    return condition()
