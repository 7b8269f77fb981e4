"""The records that `list`, `describe` and `history` return, all encodable by `msgspec.json`."""

from collections.abc import Sequence
from datetime import UTC, datetime
from typing import Any, Literal

import msgspec
from msgspec import Struct

from driftway.model.attributes import Value
from driftway.model.errors import UsageError
from driftway.model.events import Event, TimerPurpose, to_text
from driftway.model.failures import Failure
from driftway.model.payloads.notes import without_notes
from driftway.model.status import Block, Status
from driftway.store.reads.run_rows import RunRow


class RunSummary(Struct, frozen=True, kw_only=True):
    """One run in a list."""

    id: str
    """The workflow id."""
    run_id: str
    generation: int
    """How many runs came before this one by continue-as-new."""
    type: str
    queue: str
    priority: int
    limit_key: str | None
    status: Status
    compatibility: str | None
    started_at: datetime
    delayed: bool
    """Whether the run is waiting for a delayed start, whose time is then `started_at`."""
    closed_at: datetime | None
    parent_id: str | None
    attributes: dict[str, Value]
    versions: dict[str, int]
    """Recorded versions, by change id. A fallback to `DEFAULT_VERSION` is not recorded."""
    workflow_definition_fingerprint: str | None
    paused: bool = False
    """Whether an operator is holding this open run."""
    cursor: str
    """Pass the cursor of a page's last run as `before` to get the next page."""


class RunPage(Struct, frozen=True):
    """The runs that `Admin.search` found, the newest first."""

    runs: list[RunSummary]
    next: str | None
    """Pass it as `before` to continue the search. None if there are no older runs."""


ActivityState = Literal[
    "running",
    "cancelling",
    "retrying",
    "queued",
    "held by a limit",
    "to be completed from outside",
    "set aside",
    "paused",
    "waiting for a compatible worker",
]


class PendingActivity(Struct, frozen=True, kw_only=True):
    """An activity that has been scheduled and has not finished."""

    step: int
    name: str
    queue: str
    state: ActivityState
    """`set aside` means that it is quarantined, because it crashed the workers that ran it."""
    attempt: int
    worker: str | None
    retry_at: datetime | None
    last_failure: Failure | None
    limit_key: str | None = None
    priority: int = 0
    times_out_at: datetime | None = None
    """When the wait for async completion times out."""
    progress: Any = None
    """What it last passed to `heartbeat`."""


class PendingTimer(Struct, frozen=True):
    """A timer that has neither fired nor been cancelled."""

    step: int
    fires_at: datetime
    purpose: TimerPurpose = "timer"
    """`condition` for the timeout of `wait_condition`, and `timeout` for any other timeout."""

    @property
    def label(self) -> str:
        """What the run waits for, in words that are followed by the time."""
        return {
            "timer": "a timer, due",
            "timeout": "a timeout, due",
            "condition": "a condition, which times out",
        }[self.purpose]


class PendingChild(Struct, frozen=True):
    """A child run that has not closed."""

    step: int
    type: str
    id: str


class MessageView(Struct, frozen=True):
    """A message that is unread, or that the run rejected."""

    kind: Literal["signal", "update", "cancel"]
    name: str
    args: Any
    reason: str = ""
    """Why it was rejected."""
    set_aside: bool = False
    """Whether it is a signal that the open run still delivers once a build accepts it."""
    id: str = ""
    """The message id. A cancel has none."""


class LoggedAction(Struct, frozen=True, kw_only=True):
    """An entry in a run's action log: what an operator did."""

    at: datetime
    generation: int
    """The run's generation just after the action."""
    operator: str
    action: str
    """The name of the method, such as `retry_step`."""
    summary: str
    reason: str
    given: str
    """The arguments, result or error that the operator gave for a step."""


class HandlerView(Struct, frozen=True):
    """A signal, an update or a query that a run takes."""

    kind: Literal["signal", "update", "query"]
    name: str
    signature: str
    """As in `approve(by: str, note: str = "")`."""


class TimelineEntry(Struct, frozen=True, omit_defaults=True):
    """One event, summarized in a line. Only a version marker has the `version` fields."""

    turn: int
    at: datetime
    type: str
    summary: str
    step: int | None = None
    version_change_id: str | None = None
    version: int | None = None
    version_min_supported: int | None = None
    version_max_supported: int | None = None


class Description(RunSummary, frozen=True, kw_only=True):
    """What `Run.describe` returns: a `RunSummary` with the run's outcome and pending work."""

    workflow_definition_current_fingerprint: str | None
    """The fingerprint of the definition that a new run of this type would get now."""
    workflow_definition_matches_current: bool | None
    waiting_for_compatible_worker: bool
    """No live worker serves this open run, or one of its activities."""
    waiting_for: list[str]
    """What the run is waiting for, as text to show."""
    deadline: datetime | None
    args: Any
    kwargs: dict[str, Any]
    """The keyword arguments of a plain task."""
    result: Any
    failure: Failure | None
    undo_failures: list[Failure]
    block: Block | None
    pending_activities: list[PendingActivity]
    pending_timers: list[PendingTimer]
    pending_children: list[PendingChild]
    unread_messages: list[MessageView]
    """The oldest unread messages, up to 1,000."""
    rejected_messages: list[MessageView]
    timeline: list[TimelineEntry]
    """Every event or, with a limit, the latest ones."""
    set_aside_messages: list[MessageView] = []
    """The signals that operators have set aside, and not yet restored or discarded."""
    actions: list[LoggedAction] = []
    """The action log of every generation, the newest first, up to 1,000 entries."""
    truncated: list[str] = []
    """The names of the lists above that were cut short."""
    timers_searched_from: int | None = None
    """If a limit ended the search for timers, those set before this turn are not listed."""
    handlers: list[HandlerView] = []
    """What the run takes, by its workflow's contract. A closed run takes only queries."""


class HistoryEvent(Struct, frozen=True):
    """An event of a run's history, with the number and the time of its turn."""

    turn: int
    at: datetime
    event: Event

    @property
    def type(self) -> str:
        """The event's class name, such as `ActivityCompleted`."""
        return type(self.event).__name__

    def to_json(self) -> bytes:
        """Return the event as JSON, with its `turn` and its time, `at`. Payloads are plain JSON."""
        event, when = to_text(_plain_payloads(self.event)), msgspec.json.encode(self.at)
        return b'%b,"turn":%d,"at":%b}' % (event[:-1].encode(), self.turn, when)


def _plain_payloads(value: Any) -> Any:
    """Return a copy of an event, or of a part of one, whose payloads have no notes."""
    match value:
        case msgspec.Raw():
            return without_notes(value)
        case Struct():
            fields = msgspec.structs.asdict(value)
            return type(value)(**{name: _plain_payloads(part) for name, part in fields.items()})
        case list() | tuple():
            return type(value)(map(_plain_payloads, value))
    return value


def latest_generation_first(runs: Sequence[RunSummary]) -> list[RunSummary]:
    """Reorder a page for display. A chain's latest run has its oldest key, so it comes last."""
    chains: dict[str, list[RunSummary]] = {}
    for run in sorted(runs, key=lambda run: run.generation):
        chains.setdefault(run.run_id.partition(".")[0], []).append(run)
    return [chains[run.run_id.partition(".")[0]].pop() for run in runs]


def check_limit(limit: int, items: str) -> int:
    """Check the size of a page of `items`. The result leaves a query room to add to it."""
    if not 1 <= limit < 2**63:
        raise UsageError(f"The limit is {limit}. Give a number of {items}, 1 or more.")
    return min(limit, 2**62)


def utc_time(seconds: float) -> datetime:
    return datetime.fromtimestamp(seconds, UTC)


def summary_of(run: RunRow) -> RunSummary:
    return RunSummary(
        id=run.workflow_id,
        run_id=run.run_id,
        generation=run.generation,
        type=run.type,
        queue=run.queue,
        priority=run.priority,
        limit_key=run.limit_key,
        status=run.status,
        compatibility=run.marker or None,
        started_at=run.started_at,
        delayed=run.delayed,
        closed_at=run.closed_at,
        parent_id=run.parent_id,
        attributes=msgspec.json.decode(run.attributes) if run.attributes else {},
        versions=msgspec.json.decode(run.versions) if run.versions else {},
        workflow_definition_fingerprint=run.fingerprint,
        paused=run.paused,
        cursor=run.key,
    )
