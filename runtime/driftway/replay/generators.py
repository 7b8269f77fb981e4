"""Closing the async generators that a run's code has left unfinished.

When Python notices that one is abandoned depends on the garbage collector. So a live turn records
each one that it closes, and replay closes exactly those, at the same place in the turn.
"""

import asyncio
import weakref
from collections import Counter, deque
from contextvars import Context, copy_context
from dataclasses import dataclass
from types import AsyncGeneratorType
from typing import TYPE_CHECKING, Any

from driftway.model.events import GeneratorClosed
from driftway.replay.finalizers import COLLECTOR
from driftway.replay.journal import Journal
from driftway.replay.loop import Loop

if TYPE_CHECKING:
    Generator = AsyncGeneratorType[Any, Any]
else:
    Generator = AsyncGeneratorType


@dataclass(slots=True, eq=False)
class _Entry:
    name: str
    number: int
    """Among those of its name, so that using another generator renumbers nothing."""
    context: Context
    reference: "weakref.ref[Generator]"
    abandoned: Generator | None = None

    def suspended(self) -> Generator | None:
        """The generator, if it is waiting at a `yield`."""
        generator = self.abandoned or self.reference()
        if generator is None or generator.ag_frame is None or generator.ag_running:
            return None
        return generator


class Generators:
    """One run's async generators. `Execution` calls `close_due` whenever all its tasks wait."""

    def __init__(self, loop: Loop, journal: Journal) -> None:
        self._loop = loop
        self._journal = journal
        self._begun: Counter[str] = Counter()
        self._by_id: dict[int, _Entry] = {}
        self._by_name: dict[tuple[str, int], _Entry] = {}
        self._prune_at = 64
        self._abandoned: deque[_Entry] = deque()
        self.recorded: deque[GeneratorClosed] = deque()
        """Those that the turn being replayed has yet to close."""
        self.closing: set[asyncio.Task[Any]] = set()

    def began(self, generator: Generator) -> None:
        name = generator.__qualname__
        self._begun[name] += 1
        entry = _Entry(name, self._begun[name], copy_context(), weakref.ref(generator))
        # A collection clears weak references some time before it reports what was abandoned.
        if len(self._by_name) > self._prune_at and COLLECTOR.thread is None:
            self._prune()
        self._by_id[id(generator)] = self._by_name[name, entry.number] = entry

    def _prune(self) -> None:
        self._by_id = {key: e for key, e in self._by_id.items() if e.reference() or e.abandoned}
        self._by_name = {(e.name, e.number): e for e in self._by_id.values()}
        self._prune_at = 2 * len(self._by_name) + 64

    def dropped(self, generator: Generator) -> None:
        """Called at any time and on any thread, so it only takes note."""
        if (entry := self._by_id.get(id(generator))) is not None:
            entry.abandoned = generator
            self._abandoned.append(entry)

    def close_due(self, pause: int, everything: bool) -> bool:
        """Start closing those that are abandoned, or all of them. False if there are none."""
        started = len(self.closing)
        if self._journal.replaying:
            while self.recorded and self.recorded[0].pause <= pause:
                event = self.recorded.popleft()
                # If its function has been renamed, it is the one that was abandoned first.
                entry = self._by_name.get((event.name, event.number))
                if entry := entry or next((e for e in list(self._abandoned) if e.abandoned), None):
                    self._close(entry, pause)
            while self._abandoned and self._abandoned[0].abandoned is None:
                self._abandoned.popleft()
        else:
            while self._abandoned:
                self._close(self._abandoned.popleft(), pause)
            for entry in list(self._by_name.values()) if everything else ():
                self._close(entry, pause)
        return len(self.closing) > started

    def _close(self, entry: _Entry, pause: int) -> None:
        generator, entry.abandoned = entry.suspended(), None
        if generator is None or self._by_id.pop(id(generator), None) is None:
            return
        self._by_name.pop((entry.name, entry.number), None)
        self._journal.record(GeneratorClosed(entry.name, entry.number, pause))
        task = self._loop.create_task(_close(generator), context=entry.context)
        self.closing.add(task)
        task.add_done_callback(self.closing.discard)


async def _close(generator: Generator) -> None:
    await generator.aclose()
