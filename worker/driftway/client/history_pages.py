"""Read one page of a run's history. Only the events on the page are decoded."""

import time
from collections.abc import Iterable
from typing import Final, NamedTuple

import msgspec
from msgspec import Raw, Struct

from driftway.client.timeline import timeline
from driftway.client.views import HistoryEvent, TimelineEntry
from driftway.model import events as e
from driftway.store.reads.history_pages import HistoryReader

STEP_SEARCH_SECONDS: Final = 0.03
"""How long to search earlier turns for the events that started a page's steps."""

StepStart = e.StepCommand | e.TimerStarted

_BEYOND_END = 2**31
_decode_event = msgspec.json.Decoder(e.Event).decode


class EventPosition(NamedTuple):
    """An event's turn, from 1, and its index in that turn. One turn may have 50,000 events."""

    turn: int
    event: int

    def __str__(self) -> str:
        return f"{self.turn}.{self.event}"


FIRST: Final = EventPosition(1, 0)
LAST: Final = EventPosition(_BEYOND_END, 0)


class PagedEvent(Struct, frozen=True):
    """An event on a `HistoryPage`."""

    position: EventPosition
    item: HistoryEvent
    json: Raw
    """The event's stored JSON."""


class HistoryPage(Struct, frozen=True):
    """Some events of a run, oldest first, with the positions of the neighbouring pages."""

    events: list[PagedEvent]
    earlier: EventPosition | None
    """Where the previous page ends, or None on the first page."""
    later: EventPosition | None
    """Where the next page starts, or None on the last page."""
    step_starts: dict[int, HistoryEvent] = {}
    """By step, the events on earlier pages that started this page's steps.

    The search for them has a time limit, so some may be missing.
    """

    def timeline(self) -> list[TimelineEntry]:
        """Summarize each event in one line."""
        names = {step: getattr(item.event, "name", "") for step, item in self.step_starts.items()}
        return timeline((paged.item for paged in self.events), names)


def json_prefix(type: str) -> str:
    """Return the text with which an event's JSON begins if its type's name begins with `type`."""
    return f'{{"type":"{type}'


async def read_events(
    reader: HistoryReader, start: EventPosition, size: int, *, backwards: bool, type: str = ""
) -> HistoryPage:
    """Read up to `size` events from `start`, of the types whose names begin with `type`."""
    text = type and json_prefix(type)
    batch = await reader.read(start.turn, size + 2, backwards=backwards, containing=text)
    prefix, found = text.encode(), list[PagedEvent]()
    resume_at = None
    for turn in batch.turns:
        parts = turn.parts
        indexes = range(len(parts))
        if turn.number == start.turn:
            bound = max(start.event + backwards, 0)
            indexes = indexes[:bound] if backwards else indexes[bound:]
        for index in reversed(indexes) if backwards else indexes:
            if memoryview(parts[index])[: len(prefix)] == prefix:
                if len(found) == size:
                    resume_at = EventPosition(turn.number, index)
                    break
                item = HistoryEvent(turn.number, turn.at, _decode_event(parts[index]))
                found.append(PagedEvent(EventPosition(turn.number, index), item, parts[index]))
        if resume_at is not None:
            break
    if resume_at is None and batch.truncated:
        last = batch.turns[-1].number
        resume_at = (
            EventPosition(last - 1, _BEYOND_END) if backwards else EventPosition(last + 1, 0)
        )
    if backwards:
        later = None if start == LAST else EventPosition(start.turn, start.event + 1)
        return HistoryPage(found[::-1], resume_at, later)
    earlier = None if start == FIRST else EventPosition(start.turn, start.event - 1)
    return HistoryPage(found, earlier, resume_at)


async def with_step_starts(reader: HistoryReader, page: HistoryPage) -> HistoryPage:
    """Return the page with its `step_starts` filled in."""
    missing = _steps_started_earlier(paged.item.event for paged in page.events)
    found: dict[int, HistoryEvent] = {}
    turn = page.events[-1].position.turn if page.events else 0
    deadline = time.monotonic() + STEP_SEARCH_SECONDS
    # Steps start in the order of their numbers, so one backward pass finds them all.
    while missing and time.monotonic() < deadline:
        step = max(missing)
        text = f'"step":{step},"{missing[step]}":'
        batch = await reader.read(turn, 1, backwards=True, containing=text)
        if not batch.turns:
            break
        [stored] = batch.turns
        for event in e.decode_events(stored.events):
            if getattr(event, "step", None) in missing and isinstance(event, StepStart):
                found[event.step] = HistoryEvent(stored.number, stored.at, event)
                del missing[event.step]
        turn = stored.number - 1
    return HistoryPage(page.events, page.earlier, page.later, found)


def _steps_started_earlier(events: Iterable[e.Event]) -> dict[int, str]:
    """Map each such step to the JSON key that follows `step` in the event that started it."""
    missing: dict[int, str] = {}
    started: set[int] = set()
    for event in events:
        step = getattr(event, "step", None)
        if isinstance(event, StepStart | e.SideEffectRecorded):
            started.add(event.step)
        elif step is not None and step not in started:
            is_timer = isinstance(event, e.TimerFired | e.TimerCancelled)
            missing[step] = "seconds" if is_timer else "name"
    return missing
