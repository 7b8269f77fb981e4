"""Where a run stands, from a bounded part of its history."""

import asyncio
from typing import Final

from msgspec import Struct

from driftway.client import Description, HistoryEvent, RunSummary
from driftway.client.describing import Gathered, assemble, open_steps
from driftway.client.timeline import timeline
from driftway.client.views import PendingChild, PendingTimer, TimelineEntry, summary_of
from driftway.console.history import FIRST, LAST, Window, opening_of, window
from driftway.model import events as e
from driftway.model.status import OPEN
from driftway.store import excerpts, reads
from driftway.store.database import Database
from driftway.store.reads import RunRow

SHOWN: Final = 25
"""The most of each list: activities, timers, children and messages."""

_MARKERS_SHOWN = 300
_TIMER_TURNS = 2000
_NOTHING = Window([], None, None)


class Glance(Struct, frozen=True):
    description: Description
    """Its payloads are `Raw`, and each list has one more than `SHOWN` at most."""
    markers: list[TimelineEntry]
    children: list[RunSummary]
    timers_since: int | None
    """Timers that began before this turn were not looked for."""


async def _timers(database: Database, run: RunRow) -> tuple[list[PendingTimer], int | None]:
    if run.status not in OPEN:
        return [], None
    having = opening_of("Timer")
    excerpt = await excerpts.read(
        database, run, LAST.turn, _TIMER_TURNS, backwards=True, having=having
    )
    ended: set[int] = set()
    still_open: list[HistoryEvent] = []
    for turn in excerpt.turns:
        for event in reversed(e.decode_events(turn.events)):
            if type(event) is e.TimerFired or type(event) is e.TimerCancelled:
                ended.add(event.step)
            elif type(event) is e.TimerStarted and event.step not in ended:
                still_open.append(HistoryEvent(turn.number, turn.at, event))
    soonest = sorted(open_steps(still_open)[0], key=lambda timer: timer.fires_at)
    return soonest[: SHOWN + 1], excerpt.turns[-1].number if excerpt.cut else None


async def _markers(database: Database, run: RunRow) -> Window:
    if not (count := min(len(summary_of(run).versions), _MARKERS_SHOWN)):
        return _NOTHING
    return await window(database, run, FIRST, count, backwards=False, type="VersionMarkerRecorded")


async def glance(database: Database, run: RunRow, own_marker: str | None) -> Glance:
    # The searches run in Postgres, side by side.
    (timers, timers_since), markers, rejected, first, tasks, children = await asyncio.gather(
        _timers(database, run),
        _markers(database, run),
        window(database, run, LAST, SHOWN + 1, backwards=True, type="MessageRejected"),
        window(database, run, FIRST, 1, backwards=False),
        reads.tasks(database, run, SHOWN + 1 if run.status in OPEN else 0),
        reads.children(database, run, SHOWN + 1),
    )
    gathered = Gathered(
        first=first.events[0].item.event if first.events else None,
        tasks=tasks,
        inbox=await reads.unread(database, run, SHOWN + 1),
        timers=timers,
        children=[
            PendingChild(child.parent_step or 0, child.type, child.workflow_id)
            for child in children
            if child.status in OPEN and run.status in OPEN
        ],
        rejected=[
            placed.item.event
            for placed in reversed(rejected.events)
            if isinstance(placed.item.event, e.MessageRejected)
        ],
        timeline=[],
    )
    return Glance(
        await assemble(database, run, own_marker, gathered, lambda raw: raw),
        timeline(placed.item for placed in markers.events),
        [summary_of(child) for child in children],
        timers_since,
    )
