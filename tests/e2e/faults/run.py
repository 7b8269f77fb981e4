"""One seeded run: a workload, through faults and a rollout, and then the checker."""

import asyncio
import math
import tempfile
import time
from contextlib import AsyncExitStack
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import parse_qs, urlsplit

from driftway.client import Client
from driftway.devserver import LocalServers
from driftway.model.config.settings import load_settings
from driftway.store.database import Database
from tests.e2e.faults.checker import WITNESS, Checker
from tests.e2e.faults.faults import Faults, schedule
from tests.e2e.faults.fleet import ROLES, Post, app_of, environment
from tests.e2e.faults.load import Load
from tests.e2e.faults.proxy import Proxy
from tests.space import DW, Space

SAFEGUARDS = {
    "fencing": "AND r.seq = t.seq AND r.read = t.read_from",
    "inbox-counter": "AND (t.status IS NULL OR r.sent = t.read_to)",
}
"""The condition in the routine `commit_turns` that each one is."""

WORKERS_LIVE = "no worker ends by itself"

_POSTGRES = {
    "track_commit_timestamp": "on",
    "max_wal_size": "128MB",  # It bounds the time that each recovery takes.
}
_ROUTINE = "SELECT pg_get_functiondef('driftway.commit_turns_{{hash}}'::regproc)"
_SOCKET = ".s.PGSQL.5432"


@dataclass
class Plan:
    seed: int
    workflows: int
    faults: int
    in_flight: int
    without: str | None = None
    patience: float = 90
    """Seconds with no run finishing, after which the checker is given what there is."""


@dataclass
class Report:
    violations: dict[str, list[str]]
    counts: dict[str, int]
    faults: dict[str, int]


async def fault_run(plan, folder, say=lambda line: None):
    """The workers' logs and the log of effects are left in `folder`."""
    async with AsyncExitStack() as stack:
        servers = stack.enter_context(LocalServers())
        space = Space(servers, folder, tidy=False)
        database = Database(load_settings(**space.options), retry_seconds=math.inf)
        stack.push_async_callback(database.close)
        await prepare(space, database, plan.without)
        sockets = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="driftway-")))
        async with AsyncExitStack() as live:
            proxies, urls, posts = {}, {}, {}
            for name in (*ROLES, "client"):
                proxies[name], urls[name] = await _behind_proxies(live, servers, sockets / name)
            for name in ROLES:
                variables = {f"DW_{key.upper()}": url for key, url in urls[name].items()}
                posts[name] = await live.enter_async_context(Post(space, name, variables).staffed())
            client = Client(**space.options | urls["client"], compatibility="a")
            load = Load(await live.enter_async_context(client), plan.seed)
            faults = Faults(space, database, posts, proxies)
            for post in posts.values():
                await post.ready()
            await load.start_approvals(max(plan.workflows // 200, 10))
            await _while_runs_finish(_direct(plan, space, load, faults, say), load, plan, say)
        say("Checking")
        checker = Checker(load, folder)
        await checker.check(database)
    violations = dict(checker.violations)
    if exits := [exit for post in posts.values() for exit in post.exits]:
        violations[WORKERS_LIVE] = exits
    counts = {
        "acknowledged starts": len(load.acknowledged),
        "starts in doubt": load.in_doubt,
        **checker.counts,
        "leases lost while frozen": faults.leases_lost,
        "replies lost after a commit": sum(pair[0].lost_replies for pair in proxies.values()),
    }
    return Report(violations, counts, dict(faults.done))


async def prepare(space, database, without=None):
    """Have Postgres keep what the checker needs."""
    space.servers.postgres.settings = _POSTGRES
    await asyncio.to_thread(space.servers.postgres.stop)
    await asyncio.to_thread(space.servers.postgres.start)
    await space.migrate()
    for statement in WITNESS:
        await database.fetch(statement)
    if without is not None:
        [(routine,)] = await database.fetch(_ROUTINE)
        assert routine.count(SAFEGUARDS[without]) == 1, f"commit_turns has changed: {without}"
        await database.fetch(routine.replace(SAFEGUARDS[without], ""))


async def _behind_proxies(stack, servers, folder):
    folder.mkdir()
    [host] = parse_qs(urlsplit(servers.database_url).query)["host"]
    redis = urlsplit(servers.redis_url).path
    proxies = Proxy(folder / _SOCKET, Path(host, _SOCKET)), Proxy(folder / "redis", redis)
    for proxy in proxies:
        await stack.enter_async_context(proxy)
    return proxies, {
        "database_url": servers.database_url.replace(host, str(folder)),
        "redis_url": f"unix://{folder / 'redis'}",
    }


async def _direct(plan, space, load, faults, say):
    """Starts and faults take turns, so a slow machine gets the same mix as a fast one."""
    room, begun, started = asyncio.Semaphore(plan.in_flight), time.monotonic(), 0

    async def one(number):
        await load.one(number)
        room.release()

    async with asyncio.TaskGroup() as group:

        async def start_up_to(count):
            nonlocal started
            while started < count:
                await room.acquire()
                group.create_task(one(started))
                started += 1

        for place, fault in enumerate(schedule(plan.seed, plan.faults), 1):
            await start_up_to(plan.workflows * place // (plan.faults + 1))
            await faults.begin(group, *fault)
            progress = f"{time.monotonic() - begun:5.0f} s {load.finished:7,} finished"
            say(f"{progress}  fault {place}: {fault[0]} {fault[1]}")
            if place == (plan.faults + 1) // 2:
                group.create_task(_roll_out(space, load))
        await start_up_to(plan.workflows)


async def _roll_out(space, load):
    await _operate(space, "rollout:promote", "b")
    load.promoted = "b"
    await _operate(space, "rollout:upgrade", app_of("b"), "--from", "a")
    await load.approve()


async def _operate(space, *words):
    """Run a command as an operator would in an outage: again, until it works."""
    for _ in range(60):
        process = await asyncio.create_subprocess_exec(
            *DW,
            *words,
            cwd=space.folder,
            env=environment(space, marker="b"),
            stdout=asyncio.subprocess.PIPE,
            stderr=asyncio.subprocess.STDOUT,
        )
        output, _ = await process.communicate()
        with (space.folder / "operator.log").open("ab") as log:
            log.write(output)
        if process.returncode == 0:
            return
        assert process.returncode in (1, 3), output.decode()
        await asyncio.sleep(0.5)
    raise AssertionError(f"dw {words[0]} never worked: {output.decode()}")


async def _while_runs_finish(work, load, plan, say):
    task, seen, since = asyncio.create_task(work), -1, 0.0
    try:
        while not task.done():
            if load.finished != seen:
                seen, since = load.finished, time.monotonic()
            elif time.monotonic() - since > plan.patience:
                say(f"No run has finished for {plan.patience:g} s")
                return
            await asyncio.wait([task], timeout=1)
        task.result()
    finally:
        task.cancel()
        await asyncio.wait([task])
