"""Claim tasks from Postgres: those that a stream offers, overdue ones, and poison candidates."""

import asyncio
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import assert_never

from driftway.model.envelopes import SealedError, blobs_of
from driftway.model.events import decode_scheduled
from driftway.store.database import Database
from driftway.store.results import LeaseLost
from driftway.store.scan_cursor import ScanCursor
from driftway.store.writes import quarantine, tasks
from driftway.store.writes.tasks import TaskClaim
from driftway.worker.activities.admission import Admission
from driftway.worker.activities.attempt import ActivityTask
from driftway.worker.activities.permits import Permits
from driftway.worker.activities.reporter import OutcomeReporter
from driftway.worker.activities.slots import SlotPool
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
    """Clear while a sweep waits for a free slot. A busy stream would otherwise take them all."""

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
                        return await self._start_claimed(pool, claim)
        finally:
            may_claim_offers.set()

    async def claim_poison_tasks(self, pool: SlotPool, keys: list[str]) -> list[ActivityTask]:
        """Lease and admit poison candidates. The caller must start or drop each of them."""
        async with self._lease_lock:
            leased = await quarantine.claim_tasks(self._database, self._worker_id, keys)
            return await self._load_and_admit(pool, leased) if leased else []

    async def _start_claimed(self, pool: SlotPool, claim: TaskClaim | LeaseLost) -> float | None:
        """Start the claimed tasks. Return the seconds until more are due, if known."""
        match claim:
            case LeaseLost():
                self._status.end()
                return None
            case TaskClaim():
                if claim.needs_sweep:
                    pool.sweep_wakeup.expect(0)
                if not claim.tasks:
                    return claim.next_due
                permits = {claimed.key: claimed.permit for claimed in claim.tasks}
                for task in await self._load_and_admit(pool, list(permits)):
                    if (permit := permits[task.key]) is not None:
                        self._permits.add(task, permit)
                    self._admission.start(task)
                return 0  # A sweep that finds tasks has not looked at those behind them.
            case _:
                assert_never(claim)

    async def _load_and_admit(self, pool: SlotPool, keys: list[str]) -> list[ActivityTask]:
        envelope, admitted, undecodable = self._database.envelope, [], []
        for lease in await tasks.load(self._database, keys):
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
