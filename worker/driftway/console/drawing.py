"""The geometry of the timeline and of the chart, in percent of their boxes."""

import math
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime

from msgspec import Struct

from driftway.client import Description, HistoryEvent
from driftway.console.history import Opening, Place, Window
from driftway.console.rendering import duration
from driftway.model import events as e
from driftway.model.status import OPEN, status_after
from driftway.store.reads.stats import Traffic

_THINNEST = 0.6


class Bar(Struct):
    kind: str
    label: str
    began: datetime
    place: Place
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


def _bar(item: HistoryEvent, place: Place) -> Bar | None:
    match item.event:
        case e.ActivityScheduled(name=name):
            return Bar("activity", name, item.at, place)
        case e.ChildStarted(workflow_id=id):
            return Bar("child", id, item.at, place)
        case e.TimerStarted(seconds=seconds):
            return Bar("timer", duration(seconds), item.at, place)
        case e.SignalReceived(name=name):
            return Bar("signal", name, item.at, place, state="instant")
        case e.UpdateReceived(name=name):
            return Bar("update", name, item.at, place, state="instant")
        case e.CancelRequested():
            return Bar("cancel", "requested", item.at, place, state="instant")
        case e.VersionMarkerRecorded(change_id=change, version=version):
            return Bar("version", f"{change} = {version}", item.at, place, state="instant")
    return None


def _ending(event: e.Event) -> str | None:
    match event:
        case e.ActivityCompleted() | e.TimerFired():
            return "completed"
        case e.ActivityFailed():
            return "failed"
        case e.ActivityCancelled() | e.TimerCancelled():
            return "cancelled"
        case e.ChildClosed():
            return status_after(event.outcome)
    return None


def timeline_of(
    page: Window, earlier: Mapping[int, HistoryEvent], run: Description
) -> Timeline | None:
    bars: list[Bar] = []
    steps: dict[int, Bar] = {}
    for placed in page.events:
        item = placed.item
        step = getattr(item.event, "step", -1)
        opening = earlier[step] if step in earlier and step not in steps else item
        if bar := _bar(opening, placed.place):
            bars.append(bar)
            if isinstance(opening.event, Opening):
                steps[step] = bar
        if (state := _ending(item.event)) and (bar := steps.get(step)):
            bar.ended, bar.state, bar.attempts = item.at, state, getattr(item.event, "attempt", 1)
    if not bars:
        return None
    for pending in run.pending_activities:
        if bar := steps.get(pending.step):
            bar.attempts = pending.attempt
    unended = [bar for bar in bars if bar.state == "open"]
    began, ended = min(bar.began for bar in bars), page.events[-1].item.at
    if page.later is None and run.status in OPEN and unended:
        ended = max(ended, datetime.now(UTC))
    else:
        for bar in unended:
            bar.state = "abandoned" if page.later is None else "goes on"
    span = max((ended - began).total_seconds(), 0.004)
    for bar in bars:
        bar.left = min(100 * (bar.began - began).total_seconds() / span, 100 - _THINNEST)
        if bar.state != "instant":
            seconds = ((bar.ended or ended) - bar.began).total_seconds()
            bar.width = max(100 * seconds / span, _THINNEST)
    ticks = ["0", duration(span / 2), duration(span)]
    return Timeline(bars, began, ticks, bool(page.earlier or page.later))


class Chart(Struct, frozen=True):
    intervals: list[tuple[datetime, Traffic]]
    top: int
    """A round, even number that no count exceeds."""
    started: int
    completed: int
    failed: int


def chart_of(traffic: Sequence[Traffic]) -> Chart:
    most = max(4, *(max(t.started, t.completed + t.failed) for t in traffic))
    unit = 10 ** int(math.log10(most))
    tops = (int(unit * times) for times in (1, 1.2, 1.6, 2, 3, 4, 6, 8, 10))
    return Chart(
        [(datetime.fromtimestamp(t.at, UTC), t) for t in traffic],
        next(top for top in tops if top >= most),
        sum(t.started for t in traffic),
        sum(t.completed for t in traffic),
        sum(t.failed for t in traffic),
    )
