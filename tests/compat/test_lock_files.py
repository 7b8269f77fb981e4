"""Lock files that earlier commits wrote must still be read, and still catch a breaking change."""

from pathlib import Path

import pytest

from driftway.release import check_lock
from tests.compat import locked_workflows


@pytest.mark.parametrize("folder", ["lock_1"])
def test_a_recorded_lock_file_passes_its_own_code_and_no_other(folder):
    path = Path(__file__).parent / folder / "driftway.lock"
    report = check_lock(locked_workflows, path=path)
    assert report.ok  # Not strict, because a later release may generate other histories.
    assert report.replayed
    findings = check_lock(locked_workflows.Remote, path=path, look_ahead=False).findings
    assert {"missing workflow", "missing activity"} <= {finding.kind for finding in findings}
