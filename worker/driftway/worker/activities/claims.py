"""Claim tasks from Postgres: those that a stream offers, overdue ones, and poison candidates."""

import asyncio
import math
import time
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import assert_never

from driftway.model.envelopes import SealedError, blobs_of
from driftway.model.events import decode_scheduled
from driftway.model.limits import PRIORITY
from driftway.store.database import Database
from driftway.store.results import LeaseLost
from driftway.store.scan_cursor import ScanCursor
from driftway.store.writes import quarantine, tasks
from driftway.store.writes.tasks import LeasedTask, TaskClaim
from driftway.worker.activities.admission import Admission
from driftway.worker.activities.attempt import ActivityTask
from driftway.worker.activities.permits import Permits
from driftway.worker.activities.reporter import OutcomeReporter
from driftway.worker.activities.slots import SlotPool
from driftway.worker.pacing import FULL_SWEEP_SECONDS
from driftway.worker.status import SessionStatus

_MAX_TASKS_PER_CLAIM = 200
_MAX_OFFERS = 1000
"""Per pool. Older offers are dropped beyond this, and a sweep finds their tasks."""


@dataclass(frozen=True, slots=True)
class _Offers:
    """The task keys that streams have delivered for one pool, and that are not yet claimed."""

    keys: deque[str] = field(default_factory=lambda: deque(maxlen=_MAX_OFFERS))
    pending: asyncio.Event = field(default_factory=asyncio.Event)
    may_claim: asyncio.Event = field(default_factory=asyncio.Event)
    """Clear while a sweep waits for a free slot, as a busy stream would otherwise take them all.
    Also clear while Postgres has a backlog that the stream's tasks must not overtake."""

    def __post_init__(self) -> None:
        self.may_claim.set()


class TaskClaimer:
    """Owns the pending offers, asks Postgres for leases, and passes each lease to `Admission`.

    `Poller` drives the offers and sweeps, and `Isolation` claims poison candidates.
    """

    def __init__(
        self,
        database: Database,
        worker_id: str,
        status: SessionStatus,
        admission: Admission,
        permits: Permits,
        reporter: OutcomeReporter,
        lease_lock: asyncio.Lock,
        capacity_available: asyncio.Event,
    ) -> None:
        self._database = database
        self._worker_id = worker_id
        self._status = status
        self._admission = admission
        self._permits = permits
        self._reporter = reporter
        self._lease_lock = lease_lock
        self._capacity_available = capacity_available
        self.pools = admission.pools
        self._offers = {pool: _Offers() for pool in admission.pools}
        self._swept_at = dict.fromkeys(admission.pools, 0.0)

    @property
    def claiming(self) -> bool:
        """Whether a claim may be in flight."""
        return self._lease_lock.locked()

    def offer(self, queue: str, name: str, keys: Sequence[str]) -> bool:
        """Queue tasks to be claimed. Return False if this worker does not serve the activity."""
        if (pool := self._admission.pool_for(queue, name)) is None:
            return False
        offers = self._offers[pool]
        offers.keys.extend(keys)
        offers.pending.set()
        return True

    async def wait_for_capacity(self, queue: str) -> int:
        """Wait until a pool of this queue has free slots and no offers. Return how many slots."""
        pools = [(pool, offers) for pool, offers in self._offers.items() if queue in pool.queues]
        while (free := max(0 if o.keys else pool.capacity.free for pool, o in pools)) <= 0:
            self._capacity_available.clear()
            await self._capacity_available.wait()
        return free

    async def claim_offers(self, pool: SlotPool) -> None:
        """Claim the pool's offers as slots become free, until cancelled."""
        offers = self._offers[pool]
        while True:
            await offers.pending.wait()
            await pool.capacity.wait()
            await offers.may_claim.wait()
            count = min(pool.capacity.free, len(offers.keys), _MAX_TASKS_PER_CLAIM)
            if keys := [offers.keys.popleft() for _ in range(count)]:
                async with self._lease_lock:
                    claim = await tasks.claim(self._database, self._worker_id, keys)
                    await self._start_claimed(pool, claim)
            if not offers.keys:
                offers.pending.clear()
                self._capacity_available.set()

    async def sweep(
        self, pool: SlotPool, markers: Sequence[str], cursor: ScanCursor
    ) -> float | None:
        """Claim overdue and limited tasks. Return the seconds until more are due, if known."""
        may_claim_offers = self._offers[pool].may_claim
        may_claim_offers.clear()
        # Not every sweep goes first, because a task that stays on its worker is much cheaper.
        pool.sweep_first_at = (
            self._swept_at[pool] + FULL_SWEEP_SECONDS if pool.capacity.free <= 0 else math.inf
        )
        try:
            while True:
                await pool.capacity.wait()
                async with self._lease_lock:
                    if (count := min(pool.capacity.free, _MAX_TASKS_PER_CLAIM)) > 0:
                        claim = await tasks.sweep(
                            self._database,
                            self._worker_id,
                            pool.queues,
                            markers,
                            pool.names,
                            count,
                            cursor,
                        )
                        leases = await self._start_claimed(pool, claim)
                        break
        finally:
            pool.sweep_first_at, self._swept_at[pool] = math.inf, time.monotonic()
        # If the sweep got all that it asked for, more tasks like those may be waiting. Keys take
        # turns, so a task must outrank keyed tasks to pass them.
        filled = leases if len(leases) == count else ()
        pool.min_priority = max(
            (lease.priority + lease.has_run_key for lease in filled), default=-PRIORITY
        )
        if pool.min_priority <= 0:
            may_claim_offers.set()
        if isinstance(claim, LeaseLost):
            return None
        return 0 if claim.tasks else claim.next_due  # It has not looked behind those it found.

    async def claim_poison_tasks(self, pool: SlotPool, keys: list[str]) -> list[ActivityTask]:
        """Lease and admit poison candidates. The caller must start or drop each of them."""
        async with self._lease_lock:
            leased = await quarantine.claim_tasks(self._database, self._worker_id, keys)
            loaded = await tasks.load(self._database, leased) if leased else []
            return await self._admit(pool, loaded)

    async def _start_claimed(
        self, pool: SlotPool, claim: TaskClaim | LeaseLost
    ) -> list[LeasedTask]:
        """Start the claimed tasks, and return their leases."""
        match claim:
            case LeaseLost():
                self._status.end()
                return []
            case TaskClaim():
                if claim.needs_sweep:
                    pool.sweep_wakeup.expect(0)
                if not claim.tasks:
                    return []
                permits = {claimed.key: claimed.permit for claimed in claim.tasks}
                leases = await tasks.load(self._database, list(permits))
                leases.sort(key=lambda lease: -lease.priority)
                for task in await self._admit(pool, leases):
                    if (permit := permits[task.key]) is not None:
                        self._permits.add(task, permit)
                    self._admission.start(task)
                return leases
            case _:
                assert_never(claim)

    async def _admit(self, pool: SlotPool, leases: list[LeasedTask]) -> list[ActivityTask]:
        envelope, admitted, undecodable = self._database.envelope, [], []
        for lease in leases:
            if self._admission.runs_locally(lease.key):
                continue  # Its commit was sent twice, and the second found this very lease.
            try:
                call = decode_scheduled(envelope.open(lease.call))
                progress = None if lease.progress is None else envelope.read_value(lease.progress)
            except SealedError as error:
                undecodable.append((lease, error))
            else:
                task = self._admission.admit(pool, lease, call, progress)
                task.unloaded = blobs_of(lease.call)
                admitted.append(task)
        if undecodable:
            await self._reporter.return_undecodable(undecodable)
        return admitted
