"""A page of a run's history. Only the events on it are decoded."""

import time
from collections.abc import Iterable
from typing import Final, NamedTuple, get_args

import msgspec
from msgspec import Raw, Struct

from driftway.client import HistoryEvent
from driftway.model import events as e
from driftway.model.errors import UsageError
from driftway.store.reads.history_pages import HistoryReader

EVENT_TYPES: Final = tuple(sorted(kind.__name__ for kind in get_args(e.Event)))

_LAST = 2**31
_LOOK_BACK_SECONDS = 0.03
_decode = msgspec.json.Decoder(e.Event).decode

Opening = e.ActivityScheduled | e.ChildStarted | e.TimerStarted


class Place(NamedTuple):
    """An event's turn, and its index there: a turn may have 50,000 events."""

    turn: int
    event: int

    def __str__(self) -> str:
        return f"{self.turn}.{self.event}"

    def moved(self, events: int) -> "Place":
        return Place(self.turn, self.event + events)


FIRST: Final = Place(1, 0)
LAST: Final = Place(_LAST, 0)


def place_of(text: str) -> Place:
    turn, _, event = text.partition(".")
    try:
        place = Place(int(turn), int(event or 0))
    except ValueError:
        place = None
    if place is None or place.turn < 1:
        raise UsageError(f"{text!r:.60} is not a place in history. Give a turn, from 1.")
    return place


class Placed(Struct, frozen=True):
    place: Place
    item: HistoryEvent
    json: Raw


class Window(Struct, frozen=True):
    events: list[Placed]
    earlier: Place | None
    """Where the page before this one ends."""
    later: Place | None


def opening_of(type: str) -> str:
    """How the text of such an event begins."""
    return f'{{"type":"{type}'


async def window(
    reader: HistoryReader, start: Place, size: int, *, backwards: bool, type: str = ""
) -> Window:
    """Up to `size` events from `start`, of the types that begin with `type`."""
    having = type and opening_of(type)
    excerpt = await reader.read(start.turn, size + 2, backwards=backwards, having=having)
    head, found = having.encode(), list[Placed]()
    onward = None
    for turn in excerpt.turns:
        parts = turn.parts
        indexes = range(len(parts))
        if turn.number == start.turn:
            bound = max(start.event + backwards, 0)
            indexes = indexes[:bound] if backwards else indexes[bound:]
        for index in reversed(indexes) if backwards else indexes:
            if memoryview(parts[index])[: len(head)] == head:
                if len(found) == size:
                    onward = Place(turn.number, index)
                    break
                item = HistoryEvent(turn.number, turn.at, _decode(parts[index]))
                found.append(Placed(Place(turn.number, index), item, parts[index]))
        if onward is not None:
            break
    if onward is None and excerpt.cut:
        last = excerpt.turns[-1].number
        onward = Place(last - 1, _LAST) if backwards else Place(last + 1, 0)
    if backwards:
        return Window(found[::-1], onward, None if start == LAST else start.moved(1))
    return Window(found, None if start == FIRST else start.moved(-1), onward)


async def earlier_openings(
    reader: HistoryReader, events: Iterable[Placed]
) -> dict[int, HistoryEvent]:
    """The events before a page that began its steps: as many as a short search finds."""
    wanted: dict[int, str] = {}
    opened: set[int] = set()
    turn = 0
    for placed in events:
        event, turn = placed.item.event, placed.place.turn
        step = getattr(event, "step", None)
        if isinstance(event, Opening | e.SideEffectRecorded):
            opened.add(event.step)
        elif step is not None and step not in opened:
            wanted[step] = (
                "seconds" if isinstance(event, e.TimerFired | e.TimerCancelled) else "name"
            )
    found: dict[int, HistoryEvent] = {}
    give_up = time.monotonic() + _LOOK_BACK_SECONDS
    # Steps begin in the order of their numbers, so one pass backwards meets them all.
    while wanted and time.monotonic() < give_up:
        step = max(wanted)
        having = f'"step":{step},"{wanted[step]}":'
        excerpt = await reader.read(turn, 1, backwards=True, having=having)
        if not excerpt.turns:
            break
        [text] = excerpt.turns
        for event in e.decode_events(text.events):
            if getattr(event, "step", None) in wanted and isinstance(event, Opening):
                found[event.step] = HistoryEvent(text.number, text.at, event)
                del wanted[event.step]
        turn = text.number - 1
    return found
