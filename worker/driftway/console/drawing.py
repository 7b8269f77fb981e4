"""Lay out a run's timeline and the overview's chart, in percent of their boxes."""

import math
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime

from msgspec import Struct

from driftway.client import Description, EventPosition, HistoryEvent, HistoryPage, TrafficInterval
from driftway.client.history_pages import StepStart
from driftway.console.rendering import duration
from driftway.model import events as e
from driftway.model.status import OPEN, status_after

_MIN_BAR_WIDTH = 0.6
_TIMEOUT_STATES = {
    # A timeout that fires is the bad outcome, and one that is cancelled was not needed.
    (kind, timer): shown
    for kind in ("wait", "timeout")
    for timer, shown in (("completed", "timed_out"), ("cancelled", "ended"))
}


class Bar(Struct):
    """One row of the timeline: a step or a message."""

    kind: str
    label: str
    began: datetime
    position: EventPosition
    ended: datetime | None = None
    state: str = "open"
    attempts: int = 1
    left: float = 0
    width: float = 0
    """Zero for an instant, such as a signal."""


class Timeline(Struct, frozen=True):
    bars: list[Bar]
    began: datetime
    ticks: list[str]
    partial: bool
    """Whether it shows only one page of a longer history."""


def _bar(item: HistoryEvent, position: EventPosition) -> Bar | None:
    match item.event:
        case e.ActivityScheduled(name=name, undo=undo):
            return Bar("undo" if undo else "activity", name, item.at, position)
        case e.ChildStarted(workflow_id=id, undo=undo):
            return Bar("undo" if undo else "child", id, item.at, position)
        case e.SignalSent() | e.CancelSent() as sent:
            return Bar("send", f"{sent.name} to {sent.workflow_id}", item.at, position)
        case e.TimerStarted(seconds=seconds, purpose="condition"):
            return Bar("wait", f"a condition, up to {duration(seconds)}", item.at, position)
        case e.TimerStarted(seconds=seconds, purpose="timeout"):
            return Bar("timeout", duration(seconds), item.at, position)
        case e.TimerStarted(seconds=seconds):
            return Bar("timer", duration(seconds), item.at, position)
        case e.SignalReceived(name=name):
            return Bar("signal", name, item.at, position, state="instant")
        case e.UpdateReceived(name=name):
            return Bar("update", name, item.at, position, state="instant")
        case e.CancelRequested():
            return Bar("cancel", "requested", item.at, position, state="instant")
        case e.VersionMarkerRecorded(change_id=change, version=version):
            return Bar("version", f"{change} = {version}", item.at, position, state="instant")
    return None


def _final_state(event: e.Event) -> str | None:
    match event:
        case e.ActivityCompleted() | e.TimerFired() | e.SendCompleted():
            return "completed"
        case e.ActivityFailed() | e.SendFailed():
            return "failed"
        case e.ActivityCancelled() | e.TimerCancelled():
            return "cancelled"
        case e.ChildClosed():
            return status_after(event.outcome)
    return None


def unfinished_children(page: HistoryPage) -> dict[int, str]:
    """Return the workflow ids, by step, of the page's children whose outcome is not on it."""
    events = [item.event for item in (*page.step_starts.values(), *(p.item for p in page.events))]
    closed = {event.step for event in events if isinstance(event, e.ChildClosed)}
    started = (event for event in events if isinstance(event, e.ChildStarted))
    return {event.step: event.workflow_id for event in started if event.step not in closed}


def timeline_of(
    page: HistoryPage, run: Description, child_statuses: Mapping[int, str]
) -> Timeline | None:
    """Lay out the steps and messages on a page of history. Return None if there are none.

    `child_statuses` has, by step, the status of the children whose outcome the run never read.
    """
    bars: list[Bar] = []
    steps: dict[int, Bar] = {}
    earlier = page.step_starts
    for paged in page.events:
        item = paged.item
        step = getattr(item.event, "step", -1)
        start = earlier[step] if step in earlier and step not in steps else item
        if bar := _bar(start, paged.position):
            bars.append(bar)
            if isinstance(start.event, StepStart):
                steps[step] = bar
        if (state := _final_state(item.event)) and (bar := steps.get(step)):
            state = _TIMEOUT_STATES.get((bar.kind, state), state)
            bar.ended, bar.state, bar.attempts = item.at, state, getattr(item.event, "attempt", 1)
    if not bars:
        return None
    for pending in run.pending_activities:
        if bar := steps.get(pending.step):
            bar.attempts = pending.attempt
    still_open = [bar for bar in bars if bar.state == "open"]
    began, ended = min(bar.began for bar in bars), page.events[-1].item.at
    if page.later is None and run.status in OPEN and still_open:
        ended = max(ended, datetime.now(UTC))
    else:
        for step, bar in steps.items():
            if bar.state == "open":
                bar.state = "continues" if page.later else child_statuses.get(step, "unfinished")
    span = max((ended - began).total_seconds(), 0.004)
    for bar in bars:
        bar.left = min(100 * (bar.began - began).total_seconds() / span, 100 - _MIN_BAR_WIDTH)
        if bar.state != "instant":
            seconds = ((bar.ended or ended) - bar.began).total_seconds()
            bar.width = max(100 * seconds / span, _MIN_BAR_WIDTH)
    ticks = ["0", duration(span / 2), duration(span)]
    return Timeline(bars, began, ticks, bool(page.earlier or page.later))


class Chart(Struct, frozen=True):
    intervals: Sequence[TrafficInterval]
    top: int
    """The top of the scale: a round, even number that no count exceeds."""
    started: int
    completed: int
    failed: int


def chart_of(traffic: Sequence[TrafficInterval]) -> Chart:
    highest = max(4, *(max(t.started, t.completed + t.failed) for t in traffic))
    unit = 10 ** int(math.log10(highest))
    tops = (int(unit * times) for times in (1, 1.2, 1.6, 2, 3, 4, 6, 8, 10))
    return Chart(
        traffic,
        next(top for top in tops if top >= highest),
        sum(t.started for t in traffic),
        sum(t.completed for t in traffic),
        sum(t.failed for t in traffic),
    )
