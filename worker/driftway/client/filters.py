"""Validate the filters on a list of runs, for the client, `dw` and the console."""

import re
from collections.abc import Callable, Mapping
from datetime import datetime
from typing import Final, TypedDict, Unpack, get_args
from uuid import UUID

from driftway.client.attribute_filters import conditions_of
from driftway.client.views import ActivityState
from driftway.model.attributes import Given
from driftway.model.errors import UsageError
from driftway.model.names import check_marker, check_name, check_queue, trim
from driftway.model.status import STATUSES
from driftway.store.reads.lists import RunFilter

NONE: Final = "-"
"""As a filter, no compatibility marker or no fingerprint. `dw` shows those in the same way."""
REACHED: Final = ("yes", "no", "unknown")
ACTIVITY_STATES: Final = get_args(ActivityState)


class Filters(TypedDict, total=False):
    """The keywords of `Client.list` and `Client.select`. A run must match all that are given."""

    status: str | None
    type: str | None
    queue: str | None
    compatibility: str | None
    """`-` for none. With a filter on activities, it is the activity's compatibility marker."""
    paused: bool
    """Only the runs that an operator has paused."""
    id: str | None
    id_prefix: str | None
    change: str | None
    """A change id. It matches the runs that have recorded a version for it."""
    version: int | None
    """With `change`, the version to match. -1 matches the runs with no version marker, of the
    workflows that have had the change."""
    reached: str | None
    """With `change`: `yes` if the run has recorded a version, `no` if its code has the change and
    it has not, and `unknown` if it began on code without the change and has recorded none."""
    attributes: Mapping[str, Given] | None
    """Search attributes. A name may end in a comparison: `{"tenant": "acme", "amount>=": 100}`."""
    open: bool
    """Only the runs that have not closed: those that are running or blocked."""
    fingerprint: str | None
    """The whole fingerprint of the run's definition, or `-` for runs that have had no turn."""
    started_after: datetime | None
    activity: str | None
    """This and the next two match the runs with an unfinished activity that fits all three."""
    activity_queue: str | None
    activity_state: str | None
    """A `PendingActivity.state`, such as `retrying`."""
    backlog: bool
    """Only the runs with a turn or an activity that is due, and that no worker has taken.

    With this or `unserved`, `queue` and `compatibility` say where that work waits."""
    unserved: bool
    """Only the open runs that no live worker can take, or that have such an activity."""


def _or_none(text: str | None, check: Callable[[str], str]) -> str | None:
    if text is None:
        return None
    return "" if (checked := check(text)) == NONE else checked


def _check_fingerprint(given: str) -> str:
    text = check_name(given, "fingerprint").lower()
    if text != NONE and not re.fullmatch(r"\w+:[0-9a-f]{32,}", text):
        raise UsageError(
            f"{text!r:.80} is not a whole fingerprint. Copy one from `dw workflow:describe`."
        )
    return text


def _check_state(given: str) -> str:
    state = " ".join(re.split(r"[\s_-]+", trim(given).lower()))
    if state not in ACTIVITY_STATES:
        raise UsageError(
            f"There is no activity state {given!r:.60}. Use one of: {', '.join(ACTIVITY_STATES)}."
        )
    return state


def _flag(given: Mapping[str, object], name: str) -> bool:
    if not isinstance(value := given.get(name), bool | None):
        raise UsageError(f"The filter {name} is {value!r:.60}. Give True, or leave it out.")
    return bool(value)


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
    if (reached := given.get("reached")) is not None:
        reached = check_name(reached, "filter reached").lower()
        if reached not in REACHED or change is None:
            raise UsageError(
                f"The filter reached needs a change id, and one of: {', '.join(REACHED)}."
            )
    activity, activity_queue = given.get("activity"), given.get("activity_queue")
    after = given.get("started_after")
    if after is not None and not (isinstance(after, datetime) and after.tzinfo):
        raise UsageError(f"started_after is {after!r:.80}. Give a datetime with a time zone.")
    return RunFilter(
        status=status,
        type=None if type is None else check_name(type, "workflow name"),
        queue=None if queue is None else check_queue(queue),
        marker=_or_none(marker, check_marker),
        paused=_flag(given, "paused") or None,
        workflow_id=None if id is None else check_name(id, "workflow id"),
        id_prefix=None if prefix is None else check_name(prefix, "id prefix"),
        change_id=None if change is None else check_name(change, "change id"),
        version=version,
        reached=reached,
        attributes=() if attributes is None else conditions_of(attributes),
        open=_flag(given, "open"),
        fingerprint=_or_none(given.get("fingerprint"), _check_fingerprint),
        started_after=after,
        activity=None if activity is None else check_name(activity, "activity name"),
        activity_queue=None if activity_queue is None else check_queue(activity_queue),
        activity_state=_or_none(given.get("activity_state"), _check_state),
        backlog=_flag(given, "backlog"),
        unserved=_flag(given, "unserved"),
    )


def cursor_of(text: str | None) -> str | None:
    try:
        return None if text is None else str(UUID(text.strip()))
    except ValueError:
        raise UsageError(f"{text!r} is not a cursor. Give the `cursor` of a listed run.") from None
