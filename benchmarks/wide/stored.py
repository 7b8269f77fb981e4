"""Cases that first fill the database, and then time a new process on what is there."""

import json
import statistics
import time
from typing import Any

from benchmarks.sleepers import NTH_ID, copy_rows
from benchmarks.support import expect
from benchmarks.wide import flows
from benchmarks.wide.environment import CaseEnvironment, Timing, Timings, timed
from driftway.store.writes import clock

COLD_START_SECONDS = 0.3
_PAGE = 100
_SAMPLES = 5


async def timers(env: CaseEnvironment, count: int) -> Timings:
    async with env.worker():
        await env.start_many(count, flows.Sleep)
        await env.all_waiting(count)
    await clock.skip_to(env.database, time.time() + 2 * flows.MONTH)
    async with env.worker():
        return {"": Timing(await env.drained(count), count, "timer")}


async def backlog(env: CaseEnvironment, count: int) -> Timings:
    filling = await env.start_many(count, flows.Count, 1)
    async with env.worker():
        draining = await env.drained(count)
    return {"start": Timing(filling, count, "run"), "drain": Timing(draining, count, "run")}


async def cold_run(env: CaseEnvironment, steps: int) -> Timings:
    async with env.worker():
        began = time.perf_counter()
        run = await env.client.start(flows.Counter, 0, steps)
        await env.all_waiting(1, share=0.02)
        building = time.perf_counter() - began

    async def finish() -> int:
        await run.signal(flows.Counter.finish)
        return await run.result()

    async with env.worker():
        expect(await env.result(flows.Count, 0, 1), 1)
        waking = await timed(finish(), steps)
    return {"first time": Timing(building, steps, "step"), "wake": Timing(waking, steps, "step")}


async def check(env: CaseEnvironment, count: int) -> Timings:
    async with env.worker():
        await env.start_many(count, flows.Counter, 10)
        await env.all_waiting(count)
    seconds, output = await env.dw("check", flows.__name__, "--json")
    report = json.loads(output)
    expect((report["ok"], report["replayed"]), (True, count))
    return {"": Timing(seconds, count, "run")}


async def _fill(env: CaseEnvironment, count: int) -> list[str]:
    """Insert copies of one real run, the oldest with rare values. Return the ids, newest first."""
    async with env.worker():
        expect(await env.result(flows.Count, 0, 1), 1)
    rare = {"type": "Rare", "queue": "rare", "marker": "rare", "status": "failed"}
    changes = {name: f"CASE n WHEN 1 THEN '{it}' ELSE {name} END" for name, it in rare.items()}
    await copy_rows(
        env.postgres,
        "driftway.runs",
        "true",
        count,
        id=NTH_ID,
        workflow_id="'order-' || n",
        started_at=f"started_at - ({count} - n) * interval '1 second'",
        **changes,
    )
    await env.postgres.execute("DELETE FROM driftway.runs WHERE workflow_id = id::text")
    await env.postgres.execute("VACUUM ANALYZE driftway.runs")
    return [f"order-{n}" for n in range(count, 0, -1)]


async def lists(env: CaseEnvironment, count: int) -> Timings:
    ids = await _fill(env, count)

    async def page(expected: list[str], **by: Any) -> Timing:
        async def found() -> list[str]:
            return [run.id for run in await env.client.list(**by)]

        samples = [await timed(found(), expected[:_PAGE]) for _ in range(_SAMPLES)]
        return Timing(statistics.median(samples), 1, "page")

    middle = count // 2
    [halfway] = await env.client.list(id=ids[middle])
    return {
        "newest": await page(ids),
        "halfway": await page(ids[middle + 1 :], before=halfway.cursor),
        "id": await page([halfway.id], id=halfway.id),
        "id prefix": await page(
            [id for id in ids if id.startswith("order-1")], id_prefix="order-1"
        ),
        "common type": await page(ids[:-1], type="Count"),
        "rare type": await page(ids[-1:], type="Rare"),
        "rare status": await page(ids[-1:], status="failed"),
        "rare queue": await page(ids[-1:], queue="rare"),
        "rare marker": await page(ids[-1:], compatibility="rare"),
        "none running": await page([], status="running"),
    }


async def cold_start(env: CaseEnvironment, count: int) -> Timings:
    ids = await _fill(env, count)
    helping, listing = [], []
    for _ in range(min(_SAMPLES, count)):
        seconds, output = await env.dw("--help")
        expect(b"workflow:list" in output, True)
        helping.append(seconds)
        seconds, output = await env.dw("workflow:list")
        expect([word for word in output.decode().split() if "order-" in word], ids[:_PAGE])
        listing.append(seconds)
    return {
        "dw --help": Timing(statistics.median(helping), 1, "call", COLD_START_SECONDS),
        "dw workflow:list": Timing(statistics.median(listing), 1, "call", COLD_START_SECONDS),
    }
