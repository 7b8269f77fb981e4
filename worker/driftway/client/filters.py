"""Checking what a list of runs is filtered by, for the client, `dw` and the console alike."""

from uuid import UUID

from driftway.model.errors import UsageError
from driftway.model.names import check_marker, check_name, check_queue
from driftway.model.status import STATUSES
from driftway.store.lists import Filter


def filter_of(
    *,
    status: str | None = None,
    type: str | None = None,
    queue: str | None = None,
    compatibility: str | None = None,
    id: str | None = None,
    id_prefix: str | None = None,
    change: str | None = None,
    version: int | None = None,
) -> Filter:
    if status is not None and (status := status.strip().lower()) not in STATUSES:
        raise UsageError(f"There is no status {status!r}. Use one of: {', '.join(STATUSES)}.")
    if version is not None and change is None:
        raise UsageError("A version belongs to a change. Give the change id too.")
    return Filter(
        status=status,
        type=None if type is None else check_name(type, "workflow name"),
        queue=None if queue is None else check_queue(queue),
        marker=None if compatibility is None else check_marker(compatibility),
        workflow_id=None if id is None else check_name(id, "workflow id"),
        id_prefix=None if id_prefix is None else check_name(id_prefix, "id prefix"),
        change_id=None if change is None else check_name(change, "change id"),
        version=version,
    )


def cursor_of(text: str | None) -> str | None:
    try:
        return None if text is None else str(UUID(text.strip()))
    except ValueError:
        raise UsageError(f"{text!r} is not a cursor. Give the `cursor` of a listed run.") from None
