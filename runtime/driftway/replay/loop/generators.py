"""Closes the async generators that a run's code has left unfinished.

The garbage collector decides when Python notices that a generator is abandoned. So a live turn
records each generator that it closes, and replay closes exactly those, at the same point.
"""

import asyncio
import weakref
from collections import Counter, deque
from contextvars import Context, copy_context
from dataclasses import dataclass
from types import AsyncGeneratorType
from typing import TYPE_CHECKING, Any

from driftway.model.events import GeneratorClosed
from driftway.replay.loop.finalizers import COLLECTOR
from driftway.replay.state import ExecutionState

if TYPE_CHECKING:
    Generator = AsyncGeneratorType[Any, Any]
else:
    Generator = AsyncGeneratorType


@dataclass(slots=True, eq=False)
class _Entry:
    name: str
    number: int
    """Counted per name, so that adding a different generator renumbers nothing."""
    context: Context
    reference: "weakref.ref[Generator]"
    abandoned: Generator | None = None

    def suspended(self) -> Generator | None:
        """Return the generator, if it is suspended at a `yield`."""
        generator = self.abandoned or self.reference()
        if generator is None or generator.ag_frame is None or generator.ag_running:
            return None
        return generator


class AsyncGenerators:
    """One run's async generators. The loop calls `start_closing` whenever all tasks wait."""

    def __init__(self, state: ExecutionState) -> None:
        self._state = state
        self._counts: Counter[str] = Counter()
        self._by_id: dict[int, _Entry] = {}
        self._by_name: dict[tuple[str, int], _Entry] = {}
        self._prune_at = 64
        self._abandoned: deque[_Entry] = deque()
        self._expected: deque[GeneratorClosed] = deque()
        """The generators that the replayed turn has yet to close."""
        self.closing: set[asyncio.Task[Any]] = set()
        """The tasks that are running `aclose()`."""

    def expect(self, event: GeneratorClosed) -> None:
        self._expected.append(event)

    def started(self, generator: Generator) -> None:
        name = generator.__qualname__
        self._counts[name] += 1
        entry = _Entry(name, self._counts[name], copy_context(), weakref.ref(generator))
        # A collection clears weak references some time before it reports what was abandoned.
        if len(self._by_name) > self._prune_at and COLLECTOR.thread is None:
            self._prune()
        self._by_id[id(generator)] = self._by_name[name, entry.number] = entry

    def _prune(self) -> None:
        self._by_id = {key: e for key, e in self._by_id.items() if e.reference() or e.abandoned}
        self._by_name = {(e.name, e.number): e for e in self._by_id.values()}
        self._prune_at = 2 * len(self._by_name) + 64

    def dropped(self, generator: Generator) -> None:
        """Queue a generator for closing. The collector calls this at any time, on any thread."""
        if (entry := self._by_id.get(id(generator))) is not None:
            entry.abandoned = generator
            self._abandoned.append(entry)

    def start_closing(self, loop: asyncio.AbstractEventLoop, pause: int, everything: bool) -> bool:
        """Start closing the abandoned generators, or all. Return False if there are none."""
        started = len(self.closing)
        if self._state.replaying:
            while self._expected and self._expected[0].pause <= pause:
                event = self._expected.popleft()
                # If the function has been renamed, take the generator that was abandoned first.
                entry = self._by_name.get((event.name, event.number))
                if entry := entry or next((e for e in list(self._abandoned) if e.abandoned), None):
                    self._close(loop, entry, pause)
            while self._abandoned and self._abandoned[0].abandoned is None:
                self._abandoned.popleft()
        else:
            while self._abandoned:
                self._close(loop, self._abandoned.popleft(), pause)
            for entry in list(self._by_name.values()) if everything else ():
                self._close(loop, entry, pause)
        return len(self.closing) > started

    def _close(self, loop: asyncio.AbstractEventLoop, entry: _Entry, pause: int) -> None:
        generator, entry.abandoned = entry.suspended(), None
        if generator is None or self._by_id.pop(id(generator), None) is None:
            return
        self._by_name.pop((entry.name, entry.number), None)
        self._state.record(GeneratorClosed(entry.name, entry.number, pause))
        task = loop.create_task(_close(generator), context=entry.context)
        self.closing.add(task)
        task.add_done_callback(self.closing.discard)


async def _close(generator: Generator) -> None:
    await generator.aclose()
