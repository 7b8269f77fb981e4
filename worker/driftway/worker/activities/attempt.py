"""One attempt at one activity: running its code, and judging how it ended."""

import asyncio
import math
import time
from collections.abc import Callable
from functools import partial
from types import MappingProxyType
from typing import TYPE_CHECKING, Any

import anyio
from msgspec import Raw

from driftway.model.errors import PayloadError
from driftway.model.events import (
    ActivityCancelled,
    ActivityCompleted,
    ActivityFailed,
    ActivityOutcome,
    ActivityScheduled,
)
from driftway.model.failures import ApplicationError, failure_of
from driftway.model.interceptors import ActivityCall, InterceptorChain
from driftway.worker.activities.loop_lag import LoopLag, TimeoutCredit
from driftway.workflow import Activity
from driftway.workflow.attempt import ATTEMPT, Attempt, Later
from driftway.workflow.functions import Unfinished, call_in_thread

if TYPE_CHECKING:
    from driftway.worker.activities.slots import SlotPool

MISFIT_SECONDS = 5.0


class _Misfit(Exception):
    """The stored arguments do not fit this worker's signature. Other code may take them."""


class _Unstorable(Exception):
    """The code ran and its result cannot be kept. Running it again would not help."""


class ActivityTask:
    """A task that is leased to this worker, until its outcome is committed."""

    __slots__ = (
        "_beat",
        "_excuse",
        "_runner",
        "_timer",
        "activity",
        "attempt",
        "began",
        "call",
        "cancelled",
        "deadline",
        "deferred",
        "delay",
        "ended",
        "generation",
        "key",
        "outcome",
        "pool",
        "run",
        "size",
        "spent",
        "stored",
    )
    outcome: ActivityOutcome
    pool: "SlotPool"

    def __init__(
        self,
        activity: Activity[..., Any],
        call: ActivityScheduled,
        attempt: Attempt,
        run: str,
        deadline: float | None,
        generation: int | None,
    ) -> None:
        self.activity = activity
        self.call = call
        self.attempt = attempt
        if call.headers is not None:
            attempt.headers = MappingProxyType(call.headers)
        self.key = attempt.idempotency_key
        self.run = run
        self.deadline = deadline
        self.generation = generation
        """Only known of a task that was leased in the commit that scheduled it."""
        self.stored = attempt.saved
        """The progress that Postgres has."""
        self.cancelled = False
        self.ended = False
        """It has an outcome, or nobody wants one. The code may still be running."""
        self.delay: float | None = None
        """Seconds until the next attempt, if there is one."""
        self.spent = True
        self.deferred = False
        """Its code has ended with no outcome, and the attempt goes on outside."""
        self.size = 0
        """The bytes that its pool counts for it."""
        self.began = 0.0
        self._excuse: TimeoutCredit | None = None
        self._beat = 0.0, 0.0
        """The last heartbeat that was looked at, and the seconds that were excused before it."""
        self._runner: asyncio.Task[Any] | None = None
        self._timer: asyncio.TimerHandle | None = None

    async def perform(
        self,
        now: Callable[[], float],
        threads: anyio.CapacityLimiter,
        stalls: LoopLag,
        end: Callable[["ActivityTask"], None],
        interceptors: InterceptorChain | None,
    ) -> None:
        """Return once the code has stopped. `end` is called once there is an outcome."""
        activity, attempt, step = self.activity, self.attempt, self.call.step
        self.began = time.monotonic()
        ATTEMPT.set(attempt)
        try:
            if self._limit(now)[0] < math.inf:
                self._excuse = TimeoutCredit(stalls)
                self._watch(now, end)
            if attempt.cancelled:
                raise asyncio.CancelledError
            if interceptors is not None:
                result = self._encode(await self._call_through(interceptors, threads))
            elif activity.is_async:
                self._runner = asyncio.current_task()
                args, keywords = self._arguments()
                code = activity.fn(*args, **keywords)
                result = self._encode(await (self._excuse.timing(code) if self._excuse else code))
            else:
                left = await anyio.to_thread.run_sync(self._call_plain, limiter=threads)
                if isinstance(left, Unfinished):
                    code = self._finish(left)
                    left = self._encode(await (self._excuse.timing(code) if self._excuse else code))
                result = left
        except BaseException as error:
            if self.ended:
                return
            if self.cancelled and isinstance(error, asyncio.CancelledError):
                self.outcome = ActivityCancelled(step)
            elif isinstance(error, Later):
                self.deferred = True
            else:
                self._judge(error, now())
        else:
            if self.ended:
                return
            self.outcome = ActivityCompleted(step, result, attempt.attempt)
        finally:
            self._runner = None
            if self._timer is not None:
                self._timer.cancel()
            if self._excuse is not None:
                self._excuse.close()
        self.ended = True
        end(self)

    def cancel(self) -> None:
        """Tell the code to stop. Its outcome comes once it has, or has timed out."""
        self.cancelled = True
        self._tell()

    def abandon(self) -> None:
        self.ended = True
        self._tell()

    def _tell(self) -> None:
        if not self.attempt.cancelled:
            self.attempt.cancelled = True
            if self._runner is not None:
                self._runner.cancel()

    def _arguments(self) -> tuple[list[Any], dict[str, Any]]:
        try:
            return self.activity.signature.decode_call(self.call.args, self.call.keywords)
        except PayloadError as error:
            raise _Misfit(error) from None

    def _encode(self, value: object) -> Raw:
        try:
            return Raw(self.activity.signature.result.encode(value))
        except PayloadError as error:
            raise _Unstorable(error) from None

    async def _call_through(
        self, interceptors: InterceptorChain, threads: anyio.CapacityLimiter
    ) -> object:
        attempt, (args, keywords) = self.attempt, self._arguments()
        proceed = partial(self.activity.fn, *args, **keywords)
        if self.activity.is_async:
            self._runner = asyncio.current_task()
        else:
            proceed = partial(self._call_from_thread, args, keywords, threads)
        call = ActivityCall(
            attempt.name, attempt.workflow_id, attempt.attempt, args, keywords, attempt.headers
        )
        code = interceptors.activity(call, proceed)
        return await (self._excuse.timing(code) if self._excuse else code)

    async def _call_from_thread(
        self, args: list[Any], keywords: dict[str, Any], threads: anyio.CapacityLimiter
    ) -> object:
        call = partial(call_in_thread, self.activity.fn, args, keywords)
        result = await anyio.to_thread.run_sync(call, limiter=threads)
        return await self._finish(result) if type(result) is Unfinished else result

    def _call_plain(self) -> Raw | Unfinished:
        result = call_in_thread(self.activity.fn, *self._arguments())
        return result if type(result) is Unfinished else self._encode(result)

    async def _finish(self, call: Unfinished) -> object:
        if self.attempt.cancelled:
            call.discard()
            raise asyncio.CancelledError
        self._runner = asyncio.current_task()
        try:
            return await call.finish()
        finally:
            self._runner = None  # An interceptor may call again, and a thread is never cancelled.

    def _limit(self, now: Callable[[], float]) -> tuple[float, str]:
        """Seconds until the nearest timeout, and its name."""
        policy = self.call.policy
        if policy.timeout is None and policy.heartbeat_timeout is None and self.deadline is None:
            return math.inf, ""
        clock, beat_at = time.monotonic(), max(self.began, self.attempt.beat_at)
        excused = 0.0 if self._excuse is None else self._excuse.seconds()
        if beat_at != self._beat[0]:
            # Stalls since the last look may have come after the beat, as far as they fit.
            self._beat = beat_at, max(self._beat[1], excused - (clock - beat_at))
        beat_at += excused - self._beat[1]
        return min(
            (self.began + excused + (policy.timeout or math.inf) - clock, "timeout"),
            (beat_at + (policy.heartbeat_timeout or math.inf) - clock, "heartbeat_timeout"),
            ((self.deadline or math.inf) - now(), "total_timeout"),
        )

    def _watch(self, now: Callable[[], float], end: Callable[["ActivityTask"], None]) -> None:
        left, name = self._limit(now)
        if left > 0:
            wait = min(max(left, 0.001), 3600)
            self._timer = asyncio.get_running_loop().call_later(wait, self._watch, now, end)
        elif not self.ended:
            # Reported at once: a thread, or code that ignores being told, may never stop.
            self._judge(
                TimeoutError(f"Its {name} of {getattr(self.call.policy, name):g} s passed."), now()
            )
            self.abandon()
            end(self)

    def _judge(self, error: BaseException, now: float) -> None:
        policy, number = self.call.policy, self.attempt.attempt
        delay = policy.delay_after(number)
        if isinstance(error, _Misfit):
            error, delay, self.spent = error.args[0], MISFIT_SECONDS, False
        elif isinstance(error, _Unstorable):
            error, delay = error.args[0], None
        elif (isinstance(error, ApplicationError) and not error.retryable) or not _names(
            error
        ).isdisjoint(policy.non_retryable):
            delay = None
        if delay is not None and not self.cancelled and now + delay < (self.deadline or math.inf):
            self.delay = delay
        self.outcome = ActivityFailed(self.call.step, failure_of(error), number)


def _names(error: BaseException) -> set[str]:
    names = {kind.__name__ for kind in type(error).__mro__}
    if isinstance(error, ApplicationError) and error.type:
        names.add(error.type)
    return names
