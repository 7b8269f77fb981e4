"""Where a run stands, from a bounded part of its history."""

import asyncio
import heapq
from typing import Final

from msgspec import Struct

from driftway.client import Description, RunSummary
from driftway.client.describe import Gathered, assemble
from driftway.client.timeline import timeline
from driftway.client.views import PendingChild, PendingTimer, TimelineEntry, moment, summary_of
from driftway.console.history import FIRST, LAST, Window, opening_of, window
from driftway.model import events as e
from driftway.model.payloads.notes import without_notes
from driftway.model.status import OPEN
from driftway.store.reads import run_rows
from driftway.store.reads.history_pages import HistoryReader

SHOWN: Final = 25
"""The most of each list: activities, timers, children and messages."""

_MARKERS_SHOWN = 300
_TIMER_TURNS = 2000
_NOTHING = Window([], None, None)


class RunOverview(Struct, frozen=True):
    description: Description
    """Its payloads are `Raw`, and each list has one more than `SHOWN` at most."""
    markers: list[TimelineEntry]
    children: list[RunSummary]
    timers_since: int | None
    """Timers that began before this turn were not looked for."""
    repairable: bool


async def _timers(reader: HistoryReader) -> tuple[list[PendingTimer], int | None]:
    if reader.run.status not in OPEN:
        return [], None
    having = opening_of("Timer")
    excerpt = await reader.read(LAST.turn, _TIMER_TURNS, backwards=True, having=having)
    due: dict[int, float] = {}
    for turn in reversed(excerpt.turns):
        at = turn.at.timestamp()
        for event in e.decode_events(turn.events):
            if type(event) is e.TimerStarted:
                due[event.step] = at + event.seconds
            elif type(event) is e.TimerFired or type(event) is e.TimerCancelled:
                due.pop(event.step, None)
    soonest = heapq.nsmallest(SHOWN + 1, due, key=due.__getitem__)
    timers = [PendingTimer(step, moment(due[step])) for step in soonest]
    return timers, excerpt.turns[-1].number if excerpt.cut else None


async def _markers(reader: HistoryReader) -> Window:
    if not (count := min(len(summary_of(reader.run).versions), _MARKERS_SHOWN)):
        return _NOTHING
    return await window(reader, FIRST, count, backwards=False, type="VersionMarkerRecorded")


async def glance(reader: HistoryReader, own_marker: str | None) -> RunOverview:
    database, run = reader.database, reader.run
    # The searches run in Postgres, side by side.
    (timers, timers_since), markers, rejected, first, tasks, children = await asyncio.gather(
        _timers(reader),
        _markers(reader),
        window(reader, LAST, SHOWN + 1, backwards=True, type="MessageRejected"),
        window(reader, FIRST, 1, backwards=False),
        run_rows.tasks(database, run, SHOWN + 1 if run.status in OPEN else 0),
        run_rows.children(database, run, SHOWN + 1),
    )
    gathered = Gathered(
        first=first.events[0].item.event if first.events else None,
        tasks=tasks,
        inbox=await run_rows.unread(database, run, SHOWN + 1),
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
    return RunOverview(
        await assemble(database, run, own_marker, gathered, without_notes),
        timeline(placed.item for placed in markers.events),
        [summary_of(child) for child in children],
        timers_since,
        run.status == "blocked" or any(task.set_aside for task in tasks),
    )
