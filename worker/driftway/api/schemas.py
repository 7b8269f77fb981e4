"""The bodies, query strings and answers of the routes.

They both validate requests and make the OpenAPI file, which has their docstrings. A field that is
named like a keyword of the client is passed on to it, so a new option needs only a field.
"""

from datetime import datetime
from typing import Annotated, Any, Literal

from msgspec import UNSET, Meta, Raw, Struct, UnsetType
from msgspec.structs import asdict

from driftway.api.limits import ARGUMENTS, BATCH_STARTS, PAGE_ITEMS, WAIT_SECONDS
from driftway.client import Schedule
from driftway.client.client import IfOpen
from driftway.client.run import QUERY_SECONDS
from driftway.client.views import ActivityState
from driftway.model.attributes import Value
from driftway.model.limits import DURATION_SECONDS, NAME_LENGTH, PRIORITY
from driftway.model.status import Reuse, Status
from driftway.model.ticks import Missed, Overlap

# msgspec has no union of untagged structs, and a problem's form is fixed by its RFC.
_START_RESULT = {"anyOf": [{"$ref": f"#/components/schemas/{n}"} for n in ("RunRef", "Problem")]}
_INT32 = 2**31 - 1
_DEFAULT_WAIT = 25.0
"""Under the 30 s after which many proxies and HTTP clients give up."""

Name = Annotated[str, Meta(min_length=1, max_length=NAME_LENGTH)]
Args = Annotated[tuple[Raw, ...], Meta(max_length=ARGUMENTS, description="By position.")]
Keywords = Annotated[dict[str, Raw], Meta(max_length=ARGUMENTS, description="For a plain task.")]
Seconds = Annotated[float, Meta(ge=0, le=DURATION_SECONDS, description="In seconds.")]
Wait = Annotated[float, Meta(gt=0, le=WAIT_SECONDS, description="The most seconds to wait.")]
Limit = Annotated[int, Meta(ge=1, le=PAGE_ITEMS)]


class Input(Struct, frozen=True, forbid_unknown_fields=True):
    """A body or a query string. A misspelt option is refused, because ignoring it could do harm."""

    def keywords(self, *without: str) -> dict[str, Any]:
        """Return the fields that have a value, as keywords for the client."""
        return {
            name: value
            for name, value in asdict(self).items()
            if value is not None and name not in without
        }


class _Workflow(Input, frozen=True, kw_only=True):
    type: Name
    args: Args = ()
    queue: Name | None = None
    timeout: Seconds | None = None
    priority: Annotated[int, Meta(ge=-PRIORITY, le=PRIORITY)] | None = None
    limit_key: Name | None = None
    attributes: dict[str, Value | None] | None = None


class _RunOptions(_Workflow, frozen=True, kw_only=True):
    compatibility: Name | None = None
    delay: Seconds | None = None
    at: Annotated[datetime, Meta(tz=True)] | None = None
    headers: dict[str, str] | None = None


class Start(_RunOptions, frozen=True, kw_only=True):
    """A run to start. Without `id`, its id is the Idempotency-Key, or else a new UUID."""

    id: Name | None = None
    reuse: Reuse | None = None
    if_open: IfOpen | None = None
    kwargs: Keywords | None = None


class Starts(Input, frozen=True):
    """Runs to start."""

    runs: Annotated[list[Start], Meta(max_length=BATCH_STARTS)]


class SignalWithStart(_RunOptions, frozen=True, kw_only=True):
    """A signal, and the run to start if no open run has the id."""

    signal: Name
    signal_args: Args = ()


class NewSchedule(_Workflow, frozen=True, kw_only=True):
    """A schedule, with either `cron` or `every`. `timeout` limits each of its runs."""

    name: Name
    cron: str | None = None
    time_zone: str | None = None
    every: Seconds | None = None
    overlap: Overlap | None = None
    missed: Missed | None = None
    paused: bool | None = None
    kwargs: Keywords | None = None


class Arguments(Input, frozen=True):
    """The arguments of an update or a query."""

    args: Args = ()


class Signed(Input, frozen=True, kw_only=True):
    operator: Annotated[Name, Meta(description="Who to name in the run's log.")] | None = None

    @property
    def logged_as(self) -> str:
        return f"{self.operator or 'unnamed'} (api)"


class MessageArguments(Signed, frozen=True, kw_only=True):
    """The arguments of a signal or an update. It is logged only if it has an `operator`."""

    args: Args = ()


class Reason(Signed, frozen=True, kw_only=True):
    """Why the run is being stopped. Its history records this."""

    reason: str = ""


class Completion(Input, frozen=True):
    """An activity's token and its result."""

    token: str
    result: Raw | UnsetType = UNSET


class ActivityFailure(Input, frozen=True):
    """An activity's token, and the error that its workflow will get."""

    token: str
    message: str
    type: Name | None = None
    details: Any = None


class Heartbeat(Input, frozen=True):
    """An activity's token and its progress."""

    token: str
    progress: Any = None


class RunSelection(Input, frozen=True):
    status: Status | None = None
    type: Name | None = None
    queue: Name | None = None
    compatibility: Name | None = None
    id: Name | None = None
    id_prefix: Name | None = None
    change: Name | None = None
    version: Annotated[int, Meta(ge=-1, le=_INT32)] | None = None
    reached: Literal["yes", "no", "unknown"] | None = None
    attribute: Annotated[tuple[str, ...], Meta(description="Such as `amount>=100`.")] = ()
    open: bool = False
    fingerprint: Name | None = None
    started_after: Annotated[datetime, Meta(tz=True)] | None = None
    activity: Name | None = None
    activity_queue: Name | None = None
    activity_state: ActivityState | None = None
    backlog: bool = False
    unserved: bool = False
    paused: bool = False


class RunFilters(RunSelection, frozen=True):
    limit: Limit = 100
    before: Annotated[str, Meta(description="The `next` of the previous page.")] | None = None


class DescribeOptions(Input, frozen=True):
    generation: Annotated[int, Meta(ge=0, le=_INT32)] | None = None
    limit: Limit = 100


class LongPoll(Input, frozen=True):
    timeout: Annotated[
        float, Meta(ge=0, le=WAIT_SECONDS, description="The most seconds to wait. 0 does not wait.")
    ] = _DEFAULT_WAIT


class StreamOptions(Input, frozen=True):
    after: Annotated[str, Meta(description="The `cursor` of the last item seen.")] | None = None
    follow: Annotated[bool, Meta(description="If false, end at the items stored so far.")] = True
    timeout: Seconds | None = None


class UpdateWait(Input, frozen=True):
    timeout: Wait = _DEFAULT_WAIT


class UpdateOptions(UpdateWait, frozen=True):
    until: Literal["accepted", "completed"] = "completed"


class QueryWait(Input, frozen=True):
    timeout: Wait = QUERY_SECONDS


class SchedulePaging(Input, frozen=True):
    limit: Limit = 100
    after: Annotated[str, Meta(description="The `next` of the previous page.")] | None = None


class RunRef(Struct, frozen=True):
    """The workflow id of the run that was started, or that was sent the request."""

    id: str


class StartResults(Struct, frozen=True):
    """For each start, in order: the run's `id`, or else the problem."""

    results: Annotated[list[Any], Meta(extra_json_schema={"items": _START_RESULT})]


class Completed(Struct, frozen=True, tag="completed", tag_field="status"):
    """The result of a run, an update or a query."""

    result: Any


class BlobValue(Struct, frozen=True):
    """What one of a run's blobs holds. A call's arguments are a list."""

    value: Any


class Running(Struct, frozen=True, tag="running", tag_field="status"):
    """There is no result yet. Ask again."""

    waiting_for: list[str]


class PendingUpdate(Struct, frozen=True, tag="pending", tag_field="status"):
    """An update with no result yet.

    If it is `accepted`, fetch its result by `update_id`. If not, send it again with `update_id` as
    the Idempotency-Key.
    """

    update_id: str
    accepted: bool


class SchedulePage(Struct, frozen=True):
    """Schedules, by name. `next` is null on the last page."""

    schedules: list[Schedule]
    next: str | None
