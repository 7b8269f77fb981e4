import asyncio
import itertools

import pytest

from driftway.client import RunBlockedError, UsageError
from driftway.release import upgrade
from tests.release.support import PATCH, UNGUARDED, YES, finish, reaches, waiting
from tests.space import until
from tests.worker import flows


@pytest.mark.long
async def test_of_a_thousand_runs_under_traffic_the_ten_that_fail_the_check_stay(
    space, client, build, rollouts
):
    old, new = build(), build(first="if big: await validate()")
    async with space.worker(old, compatibility="a"), space.worker(new, compatibility="b"):
        await rollouts.promote("a")
        runs = await asyncio.gather(*(client.start("Order", n % 100 == 0) for n in range(1000)))
        parked = "SELECT count(*) = 1000 FROM driftway.runs WHERE seq = 2 HAVING count(*) = 1000"
        await until(lambda: space.sql(parked))
        dry = await upgrade(client, new, from_marker="a", to="b", dry_run=True)
        assert (dry.moved, dry.stayed, await client.list(compatibility="b")) == (990, 10, [])

        upgrading = asyncio.create_task(upgrade(client, new, from_marker="a", to="b"))
        for sent in itertools.count(1):
            await asyncio.gather(*(run.signal("note", sent) for run in runs))
            if upgrading.done():
                break
        done = await upgrading
        assert (done.moved, done.stayed) == (990, 10)
        assert set(done.reasons) == {run.id for run in runs[::100]}
        assert "history has charge" in done.reasons[runs[0].id]
        again = await upgrade(client, new, from_marker="a", to="b")
        assert (again.moved, again.stayed) == (0, 10)
        assert await asyncio.gather(*map(finish, runs)) == [list(range(1, sent + 1))] * 1000
    assert len(await client.list(compatibility="b", limit=2000)) == 990
    assert "990 runs moved from a" in (await rollouts.log())[0].detail


async def test_an_upgraded_run_keeps_its_fingerprint_and_is_no_longer_foreign(space, client, build):
    module = build(later=PATCH)
    async with space.worker(module, compatibility="a"):
        [run] = await waiting(client, "1")
    before = await run.describe()
    done = space.dw("rollout:upgrade", module.__name__, "--from", "a", marker="b")
    assert done.returncode == 0 and done.stdout.startswith("Moved 1 run from a to b; 0 stayed.\n")
    async with space.worker(module, compatibility="b"):
        await finish(run)
    after = await run.describe()
    assert (after.compatibility, after.versions) == ("b", {"v": 1})
    assert after.workflow_definition_fingerprint == before.workflow_definition_fingerprint
    assert "WorkflowUpgraded" in [entry.type for entry in after.timeline]


async def test_tasks_unstarted_runs_and_blocked_runs_move_too(space, client, build):
    async with space.worker(build(), compatibility="a"):
        [blocked] = await waiting(client, "blocked")
    async with space.worker(build(first=UNGUARDED), compatibility="a"):
        with pytest.raises(RunBlockedError):
            await finish(blocked)
    async with space.worker(flows, compatibility="a"):
        queued = await client.start(flows.Price, flows.Order("x", 1), "far")
        await reaches(queued, "ActivityScheduled")
    unbegun = await client.start("Order", compatibility="a")
    await unbegun.signal("decide", YES)

    served = build(), flows
    assert (await upgrade(client, *served, from_marker="a", to="b")).moved == 3
    async with space.worker(*served, compatibility="b", queues=["default", "far"]):
        results = [await run.result(timeout=30) for run in (blocked, queued, unbegun)]
    assert results == [[], flows.Order("x", 2), []]


async def test_a_run_that_keeps_taking_turns_is_still_moved(space, client, load):
    module = load("""
        from driftway.workflow import *

        @activity
        async def step() -> None: ...

        class Busy(Workflow):
            async def handle(self):
                while True:
                    await step()
    """)
    await space.spawn(module.__name__, marker="a")
    run = await client.start("Busy")
    await until(lambda: space.sql("SELECT FROM driftway.runs WHERE seq > 300"))
    assert (await upgrade(client, module, from_marker="a", to="b")).moved == 1
    assert (await run.describe()).compatibility == "b"


async def test_a_missing_or_retired_target_is_refused(client, rollouts):
    await rollouts.retire("gone")
    for to, cause in ((None, "no marker to move to"), ("a", "already"), ("gone", "retired")):
        with pytest.raises(UsageError, match=cause):
            await upgrade(client, flows, from_marker="a", to=to)


async def test_it_warns_when_no_worker_can_take_what_it_moved(space, client, build):
    module = build()
    async with space.worker(module, compatibility="a"):
        await waiting(client, "1")
        shown = space.dw("rollout:upgrade", module.__name__, "--from", "a", "--to", "typo").stdout
        assert "Warning: on the queue default, typo has work that no live worker" in shown
        back = await upgrade(client, module, from_marker="typo", to="a")
        assert (back.moved, back.unserved) == (1, {})


async def test_a_family_moves_whole_or_not_at_all(space, client, load):
    source = """
        from driftway.workflow import *

        class Tree(Workflow):
            async def handle(self, name: str, depth: int) -> None:
                # change
                if depth:
                    await child(Tree, name, depth - 1, id=f"{name}{depth - 1}")
                await sleep(3600)
    """
    async with space.worker(load(source), compatibility="a"):
        for name in "xyz":
            await client.start("Tree", name, 2, id=f"{name}2")
            await until(lambda name=name: client.list(id=f"{name}0"))
            await reaches(client.run(f"{name}0"), "TimerStarted")
    new = load(source.replace("# change", 'if (name, depth) in (("x", 0), ("y", 2)): return'))
    for dry_run in (True, False):
        done = await upgrade(client, new, from_marker="a", to="b", dry_run=dry_run)
        assert (done.moved, done.stayed) == (3, 6)
        assert "x0 cannot move" in done.reasons["x2"] and "y2 cannot move" in done.reasons["y0"]
    assert {run.id for run in await client.list(compatibility="b")} == {"z0", "z1", "z2"}
