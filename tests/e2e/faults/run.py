"""One seeded fault run: drive a workload through faults and a rollout, then check the result."""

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
from tests.e2e.faults.checker import RECORD_WORKERS, Checker
from tests.e2e.faults.faults import Faults, schedule
from tests.e2e.faults.fleet import ROLES, SupervisedWorker, app_of, environment
from tests.e2e.faults.load import Load
from tests.e2e.faults.proxy import Proxy
from tests.space import DW, Space

SAFEGUARDS = {
    "fencing": "AND r.seq = t.seq AND r.read = t.read_from",
    "inbox-counter": "AND (t.status IS NULL OR r.sent = t.read_to)",
}
"""The condition in `commit_turns` that implements each safeguard, which `--without` removes."""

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
    """If no run finishes for this many seconds, stop the workload and check what there is."""


@dataclass
class Report:
    violations: dict[str, list[str]]
    counts: dict[str, int]
    faults: dict[str, int]


async def fault_run(plan, folder, progress_log=lambda line: None):
    """The workers' logs and the log of effects are left in `folder`."""
    async with AsyncExitStack() as stack:
        servers = stack.enter_context(LocalServers())
        space = Space(servers, folder, tidy=False)
        database = Database(load_settings(**space.options), retry_seconds=math.inf)
        stack.push_async_callback(database.close)
        await prepare(space, database, plan.without)
        sockets = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="driftway-")))
        async with AsyncExitStack() as live:
            proxies, urls, fleet = {}, {}, {}
            for name in (*ROLES, "client"):
                proxies[name], urls[name] = await _behind_proxies(live, servers, sockets / name)
            for name in ROLES:
                variables = {f"DW_{key.upper()}": url for key, url in urls[name].items()}
                fleet[name] = await live.enter_async_context(
                    SupervisedWorker(space, name, variables).running()
                )
            client = Client(**space.options | urls["client"], compatibility="a")
            load = Load(await live.enter_async_context(client), plan.seed)
            faults = Faults(space, database, fleet, proxies)
            for supervised in fleet.values():
                await supervised.ready()
            await load.start_approvals(max(plan.workflows // 200, 10))
            await _while_runs_finish(
                _run_workload(plan, space, load, faults, progress_log), load, plan, progress_log
            )
        progress_log("Checking")
        checker = Checker(load, folder)
        await checker.check(database)
    violations = dict(checker.violations)
    if exits := [exit for supervised in fleet.values() for exit in supervised.exits]:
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
    """Make Postgres record what the checker needs, and optionally remove a safeguard."""
    space.servers.postgres.settings = _POSTGRES
    await asyncio.to_thread(space.servers.postgres.stop)
    await asyncio.to_thread(space.servers.postgres.start)
    await space.migrate()
    for statement in RECORD_WORKERS:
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


async def _run_workload(plan, space, load, faults, progress_log):
    """Alternate starts and faults, so that a slow machine gets the same mix as a fast one."""
    in_flight, started_at, started = asyncio.Semaphore(plan.in_flight), time.monotonic(), 0

    async def one(number):
        await load.one(number)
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
            await faults.begin(group, *fault)
            progress = f"{time.monotonic() - started_at:5.0f} s {load.finished:7,} finished"
            progress_log(f"{progress}  fault {position}: {fault[0]} {fault[1]}")
            if position == (plan.faults + 1) // 2:
                group.create_task(_roll_out(space, load))
        await start_up_to(plan.workflows)


async def _roll_out(space, load):
    await _run_command(space, "rollout:promote", "b")
    load.promoted = "b"
    await _run_command(space, "rollout:upgrade", app_of("b"), "--from", "a")
    await load.approve()


async def _run_command(space, *words):
    """Run a command as an operator would in an outage: retry it until it succeeds."""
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


async def _while_runs_finish(work, load, plan, progress_log):
    task, seen, since = asyncio.create_task(work), -1, 0.0
    try:
        while not task.done():
            if load.finished != seen:
                seen, since = load.finished, time.monotonic()
            elif time.monotonic() - since > plan.patience:
                progress_log(f"No run has finished for {plan.patience:g} s")
                return
            await asyncio.wait([task], timeout=1)
        task.result()
    finally:
        task.cancel()
        await asyncio.wait([task])
