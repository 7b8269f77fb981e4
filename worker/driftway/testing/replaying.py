"""Replaying exported histories against today's code."""

import os

from driftway.definition import App
from driftway.model.errors import (
    DefinitionError,
    DriftwayError,
    NondeterminismError,
    PayloadError,
    VersionNotSupportedError,
)
from driftway.model.exports import Export, read_exports
from driftway.replay import Blocked, Deployment, Execution
from driftway.worker.worker import Served, app_of

_ERRORS = {
    kind.__name__: kind for kind in (NondeterminismError, VersionNotSupportedError, PayloadError)
}


def replay(histories: str | os.PathLike[str] | Export, *served: Served) -> int:
    """Replay a file from `dw workflow:export`, or a folder of them, and count the runs.

    No activity runs and no server is needed. The first run that this code could not continue
    raises, as a rule `NondeterminismError`.

        replay("tests/histories", orders)
    """
    app, count = app_of(served), 0
    for export in [histories] if isinstance(histories, Export) else read_exports(histories):
        _replay_one(export, app)
        count += 1
    return count


def _replay_one(export: Export, app: App) -> None:
    if export.type not in app.workflows:
        raise DefinitionError(
            f"Run {export.workflow_id} is a {export.type}, which is not among the workflows given: "
            f"{', '.join(app.workflows) or 'none'}. Pass its class, or its module."
        )
    execution = Execution(app.workflows[export.type], Deployment())
    try:
        for turn in export.turns:
            execution.replay(turn)
    except Blocked as blocked:
        block = blocked.block
        error = _ERRORS.get(block.error, DriftwayError)(f"Run {export.workflow_id}: {block}")
        if block.traceback:
            error.add_note(block.traceback)
        raise error from None
    finally:
        execution.discard()
