"""The fault run on replicated servers: kill, freeze and switch their leaders under load."""

import asyncio
import itertools
import random
import statistics
import time
from collections import Counter, defaultdict
from contextlib import asynccontextmanager

import anyio
import httpx

from driftway.devserver import ServerUrls
from tests.e2e.deployments.setups import new_site
from tests.e2e.faults.fleet import ROLES
from tests.e2e.faults.ha.machine import eventually
from tests.e2e.faults.ha.patroni import Patroni
from tests.e2e.faults.ha.redis_groups import Cluster, Sentinel

RESUME_SECONDS = 5
RESUMES = f"work resumes within {RESUME_SECONDS} s of each promotion"
REDIS_GROUPS = {"sentinel": Sentinel, "cluster": Cluster}

_STARTS_PER_SECOND = 10
_LARGE_EVERY = 40
_LEDGERS = 30
_GIVE_UP_SECONDS = 60
# Runs of these types never wait for a message, or for more than a moment.
_NOT_RESUMED = """
SELECT FROM driftway.runs r
LEFT JOIN driftway.history h ON h.run_id = r.id AND h.seq = r.seq
WHERE r.closed_at IS NULL AND r.type IN ('Chain', 'Fan', 'Booking', 'Bulk')
  AND coalesce(pg_xact_commit_timestamp(h.xmin), r.started_at) < to_timestamp($1)
"""


def schedule(seed, count, kinds, targets):
    """Return each fault's kind, target and seconds. The targets take turns."""
    rng, plan = random.Random(seed), []
    while len(plan) < count:
        orders = [[(kind, target) for kind in rng.sample(kinds, len(kinds))] for target in targets]
        plan += [(*fault, rng.uniform(1, 2)) for row in zip(*orders, strict=True) for fault in row]
    return plan[:count]


class Failovers:
    """The scenario of `scripts/faults --ha`, which `fault_run` drives.

    One leader is down at a time, so that each pause in the work has one cause. A former leader
    rejoins while the other server has its fault.
    """

    def __init__(self, *, synchronous, redis, kinds, targets):
        replication = "synchronous" if synchronous else "asynchronous"
        self.title = f"Patroni with {replication} replicas, and Redis {redis.title()}"
        self.done = Counter()
        self.violations = {RESUMES: []}
        self._synchronous = synchronous
        self._redis_group = REDIS_GROUPS[redis]
        self._kinds = kinds
        self._targets = targets
        self._resumed_after = defaultdict(list)

    @asynccontextmanager
    async def servers(self, folder):
        with new_site() as site:
            async with httpx.AsyncClient(trust_env=False) as http:
                self._postgres = Patroni(site, folder, http, self._synchronous)
                redis = self._redis_group(site, folder)
                self._groups = {group.name: group for group in (self._postgres, redis)}
                async with asyncio.TaskGroup() as starting:
                    for group in self._groups.values():
                        starting.create_task(group.start())
                yield ServerUrls(self._postgres.url, redis.url)

    async def urls_for(self, name, stack):
        return {}

    def worker_options(self):
        # The default TTL, so that the workers and their caches outlive each failover.
        return {"ttl": None, "own_queue": True}

    def counts(self):
        counts = {}
        for target, seconds in self._resumed_after.items():
            for name, pick in (("median", statistics.median), ("longest", max)):
                what = f"ms from a promotion of {target} to resumed work, {name}"
                counts[what] = round(1000 * pick(seconds))
        return counts

    async def drive(self, run):
        self._load, self._database = run.load, run.database
        plan, stop = run.plan, asyncio.Event()
        await self._time_to_resume(time.time())  # The first calls open connections.
        async with asyncio.TaskGroup() as group:
            group.create_task(self._start_runs(group, plan.in_flight, stop))
            for number in range(_LEDGERS):
                group.create_task(run.load.keep_ledger(number, stop))
            await asyncio.sleep(2)
            for position, (kind, target, seconds) in enumerate(
                schedule(plan.seed, plan.faults, self._kinds, self._targets), 1
            ):
                resumed, parts = await self._fail_over(group, self._groups[target], kind, seconds)
                self.done[f"{kind} {target}"] += 1
                self._resumed_after[target].append(resumed)
                detail = ", ".join(f"{part} {parts[part]:.1f}" for part in parts)
                outcome = (
                    f"fault {position}: {kind} {target}, resumed in {resumed:.1f} s ({detail})"
                )
                run.log(outcome)
                if resumed > RESUME_SECONDS:
                    self.violations[RESUMES].append(outcome)
                if position == (plan.faults + 1) // 2:
                    await self._postgres.healthy_leader()  # A lost promotion would not be retried.
                    # An upgrade would refuse the runs that a missing safeguard has corrupted.
                    await (run.load.approve() if plan.without else run.roll_out())
            stop.set()

    async def _start_runs(self, group, limit, stop):
        """Start runs at a steady rate, which leaves the servers the CPU for their elections."""
        in_flight = asyncio.Semaphore(limit)
        for number in itertools.count():
            await in_flight.acquire()
            if stop.is_set():
                return
            one = self._load.one if number % _LARGE_EVERY else self._load.one_large
            group.create_task(one(number)).add_done_callback(lambda _: in_flight.release())
            await asyncio.sleep(1 / _STARTS_PER_SECOND)

    async def _fail_over(self, tasks, group, kind, seconds):
        """Replace the group's leader, and time the work's resumption from the promotion."""
        leader, loss = await group.healthy_leader(), None
        if kind == "switch":
            tasks.create_task(group.switch(leader))
        elif group is self._postgres:
            # First let the leader get ahead, as it does when its disk or network starts to fail.
            replicated_at = await group.stop_replication(leader)
            loss = self._load.losses.begin(replicated_at) if group.loses_writes else None
            await asyncio.sleep(seconds)
            await self._take_down(leader, kind)
            # One freeze lasts the whole TTL, so that timeouts and backoff have time to grow.
            if kind == "kill" or self.done["freeze postgres"]:
                await asyncio.sleep(seconds)
                await group.expire_leader()
        else:
            await self._take_down(leader, kind)
        promoted_at = await self._promotion(group, leader)
        if loss:
            loss.end = promoted_at
        resumed = await self._time_to_resume(promoted_at)
        if kind == "kill":
            leader.start()
        elif kind == "freeze" and loss:
            # It wakes up as a second primary, and whatever it then accepts is rewound.
            loss = self._load.losses.begin(time.time())
            leader.thaw()
            await group.demoted(leader)
            loss.end = time.time()
        elif kind == "freeze":
            leader.thaw()
        return resumed

    async def _take_down(self, leader, kind):
        if kind == "kill":
            await leader.kill()
        else:
            leader.freeze()

    async def _promotion(self, group, old):
        """Wait for a new leader. Return the last time at which there was none, to be strict."""
        polls = [time.time()]

        async def promoted():
            polls.append(time.time())
            return await group.successor(old)

        await eventually(promoted, f"a successor to {old.name}", 0.05)
        return polls[-2]

    async def _time_to_resume(self, since):
        """Wait until each worker has finished a new run, and each open run has moved.

        Return the seconds that each part of that took, and the whole.
        """
        seconds = {}

        def note(part):
            seconds[part] = time.time() - since

        async def open_runs_move():
            while await self._database.fetch(_NOT_RESUMED, since):
                await asyncio.sleep(0.2)
            note("open runs")

        with anyio.move_on_after(_GIVE_UP_SECONDS):
            probes = (self._load.probe(name, role.build, note) for name, role in ROLES.items())
            await asyncio.gather(open_runs_move(), *probes)
        return time.time() - since, seconds
