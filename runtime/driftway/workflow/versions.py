"""The three calls that let a workflow's code change while its runs are open."""

import sys

from driftway.model.changes import DEFAULT_VERSION
from driftway.workflow.runtime import current


def get_version(
    change_id: str, min_supported: int, max_supported: int, *, in_flight: bool = False
) -> int:
    """Return the run's version of a change, or `DEFAULT_VERSION` if the run predates the change.

    New runs get `max_supported`. With `in_flight=True`, so do older runs that have not reached this
    call yet. A run whose version is outside the supported range blocks.

    ```python
    if get_version("pricing", DEFAULT_VERSION, 2) >= 2:
        await apply_discount(order)
    ```
    """
    return current("get_version").version(
        "get_version", change_id, min_supported, max_supported, in_flight, sys._getframe(1)
    )


def patched(change_id: str, *, in_flight: bool = False) -> bool:
    """Return whether the run takes the new branch of a change.

    New runs do. With `in_flight=True`, so do older runs that have not reached this call yet.

    ```python
    if patched("validate-submission-v1"):
        await validate_submission(submission)
    ```
    """
    runtime = current("patched")
    return (
        runtime.version("patched", change_id, DEFAULT_VERSION, 1, in_flight, sys._getframe(1)) == 1
    )


def deprecate_patch(change_id: str) -> None:
    """Replace a `patched` call with this once no open run needs the old branch.

    ```python
    deprecate_patch("validate-submission-v1")
    await validate_submission(submission)
    ```
    """
    current("deprecate_patch").version("deprecate_patch", change_id, 1, 1, False, sys._getframe(1))
