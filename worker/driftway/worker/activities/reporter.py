"""Write activities' outcomes and heartbeat progress to Postgres."""

import time

from driftway.model.envelopes import SealedError
from driftway.model.errors import UnavailableError
from driftway.model.events import ActivityFailed, decode_scheduled, to_text
from driftway.model.failures import Failure
from driftway.model.limits import INLINE_BYTES
from driftway.model.log import log
from driftway.store.batcher import Batcher
from driftway.store.blobs import writing
from driftway.store.database import Database
from driftway.store.writes import async_completion, tasks
from driftway.store.writes.async_completion import DeferredAttempt
from driftway.store.writes.tasks import FinishedAttempt, LeasedTask
from driftway.worker.activities import attempt as attempts
from driftway.worker.activities.attempt import ActivityTask
from driftway.worker.activities.held_tasks import HeldTasks
from driftway.worker.dispatcher import Dispatcher


class OutcomeReporter:
    """Owns the batches in which the ends of attempts are committed.

    `ActivityExecutor` reports every outcome here except a local task's final one, which is
    committed with its run's next turn. `WorkflowProcessor` reports that one too if it cannot take
    the turn.
    """

    def __init__(
        self,
        database: Database,
        worker_id: str,
        dispatcher: Dispatcher,
        held: HeldTasks,
        batch_bytes: int,
    ) -> None:
        self._database = database
        self._envelope = database.envelope
        self._worker_id = worker_id
        self._dispatcher = dispatcher
        self._held = held
        self._finished: Batcher[tuple[ActivityTask, FinishedAttempt]] = Batcher(
            self._send_finished,
            lambda report, error: self._give_up(report[0], error),
            lambda report: len(report[1].outcome),
            max_bytes=batch_bytes,
        )
        self._large: Batcher[ActivityTask] = Batcher(
            self._store_large, self._give_up, lambda task: task.result_bytes, max_bytes=batch_bytes
        )
        self._deferred: Batcher[tuple[ActivityTask, DeferredAttempt]] = Batcher(
            self._send_deferred, lambda report, error: self._give_up(report[0], error)
        )

    def report(self, task: ActivityTask) -> None:
        """Schedule the task's retry, or put its outcome in its run's inbox."""
        if task.result_bytes > INLINE_BYTES:
            self._large.add(task)
        else:
            self._report(task, None)

    async def _store_large(self, batch: list[ActivityTask]) -> None:
        texts = [await self._write_large(task) for task in batch]
        for task, text in zip(batch, texts, strict=True):
            self._report(task, text)

    async def _write_large(self, task: ActivityTask) -> str:
        earlier = task.blobs.arguments if task.blobs else ()
        try:
            return await writing.write(self._database, task.outcome, earlier)
        except UnavailableError as error:
            if self._database.objects.store is None:
                raise
            # Giving up would run the activity again.
            log().warning("Keeping a result in Postgres instead", task=task.key, cause=str(error))
            return await writing.write(self._database, task.outcome, earlier, in_postgres=True)

    def _report(self, task: ActivityTask, outcome: str | None) -> None:
        attempt = task.attempt
        try:
            outcome = outcome or self._envelope.write(task.outcome)
            progress = self._encode_progress(attempt.saved_progress)
        except SealedError as error:
            self._give_up(task, error)
            return
        finished = FinishedAttempt(
            task.run,
            task.key,
            attempt.attempt,
            outcome,
            task.retry_delay,
            progress,
            task.uses_attempt,
        )
        self._finished.add((task, finished))

    def defer(self, task: ActivityTask) -> None:
        """Give up the lease on a task that awaits async completion. Postgres keeps its timeouts."""
        attempt, policy = task.attempt, task.call.policy
        try:
            unsaved = (
                attempt.saved_progress if attempt.saved_progress != task.stored_progress else None
            )
            progress = self._encode_progress(unsaved)
        except SealedError as error:
            self._give_up(task, error)
            return
        deferred = DeferredAttempt(
            run=task.run,
            key=task.key,
            attempt=attempt.attempt,
            timeout=policy.timeout and task.started_at + policy.timeout - time.monotonic(),
            heartbeat_timeout=policy.heartbeat_timeout,
            retry_delay=task.policy_delay(),
            progress=progress,
        )
        self._deferred.add((task, deferred))

    async def return_undecodable(self, failures: list[tuple[LeasedTask, SealedError]]) -> None:
        """Leave tasks to a worker whose codec can decode them. They keep attempt and progress."""
        returned = []
        for lease, error in failures:
            call = self._envelope.show(decode_scheduled, lease.call)
            log().error(
                "This worker cannot decode the activity's payloads; leaving it to other workers",
                activity=call.name,
                workflow_id=lease.workflow_id,
                cause=str(error),
            )
            failure = Failure(type(error).__name__, str(error))
            returned.append(
                FinishedAttempt(
                    run=lease.run,
                    key=lease.key,
                    attempt=lease.attempt,
                    outcome=to_text(ActivityFailed(call.step, failure, lease.attempt)),
                    retry_delay=attempts.MISMATCH_RETRY_SECONDS,
                    progress=lease.progress,
                    uses_attempt=False,
                )
            )
        await self._finish(returned)

    async def save_progress(self) -> None:
        """Store the heartbeat progress that has changed since it was last stored."""
        unsaved = {
            key: (task, progress)
            for key, task in self._held.items()
            if (progress := task.attempt.saved_progress) is not None
            and progress != task.stored_progress
        }
        if unsaved:
            encode = self._envelope.write_value
            encoded = {key: encode(progress) for key, (_, progress) in unsaved.items()}
            for key in await tasks.save_progress(self._database, self._worker_id, encoded):
                task, progress = unsaved[key]
                task.progress_was_stored(progress)

    def close(self) -> None:
        """Discard the reports that are not yet committed. Their tasks will run again."""
        self._finished.abandon()
        self._deferred.abandon()
        self._large.abandon()

    def _encode_progress(self, progress: bytes | None) -> str | None:
        return None if progress is None else self._envelope.write_value(progress)

    async def _finish(self, finished: list[FinishedAttempt]) -> None:
        self._dispatcher.dispatch(await tasks.finish(self._database, self._worker_id, finished))

    async def _send_finished(self, batch: list[tuple[ActivityTask, FinishedAttempt]]) -> None:
        await self._finish([finished for _, finished in batch])
        for task, _ in batch:
            self._held.forget(task)
            if task.retry_delay is not None:
                task.pool.sweep_wakeup.expect(task.retry_delay)

    async def _send_deferred(self, batch: list[tuple[ActivityTask, DeferredAttempt]]) -> None:
        deferred = [each for _, each in batch]
        notifications = await async_completion.defer(self._database, self._worker_id, deferred)
        self._dispatcher.dispatch(notifications)
        for task, _ in batch:
            self._held.forget(task)

    def _give_up(self, task: ActivityTask, error: Exception) -> None:
        log().error(
            "An activity's outcome was not saved; it will run again", task=task.key, exc_info=error
        )
        self._held.forget(task)  # `ActivityWorker.reconcile` then releases its lease.
