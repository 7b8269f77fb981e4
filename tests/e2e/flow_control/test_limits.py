import asyncio
import json
import time
from collections import Counter
from pathlib import Path

import pytest

from driftway.client import SyncClient, UsageError
from tests.e2e.flow_control import jobs
from tests.e2e.flow_control.jobs import Batch, Deaf, entries
from tests.space import until


def peaks(log, killed=None):
    """Return the peak concurrency of each tenant, and the overall peak under "*"."""
    events, running, most = entries(log), {}, Counter()
    for _, pid, what, tenant in sorted(events + ([(*killed, "die", "")] if killed else [])):
        mine = running.setdefault(pid, Counter())
        if what == "die":
            mine.clear()
        else:
            mine.update(dict.fromkeys(("*", tenant), 1 if what == "begin" else -1))
        most |= sum(running.values(), Counter())
    return most


def begun(log):
    return [entry for entry in entries(log) if entry[2] == "begin"]


@pytest.mark.long
async def test_no_limit_is_exceeded_by_three_workers_of_which_one_is_killed(space, client, log):
    space.write("jobs", Path(jobs.__file__).read_text())
    workers = await asyncio.gather(*(space.spawn("jobs", ttl=2) for _ in range(3)))
    await client.set_limits("default", concurrency=5, per_key=2, rate=15, period=0.5)
    began = time.monotonic()
    tenants = ["big"] * 12 + ["a", "b", "c", "-"] * 3
    runs = [await client.start(Batch, log, tenants, 0.08) for _ in range(3)]
    await until(lambda: len(begun(log)) >= 20)

    def busy():
        _, pid, what, _ = entries(log)[-1]
        return what == "begin" and next(w for w in workers if w.process.pid == pid)

    victim = await until(busy)
    victim.kill()
    killed = time.monotonic(), victim.process.pid
    await asyncio.gather(*(run.result(30) for run in runs))

    most = peaks(log, killed)
    assert (most.pop("*"), most["big"]) == (5, 2)
    assert max(most[tenant] for tenant in "abc") <= 2
    starts = sorted(at for at, *_ in begun(log))
    assert len(starts) >= 72
    assert all(at >= began + number // 15 * 0.5 for number, at in enumerate(starts))
    await until(lambda: _all_free(client))


async def _all_free(client):
    return [limits.running for limits in await client.limits()] == [0]


async def test_a_released_permit_is_taken_with_no_poll_even_by_another_worker(
    space, client, log, no_polls
):
    await client.set_limits("default", concurrency=1)
    async with space.worker(Batch, jobs.work), space.worker(Deaf, jobs.deaf):
        first = await client.start(Deaf, log, "a", None)
        await until(lambda: begun(log))
        second = await client.start(Batch, log, ["-", "b", "b", "-"], 0.01)
        await until(lambda: space.sql("SELECT FROM driftway.tasks OFFSET 4"))
        Path(f"{log}.go").touch()
        await asyncio.gather(first.result(20), second.result(20))
    assert (len(begun(log)), peaks(log)["*"]) == (5, 1)


@pytest.mark.parametrize("end", ["timeout", "new limit", "drain"])
async def test_code_that_will_not_stop_keeps_its_permit(space, client, log, end):
    tenant = "-" if end == "new limit" else "a"
    first = space.worker(jobs, drain=0 if end == "drain" else 1, heartbeat_ttl=600)
    async with space.worker(Batch, jobs.work):
        async with first:
            run = await client.start(Deaf, log, tenant, 0.2 if end == "timeout" else None)
            await until(lambda: begun(log))
            if end == "timeout":
                await until(lambda: space.sql("SELECT FROM driftway.tasks WHERE attempt = 2"))
            elif end == "new limit":
                assert (await client.set_limits("default", concurrency=1)).running == 1
                await run.terminate()
            other = await client.start(Batch, log, [tenant], 0)
            await until(lambda: space.sql("SELECT FROM driftway.tasks WHERE name = 'work'"))
            if end != "drain":
                await asyncio.sleep(0.3)
                Path(f"{log}.go").touch()
                await other.result(20)
        if end == "drain":
            await asyncio.sleep(0.3)
            Path(f"{log}.go").touch()
            await until(lambda: len(entries(log)) > 1)
            await space.sql("UPDATE driftway.workers SET expires_at = now() WHERE draining")
            await other.result(20)
    assert peaks(log)["*"] == 1


async def test_a_reset_run_keeps_its_limit_keys(space, client, log):
    async with space.worker(Batch, jobs.work):
        run = await client.start(Batch, log, ["a", "a", "a"], 0.02)
        await run.result()
        await run.reset(1)
        await run.result()
    assert (len(begun(log)), peaks(log)["a"]) == (6, 1)


async def test_the_test_kit_skips_the_wait_for_a_rate_limit(workflow_env, log):
    await workflow_env.deploy(Batch)
    await workflow_env.client.set_limits("default", rate=2, period=3600)
    before = await workflow_env.now()
    await (await workflow_env.client.start(Batch, log, ["-"] * 5, 0)).result(20)
    assert (await workflow_env.now() - before).total_seconds() // 3600 == 2


async def test_limits_are_set_shown_and_removed_and_bad_ones_are_refused(space, client):
    for bad in ({"concurrency": -1}, {"rate": 0}, {"per_key": True}, {"period": 5}, {"burst": 1}):
        with pytest.raises(UsageError):
            await client.set_limits("mail", **bad)
    with SyncClient(**space.options) as blocking:
        assert blocking.limits() == []
        blocking.set_limits(" mail ", concurrency=3, per_key=2)
    done = space.dw(
        "queue:limit", "mail", "--concurrency", " Off", "--rate", "5", "--period", "1min", "--json"
    )
    assert json.loads(done.stdout) == {
        "queue": "mail",
        "concurrency": None,
        "per_key": 2,
        "rate": 5,
        "period": 60,
        "running": 0,
        "full_keys": 0,
        "held": 0,
        "rate_used": 0,
        "open_runs": None,
        "keys": [],
    }
