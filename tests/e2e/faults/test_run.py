"""The short fault run. `scripts/faults` is the long one."""

import pytest

from tests.e2e.faults.faults import TARGETS
from tests.e2e.faults.run import Plan, fault_run
from tests.e2e.faults.single import SingleServers


@pytest.mark.long
@pytest.mark.timeout(300)
async def test_every_guarantee_holds_through_every_kind_of_fault(tmp_path):
    plan = Plan(seed=1, workflows=1000, faults=len(TARGETS), in_flight=200)
    report = await fault_run(SingleServers(), plan, tmp_path)
    assert report.violations == {}
    assert report.faults == dict.fromkeys(TARGETS, 1)
    assert report.counts["acknowledged starts"] >= plan.workflows
    for what in (
        "effects timed",
        "messages",
        "children",
        "blobs",
        "deltas",
        "continuations",
        "sagas undone",
        "upgrades",
        "patches taken",
        "replies lost after a commit",
    ):
        assert report.counts[what] > 0, f"There were no {what} to check."
