"""Durable timers: what `call_later` means in a workflow."""

import math
from collections.abc import Callable
from contextvars import Context
from heapq import heapify, heappop, heappush
from typing import Any

from driftway.model.errors import UsageError
from driftway.model.events import TimerCancelled, TimerStarted
from driftway.model.limits import DURATION_SECONDS
from driftway.replay.journal import Journal
from driftway.replay.loop import Callback, Loop
from driftway.replay.matching import CallMatcher


class Timer(Callback):
    __slots__ = ("due", "step", "timers")
    due: float
    step: int
    timers: "Timers"

    def when(self) -> float:
        return self.due

    def cancel(self) -> None:
        self.fn = None
        self.timers.cancel(self)


def _length(delay: float) -> float:
    return round(max(float(delay), 0.0), 6)


class Timers:
    def __init__(self, loop: Loop, journal: Journal, matcher: CallMatcher) -> None:
        self._loop = loop
        self._journal = journal
        self._matcher = matcher
        self.open: dict[int, Timer] = {}
        self._heap: list[tuple[float, int]] = []

    def start(
        self, delay: float, fn: Callable[..., object], args: tuple[Any, ...], context: Context
    ) -> Timer:
        timer = Timer(fn, args, context)
        timer.timers, timer.step, timer.due = self, 0, math.inf
        if math.isnan(delay):
            raise UsageError("A timer's length is NaN. Give a number of seconds.")
        if delay > DURATION_SECONDS or self._loop.halted:
            return timer  # It never fires, so history need not know of it.
        journal = self._journal
        timer.step = journal.next_step("A timer")
        if journal.replaying:
            started = journal.match(TimerStarted, timer.step)
            if started.seconds != delay and started.seconds != _length(delay):
                self._matcher.check_timer(started, _length(delay))
        else:
            started = TimerStarted(timer.step, _length(delay), self._matcher.origin())
            journal.events.append(started)
        timer.due = self._loop.now + started.seconds
        self.open[timer.step] = timer
        heappush(self._heap, (timer.due, timer.step))
        return timer

    def cancel(self, timer: Timer) -> None:
        if self.open.pop(timer.step, None) is None or self._loop.refuses_caller():
            return
        self._journal.issue(TimerCancelled(timer.step))
        if len(self._heap) > 2 * len(self.open) + 64:
            self._heap = [(other.due, other.step) for other in self.open.values()]
            heapify(self._heap)

    def earliest(self) -> Timer | None:
        while self._heap:
            if timer := self.open.get(self._heap[0][1]):
                return timer
            heappop(self._heap)
        return None

    def fire(self, step: int) -> bool:
        timer = self.open.pop(step, None)
        if timer is not None:
            self._loop.ready.append(timer)
        return timer is not None
