"""The tasks that this worker holds: getting them, finding them a slot, and reporting on them."""

import asyncio
import contextvars
import math
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

import anyio

from driftway.model.envelopes import SealedError
from driftway.model.events import (
    ActivityCompleted,
    ActivityFailed,
    ActivityScheduled,
    decode_scheduled,
    to_text,
)
from driftway.model.failures import Failure
from driftway.model.log import log
from driftway.store.batcher import Batcher
from driftway.store.results import (
    LeaseLost,
)
from driftway.store.writes import async_completion, quarantine, tasks
from driftway.store.writes.async_completion import Deferred
from driftway.store.writes.quarantine import PoisonCandidate
from driftway.store.writes.tasks import FinishedAttempt, LeasedTask
from driftway.store.writes.turns import NewTask
from driftway.worker.activities.attempt import MISFIT_SECONDS, ActivityTask
from driftway.worker.activities.loop_lag import LoopLag
from driftway.worker.activities.permits import Permits
from driftway.worker.activities.slots import SlotPool, pools_for
from driftway.worker.context import WorkerContext
from driftway.worker.metrics import Meter
from driftway.worker.pacing import Wakeup
from driftway.workflow.attempt import Attempt

_CLAIM_AT_ONCE = 200


class ActivityExecutor:
    deliver: Callable[[ActivityTask], None]
    """Takes an outcome that can ride in its run's next turn."""
    secret: bytes
    """What tokens are signed with."""

    def __init__(
        self,
        station: WorkerContext,
        async_slots: int,
        thread_slots: int,
        queue_slots: Mapping[str, int],
        check: Wakeup,
    ) -> None:
        self._station = station
        known, queues = station.app.activities, station.member.queues
        self._opened = asyncio.Event()
        """Set when a pool gains room, or has claimed all that it was offered."""
        self._stalls = LoopLag()
        self.pools = pools_for(known, queues, async_slots, thread_slots, queue_slots, self._opened)
        self._pool_of = {
            (q, n): pool for pool in self.pools for q in pool.queues for n in pool.names
        }
        self._threads = anyio.CapacityLimiter(math.inf)  # The pool is the limit.
        self._context = contextvars.copy_context()
        self._held: dict[str, ActivityTask] = {}
        self._reserved: set[ActivityTask] = set()
        self._runners: dict[ActivityTask, asyncio.Task[None]] = {}
        self._claiming = asyncio.Lock()
        """Held from a claim until its tasks are in `_held`, so that none looks forgotten."""
        self._reports: Batcher[tuple[ActivityTask, FinishedAttempt]] = Batcher(
            self._finish,
            lambda report, error: self._not_saved(report[0], error),
            lambda report: len(report[1].outcome),
        )
        self._deferrals: Batcher[tuple[ActivityTask, Deferred]] = Batcher(
            self._defer_all, lambda deferral, error: self._not_saved(deferral[0], error)
        )
        self.places = Permits(station, self.pools)
        self.check = check
        """Rings when Postgres may disagree with this worker about what it holds."""

    @property
    def idle(self) -> bool:
        return not self._held and not self._claiming.locked()

    def reserve(
        self, new: NewTask, call: ActivityScheduled, workflow_id: str
    ) -> ActivityTask | None:
        """Lease a task in the commit that schedules it, if it can start here at once."""
        station, pool = self._station, self._pool_of.get((new.queue, new.name))
        if pool is None or pool.room.free <= 0 or station.status.draining or new.key in self._held:
            return None
        attempt = Attempt(new.name, workflow_id, new.key, 1, None)
        activity = station.app.activities[new.name]
        task = ActivityTask(activity, call, attempt, new.run, new.deadline, new.generation)
        self._held[new.key], new.leased = task, True
        self._reserved.add(task)
        pool.admit(task, len(new.call))
        return task

    def unreserve(self, reserved: Iterable[ActivityTask]) -> None:
        for task in reserved:
            self._reserved.remove(task)
            self.drop(task)

    def drop(self, task: ActivityTask) -> None:
        """Let go of a task that was never started."""
        self._forget(task)
        self.places.leave(task)
        task.pool.room.give_back()

    def committed(self, finished: Iterable[ActivityTask], reserved: Iterable[ActivityTask]) -> None:
        for task in finished:
            self._forget(task)
        for task in reserved:
            self._reserved.remove(task)
            if self._held.get(task.key) is task:
                self.start(task)
            else:
                self.drop(task)  # Its commit was sent twice, and a sweep leased it in between.

    def offer(self, queue: str, name: str, keys: Sequence[str]) -> bool:
        """Note tasks that may be free. False if this worker does not have the activity."""
        if (pool := self._pool_of.get((queue, name))) is not None:
            pool.offered += keys
            pool.has_offers.set()
        return pool is not None

    async def room_for_offers(self, queue: str) -> int:
        """Wait until a pool of the queue has claimed all that it was offered and has free slots."""
        pools = [pool for pool in self.pools if queue in pool.queues]
        while (free := max(0 if pool.offered else pool.room.free for pool in pools)) <= 0:
            self._opened.clear()
            await self._opened.wait()
        return free

    async def take_offers(self, pool: SlotPool) -> None:
        station = self._station
        while True:
            await pool.has_offers.wait()
            await pool.room.wait()
            await pool.swept.wait()
            count = min(pool.room.free, len(pool.offered), _CLAIM_AT_ONCE)
            if keys := [pool.offered.popleft() for _ in range(count)]:
                async with self._claiming:
                    found = await tasks.claim(station.database, station.member.id, keys)
                    await self._accept(pool, found)
            if not pool.offered:
                pool.has_offers.clear()
                self._opened.set()

    async def sweep(self, pool: SlotPool, markers: Sequence[str]) -> float | None:
        """Claim overdue tasks. Return the seconds until more may be due, if that is known."""
        database, member = self._station.database, self._station.member
        pool.swept.clear()
        try:
            while True:
                await pool.room.wait()
                async with self._claiming:
                    if (room := min(pool.room.free, _CLAIM_AT_ONCE)) > 0:
                        lanes = pool.queues, markers, pool.names
                        found = await tasks.sweep(database, member.id, *lanes, room)
                        await self._accept(pool, found)
                        if isinstance(found, LeaseLost):
                            return None
                        return 0 if found.tasks or found.limited else found.next_due
        finally:
            pool.swept.set()

    async def claim_suspect(
        self, seconds: float
    ) -> tuple[PoisonCandidate | None, ActivityTask | None]:
        """A suspect run or task. A task is held, and the caller must `start` or `drop` it."""
        async with self._claiming:
            suspect = await quarantine.claim(
                self._station.database, self._station.member.id, seconds
            )
            if suspect is None or suspect.kind != "task":
                return suspect, None
            lane = await tasks.lane_of(self._station.database, suspect.key)
            held = [] if lane is None else await self._hold(self._pool_of[lane], [suspect.key])
            return suspect, next(iter(held), None)

    def only(self, task: ActivityTask | None) -> bool:
        """Whether no other task is held, running or on its way."""
        others = len(self._held) > (task is not None)
        return not (others or self._runners or self._claiming.locked())

    def evict(self, but: ActivityTask | None) -> None:
        """Stop the tasks that are running. The next check hands them back, with no attempt used."""
        for task in list(self._held.values()):
            if task is not but and not task.ended and task not in self._reserved:
                task.abandon()
                self._forget(task)

    async def _accept(self, pool: SlotPool, claim: tasks.TaskClaim | LeaseLost) -> None:
        if isinstance(claim, LeaseLost):
            self._station.status.end()
            return
        if claim.limited:
            pool.alarm.expect(0)
        permits = {claimed.key: claimed.permit for claimed in claim.tasks}
        for task in await self._hold(pool, list(permits)):
            if (permit := permits[task.key]) is not None:
                self.places.taken[task] = permit
            self.start(task)

    async def _hold(self, pool: SlotPool, keys: list[str]) -> list[ActivityTask]:
        station, seals, held, unopened = self._station, self._station.database.seals, [], []
        for row in await tasks.load(station.database, keys) if keys else ():
            known = self._held.get(row.key)
            if known in self._runners and known.generation is not None and not known.ended:
                continue  # Its commit was sent twice, and found this very lease the second time.
            try:
                call = seals.read(decode_scheduled, row.call)
                saved = None if row.progress is None else seals.read_value(row.progress)
            except SealedError as error:
                unopened.append(self._put_back(row, error))
                continue
            attempt = Attempt(call.name, row.workflow_id, row.key, row.attempt, saved)
            activity = station.app.activities[call.name]
            task = self._held[row.key] = ActivityTask(
                activity, call, attempt, row.run, row.deadline, None
            )
            pool.admit(task, len(row.call))
            held.append(task)
        if unopened:
            station.dispatcher.dispatch(
                await tasks.finish(station.database, station.member.id, unopened)
            )
        return held

    def _put_back(self, row: LeasedTask, error: SealedError) -> FinishedAttempt:
        """For a worker that has the key. No attempt is used, and its progress stays as it is."""
        call = self._station.database.seals.show(decode_scheduled, row.call)
        log().error(
            "An activity is left to other workers",
            activity=call.name,
            workflow_id=row.workflow_id,
            cause=str(error),
        )
        failed = ActivityFailed(call.step, Failure(type(error).__name__, str(error)), row.attempt)
        return FinishedAttempt(
            row.run, row.key, row.attempt, to_text(failed), MISFIT_SECONDS, row.progress, False
        )

    def start(self, task: ActivityTask) -> None:
        pool = task.pool
        if pool.unused:
            pool.unused -= 1
            # Its own context, so that nothing one activity sets is seen by another.
            work, context = self._perform(task, pool), self._context.copy()
            self._runners[task] = asyncio.create_task(work, context=context)
        else:
            pool.waiting.append(task)

    async def _perform(self, task: ActivityTask, pool: SlotPool) -> None:
        task.attempt.secret = self.secret
        try:
            await task.perform(
                self._station.clock.now,
                self._threads,
                self._stalls,
                self._ended,
                self._station.interceptors,
            )
        finally:
            del self._runners[task]
            if self.places.taken:
                self.places.leave(task)
            pool.unused += 1
            pool.room.give_back()
            if pool.waiting:
                self.start(pool.waiting.popleft())

    def _ended(self, task: ActivityTask) -> None:
        if task.deferred:
            self._defer(task)
            return
        if (meter := self._station.meter) is not None:
            _measure(meter, task)
        if type(task.outcome) is ActivityCompleted:
            task.pool.count(task, len(task.outcome.result))
        elif type(task.outcome) is ActivityFailed:
            log().warning(
                "An activity failed",
                activity=task.call.name,
                workflow_id=task.attempt.workflow_id,
                attempt=task.attempt.attempt,
                cause=str(task.outcome.failure),
                retry_in=task.delay,
            )
        # Whoever has its token may have got there first, which only the task's row can tell.
        if task.generation is not None and task.delay is None and not task.attempt.issued:
            self.deliver(task)
        else:
            self.report(task)

    def report(self, task: ActivityTask) -> None:
        """Commit the end of an attempt by itself: a retry, or an outcome for the run's inbox."""
        attempt, seals = task.attempt, self._station.database.seals
        try:
            outcome = seals.write(task.outcome)
            saved = None if attempt.saved is None else seals.write_value(attempt.saved)
        except SealedError as error:
            self._not_saved(task, error)
            return
        end = FinishedAttempt(
            task.run, task.key, attempt.attempt, outcome, task.delay, saved, task.spent
        )
        self._reports.add((task, end))

    async def _finish(self, batch: list[tuple[ActivityTask, FinishedAttempt]]) -> None:
        station = self._station
        ends = [end for _, end in batch]
        station.dispatcher.dispatch(await tasks.finish(station.database, station.member.id, ends))
        for task, _ in batch:
            self._forget(task)
            if task.delay is not None:
                task.pool.alarm.expect(task.delay)

    def _defer(self, task: ActivityTask) -> None:
        attempt, policy, seals = task.attempt, task.call.policy, self._station.database.seals
        try:
            fresh = attempt.saved if attempt.saved != task.stored else None
            saved = None if fresh is None else seals.write_value(fresh)
        except SealedError as error:
            self._not_saved(task, error)
            return
        left = policy.timeout and task.began + policy.timeout - time.monotonic()
        beat, delay = policy.heartbeat_timeout, policy.delay_after(attempt.attempt)
        deferred = Deferred(task.run, task.key, attempt.attempt, left, beat, delay, saved)
        self._deferrals.add((task, deferred))

    async def _defer_all(self, batch: list[tuple[ActivityTask, Deferred]]) -> None:
        station, deferred = self._station, [each for _, each in batch]
        station.dispatcher.dispatch(
            await async_completion.defer(station.database, station.member.id, deferred)
        )
        for task, _ in batch:
            self._forget(task)

    def _not_saved(self, task: ActivityTask, error: Exception) -> None:
        log().error("An activity's outcome was not saved", task=task.key, exc_info=error)
        self._forget(task)  # The next check gives it back, to be run again.

    def _forget(self, task: ActivityTask) -> None:
        task.pool.count(task, -task.size)
        if self._held.get(task.key) is task:
            del self._held[task.key]

    async def reconcile(self) -> None:
        """Stop what is cancelled or gone, give back what is not being run, and save progress."""
        database, me = self._station.database, self._station.member.id
        async with self._claiming:
            begun = [task for task in self._held.values() if task not in self._reserved]
            leased = await tasks.held(database, me)
            for task in begun:
                if not task.ended and task.key not in leased:
                    task.abandon()
                    self._forget(task)
            for key, cancelled in leased.items():
                if cancelled and key in self._held:
                    self._held[key].cancel()
            if forgotten := leased.keys() - self._held.keys() - {task.key for task in begun}:
                self._station.dispatcher.dispatch(
                    await tasks.release(database, me, list(forgotten))
                )
            await self.places.reconcile(self._live())
        await self.save_progress()

    def _live(self) -> Iterator[ActivityTask]:
        """Those whose code runs, or is about to."""
        yield from self._runners
        yield from (task for task in self._held.values() if not task.ended)

    async def linger(self) -> bool:
        """After `close`. If code that has a place will not stop, give back all but its place."""
        if not any(task in self._runners for task in self.places.taken):
            return False
        station, me = self._station, self._station.member.id
        for task in self.places.taken.keys() - self._runners.keys():
            self.places.leave(task)
        await self.places.flush()
        leased = await tasks.held(station.database, me)
        station.dispatcher.dispatch(await tasks.release(station.database, me, list(leased)))
        return True

    async def save_progress(self) -> None:
        fresh = {
            key: (task, saved)
            for key, task in self._held.items()
            if (saved := task.attempt.saved) is not None and saved != task.stored
        }
        if fresh:
            station, write = self._station, self._station.database.seals.write_value
            texts = {key: write(saved) for key, (_, saved) in fresh.items()}
            for key in await tasks.save_progress(station.database, station.member.id, texts):
                fresh[key][0].stored = fresh[key][1]

    def close(self) -> list["asyncio.Task[None]"]:
        """Tell all code to stop, with no outcome. Gives the tasks in which it runs."""
        self._reports.abandon()
        self._deferrals.abandon()
        for pool in self.pools:
            pool.waiting.clear()
        for task in self._runners:
            task.abandon()
        return list(self._runners.values())


def _measure(meter: Meter, task: ActivityTask) -> None:
    name = task.call.name
    meter.attempt(name, time.monotonic() - task.began)
    if type(task.outcome) is ActivityFailed:
        meter.count("activity_failures" if task.delay is None else "activity_retries", name)
