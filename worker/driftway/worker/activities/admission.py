"""Admission: the one path by which a leased task gets a slot and starts to run.

Its counterpart in Postgres is the routine `lease_tasks`, which decides what a worker may lease.
"""

import bisect
import contextlib
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from driftway.model.envelopes import blobs_of
from driftway.model.events import ActivityScheduled
from driftway.store.writes.tasks import LeasedTask
from driftway.store.writes.turns import NewTask
from driftway.worker.activities.attempt import ActivityTask
from driftway.worker.activities.executor import ActivityExecutor
from driftway.worker.activities.held_tasks import HeldTasks
from driftway.worker.activities.permits import Permits
from driftway.worker.activities.slots import SlotPool
from driftway.worker.pacing import FULL_SWEEP_SECONDS
from driftway.worker.status import SessionStatus
from driftway.workflow import Activity
from driftway.workflow.attempt import Attempt, Resources

_TASK_OVERHEAD_BYTES = 4096


class Admission:
    """Owns slot accounting, and the order in which leased tasks start.

    Every task takes the same two steps: `admit` counts it against its pool, and then `start` runs
    it or `drop` undoes the count. The callers differ only in what happens between the two:

    - `TaskClaimer` starts a task from a stream or a sweep at once.
    - `WorkflowProcessor` admits a local task through `reserve`, and it starts after the commit.
    - `Isolation` starts a poison candidate when other work has stopped.
    """

    def __init__(
        self,
        activities: Mapping[str, Activity[..., Any]],
        pools: Sequence[SlotPool],
        held: HeldTasks,
        permits: Permits,
        executor: ActivityExecutor,
        status: SessionStatus,
        token_secret: bytes,
        resources: Resources,
    ) -> None:
        self._activities = activities
        self.pools = pools
        self._held = held
        self._permits = permits
        self._executor = executor
        self._status = status
        self._token_secret = token_secret
        self._resources = resources
        self._pool_of = {
            (queue, name): pool for pool in pools for queue in pool.queues for name in pool.names
        }
        self._reserved: set[ActivityTask] = set()
        """Local tasks whose commit is in flight."""
        self._waiting: dict[SlotPool, deque[ActivityTask]] = {pool: deque() for pool in pools}
        """Tasks with no slot yet, in start order. Two sources can lease for one free slot."""

    def pool_for(self, queue: str, name: str) -> SlotPool | None:
        """Return the pool that runs this activity, or None if the worker does not serve it."""
        return self._pool_of.get((queue, name))

    def admit(
        self,
        pool: SlotPool,
        lease: LeasedTask,
        call: ActivityScheduled,
        progress: bytes | None = None,
        generation: int | None = None,
        deliver: Callable[[ActivityTask], None] | None = None,
    ) -> ActivityTask:
        """Count a leased task against its pool. The caller must then `start` or `drop` it."""
        attempt = Attempt(
            call.name,
            lease.workflow_id,
            lease.key,
            lease.attempt,
            progress,
            call.headers,
            self._token_secret,
            self._resources,
            self._executor.items,
        )
        activity = self._activities[call.name]
        task = self._held[lease.key] = ActivityTask(
            activity,
            call,
            attempt,
            lease.run,
            lease.deadline,
            pool,
            generation,
            deliver,
            lease.priority,
        )
        pool.capacity.take()
        if pool.capacity.free <= 0:
            pool.sweep_wakeup.expect(FULL_SWEEP_SECONDS)
        size = len(lease.call) + _TASK_OVERHEAD_BYTES
        if blobs := blobs_of(lease.call):
            size += sum(blobs.values())
        task.reserve_bytes(size)
        return task

    def start(self, task: ActivityTask) -> None:
        """Run an admitted task now, or as soon as its pool has a free slot."""
        if task.pool.occupy_slot():
            self._executor.start(task, self._on_stopped)
        else:
            bisect.insort(self._waiting[task.pool], task, key=lambda each: -each.priority)

    def drop(self, task: ActivityTask) -> None:
        """Give up an admitted task that was never started."""
        self._held.forget(task)
        self._release(task)

    def _on_stopped(self, task: ActivityTask) -> None:
        task.pool.vacate_slot()
        self._release(task)
        if waiting := self._waiting[task.pool]:
            self.start(waiting.popleft())

    def _release(self, task: ActivityTask) -> None:
        self._permits.release(task)
        task.pool.capacity.give_back()

    def reserve(
        self,
        new: NewTask,
        call: ActivityScheduled,
        workflow_id: str,
        deliver: Callable[[ActivityTask], None],
    ) -> ActivityTask | None:
        """Admit a task that a turn is scheduling, if this worker can start it right away.

        The turn's commit then asks for the lease. Follow with `committed` or `unreserve`.
        `deliver` receives the finished task, whose outcome goes into the run's next commit.
        """
        pool = self._pool_of.get((new.queue, new.name))
        if pool is None or not pool.has_room_for(new.priority):
            return None
        if self._status.draining or new.key in self._held:
            return None
        lease = LeasedTask(
            new.key, new.run, workflow_id, 1, new.call, new.deadline, None, new.priority
        )
        task = self.admit(pool, lease, call, None, new.generation, deliver)
        self._reserved.add(task)
        return task

    def unreserve(self, reserved: Iterable[ActivityTask]) -> None:
        """Drop reserved tasks whose commit failed, or did not grant their lease."""
        for task in reserved:
            self._reserved.remove(task)
            self.drop(task)

    def committed(
        self,
        finished: Iterable[ActivityTask],
        reserved: Iterable[ActivityTask],
        all_deleted: bool = False,
    ) -> None:
        """After a commit, forget the tasks whose outcomes it stored and start those it leased.

        `all_deleted` says that the commit deleted the row of every finished task.
        """
        for task in finished:
            self._held.forget(task, all_deleted)
        for task in reserved:
            self._reserved.remove(task)
            if self._held.get(task.key) is task:
                self.start(task)
            else:
                self.drop(task)  # The commit was sent twice, and a sweep leased it in between.

    def runs_locally(self, key: str) -> bool:
        """Return whether this task is already running under a lease that a commit took."""
        task = self._held.get(key)
        if task is None or task.generation is None or task.ended:
            return False
        return task in self._executor.running

    def confirmed_tasks(self) -> list[ActivityTask]:
        """Return the held tasks whose lease is known to have been committed."""
        return [task for task in self._held.values() if task not in self._reserved]

    def holds_only(self, tasks: Sequence[ActivityTask]) -> bool:
        """Return whether no activity code is running and no other task is held."""
        return len(self._held) <= len(tasks) and not self._executor.running

    def set_hung(self, pool: SlotPool, count: int) -> None:
        """Tell a pool how many of its activities are hung, and fill the slots that this adds."""
        pool.set_hung(count)
        waiting = self._waiting[pool]
        while waiting and pool.occupy_slot():
            self._executor.start(waiting.popleft(), self._on_stopped)

    def evict(self, tasks: Iterable[ActivityTask]) -> None:
        """Stop those of these tasks that have not ended, with no outcome and no attempt used."""
        for task in tasks:
            if not task.ended:
                task.abandon()
                self._held.forget(task)

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Report no capacity inside the block, so that no source leases more tasks."""
        with contextlib.ExitStack() as stack:
            for pool in self.pools:
                stack.enter_context(pool.capacity.paused())
            yield

    def close(self) -> None:
        """Make sure that the tasks which are waiting for a slot never start."""
        for waiting in self._waiting.values():
            waiting.clear()
