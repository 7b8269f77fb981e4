"""The world outside the workflows: a record of what each run did to it, and told its callers."""

import asyncio
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple, NoReturn

from driftway.model.interceptors import ClosedRun, Interceptor
from driftway.workflow import ApplicationError, current_activity

CALLER = "caller"
MOST_CALLS = 100
"""A run that calls more activities than this is in an endless loop."""


class Entry(NamedTuple):
    """One thing that can be seen from outside: an activity's effect, a reply or a run's end."""

    source: str
    """`CALLER`, or the child and generation whose activity this was."""
    name: str
    values: tuple[object, ...]


@dataclass
class Record:
    """Everything that one run did, together with its children and its later generations."""

    entries: list[Entry] = field(default_factory=list)
    calls: dict[str, Entry] = field(default_factory=dict)
    """The activities' entries, by idempotency key."""
    generations: Counter[str] = field(default_factory=Counter)
    """How many times the run, under "", and each of its children has continued as new."""
    faults: list[str] = field(default_factory=list)
    updates: dict[str, str | None] = field(default_factory=dict)
    """The updates that were sent, by message id: the handler's name, or None once answered."""
    token: str = ""
    """The token of the latest activity that waits to be completed from outside."""
    hold: tuple[Entry, int] | None = None
    """The call that must not finish: an entry like it, and how many such calls it makes."""


@dataclass
class World:
    records: defaultdict[str, Record] = field(default_factory=lambda: defaultdict(Record))
    held: int = 0
    """How many activities are being kept from finishing."""


_world = World()


def enter(world: World) -> None:
    """Make this the world that the activities of this process act on."""
    global _world
    _world = world


class GenerationCounter(Interceptor):
    """Counts each continue-as-new, because an activity is not told its run's generation."""

    def run_closed(self, run: ClosedRun) -> None:
        if run.status == "continued":
            root, _, child = run.workflow_id.partition("/")
            _world.records[root].generations[child] += 1


async def effect(name: str, *values: object) -> None:
    """Record an activity's effect. As with a real service, a repeat of a call has no effect."""
    attempt, world = current_activity(), _world
    root, _, child = attempt.workflow_id.partition("/")
    record, key = world.records[root], attempt.idempotency_key
    if len(record.calls) >= MOST_CALLS:
        record.faults.append(f"it calls {name} without end")
        raise ApplicationError("Stopped for calling without end", retryable=False)
    entry = Entry(f"{child}#{record.generations[child]}", name, values)
    if (first := record.calls.get(key)) is None:
        record.calls[key] = entry
        record.entries.append(entry)
    elif first != entry:
        record.faults.append(f"a waiting call of {name}{first.values} ran as {name}{values}")
    if record.hold is not None and record.hold == position(record.entries, record.calls[key]):
        world.held += 1
        try:
            await asyncio.Event().wait()
        finally:
            world.held -= 1


def position(entries: list[Entry], entry: Entry) -> tuple[Entry, int]:
    """Identify one of `entries` without its values, which may hold an id that each run draws."""
    alike = [other for other in entries if other[:2] == entry[:2]]
    return entry._replace(values=()), [other is entry for other in alike].index(True)


def await_completion() -> NoReturn:
    """Hand the activity's token to the outside system, which completes it later."""
    attempt = current_activity()
    _world.records[attempt.workflow_id].token = attempt.token()
    attempt.complete_later()
