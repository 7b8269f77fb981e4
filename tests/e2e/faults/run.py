"""One seeded fault run: drive a workload through faults and a rollout, then check the result."""

import asyncio
import math
import time
from collections.abc import Callable
from contextlib import AsyncExitStack
from dataclasses import dataclass, field

import anyio

from driftway.client import Client
from driftway.model.config.settings import load_settings
from driftway.store.database import Database
from tests.e2e.faults.checker import RECORD_WORKERS, RULES, Checker
from tests.e2e.faults.fleet import DIES_WITH_US, ROLES, SupervisedWorker, app_of, environment
from tests.e2e.faults.load import Load
from tests.space import DW, Space

SAFEGUARDS = {
    "fencing": ("commit_turns", "r.seq = t.seq AND r.read = t.read_from"),
    "inbox-counter": ("commit_turns", "t.status IS NULL OR r.sent = t.read_to"),
    "turn-identity": ("is_same_write", "_stored IS NOT DISTINCT FROM _seen"),
}
"""The routine and the condition that implement each safeguard. `--without` makes it always true."""

WORKERS_LIVE = "no worker ends by itself"
NEVER_STALLS = "the workload runs to its end"

_PREPARE_SECONDS = 120
_CHECK_SECONDS = 1800
_ROUTINE = "SELECT pg_get_functiondef('driftway.%s_{{hash}}'::regproc)"
_ANY_OPEN = "SELECT FROM driftway.runs WHERE status = 'running' AND block IS NULL LIMIT 1"


@dataclass
class Plan:
    seed: int
    workflows: int
    faults: int
    in_flight: int
    without: str | None = None
    patience: float = 90
    """If no run finishes for this many seconds, stop the workload and check what there is."""
    time_limit: float = math.inf
    """Do the same after this many seconds in all, for a workload that starts runs until it ends."""


@dataclass
class Report:
    rules: tuple[str, ...]
    violations: dict[str, list[str]]
    counts: dict[str, int]
    faults: dict[str, int]


@dataclass
class LiveRun:
    """What a scenario is given once the workers are ready."""

    plan: Plan
    space: Space
    database: Database
    fleet: dict[str, SupervisedWorker]
    load: Load
    progress_log: Callable[[str], None]
    began: float = field(default_factory=time.monotonic)

    def log(self, line):
        seconds = time.monotonic() - self.began
        self.progress_log(f"{seconds:5.0f} s {self.load.finished:7,} finished  {line}")

    async def roll_out(self):
        await _run_command(self.space, "rollout:promote", "b")
        self.load.promoted = "b"
        await _run_command(self.space, "rollout:upgrade", app_of("b"), "--from", "a")
        await self.load.approve()


async def fault_run(scenario, plan, folder, progress_log=lambda line: None):
    """The scenario, `SingleServers` or `Failovers`, supplies the servers and injects the faults.

    The logs, and the log of effects, are left in `folder`.
    """
    async with AsyncExitStack() as stack:
        space = Space(await stack.enter_async_context(scenario.servers(folder)), folder, tidy=False)
        database = Database(load_settings(**space.options), retry_seconds=math.inf)
        stack.push_async_callback(database.close)
        with anyio.fail_after(_PREPARE_SECONDS):
            await prepare(space, database, plan.without)
        async with AsyncExitStack() as live:
            fleet = {}
            for name in ROLES:
                urls = await scenario.urls_for(name, live)
                variables = {f"DW_{key.upper()}": url for key, url in urls.items()}
                supervised = SupervisedWorker(space, name, variables, **scenario.worker_options())
                fleet[name] = await live.enter_async_context(supervised.running())
            urls = await scenario.urls_for("client", live)
            client = Client(**space.options | urls, compatibility="a")
            load = Load(await live.enter_async_context(client), plan.seed)
            for supervised in fleet.values():
                await supervised.ready()
            await load.start_approvals(max(plan.workflows // 200, 10))
            run = LiveRun(plan, space, database, fleet, load, progress_log)
            stalls = await _while_runs_finish(_work(scenario, run), run)
        progress_log("Checking")
        checker = Checker(load, folder)
        with anyio.fail_after(_CHECK_SECONDS):
            await checker.check(database)
    found = {
        **{rule: checker.violations[rule] for rule in RULES},
        WORKERS_LIVE: [exit for supervised in fleet.values() for exit in supervised.exits],
        NEVER_STALLS: stalls,
        **scenario.violations,
    }
    counts = {
        "acknowledged starts": len(load.acknowledged),
        "starts in doubt": load.in_doubt,
        **checker.counts,
        **scenario.counts(),
    }
    violations = {rule: found[rule] for rule in found if found[rule]}
    return Report(tuple(found), violations, counts, dict(scenario.done))


async def prepare(space, database, without=None):
    """Make the namespace record what the checker needs, and optionally remove a safeguard."""
    await space.migrate()
    for statement in RECORD_WORKERS:
        await database.fetch(statement)
    if without is not None:
        name, condition = SAFEGUARDS[without]
        [(routine,)] = await database.fetch(_ROUTINE % name)
        assert routine.count(condition) == 1, f"{name} has changed: {without}"
        await database.fetch(routine.replace(condition, "true"))


async def _work(scenario, run):
    await scenario.drive(run)
    # No caller waits for a run whose start was in doubt, or whose last turns a failover lost.
    while await run.database.fetch(_ANY_OPEN):
        await asyncio.sleep(0.2)


async def _run_command(space, *words):
    """Run a command as an operator would in an outage: retry it until it succeeds."""
    for _ in range(60):
        process = await asyncio.create_subprocess_exec(
            *DIES_WITH_US,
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


async def _while_runs_finish(work, run):
    """Await the work, unless it stalls. Return the violations of `NEVER_STALLS`."""
    load, plan = run.load, run.plan
    task, seen, since = asyncio.create_task(work), -1, 0.0
    try:
        while not task.done():
            if load.finished != seen:
                seen, since = load.finished, time.monotonic()
            elif time.monotonic() - since > plan.patience:
                return [f"no run finished for {plan.patience:g} s"]
            if time.monotonic() - run.began > plan.time_limit:
                return [f"it had not ended after {plan.time_limit:g} s"]
            await asyncio.wait([task], timeout=1)
        task.result()
        return []
    finally:
        task.cancel()
        await asyncio.wait([task])
