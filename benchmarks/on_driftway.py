"""Driftway: one `dw worker` and one client, both on their defaults."""

from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import ExitStack, asynccontextmanager

from benchmarks import flows
from benchmarks.engine import ORDER, Engine, Goal, count_up, worker
from driftway.client import Client
from driftway.store import schema
from driftway.store.database import Database
from driftway.testing import replay


class Driftway:
    def __init__(self, client: Client, goal: Goal, worker_pid: int) -> None:
        self.pids = {"worker": worker_pid}
        self._client = client
        self._in_sequence = flows.Routed if goal == "routing" else flows.InSequence

    async def in_sequence(self, steps: int) -> int:
        run = await self._client.start(self._in_sequence, ORDER, steps)
        return (await run.result())["n"]

    async def at_once(self, width: int) -> int:
        return await (await self._client.start(flows.AtOnce, ORDER, width)).result()

    async def waiting(self) -> Callable[[], Awaitable[int]]:
        run = await self._client.start(flows.Waiting)

        async def wake() -> int:
            await run.signal(flows.Waiting.place, count_up(ORDER))
            return (await run.result())["n"]

        return wake

    async def recorded(self, steps: int) -> Callable[[], Awaitable[int]]:
        run = await self._client.start(flows.InSequence, ORDER, steps)
        count = (await run.result())["n"]
        history = await run.export()

        async def again() -> int:
            return replay(history, flows.InSequence) * count

        return again


@asynccontextmanager
async def running(database_url: str, redis_url: str, goal: Goal) -> AsyncIterator[Engine]:
    async with Client(database_url=database_url, redis_url=redis_url) as client:
        database = Database(client.settings, retry_seconds=0)
        await schema.migrate(database)
        await database.close()
        servers = {"DW_DATABASE_URL": database_url, "DW_REDIS_URL": redis_url}
        command = ["driftway.cli", "worker", flows.__name__, "--log-level=warning"]
        with ExitStack() as workers:
            first = workers.enter_context(worker(*command, **servers))
            if goal == "routing":
                workers.enter_context(worker(*command, f"--queue={flows.ELSEWHERE}", **servers))
            yield Driftway(client, goal, first.pid)
