import asyncio
from datetime import UTC, datetime, timedelta
from itertools import pairwise
from zoneinfo import ZoneInfo

import pytest

from driftway.client import ScheduleExistsError, ScheduleNotFoundError, SyncClient, UsageError
from driftway.client.client import connector_of
from driftway.release import Rollouts
from driftway.store.writes import schedules
from driftway.worker.scheduler import Scheduler, firing_of
from tests.e2e.schedules.jobs import Dated, Job
from tests.space import until

BERLIN = ZoneInfo("Europe/Berlin")
HOUR = 3600


async def runs_of(client, name):
    return (await client.list(attributes={"schedule": name}, limit=1000))[::-1]


def tick_of(run):
    return datetime.fromisoformat(run.id.partition("-")[2])


async def fall_behind(space, hours):
    await space.sql("UPDATE driftway.clock SET skew = skew + $1", timedelta(hours=hours))


async def fire_all(client):
    scheduler = Scheduler(await connector_of(client).database())
    while (await scheduler.fire_due()).count:
        pass


@pytest.mark.parametrize(
    ("month", "day", "nightly", "hourly"),
    [
        (3, 25, ["25 03:00 CEST", "26 02:30 CEST"], ["01:30 CET", "03:30 CEST", "04:30 CEST"]),
        (10, 28, ["28 02:30 CEST", "29 02:30 CET"], ["01:30 CEST", "02:30 CEST", "02:30 CET"]),
    ],
)
async def test_cron_through_a_daylight_saving_change(env, month, day, nightly, hourly):
    client = env.client
    await env.sleep(datetime(2040, month, day, 1, tzinfo=BERLIN) - await env.now())
    await client.schedules.create("nightly", Job, cron="30 2 * * *", time_zone="Europe/Berlin")
    await client.schedules.create("hourly", Job, cron="30 * * * *", time_zone="Europe/Berlin")
    await env.sleep(3 * HOUR)
    await client.schedules.pause("hourly")
    await env.sleep(30 * HOUR)

    async def began(name, form):
        times = [await client.run(run.id, Job).result() for run in await runs_of(client, name)]
        return [at.astimezone(BERLIN).strftime(form) for at in times]

    assert await began("nightly", "%d %H:%M %Z") == nightly
    assert await began("hourly", "%H:%M %Z") == hourly


async def test_overlapping_ticks_run_are_skipped_or_wait(env):
    client, hours = env.client, {}
    for policy in ("allow", "skip", "wait"):
        made = await client.schedules.create(policy, Job, 2.4 * HOUR, every=HOUR, overlap=policy)
    await env.sleep(6.5 * HOUR)

    def hour(at):
        return round((at - made.created_at).total_seconds() / HOUR, 1)

    for policy in ("allow", "skip", "wait"):
        hours[policy] = [
            (hour(tick_of(run)), hour(run.started_at)) for run in await runs_of(client, policy)
        ]
    assert hours["allow"] == [(n, n) for n in range(1, 7)]
    assert hours["skip"] == [(1, 1), (4, 4)]
    assert hours["wait"] == [(1, 1), (2, 3.4), (3, 5.8)]
    skip = await client.schedules.describe("skip")
    assert (hour(skip.last_skip_at), skip.last_skip_reason) == (6, "an earlier run was open")


async def test_missed_ticks_are_all_started_or_the_latest_or_none(space, client):
    for policy in ("all", "latest", "skip"):
        await client.schedules.create(policy, Job, every=HOUR, missed=policy)
    await fall_behind(space, 3.5)
    await fire_all(client)
    hours = {}
    for made in await client.schedules.list():
        ticks = [*map(tick_of, await runs_of(client, made.name)), made.next_at]
        since = [round((at - made.created_at).total_seconds() / HOUR) for at in ticks]
        hours[made.name] = since, made.last_skip_reason
    assert hours == {
        "all": ([1, 2, 3, 4], None),
        "latest": ([3, 4], "it was missed"),
        "skip": ([4], "it was missed"),
    }


async def test_a_run_that_began_late_knows_its_tick(space, client):
    made = await client.schedules.create("job", Dated, every=HOUR)
    await fall_behind(space, 1.5)
    async with space.worker(Dated):
        [run] = await until(client.list)
        assert await client.run(run.id, Dated).result() == made.next_at
        assert await (await client.schedules.trigger("job")).result() is None


async def test_a_tick_that_is_near_counts_as_demand_when_no_worker_runs(space, client):
    await client.schedules.create("job", "Job", every=HOUR)
    demand = "SELECT queue, ready, soon FROM driftway.demand()"
    assert await space.sql(demand) == []
    await fall_behind(space, 0.99)
    assert await space.sql(demand) == [("default", 0, 1)]
    await fall_behind(space, 1)
    assert await space.sql(demand) == [("default", 1, 0)]


async def test_a_tick_is_demand_for_the_promoted_build_and_not_a_drained_one(space, client):
    await client.schedules.create("job", "Job", every=30)
    demand = """SELECT m FROM unnest(ARRAY['blue', 'green']) m
                WHERE (SELECT sum(total) FROM driftway.demand('default', m)) > 0"""
    assert await space.sql(demand) == [("blue",), ("green",)]
    await Rollouts(client).promote("green", queues="default", force=True)
    assert await space.sql(demand) == [("green",)]


async def test_a_worker_that_froze_during_a_tick_starts_nothing(space, client):
    await client.schedules.create("job", Job, every=HOUR)
    await fall_behind(space, 1)
    database = await connector_of(client).database()
    [row] = await schedules.due(database, [])
    await asyncio.gather(*(schedules.fire(database, [firing_of(row)]) for _ in range(5)))
    [run] = await client.list()
    await client.run(run.id).terminate()  # Its id is free, so only the fence is left.
    assert (await schedules.fire(database, [firing_of(row)])).count == 0
    assert len(await client.list()) == 1


async def test_a_schedule_that_a_worker_cannot_compute_holds_up_no_other(space, client):
    await client.schedules.create("odd", Job, cron="* * * * *")
    await client.schedules.create("job", Job, every=HOUR)
    await space.sql("UPDATE driftway.schedules SET time_zone = 'New/Zone' WHERE name = 'odd'")
    await fall_behind(space, 1)
    await fire_all(client)
    assert [run.attributes["schedule"] for run in await client.list()] == ["job"]


async def test_runs_follow_the_rollout_and_not_their_schedules_creator(space, client):
    async with space.client(compatibility="creator") as creator:
        await creator.schedules.create("job", Job, every=HOUR)
    for marker in (None, "a", "b"):
        if marker:
            await Rollouts(client).promote(marker, queues=["default"], force=True)
        await fall_behind(space, 1)
        await fire_all(client)
    assert [run.compatibility for run in await runs_of(client, "job")] == [None, "a", "b"]


async def test_pause_resume_trigger_and_delete(space, client):
    made = await client.schedules.create(" job ", Job, 5, every=HOUR, attributes={"team": "ops"})
    with pytest.raises(ScheduleExistsError, match="already named 'job'"):
        await client.schedules.create("job", Job, every=60)
    assert (await client.schedules.pause("job")).paused
    await fall_behind(space, 2.5)
    await fire_all(client)
    assert await client.list() == []

    run = await (await client.schedules.trigger("job")).describe()
    assert (run.args, run.attributes["team"], run.attributes["schedule"]) == ([5], "ops", "job")
    resumed = await client.schedules.resume("job")
    assert (resumed.next_at, resumed.runs_started) == (made.next_at + timedelta(hours=2), 1)

    await client.schedules.delete("job")
    await fall_behind(space, 2)
    await fire_all(client)
    assert [found.id for found in await client.list()] == [run.id]
    with pytest.raises(ScheduleNotFoundError):
        await client.schedules.resume("job")
    for options, cause in [
        ({"overlap": "never"}, "allow, skip, wait"),
        ({"compatibility": "a"}, "no option 'compatibility'"),
        ({"attributes": {"schedule": "x"}}, "sets the attribute 'schedule' itself"),
    ]:
        with pytest.raises(UsageError, match=cause):
            await client.schedules.create("job", Job, every=1, **options)


async def test_the_sync_client_has_schedules(space, client):
    with SyncClient(**space.options) as sync:
        sync.schedules.create("job", Job, 5, cron="@daily", paused=True)
        assert sync.schedules.trigger("job").describe().args == [5]
        assert sync.schedules.resume("job").next_at.astimezone(UTC).hour == 0
        assert len(sync.schedules.describe("job").upcoming) == 5
        sync.schedules.delete("job")
        assert sync.schedules.list() == []


APP = """
import asyncio
from driftway.workflow import Workflow, activity

@activity
async def work() -> None:
    await asyncio.sleep(0.2)

class Tick(Workflow):
    async def handle(self) -> None:
        await work()
"""


@pytest.mark.long
async def test_with_three_workers_and_one_killed_no_tick_is_doubled_or_lost(space, client):
    app = space.write("ticking", APP)
    workers = await asyncio.gather(*(space.spawn(app, ttl=1) for _ in range(3)))
    made = await client.schedules.create("job", "Tick", every=0.1)

    async def started(count):
        return (await client.schedules.describe("job")).runs_started >= count

    await until(lambda: started(8))
    workers[0].kill()
    await until(lambda: started(20))
    paused = await client.schedules.pause("job")
    runs = await runs_of(client, "job")
    await asyncio.gather(*(client.run(run.id).result(30) for run in runs))
    ticks = sorted(map(tick_of, runs))
    assert (ticks[0], len(ticks)) == (made.next_at, paused.runs_started)
    assert {b - a for a, b in pairwise(ticks)} == {timedelta(seconds=0.1)}
