"""Findings' ids, acceptance and cures."""

import json
from pathlib import Path
from typing import get_args

import pytest

from driftway.client import UsageError
from driftway.release import check, check_histories
from driftway.release.findings import Kind
from tests.release.conftest import SHOP, USUAL
from tests.release.support import PATCH, UNGUARDED, waiting
from tests.space import signal_unchecked

SOURCE = SHOP.format(**USUAL)
CHARGE = "await charge.options(queue=None)(100)"


@pytest.fixture
async def export(space, client, build):
    async with space.worker(build()):
        [run] = await waiting(client, "a")
    return await run.export()


async def test_an_id_survives_unrelated_edits_and_accepts_only_its_finding(build, export):
    def report(accept=(), **parts):
        return check_histories([export], build(**parts), accept=accept, operator="ci")

    [found] = report(first=UNGUARDED).findings
    moved = report(f" {found.id.upper()},", first="\n\n        await validate( )  # Moved.")
    assert (moved.ok, moved.failed, moved.accepted_by, moved.logged) == (True, 0, "ci", False)
    assert moved.findings[0].location[-2:] != found.location[-2:]
    other = report(found.id, first="await sleep(1)")
    assert (other.ok, other.unmatched, other.accepted_by) == (False, [found.id], None)
    with pytest.raises(UsageError, match="not a finding's id"):
        report("all")


async def test_an_acceptance_is_logged_if_the_role_can_write(
    space, client, build, export, rollouts
):
    module = build(first=UNGUARDED)
    [found] = (await check(client, module)).findings
    url = f"{space.servers.database_url}{'&' if '?' in space.servers.database_url else '?'}"
    options = space.options | {"database_url": f"{url}default_transaction_read_only=on"}
    async with type(client)(**options) as reader:
        report = await check(reader, module, accept=found.id)
    assert (report.ok, report.logged, await rollouts.log()) == (True, False, [])
    done = space.dw("check", module.__name__, "--accept", found.id, "--operator", "ops", "--json")
    assert done.returncode == 0 and json.loads(done.stdout)["logged"]
    [entry] = await rollouts.log()
    assert (entry.operator, entry.action) == ("ops", "accept") and found.id in entry.detail


async def test_each_edit_gets_its_own_cure_and_the_cure_works(load, export):
    def finding(source):
        [found] = check_histories([export], load(source)).findings
        return found

    def passes(source):
        return check_histories([export], load(source)).ok

    def guarded(source, line, old=""):
        guard = finding(source).guard.replace("...", old).replace("\n", "\n        ")
        return source.replace(line, guard)

    renamed = SOURCE.replace("charge", "bill")
    assert '@activity(name="charge")' in finding(renamed).cure
    assert passes(renamed.replace("\nasync def bill", '(name="charge")\nasync def bill'))
    assert 'name="Order"' in finding(SOURCE.replace("class Order", "class Sale")).cure

    added = SOURCE.replace(CHARGE, f"{UNGUARDED}  # New.\n        {CHARGE}")
    assert "renamed" not in finding(added).cure
    assert passes(guarded(added, UNGUARDED))
    assert passes(guarded(SOURCE.replace(CHARGE, UNGUARDED), UNGUARDED, CHARGE))
    wait = "await wait_condition(lambda: self.decisions, 3600)"
    removed = SOURCE.replace(CHARGE, "")
    assert finding(removed).guard.startswith('if not patched("remove-charge")')
    assert passes(guarded(removed, wait, CHARGE))


async def test_an_unread_signal_fails_the_check_only_if_some_build_accepts_it(client, load, export):
    await signal_unchecked(client, "a", "decid")
    await signal_unchecked(client, "a", "decide")  # It lacks its argument.
    await client.run("a").signal("note", 1)
    report = await check(client, load(SOURCE), strict=True)
    assert report.ok and [found.kind for found in report.findings] == ["undeliverable message"] * 2
    report = await check(client, load(SOURCE.replace("def note(", "def remark(")))
    assert not report.ok and 'aliases=["note"]' in report.findings[0].cure


async def test_a_step_added_before_a_patch_gets_a_guard_of_its_own(space, client, build):
    async with space.worker(build(first=PATCH)):
        await waiting(client, "a")
    [found] = (await check(client, build(first=f"await sleep(5)\n        {PATCH}"))).findings
    assert found.guard.startswith('if patched("add-timer"):\n    await sleep(5)')


def test_the_manual_explains_every_kind_of_finding():
    page = (Path(__file__).parents[2] / "docs/releases.md").read_text()
    assert [kind for kind in get_args(Kind) if f"`{kind}`" not in page] == []
