"""The fault run on one Postgres and one Redis, which each process reaches through proxies."""

import asyncio
import tempfile
from contextlib import asynccontextmanager
from pathlib import Path
from urllib.parse import parse_qs, urlsplit

from driftway.devserver import LocalServers
from tests.e2e.faults.checker import POSTGRES_SETTINGS
from tests.e2e.faults.faults import Faults, schedule
from tests.e2e.faults.proxy import Proxy

_SOCKET = ".s.PGSQL.5432"


async def configure(postgres):
    """Make a local Postgres record what the checker needs."""
    postgres.settings = POSTGRES_SETTINGS
    await asyncio.to_thread(postgres.stop)
    await asyncio.to_thread(postgres.start)


class SingleServers:
    """The scenario of `scripts/faults`, which `fault_run` drives."""

    title = "One Postgres and one Redis"

    def __init__(self):
        self.violations = {}
        self._proxies = {}

    @asynccontextmanager
    async def servers(self, folder):
        with LocalServers() as servers, tempfile.TemporaryDirectory(prefix="driftway-") as sockets:
            await configure(servers.postgres)
            self._servers, self._sockets = servers, Path(sockets)
            yield servers

    async def urls_for(self, name, stack):
        servers, folder = self._servers, self._sockets / name
        folder.mkdir()
        [host] = parse_qs(urlsplit(servers.database_url).query)["host"]
        redis = urlsplit(servers.redis_url).path
        proxies = Proxy(folder / _SOCKET, Path(host, _SOCKET)), Proxy(folder / "redis", redis)
        self._proxies[name] = [await stack.enter_async_context(proxy) for proxy in proxies]
        return {
            "database_url": servers.database_url.replace(host, str(folder)),
            "redis_url": f"unix://{folder / 'redis'}",
        }

    def worker_options(self):
        return {}

    @property
    def done(self):
        return self._faults.done

    def counts(self):
        lost_replies = sum(postgres.lost_replies for postgres, _ in self._proxies.values())
        return {
            "leases lost while frozen": self._faults.leases_lost,
            "replies lost after a commit": lost_replies,
        }

    async def drive(self, run):
        """Alternate starts and faults, so that a slow machine gets the same mix as a fast one."""
        plan, started = run.plan, 0
        in_flight = asyncio.Semaphore(plan.in_flight)
        self._faults = Faults(run.space, run.database, run.fleet, self._proxies)

        async def one(number):
            await run.load.one(number)
            in_flight.release()

        async with asyncio.TaskGroup() as group:

            async def start_up_to(count):
                nonlocal started
                while started < count:
                    await in_flight.acquire()
                    group.create_task(one(started))
                    started += 1

            for position, fault in enumerate(schedule(plan.seed, plan.faults), 1):
                await start_up_to(plan.workflows * position // (plan.faults + 1))
                await self._faults.begin(group, *fault)
                run.log(f"fault {position}: {fault[0]} {fault[1]}")
                if position == (plan.faults + 1) // 2:
                    group.create_task(run.roll_out())
            await start_up_to(plan.workflows)
