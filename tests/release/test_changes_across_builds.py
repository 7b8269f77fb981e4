"""Change points under mixed fleets, hotfixes, shared helpers, resets and `--apply`."""

import inspect
import json

import pytest

from driftway.client import ResetRefusedError, RunBlockedError
from driftway.definition import define
from driftway.release import check, patches
from driftway.release.lineage import Lineage
from driftway.release.reachability import out_of_reach
from driftway.store.reads.builds import BuiltDefinition
from tests.release.support import DEPRECATED, PATCH, UNGUARDED, finish, reaches, waiting

EDITED = "logger.info('hotfix')"


async def versions(run):
    await finish(run)
    return (await run.describe()).versions


async def test_an_old_worker_takes_a_newer_run_only_after_a_rollback(space, client, build):
    new = build(later=PATCH)
    async with space.worker(new):
        *mixed, stranded = await waiting(client, *"123456")
        old = build()  # Only now, because a build is known by all the modules that are loaded.
        async with space.worker(old):
            assert [await versions(run) for run in mixed] == [{"v": 1}] * 5
    async with space.worker(old):
        async with space.worker(new):
            pass
        with pytest.raises(RunBlockedError, match="which this build lacks"):
            await finish(stranded)
        assert [f.kind for f in (await check(client, old)).findings][:1] == ["rolled back change"]
    async with space.worker(old):
        await reaches(stranded, "WorkflowCompleted")
        assert (await stranded.describe()).versions == {}


async def test_the_forecast_knows_which_changes_a_build_has(space, client, build):
    module = build(later=PATCH)
    async with space.worker(module, compatibility="a", supported="unknown"):
        await waiting(client, "has it")
        await waiting(client, "lacks it", compatibility="unknown")
    async with space.client(compatibility="b") as as_b:
        [finding] = (await check(as_b, module, markers="*")).findings
    assert (finding.kind, finding.examples) == ("old branch by marker", ["lacks it"])


async def test_other_apps_count_if_they_share_the_change(space, client, build, load):
    def app(name, first):
        return load(inspect.getsource(build(first=first)).replace("class Order", f"class {name}"))

    async with space.worker(build()):
        [order] = await waiting(client, "order")
    await client.start("Newsletter", id="letter")
    async with space.worker(build(first=PATCH)):
        assert [run.id for run in await client.list(change="v", version=-1)] == ["order"]
        [patch] = await patches(client, app("Refund", PATCH))
        assert (patch.next_step, patch.blocking_examples) == ("keep", ["order"])
        await finish(order)
        [patch] = await patches(client, app("Refund", PATCH))
        assert patch.next_step == "deprecate_patch"


async def test_a_reset_that_could_only_block_is_refused(space, client, build):
    async with space.worker(build()):
        [run] = await waiting(client, "1")
        await finish(run)
    async with space.worker(build(later='get_version("v", 1, 1)')):
        with pytest.raises(ResetRefusedError, match="version -1 of the change 'v'"):
            await run.reset(0)
    assert (await run.describe()).status == "completed"


@pytest.mark.long
async def test_apply_writes_the_edit_only_if_the_edited_code_passes(space, client, build, tmp_path):
    module = build(first=PATCH)
    async with space.worker(module):
        await waiting(client, "1")
    file = tmp_path / f"{module.__name__}.py"
    source = file.read_text()
    # The name means something else in this file, so the edited code no longer reads the marker.
    file.write_text(broken := source + "def deprecate_patch(name): ...\n")
    done = space.dw("patches", module.__name__, "--apply", "--json")
    assert (done.returncode, file.read_text()) == (1, broken), done.stderr
    assert json.loads(done.stdout)["report"]["failed"] == 1

    file.write_text(source)
    done = space.dw("patches", module.__name__, "--apply")
    assert done.returncode == 0, done.stdout + done.stderr
    assert file.read_text() == source.replace(PATCH, DEPRECATED.replace("; ", "\n        "))


def lineage_of(*modules):
    loaded = [define(module.Order) for module in modules]
    stored = (
        BuiltDefinition("Order", d.fingerprint, d.change_points, lines=d.lines) for d in loaded
    )
    return Lineage(stored), loaded[-1].fingerprint


@pytest.mark.parametrize(("first", "removed"), [(UNGUARDED, True), ("pass", False)])
def test_a_hotfix_of_an_old_build_is_not_taken_for_the_removal(build, first, removed):
    releases = build(), build(first=PATCH), build(first=DEPRECATED)
    lineage, last = lineage_of(*releases, build(first=first, later=EDITED))
    assert lineage.has_removed("Order", last, "v") == removed
    again = define(build(first=PATCH, later=EDITED).Order)
    assert len(lineage.misuses(again)) == removed


def test_a_patch_may_land_again_after_a_rollback(build):
    lineage, _ = lineage_of(build(), build(first=PATCH), build(later=EDITED))
    assert lineage.misuses(define(build(first=PATCH, later=EDITED).Order)) == []


def test_a_call_is_out_of_reach_only_if_control_cannot_return_to_it(load):
    module = load("""
        from driftway.workflow import *
        class W(Workflow):
            async def handle(self, big):
                if big: patched("before")
                def helper(): return patched("deferred")
                for _ in range(2):
                    if big: patched("looped")
                    await sleep(1)
                if big:
                    await sleep(2)
                else:
                    patched("other arm")
                patched("after")
    """)
    definition = define(module.W)
    assert out_of_reach(definition, 9) == {"before"}
    assert out_of_reach(definition, 11) == {"before", "looped", "other arm"}


async def test_a_run_that_went_past_a_conditional_patch_holds_nothing_up(space, client, build):
    async with space.worker(build()):
        await waiting(client, "small")
    [patch] = await patches(client, build(first='if big: patched("v")'))
    assert patch.next_step == "deprecate_patch"
    report = await check(client, build(first='if big: get_version("v", 1, 1)'))
    assert (report.ok, report.findings) == (True, [])
