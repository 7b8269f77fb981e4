import asyncio
import json

import pytest

from driftway.client import UsageError
from driftway.release import RefusedError
from driftway.routing import keys
from tests.release.support import PATCH, finish, waiting
from tests.space import until
from tests.worker import flows


async def markers(client, count=1, **options):
    """The markers that new runs with the ids 0, 1 and so on get."""
    runs = await asyncio.gather(
        *(client.start("Idle", id=f"{n}", reuse="always", **options) for n in range(count))
    )
    found = {run.id: run.compatibility for run in await client.list(status="running", limit=9999)}
    await asyncio.gather(*(run.terminate() for run in runs))
    return [found[run.id] for run in runs]


async def test_a_policy_comes_after_the_argument_and_before_the_environment(
    space, client, rollouts
):
    async with space.client(compatibility="env") as starter:
        assert await markers(starter) == ["env"]
        await rollouts.promote("b", force=True)
        assert await markers(starter) == ["b"]
        assert await markers(starter, compatibility="named") == ["named"]
        assert await markers(starter, queue="other") == ["env"]
        await rollouts.clear()
        assert await markers(starter) == ["env"]


async def test_a_ramp_is_a_stable_share_and_rollback_walks_back(client, rollouts):
    await rollouts.promote("a", force=True)
    await rollouts.ramp("b", 20, force=True)
    fifth = await markers(client, 200)
    await rollouts.ramp("b", 50, force=True)
    half = await markers(client, 200)
    assert 25 < fifth.count("b") < 55 and 80 < half.count("b") < 120
    assert ("b", "a") not in zip(fifth, half, strict=True)
    assert [(wave.marker, wave.share) for wave in await rollouts.status()] == [("a", 50), ("b", 50)]

    await rollouts.rollback()
    assert set(await markers(client, 20)) == {"a"}
    await rollouts.promote("c", force=True)
    for expected in ("a", None):
        await rollouts.rollback(force=True)
        assert await markers(client) == [expected]
    with pytest.raises(RefusedError, match="no promotion or ramp"):
        await rollouts.rollback()
    assert [(change.action, change.operator) for change in await rollouts.log(2)] == [
        ("rollback", "release-bot")
    ] * 2


async def test_a_marker_is_promoted_where_it_is_served_and_refused_where_not(space, rollouts):
    async with space.worker(flows, compatibility="b", queues=["x", "y"]):
        with pytest.raises(RefusedError, match="No live worker serves c"):
            await rollouts.promote("c")
        with pytest.raises(RefusedError, match="on the queue z"):
            await rollouts.ramp("b", 5, queues=["x", "z"])
        assert await rollouts.policies() == await rollouts.log() == []
        assert [policy.queue for policy in await rollouts.promote(" b ")] == ["x", "y"]
        await rollouts.promote("c", queues="y", force=True)
        assert [(p.queue, p.current) for p in await rollouts.rollback()] == [("y", "b")]


async def test_status_counts_each_markers_work_and_warns_of_mixed_code(
    space, client, rollouts, build
):
    async with space.worker(build(), compatibility="a"):
        await waiting(client, "1", "2")
    async with space.worker(build(later="1 / 0"), compatibility="b"):
        blocked, _ = await waiting(client, "3", "4")
        with pytest.raises(Exception, match="ZeroDivisionError"):
            await finish(blocked)
        await client.start("Unknown", compatibility="b")
        await space.sql("UPDATE driftway.clock SET skew = '1 minute'")
        a, b = await rollouts.status()
        assert (a.marker, a.workers, a.open, a.unserved, a.retirable) == ("a", 0, 2, 2, False)
        assert (b.workers, b.open, b.blocked, b.unserved, b.backlog) == (1, 3, 1, 1, 1)
        assert b.warnings == []
        async with space.worker(build(first=PATCH), compatibility="b"):
            assert "2 different definitions of Order" in (await rollouts.status())[1].warnings[0]


async def test_a_build_with_one_open_run_is_never_retirable_even_for_a_moment(
    space, client, rollouts
):
    async with space.worker(flows, compatibility="new", supported="old"):
        await rollouts.promote("new")
        run = await client.start(flows.Guardian, "Relay", [[]], "relay", compatibility="old")
        await until(lambda: client.list(id="relay"))

        async def relay():
            for n in range(300):
                await client.run("relay").signal("put", n)

        traffic = asyncio.create_task(relay())
        while not traffic.done():
            assert [w.retirable for w in await rollouts.status() if w.marker == "old"] == [False]
            with pytest.raises(RefusedError, match="2 open runs"):
                await rollouts.retire("old")
        await client.run("relay").signal("close")
        await run.result()
        assert [w.retirable for w in await rollouts.status() if w.marker == "old"] == [True]
        with pytest.raises(RefusedError, match="Promote another"):
            await rollouts.retire("new")


async def test_retiring_waits_for_a_start_that_has_not_committed(space, client, rollouts):
    database = space.database()
    start = """
        SELECT driftway.create_runs(ARRAY[gen_random_uuid()], '{id}', '{W}', '{q}', '{old}', '{x}',
                                    '{null}', '{null}', '{true}',
                                    NULL, NULL, NULL, NULL, NULL, NULL)
    """
    async with database.transaction() as transaction:
        await transaction.fetch(start)
        retiring = asyncio.create_task(rollouts.retire("old"))
        await until(
            lambda: space.sql("SELECT FROM pg_locks WHERE locktype = 'advisory' AND NOT granted")
        )
    await database.close()
    with pytest.raises(RefusedError, match="1 open run, such as id"):
        await retiring


async def test_no_run_gets_a_retired_marker_and_its_streams_stay_gone(space, client, rollouts):
    async with space.worker(flows, compatibility="old"), space.client(compatibility="old") as stale:
        with space.redis() as server:
            pattern = f"{space.namespace}:*:old"
            await until(lambda: len(server.keys(pattern)) == 3)
            assert await rollouts.retire("old") == 3
            with pytest.raises(UsageError, match="is retired"):
                await client.start(flows.Chain, 1, compatibility="old")
            for starter in (client, stale):
                run = await starter.start(flows.Chain, 1)
                assert await run.result() == 1 and (await run.describe()).compatibility is None
            await asyncio.sleep(0.5)  # The worker has read again by now.
            assert server.keys(pattern) == []
        await rollouts.promote("old")
        assert await (await client.start(flows.Chain, 1, compatibility="old")).result() == 1


@pytest.mark.long
async def test_after_a_thousand_retired_builds_the_next_one_works(space, client, rollouts):
    with space.redis() as server:
        for number in range(1000):
            stream = keys.stream(space.namespace, "default", "runs", f"build-{number}")
            server.xadd(stream, {"e": "[[]]"})
            await rollouts.retire(f"build-{number}")
        assert server.keys(f"{space.namespace}:*") == []
    async with space.worker(flows, compatibility="build-1000", supported="*"):
        await rollouts.promote("build-1000")
        assert await (await client.start(flows.Chain, 2)).result() == 2
        assert [wave.marker for wave in await rollouts.status()] == ["build-1000"]


async def test_a_type_that_a_rollback_removed_waits_quietly_and_can_be_terminated(space, client):
    async with space.worker(flows.Nap):
        run = await client.start("OnlyInTheNewBuild")
        await space.sql("UPDATE driftway.clock SET skew = '1 minute'")
        version = "SELECT xmin::text FROM driftway.runs"
        before = await space.sql(version)
        await asyncio.sleep(1.2)  # Two sweeps.
        with space.redis() as server:
            stream = keys.stream(space.namespace, "default", "runs", "")
            assert server.xinfo_stream(stream)["entries-added"] == 1
        assert await space.sql(version) == before
        assert (await run.describe()).waiting_for_compatible_worker
        await run.terminate()


@pytest.mark.long
async def test_the_commands_refuse_with_status_1(space, client):
    await client.start("Idle", compatibility="a")
    assert space.dw("rollout:promote", "b").returncode == 1
    assert "12.5% of new runs get b" in space.dw("rollout:ramp", "b", "12.5%", "--force").stdout
    assert space.dw("rollout:retire", "a").returncode == 1
    assert "In use: a, b." in space.dw("rollout:retire", "A").stderr
    waves = json.loads(space.dw("rollout:status", "--json").stdout)
    assert [(wave["marker"], wave["open"]) for wave in waves] == [("a", 1), ("b", 0)]


async def test_a_first_ramp_gives_the_rest_to_the_live_build_or_is_refused(space, client, rollouts):
    async with space.worker(flows.Nap, compatibility="new"):
        async with space.worker(flows.Nap):
            with pytest.raises(RefusedError, match="promote it first"):
                await rollouts.ramp("new", 25)
        async with space.worker(flows.Nap, compatibility="old"):
            await rollouts.ramp("new", 25)
            assert set(await markers(client, 20)) == {"old", "new"}
            await rollouts.rollback()
            assert set(await markers(client, 20)) == {"old"}
            await rollouts.clear()
            await rollouts.promote("new")
            assert [policy.current for policy in await rollouts.rollback()] == ["old"]


async def test_a_build_that_cannot_take_new_runs_is_refused(space, rollouts, build):
    module = build()
    await rollouts.promote("half", force=True)
    async with space.worker(module, compatibility="whole"):
        await rollouts.promote("whole")
        for only, cause in (("activities", "only activities"), ("workflows", "no activities")):
            async with space.worker(module, compatibility="half", only=only):
                for change in (rollouts.promote("half"), rollouts.rollback()):
                    with pytest.raises(RefusedError, match=cause):
                        await change
        async with space.worker(flows.Nap, flows.note, compatibility="other-service"):
            with pytest.raises(RefusedError, match="has Order"):
                await rollouts.promote("other-service")


async def test_a_rollback_that_names_its_change_undoes_only_that(space, rollouts):
    await rollouts.promote("a", queues=["x", "y"], force=True)
    first, _ = await rollouts.promote("b", queues=["x", "y"], force=True)
    [second] = await rollouts.promote("c", queues="z", force=True)
    assert [change.id for change in await rollouts.log(1)] == [second.change]
    undone = await rollouts.rollback(change=first.change, force=True)
    assert [(policy.queue, policy.current) for policy in undone] == [("x", "a"), ("y", "a")]
    again = space.dw("rollout:rollback", "--change", str(first.change), "--force")
    assert again.returncode == 1 and "no longer the last" in again.stderr
    for change, cause in ((10**30, "No policy"), (second.change, "did not apply")):
        with pytest.raises(RefusedError, match=cause):
            await rollouts.rollback(change=change, queues="x")


async def test_a_ramp_ends_another_builds_ramp_only_when_asked(rollouts):
    await rollouts.promote("a", force=True)
    await rollouts.ramp("b", 10, force=True)
    for percent in (0, 5):
        with pytest.raises(RefusedError, match="10% of new runs get b"):
            await rollouts.ramp("c", percent, force=True)
    [policy] = await rollouts.ramp("c", 5, force=True, replace_ramp=True)
    assert (policy.current, policy.ramp, policy.percent) == ("a", "c", 5)
