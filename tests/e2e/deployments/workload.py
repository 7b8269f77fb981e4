"""A small but complete workload: two builds, every kind of step and message, a rollout, a check."""

import asyncio
import json
import subprocess
import sys
from contextlib import AsyncExitStack

from tests.e2e.deployments.setups import LOGIN, PASSWORD
from tests.e2e.faults.checker import RECORD_WORKERS, Checker
from tests.e2e.faults.fleet import SupervisedWorker, app_of, environment
from tests.e2e.faults.load import Load
from tests.space import DW, Space

_WORKFLOWS = 100


async def serve_workload(urls, folder, python=sys.executable):
    """The workers and the commands run on `python`."""
    space, printed = Space(urls, folder, tidy=False), []

    async def dw(*words):
        done = await asyncio.to_thread(
            subprocess.run,
            [python, *DW[1:], *words],
            cwd=folder,
            env=environment(space, marker="b"),
            capture_output=True,
            text=True,
        )
        printed.append(done.stdout + done.stderr)
        assert done.returncode == 0, printed[-1]
        return done.stdout

    await dw("db:migrate")
    for statement in RECORD_WORKERS:
        await space.sql(statement)
    async with AsyncExitStack() as stack, asyncio.timeout(90):
        posts = [SupervisedWorker(space, name, python=python, ttl=30) for name in ("a2", "b2")]
        for post in posts:
            await stack.enter_async_context(post.running())
        for post in posts:
            await post.ready()
        client = await stack.enter_async_context(space.client(compatibility="a"))
        load = Load(client, seed=1)
        await load.start_approvals(3)
        await asyncio.gather(*map(load.one, range(_WORKFLOWS)))
        # Everything else would also work by polling. A query shows that Redis works.
        assert json.loads(await dw("workflow:query", "approval-0", "is_approved")) is False
        await dw("rollout:promote", "b")
        await dw("rollout:upgrade", app_of("b"), "--from", "a")
        await load.approve()
        logs = [post.worker.log for post in posts]

    checker, database = Checker(load, folder), space.database()
    try:
        await checker.check(database)
    finally:
        await database.close()
    assert checker.violations == {}
    assert len(load.acknowledged) == _WORKFLOWS + 3 and checker.counts["upgrades"] == 3
    assert [exit for post in posts for exit in post.exits] == []
    for text in (*logs, *printed):
        assert PASSWORD not in text and LOGIN not in text
        assert "unreachable" not in text and '"error"' not in text, text
