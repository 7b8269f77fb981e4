from driftway.release import check, upgrade
from tests.release.support import reaches

JOBS = """\
from driftway.workflow import *

@activity
async def tidy() -> None: ...

@activity({options})
async def {name}({parameters}) -> str:
    return {build!r}
"""
USUAL = {"options": "", "name": "resize", "parameters": "width: int", "build": "a"}


def jobs(load, **parts):
    return load(JOBS.format(**USUAL | parts))


async def kinds(client, module):
    report = await check(client, module, markers="*", allow_empty=True)
    return {finding.kind for finding in report.findings}


async def test_a_check_finds_what_would_strand_a_task_or_its_schedule(space, client, load):
    old = jobs(load, options="queue='images'")
    await client.set_limits("images", concurrency=0)
    async with space.worker(old):
        held = await client.start(old.resize, 1)
        await reaches(held, "ActivityScheduled")
    delayed = await client.start(old.resize, 2, delay=3600)
    await client.schedules.create("nightly", old.resize, 3, every=86400, queue="images")
    removals = (held.terminate, delayed.terminate, lambda: client.schedules.delete("nightly"))

    def edited(options="", **parts):
        return jobs(load, options=f"queue='images', {options}", **parts)

    retyped, moved = edited(parameters="width: list[int]"), jobs(load)
    renamed = jobs(load, options="queue='images'", name="scale")
    for remove in removals:
        assert await kinds(client, edited(parameters="width: int, crop: bool = False")) == set()
        assert await kinds(client, edited("aliases=['resize']", name="scale")) == set()
        assert "does not decode" in await kinds(client, retyped)
        assert await kinds(client, renamed) == {"missing activity"}
        assert await kinds(client, moved) == {"dropped queue"}
        await remove()
    assert await kinds(client, renamed) == set()


async def test_an_app_of_only_activities_is_rolled_out_and_upgraded(space, client, load, rollouts):
    old, new = jobs(load), jobs(load, build="b")
    async with space.worker(old, compatibility="a"), space.worker(new, compatibility="b"):
        await rollouts.promote("b")
        assert await (await client.start("resize", 1)).result(timeout=30) == "b"
        await rollouts.rollback()
        assert await (await client.start("resize", 1)).result(timeout=30) == "a"
    waiting = await client.start("resize", 1)
    refused = await upgrade(client, jobs(load, parameters=""), from_marker="a", to="b")
    assert (refused.moved, refused.stayed) == (0, 1)
    assert (await upgrade(client, new, from_marker="a", to="b")).moved == 1
    async with space.worker(new, compatibility="b"):
        assert await waiting.result(timeout=30) == "b"
