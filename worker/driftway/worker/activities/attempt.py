"""One attempt at one activity: run its code, enforce its timeouts, and record its outcome."""

import asyncio
import math
from collections.abc import Awaitable, Callable, Coroutine, Iterable
from functools import partial
from time import monotonic
from typing import Any

import anyio
from msgspec import Raw

from driftway.model.blob_references import BlobError, with_values
from driftway.model.envelopes import SealedError
from driftway.model.errors import PayloadError, UnavailableError
from driftway.model.events import (
    ActivityCancelled,
    ActivityCompleted,
    ActivityFailed,
    ActivityOutcome,
    ActivityScheduled,
)
from driftway.model.failures import ApplicationError, failure_of, retry_delay_of
from driftway.model.interceptors import ActivityCall, InterceptorChain
from driftway.worker.activities.blobs import ActivityBlobs, AttemptBlobs
from driftway.worker.activities.django_connections import AsyncOrmCalls, run_in_thread
from driftway.worker.activities.loop_lag import LoopLag, TimeoutCredit
from driftway.worker.activities.processes.pool import ProcessPool, RaisedInProcess, StartupClock
from driftway.worker.activities.processes.protocol import Completed, Failed
from driftway.worker.activities.result_gate import GatedCall
from driftway.worker.activities.slots import SlotPool
from driftway.workflow import Activity
from driftway.workflow.attempt import ATTEMPT, Attempt, CompleteLater, UnreadableProgressError
from driftway.workflow.blobs import BLOB_STORE
from driftway.workflow.functions import Unfinished, call_in_thread

MISMATCH_RETRY_SECONDS = 5.0
"""How long a task waits after a worker could not decode it. Another build may be able to."""


class _ArgumentMismatch(Exception):
    """The stored arguments do not fit this build's signature. Another build may accept them."""


class _UnstorableResult(Exception):
    """The activity returned a value that cannot be encoded. A retry would not help."""


class ActivityTask:
    """One attempt at a task that is leased to this worker.

    `Admission` creates it, `ActivityExecutor` calls `perform`, and it lives until its outcome is
    committed or its lease is given up.
    """

    __slots__ = (
        "_cancellable",
        "_credit",
        "_gated",
        "_last_heartbeat",
        "_reserved_bytes",
        "_startup",
        "_timer",
        "activity",
        "attempt",
        "blobs",
        "call",
        "cancelled",
        "deadline",
        "deferred",
        "deliver",
        "ended",
        "error",
        "generation",
        "key",
        "outcome",
        "pool",
        "priority",
        "result_bytes",
        "retry_delay",
        "run",
        "started_at",
        "stored_progress",
        "unloaded",
        "uses_attempt",
    )
    outcome: ActivityOutcome
    """Set when the attempt ends, unless it is deferred or abandoned."""

    def __init__(
        self,
        activity: Activity[..., Any],
        call: ActivityScheduled,
        attempt: Attempt,
        run: str,
        deadline: float | None,
        pool: SlotPool,
        generation: int | None = None,
        deliver: Callable[["ActivityTask"], None] | None = None,
        priority: int = 0,
    ) -> None:
        self.priority = priority
        self.activity = activity
        self.call = call
        self.unloaded: dict[str, int] | None = None
        """The size of each blob that `call` still has a placeholder for."""
        self.blobs: AttemptBlobs | None = None
        self.attempt = attempt
        self.key = attempt.idempotency_key
        self.run = run
        self.deadline = deadline
        self.pool = pool
        self.generation = generation
        """For a local task, which was leased by the commit that scheduled it: the generation of
        its run. None for any other task."""
        self.deliver = deliver
        """For a local task: passes the outcome to the run's next turn on this worker."""
        self.stored_progress = attempt.saved_progress
        """The heartbeat progress that Postgres already has."""
        self.cancelled = False
        """Whether the workflow has cancelled the activity."""
        self.ended = False
        """Whether the attempt has an outcome or was abandoned. Its code may still be running."""
        self.retry_delay: float | None = None
        """Seconds until the next attempt, or None if there is no retry."""
        self.error: BaseException | None = None
        """What the attempt failed with, until that is logged."""
        self.uses_attempt = True
        """False if this build could not read the task, so that the failure uses up no retry."""
        self.deferred = False
        """Whether the code called `complete_later()`, and so returned with no outcome."""
        self.started_at = 0.0
        self._reserved_bytes = 0
        self.result_bytes = 0
        self._gated = GatedCall(pool.results, call.name)
        self._credit: TimeoutCredit | None = None
        self._startup: StartupClock | None = None
        self._last_heartbeat = 0.0, 0.0
        """The time of the last heartbeat seen, and the timeout credit that accrued before it."""
        self._cancellable: asyncio.Task[Any] | None = None
        """The asyncio task, while it runs async code. A thread cannot be cancelled."""
        self._timer: asyncio.TimerHandle | None = None

    def reserve_bytes(self, size: int) -> None:
        """Count a payload of this task against its pool's memory limit."""
        self._reserved_bytes += size
        self.pool.add_bytes(size)

    def reserve_result(self, size: int) -> None:
        """Count the task's result against its pool's memory limit, until it is committed."""
        self.reserve_bytes(size)
        self.result_bytes = size
        self.pool.results.add(self.call.name, size)

    def release_bytes(self) -> None:
        self.pool.add_bytes(-self._reserved_bytes)
        self.pool.results.remove(self.result_bytes)
        self._reserved_bytes = self.result_bytes = 0

    def policy_delay(self) -> float | None:
        """Return the retry policy's delay if this attempt fails, or None if it is the last."""
        seed = f"{self.attempt.workflow_id}:{self.call.step}"
        return self.call.policy.delay_after(self.attempt.attempt, seed)

    @property
    def has_report(self) -> bool:
        """Whether the attempt has ended with something to commit, and was not just abandoned."""
        return self.deferred or hasattr(self, "outcome")

    def progress_was_stored(self, progress: bytes) -> None:
        self.stored_progress = progress

    async def perform(
        self,
        now: Callable[[], float],
        threads: anyio.CapacityLimiter,
        processes: ProcessPool,
        loop_lag: LoopLag,
        on_end: Callable[["ActivityTask"], None],
        interceptors: InterceptorChain | None,
        blobs: ActivityBlobs,
    ) -> None:
        """Run the activity, and return when its code has stopped.

        `on_end` is called when the attempt ends, which on a timeout is before the code stops.
        It is not called for an abandoned attempt.
        """
        activity, attempt, step = self.activity, self.attempt, self.call.step
        self.started_at = monotonic()
        ATTEMPT.set(attempt)
        BLOB_STORE.set(partial(self._blob_store, blobs))
        orm_calls = AsyncOrmCalls.for_current_task()
        try:
            if self.unloaded and not attempt.cancelled:
                await self._load_arguments(blobs, self.unloaded)
            if self._nearest_timeout(now)[0] < math.inf:
                self._credit = TimeoutCredit(loop_lag)
                self._enforce_timeouts(now, on_end)
            if attempt.cancelled:
                raise asyncio.CancelledError
            if interceptors is not None:
                result = self._encode(
                    await self._call_intercepted(interceptors, threads, processes)
                )
            elif activity.executor == "process":
                result = await self._call_in_process(processes, self.call.args, self.call.keywords)
            elif activity.is_async:
                self._cancellable = asyncio.current_task()
                args, keywords = self._arguments()
                code = activity.fn(*args, **keywords)
                result = self._encode(await self._timed(code))
            else:
                returned = await run_in_thread(self._call_sync, threads)
                if isinstance(returned, Unfinished):
                    returned = self._encode(await self._timed(self._await_unfinished(returned)))
                result = returned
        except BaseException as error:
            if self.ended:
                return
            if self.cancelled and isinstance(error, asyncio.CancelledError):
                self.outcome = ActivityCancelled(step)
            elif isinstance(error, CompleteLater):
                self.deferred = True
            else:
                self._record_failure(error, now())
        else:
            if self.ended:
                return
            self.outcome = ActivityCompleted(step, result, attempt.attempt)
        finally:
            self._cancellable = None
            if self.blobs is not None:
                self.blobs.close()
            if orm_calls is not None:
                orm_calls.end()
            if self._timer is not None:
                self._timer.cancel()
            if self._credit is not None:
                self._credit.close()
        self.ended = True
        on_end(self)

    def pause_for(self, room: Awaitable[None]) -> None:
        """Do not resume async code from its next `await` until its emitted items have room."""
        self._gated.paused_for = room

    def fail_after_return(self, error: Exception, now: float) -> None:
        """Replace a success with a failure, because items that the code emitted were not stored."""
        if self.deferred or type(self.outcome) is ActivityCompleted:
            self.deferred = False
            self._record_failure(error, now)

    def _blob_store(self, shared: ActivityBlobs) -> AttemptBlobs:
        if self.ended:  # Nothing would give back the memory of a thread that has outlived it.
            raise asyncio.CancelledError
        if self.blobs is None:
            self.blobs = AttemptBlobs(shared, self.pool, self._gated, self.run)
        return self.blobs

    async def _load_arguments(self, blobs: ActivityBlobs, sizes: dict[str, int]) -> None:
        self._cancellable = asyncio.current_task()
        try:
            self.call = with_values(self.call, await self._blob_store(blobs).load_arguments(sizes))
        except (BlobError, SealedError, UnavailableError) as error:
            raise _ArgumentMismatch(error) from None
        finally:
            self._cancellable = None
        self.started_at = monotonic()  # The wait for memory is no part of its timeout.

    def cancel(self) -> None:
        """Ask the code to stop. The attempt ends when the code stops or times out."""
        self.cancelled = True
        self._interrupt()

    def abandon(self) -> None:
        """Ask the code to stop, and report no outcome for this attempt."""
        self.ended = True
        self._interrupt()

    def _interrupt(self) -> None:
        if not self.attempt.cancelled:
            self.attempt.cancelled = True
            if self._cancellable is not None:
                self._cancellable.cancel()

    def _timed(self, code: Coroutine[Any, Any, Any]) -> Awaitable[Any]:
        return self._gated.run(code if self._credit is None else self._credit.run(code))

    def _arguments(self) -> tuple[list[Any], dict[str, Any]]:
        try:
            return self.activity.signature.decode_call(self.call.args, self.call.keywords)
        except PayloadError as error:
            raise _ArgumentMismatch(error) from None

    def _encode(self, value: object) -> Raw:
        try:
            return Raw(self.activity.signature.result.encode(value))
        except PayloadError as error:
            raise _UnstorableResult(error) from None

    async def _call_intercepted(
        self, interceptors: InterceptorChain, threads: anyio.CapacityLimiter, processes: ProcessPool
    ) -> object:
        attempt, (args, keywords) = self.attempt, self._arguments()
        proceed = partial(self.activity.fn, *args, **keywords)
        if self.activity.executor == "process":
            self._cancellable = asyncio.current_task()
            proceed = partial(self._proceed_in_process, processes, args, keywords)
        elif self.activity.is_async:
            self._cancellable = asyncio.current_task()
        else:
            proceed = partial(self._call_from_thread, args, keywords, threads)
        call = ActivityCall(
            attempt.name, attempt.workflow_id, attempt.attempt, args, keywords, attempt.headers
        )
        code = interceptors.activity(call, proceed)
        return await self._timed(code)

    async def _call_in_process(self, processes: ProcessPool, args: Raw, keywords: Raw) -> Raw:
        self._cancellable = asyncio.current_task()
        self._startup = self._startup or StartupClock()
        reply = await processes.call(
            self.activity.name, args, keywords, self.attempt, self._startup
        )
        if isinstance(reply, Completed):
            return Raw(reply.result)
        if not isinstance(reply, Failed):
            raise CompleteLater
        error = RaisedInProcess(reply)
        match reply.stage:
            case "arguments":
                raise _ArgumentMismatch(error)
            case "progress":
                raise UnreadableProgressError(str(error))
            case "result":
                raise _UnstorableResult(error)
            case "code":
                raise error

    async def _proceed_in_process(
        self, processes: ProcessPool, args: list[Any], keywords: dict[str, Any]
    ) -> object:
        signature = self.activity.signature
        result = await self._call_in_process(processes, *signature.encode_call(args, keywords))
        return signature.result.decode(result)

    async def _call_from_thread(
        self, args: list[Any], keywords: dict[str, Any], threads: anyio.CapacityLimiter
    ) -> object:
        call = partial(call_in_thread, self.activity.fn, args, keywords)
        result = await run_in_thread(call, threads)
        return await self._await_unfinished(result) if type(result) is Unfinished else result

    def _call_sync(self) -> Raw | Unfinished:
        result = call_in_thread(self.activity.fn, *self._arguments())
        return result if type(result) is Unfinished else self._encode(result)

    async def _await_unfinished(self, call: Unfinished) -> object:
        if self.attempt.cancelled:
            call.discard()
            raise asyncio.CancelledError
        self._cancellable = asyncio.current_task()
        try:
            return await call.finish()
        finally:
            # An interceptor may call the activity again, and that call starts in a thread.
            self._cancellable = None

    def _nearest_timeout(self, now: Callable[[], float]) -> tuple[float, str]:
        """Return the seconds until the nearest timeout, and the name of that timeout."""
        policy = self.call.policy
        if policy.timeout is None and policy.heartbeat_timeout is None and self.deadline is None:
            return math.inf, ""
        clock, heartbeat_at = monotonic(), max(self.started_at, self.attempt.heartbeat_at)
        credited = 0.0 if self._credit is None else self._credit.seconds()
        credited += self._gated.held_seconds()
        credited += 0.0 if self.blobs is None else self.blobs.waited_seconds()
        credited += 0.0 if self._startup is None else self._startup.seconds()
        if heartbeat_at != self._last_heartbeat[0]:
            # Loop lag since the last check may have come before or after this heartbeat. Assume
            # after, as far as it fits in the time since the heartbeat.
            self._last_heartbeat = (
                heartbeat_at,
                max(self._last_heartbeat[1], credited - (clock - heartbeat_at)),
            )
        heartbeat_at += credited - self._last_heartbeat[1]
        return min(
            (self.started_at + credited + (policy.timeout or math.inf) - clock, "timeout"),
            (heartbeat_at + (policy.heartbeat_timeout or math.inf) - clock, "heartbeat_timeout"),
            ((self.deadline or math.inf) - now(), "total_timeout"),
        )

    def _enforce_timeouts(
        self, now: Callable[[], float], on_end: Callable[["ActivityTask"], None]
    ) -> None:
        left, name = self._nearest_timeout(now)
        if left > 0:
            wait = min(max(left, 0.001), 3600)
            self._timer = asyncio.get_running_loop().call_later(
                wait, self._enforce_timeouts, now, on_end
            )
        elif not self.ended:
            # Report the timeout now: a thread, or code that ignores cancellation, may never stop.
            self._record_failure(
                TimeoutError(f"Its {name} of {getattr(self.call.policy, name):g} s passed."), now()
            )
            self.abandon()
            on_end(self)

    def _record_failure(self, error: BaseException, now: float) -> None:
        policy, number = self.call.policy, self.attempt.attempt
        delay = self.policy_delay()
        if delay is not None and (requested := retry_delay_of(error)) is not None:
            delay = requested
        if isinstance(error, _ArgumentMismatch):
            error, delay, self.uses_attempt = error.args[0], MISMATCH_RETRY_SECONDS, False
        elif isinstance(error, UnreadableProgressError):
            delay, self.uses_attempt = MISMATCH_RETRY_SECONDS, False
        elif isinstance(error, _UnstorableResult):
            error, delay = error.args[0], None
        elif not _is_retryable(error, policy.non_retryable):
            delay = None
        if delay is not None and not self.cancelled and now + delay < (self.deadline or math.inf):
            self.retry_delay = delay
        self.error = error
        self.outcome = ActivityFailed(self.call.step, failure_of(error), number)


def _is_retryable(error: BaseException, non_retryable: Iterable[str]) -> bool:
    names = {kind.__name__ for kind in type(error).__mro__}
    if isinstance(error, RaisedInProcess):
        names = set(error.classes)
    if isinstance(error, ApplicationError):
        if not error.retryable:
            return False
        if error.type:
            names.add(error.type)
    return names.isdisjoint(non_retryable)
