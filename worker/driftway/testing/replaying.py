"""`replay`: check the current code against exported histories, from a test."""

import os

from driftway.model.errors import (
    DefinitionError,
    DriftwayError,
    NondeterminismError,
    PayloadError,
    VersionNotSupportedError,
)
from driftway.model.exports import Export
from driftway.release import check_histories
from driftway.release.findings import Kind
from driftway.worker.worker import Served

_ERRORS: dict[Kind, type[DriftwayError]] = {
    "divergence": NondeterminismError,
    "deprecated too early": NondeterminismError,
    "unsupported version": VersionNotSupportedError,
    "will block later": VersionNotSupportedError,
    "does not decode": PayloadError,
    "missing workflow": DefinitionError,
    "missing activity": DefinitionError,
    "misused change id": DefinitionError,
}


def replay(histories: str | os.PathLike[str] | Export, *served: Served) -> int:
    """Replay a file from `dw workflow:export`, or a folder of them, and return the number of runs.

    No activity runs and no server is needed. If this code could not take over one of the runs, it
    raises an error, usually `NondeterminismError`.

    ```python
    def test_old_runs_still_replay():
        assert replay("tests/histories", orders) > 0
    ```
    """
    source = [histories] if isinstance(histories, Export) else histories
    report = check_histories(source, *served, compatibility="", look_ahead=False)
    if not report.ok:
        worst = report.findings[0]
        where = worst.location and f" ({worst.location})"
        raise _ERRORS.get(worst.kind, DriftwayError)(
            f"Run {worst.examples[0]}{where}: {worst.cause} {worst.cure}"
        )
    return report.replayed
