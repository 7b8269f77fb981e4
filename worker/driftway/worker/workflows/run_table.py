"""The runs that a worker is working on, and the queues in which they wait for a load or a turn."""

import contextlib
from collections import deque
from collections.abc import Iterator

from msgspec import Struct

from driftway.routing.publisher import Publisher
from driftway.store.results import RunReady
from driftway.store.writes.workers import Rank, WorkerInfo
from driftway.worker.activities.attempt import ActivityTask
from driftway.worker.memory_budget import MemoryBudget
from driftway.worker.pacing import FULL_SWEEP_SECONDS, Capacity, Wakeup
from driftway.worker.status import SessionStatus
from driftway.worker.workflows.batch_queue import BatchQueue
from driftway.worker.workflows.cache import CachedRun, RunCache
from driftway.worker.workflows.state import LOADING, READY, RunStateMachine

MAX_RUNS_IN_FLIGHT = 1000
MAX_LONG_REPLAYS = 16
"""The limit on runs whose histories take several pages and that are being replayed at once."""


class LocalResult(Struct, frozen=True, gc=False):
    """A finished local activity, with the number and id of the turn that scheduled it."""

    seq: int
    turn_id: int
    task: ActivityTask


class InFlightRun(RunStateMachine[LocalResult]):
    """A run's state machine, with the memory that the run holds. It is in one batch at a time."""

    __slots__ = ("cached", "id", "is_new", "loaded_bytes", "rank")

    def __init__(self, id: str, cached: CachedRun | None) -> None:
        super().__init__()
        self.id = id
        self.cached = cached
        self.is_new = False
        """Whether it was woken as a new start, and has had no turn since."""
        self.loaded_bytes = 0
        self.rank: Rank | None = None
        """Known from the sweep that claimed the run, or else once its row is loaded."""
        if cached is not None:
            self.read_rank(cached)

    def read_rank(self, cached: CachedRun) -> None:
        row = cached.row
        if row.priority or row.limit_key:
            self.rank = Rank(row.priority, row.limit_key)

    def discard_cached(self) -> None:
        if self.cached is not None:
            self.cached.discard()
            self.cached = None


class RunTable:
    """Owns the in-flight runs, the cache of idle ones, and the limits on both.

    The poller, the dispatcher and the query executor `wake` runs here, and local activities
    `deliver` their results. `WorkflowProcessor` consumes the three `to_` queues, and calls
    `schedule` whenever a run is back in the state `IDLE`.
    """

    def __init__(
        self,
        worker: WorkerInfo,
        status: SessionStatus,
        publisher: Publisher,
        cache_size: int,
        memory: MemoryBudget,
    ) -> None:
        self._worker = worker
        self._status = status
        self._publisher = publisher
        self._runs: dict[str, InFlightRun] = {}
        self._cache = RunCache(cache_size, memory.cache)
        self.memory = memory
        self._replaying: set[InFlightRun] = set()
        self._waiting_to_replay: deque[InFlightRun] = deque()
        self._postponed: dict[str, bool] | None = None
        """While paused: the runs that were woken, and whether each wake-up was forced."""
        self.caching = cache_size > 0
        self.to_load: BatchQueue[InFlightRun] = BatchQueue()
        self.to_replay: BatchQueue[InFlightRun] = BatchQueue()
        """Runs with loaded history that there was no time to replay with the rest of the batch."""
        self.to_advance: BatchQueue[InFlightRun] = BatchQueue(consumers=2)
        self.capacity = Capacity(MAX_RUNS_IN_FLIGHT)
        self.load_budget = Capacity(memory.batch)
        """For data that has been loaded and whose turn is not yet committed."""
        self._blob_budget = Capacity(memory.blob_loads)
        self._blob_charges: dict[InFlightRun, int] = {}
        self._max_charge = memory.batch // 2
        self.total_added = 0
        """How many times a run has entered the table."""
        self.sweep_wakeup = Wakeup()
        """Wakes the sweep when a timer that this worker committed is due."""

    @property
    def idle(self) -> bool:
        return not self._runs

    def accept(self, ready: RunReady) -> bool:
        """Wake the run if this worker should take it. Return False to leave it to the streams."""
        if self._status.draining:
            return False
        worker = self._worker
        has_room = self.capacity.free > 0 and bool(worker.workflows)
        served = has_room and worker.serves(ready.queue, ready.marker)
        if ready.by_sweep:
            if served:
                self.sweep_wakeup.expect(0)
            return False
        if accepted := served or ready.run in self._runs or ready.run in self._cache:
            self.wake(ready.run, is_new=ready.is_new)
        return accepted

    def wake(
        self, id: str, forced: bool = False, is_new: bool = False, rank: Rank | None = None
    ) -> None:
        """Load the run and take a turn if it has input, or in any case if `forced`."""
        if (run := self._runs.get(id)) is not None:
            run.wake(forced)
        elif (postponed := self._postponed) is None:
            run = self._add(id)
            run.is_new, run.rank = is_new, rank or run.rank
            run.wake(forced)
            self._enqueue(run, accepting=True)
        elif len(postponed) < MAX_RUNS_IN_FLIGHT:  # A sweep finds the rest.
            postponed[id] = forced or postponed.get(id, False)

    def deliver(self, seq: int, turn_id: int, task: ActivityTask) -> None:
        """Take the outcome of a local activity, to be stored by the run's next commit."""
        result = LocalResult(seq, turn_id, task)
        if (run := self._runs.get(task.run)) is not None:
            run.add_result(result)
        else:
            run = self._add(task.run)
            run.add_result(result)
            self._enqueue(run, accepting=True)

    def isolate(self, id: str) -> None:
        """Take a turn of a poison candidate, even while the table is paused."""
        known = self._runs.get(id)
        run = known or self._add(id)
        run.isolate()
        if known is None:
            self._enqueue(run, accepting=True)

    def is_isolated(self, id: str) -> bool:
        return id in self._runs and self._runs[id].isolated

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Postpone wake-ups, and release each in-flight run once its results are committed."""
        postponed = self._postponed = {}
        try:
            with self.capacity.paused():
                yield
        finally:
            self._postponed = None
        for id, forced in postponed.items():
            self.wake(id, forced)

    def schedule(self, run: InFlightRun) -> None:
        """Free an idle run's load budget and replay slot. Then queue the run, or release it."""
        if run.loaded_bytes or self._replaying:
            self._charge(run, 0)
            self._replaying.discard(run)
            self._resume_replays()
        if self._blob_charges:
            self._release_blobs(run)
        run.is_new = False
        paused = self._postponed is not None and not run.isolated
        self._enqueue(run, accepting=not (paused or self._status.draining))

    def load_next_page(self, run: InFlightRun) -> None:
        """Continue a replay that needs more history, now or when a replay slot is free."""
        self._release_blobs(run)
        self._charge(run, 0)
        if len(self._replaying) < MAX_LONG_REPLAYS:
            self._replaying.add(run)
        # The replay that is furthest along goes on, however large it is.
        furthest = max(self._replaying, key=_history_bytes)
        if run is not furthest and self._replayed_bytes() > self.memory.replays:
            self._replaying.discard(run)
        has_slot = run in self._replaying
        run.found_more_history(has_replay_slot=has_slot)
        if has_slot:
            self.to_load.add(run)
        else:
            run.discard_cached()  # A thousand half-replayed runs could use any amount of memory.
            self._waiting_to_replay.append(run)

    async def reserve_blobs(self, run: InFlightRun, size: int) -> None:
        """Wait for memory for the blobs of a run's next turns, in place of those that it had."""
        self._release_blobs(run)
        await self._blob_budget.wait()
        # Less than all of the budget, so that one large value does not stop every other load.
        self._blob_charges[run] = charge = min(size, self.memory.blob_loads * 3 // 4)
        self._blob_budget.take(charge)

    def _release_blobs(self, run: InFlightRun) -> None:
        if (charge := self._blob_charges.pop(run, None)) is not None:
            self._blob_budget.give_back(charge)
            if run.cached is not None and run.cached.large is not None:
                run.cached.large.unload()

    def replay_later(self, run: InFlightRun, loaded_bytes: int) -> None:
        self._charge(run, loaded_bytes)
        self.to_replay.add(run)

    def load_again(self, run: InFlightRun) -> None:
        """Fetch the turns that other workers have committed during a long replay."""
        self._release_blobs(run)
        self._charge(run, 0)
        run.found_more_history(has_replay_slot=True)
        self.to_load.add(run)

    def mark_ready(self, run: InFlightRun, loaded_bytes: int, inbox_complete: bool) -> None:
        run.caught_up(inbox_complete=inbox_complete)
        self._charge(run, loaded_bytes)
        if run.cached is not None:
            run.read_rank(run.cached)
        self.to_advance.add(run, run.is_new, run.rank)

    def close(self) -> None:
        for run in self._runs.values():
            run.discard_cached()
        self._cache.clear()

    def _charge(self, run: InFlightRun, loaded_bytes: int) -> None:
        # At most half of the budget, so that one large run does not stop every other load.
        charge = min(loaded_bytes, self._max_charge)
        self.load_budget.give_back(run.loaded_bytes - charge)
        run.loaded_bytes = charge

    def _add(self, id: str) -> InFlightRun:
        run = self._runs[id] = InFlightRun(id, self._cache.take(id))
        self.capacity.free -= 1
        if self.capacity.free == 0:
            self.sweep_wakeup.expect(FULL_SWEEP_SECONDS)
        self.total_added += 1
        return run

    def _enqueue(self, run: InFlightRun, accepting: bool) -> None:
        current = run.cached is not None and not run.cached.needs_load
        state = run.schedule(cached=current, accepting=accepting)
        if state is READY:
            self.to_advance.add(run, False, run.rank)
        elif state is LOADING:
            self.to_load.add(run, run.is_new, run.rank)
        else:
            self._release(run)

    def _release(self, run: InFlightRun) -> None:
        cached = run.cached
        del self._runs[run.id]
        self.capacity.give_back()
        if run.woken and not self._status.draining:
            self.wake(run.id, run.forced)  # The table is paused, so this postpones the wake-up.
        elif run.woken and cached is not None:
            self._publisher.publish(cached.row.queue, cached.row.marker, run.id)
        if cached is not None:
            self._cache.keep(cached)

    def _replayed_bytes(self) -> int:
        return sum(map(_history_bytes, self._replaying))

    def _resume_replays(self) -> None:
        if self._waiting_to_replay and self._replayed_bytes() > self.memory.replays // 2:
            return
        while self._waiting_to_replay and len(self._replaying) < MAX_LONG_REPLAYS:
            run = self._waiting_to_replay.popleft()
            run.resume_replay()
            self._replaying.add(run)
            self.to_load.add(run)


def _history_bytes(run: InFlightRun) -> int:
    return 0 if run.cached is None else run.cached.size
