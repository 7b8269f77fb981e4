"""Durable timers, which back `loop.call_later` and so every sleep and timeout in a workflow."""

import math
from collections.abc import Callable
from contextvars import Context
from heapq import heapify, heappop, heappush
from typing import Any, TypeVar

from driftway.model.errors import UsageError
from driftway.model.events import TimerCancelled, TimerPurpose, TimerStarted
from driftway.model.limits import DURATION_SECONDS
from driftway.replay.commands.journal import Journal
from driftway.replay.commands.matching import CallMatcher
from driftway.replay.loop.event_loop import Callback, Loop
from driftway.replay.state import ExecutionState

F = TypeVar("F", bound=Callable[..., object])


def timer_purpose(purpose: TimerPurpose) -> Callable[[F], F]:
    """Mark a timer's callback, so that history tells a timeout from a sleep."""

    def mark(callback: F) -> F:
        vars(callback)["timer_purpose"] = purpose
        return callback

    return mark


def _purpose_of(callback: object) -> TimerPurpose:
    return getattr(callback, "timer_purpose", "timer")


class Timer(Callback):
    """The loop's `asyncio.TimerHandle`."""

    __slots__ = ("_on_cancel", "due", "step")

    def __init__(
        self,
        callback: tuple[Callable[..., object], tuple[Any, ...], Context],
        step: int,
        due: float,
        on_cancel: Callable[[int], None],
    ) -> None:
        self.fn, self.args, self.context = callback
        self.step = step
        self.due = due
        self._on_cancel = on_cancel

    @property
    def purpose(self) -> TimerPurpose:
        return _purpose_of(self.fn)

    def when(self) -> float:
        return self.due

    def cancel(self) -> None:
        self.fn = None
        self._on_cancel(self.step)


def _length(delay: float) -> float:
    return round(max(float(delay), 0.0), 6)


class Timers:
    """Owns one run's open timers. The code starts and cancels them, and `Execution` fires them."""

    def __init__(
        self, state: ExecutionState, loop: Loop, journal: Journal, matcher: CallMatcher
    ) -> None:
        self._state = state
        self._loop = loop
        self._journal = journal
        self._matcher = matcher
        self.open: dict[int, Timer] = {}
        self._heap: list[tuple[float, int]] = []

    def start(
        self, delay: float, fn: Callable[..., object], args: tuple[Any, ...], context: Context
    ) -> Timer:
        state, callback = self._state, (fn, args, context)
        if math.isnan(delay):
            raise UsageError("A timer's length is NaN. Give a number of seconds.")
        if delay > DURATION_SECONDS or state.halted:
            # This timer never fires, so it takes no step and history does not record it.
            return Timer(callback, 0, math.inf, self._cancel)
        step = state.next_step("A timer")
        if state.replaying:
            started = self._journal.match(TimerStarted, step)
            if started.seconds != delay and started.seconds != _length(delay):
                self._matcher.check_timer(started, _length(delay))
        else:
            started = TimerStarted(step, _length(delay), self._matcher.origin(), _purpose_of(fn))
            state.events.append(started)
        timer = self.open[step] = Timer(callback, step, state.now + started.seconds, self._cancel)
        heappush(self._heap, (timer.due, timer.step))
        return timer

    def _cancel(self, step: int) -> None:
        if self.open.pop(step, None) is None or self._loop.ignores_caller():
            return
        self._journal.issue(TimerCancelled(step))
        if len(self._heap) > 2 * len(self.open) + 64:  # Most entries are cancelled timers.
            self._heap = [(other.due, other.step) for other in self.open.values()]
            heapify(self._heap)

    def earliest(self) -> Timer | None:
        while self._heap:
            if timer := self.open.get(self._heap[0][1]):
                return timer
            heappop(self._heap)
        return None

    def fire(self, step: int) -> bool:
        """Schedule a timer's callback. Return False if the timer is not open."""
        timer = self.open.pop(step, None)
        if timer is not None:
            self._loop.ready.append(timer)
        return timer is not None
