"""The faults. Each is injected, lasts a while, and then leaves the system to recover."""

import asyncio
import contextlib
import random
import signal
from collections import Counter, defaultdict

import anyio

from driftway.client.connection import RETRY_SECONDS
from tests.e2e.faults.fleet import ROLES, TTL

_CLIENT = "client"
_LEASED = "SELECT FROM driftway.workers WHERE name LIKE '%:' || $1"

_WORKERS, _EVERYONE = list(ROLES), [*ROLES, _CLIENT]
_ON_DEFAULT_QUEUE = [name for name, role in ROLES.items() if "default" in role.queues]
TARGETS = {
    "kill": _WORKERS,
    "freeze": _WORKERS,
    "flush_redis": ["redis"],
    "restart_redis": ["redis"],
    "fill_redis": ["redis"],
    "remove_redis": ["redis"],
    "crash_postgres": ["postgres"],
    "cut": _EVERYONE,
    "stall": _EVERYONE,
    "lose_worker_replies": _ON_DEFAULT_QUEUE,
    "lose_client_replies": [_CLIENT],
}


def schedule(seed, count):
    """Return each fault's kind, target and seconds. Every kind occurs before any repeats."""
    rng, plan = random.Random(seed), []
    while len(plan) < count:
        for kind in rng.sample(list(TARGETS), len(TARGETS)):
            # These two outlast a timeout, so they are slow and are scheduled rarely.
            if len(plan) % 50 == 25:
                plan.append(("silence", rng.choice(_WORKERS), 0))
            if len(plan) % 100 == 60:
                plan.append(("remove_postgres", "postgres", RETRY_SECONDS + 3))
            plan.append((kind, rng.choice(TARGETS[kind]), rng.uniform(0.3, 1.5 * TTL)))
    return plan[:count]


class Faults:
    """Faults overlap, unless they have the same target."""

    def __init__(self, space, database, fleet, proxies):
        self.done = Counter()
        self.leases_lost = 0
        self._space = space
        self._database = database
        self._fleet = fleet
        self._proxies = proxies
        """For each worker and the client: its proxy to Postgres and its proxy to Redis."""
        self._target_locks = defaultdict(asyncio.Lock)

    async def begin(self, group, kind, target, seconds):
        async def last():
            await getattr(self, kind)(target, seconds)
            self.done[kind] += 1
            self._target_locks[target].release()

        await self._target_locks[target].acquire()
        group.create_task(last())

    async def kill(self, name, seconds):
        supervised = self._fleet[name]
        supervised.worker.kill()
        supervised.replace()
        await supervised.ready()

    async def freeze(self, name, seconds):
        worker = self._fleet[name].worker
        worker.send(signal.SIGSTOP)
        with anyio.move_on_after(30):
            while await self._database.fetch(_LEASED, str(worker.process.pid)):
                await asyncio.sleep(0.2)
            self.leases_lost += 1
        await asyncio.sleep(0.3)  # Other workers advance its runs, so its copies go stale.
        worker.send(signal.SIGCONT)

    def _redis_command(self, *command):
        with self._space.redis() as server:
            server.execute_command(*command)

    async def flush_redis(self, _, seconds):
        for _ in range(5):
            self._redis_command("FLUSHALL")
            await asyncio.sleep(0.05)

    async def fill_redis(self, _, seconds):
        self._redis_command("CONFIG", "SET", "maxmemory", 1)
        await asyncio.sleep(seconds)
        self._redis_command("CONFIG", "SET", "maxmemory", 0)

    async def remove_redis(self, _, seconds):
        await asyncio.to_thread(self._space.servers.redis.stop)
        await asyncio.sleep(seconds)
        await asyncio.to_thread(self._space.servers.redis.start)

    async def restart_redis(self, name, seconds):
        await self.remove_redis(name, 0)

    async def remove_postgres(self, _, seconds):
        await asyncio.to_thread(self._space.servers.postgres.stop, immediate=True)
        await asyncio.sleep(seconds)
        await asyncio.to_thread(self._space.servers.postgres.start)

    async def crash_postgres(self, name, seconds):
        await self.remove_postgres(name, seconds / 3)

    async def cut(self, name, seconds):
        for _ in range(3):
            for proxy in self._proxies[name]:
                proxy.cut()
            await asyncio.sleep(0.1)

    async def stall(self, name, seconds):
        await asyncio.gather(*(proxy.stall(seconds) for proxy in self._proxies[name]))

    async def silence(self, name, seconds):
        for proxy in self._proxies[name]:
            proxy.silence()

    async def lose_worker_replies(self, name, seconds):
        proxy = self._proxies[name][0]
        # One at a time, or they would all hit the retries of one statement.
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(5):
                for _ in range(8):
                    proxy.replies_to_lose = 1
                    while proxy.replies_to_lose:
                        await asyncio.sleep(0.01)
                    await asyncio.sleep(0.1)

    lose_client_replies = lose_worker_replies
