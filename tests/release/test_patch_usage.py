import inspect

from driftway.release import patches
from tests.release.support import DEPRECATED, PATCH, UNGUARDED, finish, waiting


async def only_patch(client, module, **options):
    [patch] = await patches(client, module, **options)
    return patch


async def test_a_patch_from_its_first_deploy_to_its_removal(space, client, build):
    patched, deprecated = build(first=PATCH), build(first=DEPRECATED)
    async with space.worker(build()):
        [old] = await waiting(client, "old")
    async with space.worker(patched):
        [new] = await waiting(client, "new")
        patch = await only_patch(client, patched)
        assert (patch.open, patch.next_step) == ({-1: 1, 1: 1}, "keep")
        assert (patch.blocking_runs, patch.blocking_examples) == (1, ["old"])

        await finish(old)
        patch = await only_patch(client, patched)
        assert (patch.closed, patch.next_step) == ({-1: 1}, "deprecate_patch")
        assert patch.breaks_closed == 1 and 'deprecate_patch("v")' in patch.edit
        shown = space.dw("patches", patched.__name__).stdout
        assert "Safe for open runs, but breaks queries on 1 closed run." in shown

        assert (await only_patch(client, deprecated)).blocking_workers != []
    async with space.worker(deprecated):
        await waiting(client, "newest")
        assert (await only_patch(client, deprecated)).blocking_examples == ["new"]
        await finish(new)
        patch = await only_patch(client, deprecated)
        assert (patch.next_step, patch.breaks_closed) == ("remove", 1)
    async with space.worker(build(first=UNGUARDED)):
        assert await finish(client.run("newest")) == []


async def test_a_live_worker_with_older_code_prevents_the_next_edit(space, client, build):
    patched = build(first=PATCH)
    async with space.worker(patched, compatibility="b"):
        async with space.worker(build(), compatibility="a"):
            patch = await only_patch(client, patched)
            assert (patch.next_step, len(patch.blocking_workers)) == ("keep", 1)
            assert (await only_patch(client, patched, markers="b")).next_step == "deprecate_patch"
        assert (await only_patch(client, patched)).next_step == "deprecate_patch"


async def test_runs_that_have_not_reached_a_change_count_by_what_they_will_get(
    space, client, build
):
    builds = [build(), *(build(later=f'get_version("v", -1, {high})') for high in (1, 2))]
    runs = []
    for number, module in enumerate(builds):
        async with space.worker(module):
            runs += await waiting(client, f"born-{number}")
    async with space.worker(builds[-1]):
        patch = await only_patch(client, builds[-1])
        assert (patch.not_reached, patch.next_step) == ({-1: 1, 1: 1, 2: 1}, "keep")
        for run, floor in zip(runs, (1, 2), strict=False):
            await finish(run)
            patch = await only_patch(client, builds[-1])
            assert (patch.next_step, patch.next_min_supported) == ("raise_min_supported", floor)
    assert 'with get_version("v", 2, 2)' in patch.edit and patch.breaks_closed == 2


async def test_a_run_that_does_not_replay_prevents_every_edit(space, client, build):
    async with space.worker(build()):
        await waiting(client, "a")
    patch = await only_patch(client, build(first=UNGUARDED, later=PATCH))
    assert (patch.unreplayable, patch.next_step, patch.blocking_examples) == (1, "keep", ["a"])


async def test_a_call_that_two_workflows_share_has_one_next_step(space, client, build, load):
    def both(first):
        return load(inspect.getsource(build(first=first)) + "class Refund(Order): ...\n")

    async with space.worker(both("pass")):
        await waiting(client, "old")
    found = await patches(client, both(PATCH))
    assert [(p.workflow, p.open, p.next_step, p.blocking_examples) for p in found] == [
        ("Order", {-1: 1}, "keep", ["old"]),
        ("Refund", {}, "keep", ["old"]),
    ]
