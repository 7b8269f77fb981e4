"""Validate the filters on a list of runs, for the client, `dw` and the console."""

from collections.abc import Mapping
from typing import TypedDict, Unpack
from uuid import UUID

from driftway.client.attribute_filters import conditions_of
from driftway.model.attributes import Given
from driftway.model.errors import UsageError
from driftway.model.names import check_marker, check_name, check_queue
from driftway.model.status import STATUSES
from driftway.store.reads.lists import RunFilter


class Filters(TypedDict, total=False):
    """The keywords of `Client.list` and `Client.select`. A run must match all that are given."""

    status: str | None
    type: str | None
    queue: str | None
    compatibility: str | None
    id: str | None
    id_prefix: str | None
    change: str | None
    """A change id. It matches the runs that have recorded a version for it."""
    version: int | None
    """With `change`, the version to match. -1 matches the runs with no version marker, of the
    workflows that have had the change."""
    attributes: Mapping[str, Given] | None
    """Search attributes. A name may end in a comparison: `{"tenant": "acme", "amount>=": 100}`."""


def filter_of(**given: Unpack[Filters]) -> RunFilter:
    if unknown := given.keys() - Filters.__annotations__.keys():
        known = ", ".join(Filters.__annotations__)
        raise UsageError(f"There is no filter {min(unknown)!r}. There are: {known}.")
    status, type, queue = given.get("status"), given.get("type"), given.get("queue")
    marker, id, prefix = given.get("compatibility"), given.get("id"), given.get("id_prefix")
    change, version, attributes = given.get("change"), given.get("version"), given.get("attributes")
    if status is not None and (status := status.strip().lower()) not in STATUSES:
        raise UsageError(f"There is no status {status!r}. Use one of: {', '.join(STATUSES)}.")
    if version is not None and change is None:
        raise UsageError("A version belongs to a change. Give the change id too.")
    return RunFilter(
        status=status,
        type=None if type is None else check_name(type, "workflow name"),
        queue=None if queue is None else check_queue(queue),
        marker=None if marker is None else check_marker(marker),
        workflow_id=None if id is None else check_name(id, "workflow id"),
        id_prefix=None if prefix is None else check_name(prefix, "id prefix"),
        change_id=None if change is None else check_name(change, "change id"),
        version=version,
        attributes=() if attributes is None else conditions_of(attributes),
    )


def cursor_of(text: str | None) -> str | None:
    try:
        return None if text is None else str(UUID(text.strip()))
    except ValueError:
        raise UsageError(f"{text!r} is not a cursor. Give the `cursor` of a listed run.") from None
