"""Routing the store's notifications to this worker or, through Redis, to other processes."""

import random
from collections.abc import Callable, Iterable

from driftway.routing.fleet import capable
from driftway.routing.messages import Handoff, StreamEntry
from driftway.routing.publisher import Publisher
from driftway.store.results import Notification, RunReady, TasksChanged
from driftway.store.writes.workers import WorkerInfo
from driftway.worker.pacing import Wakeup


class Dispatcher:
    """Decides where each notification goes. Every part of a session that writes calls it.

    Work that this worker can do stays here, which saves a round trip through Redis.
    """

    def __init__(
        self,
        worker: WorkerInfo,
        publisher: Publisher,
        accept_run: Callable[[RunReady], bool],
        recheck_tasks: Wakeup,
    ) -> None:
        self._worker = worker
        self._publisher = publisher
        self._accept_run = accept_run
        self._recheck_tasks = recheck_tasks

    def dispatch(self, notifications: Iterable[Notification]) -> None:
        for notification in notifications:
            match notification:
                case RunReady() if self._accept_run(notification):
                    pass
                case TasksChanged(worker=self._worker.id):
                    self._recheck_tasks.expect(0)
                case _:
                    self._publisher.notify(notification)

    def pass_on_sweep(self, workers: Iterable[WorkerInfo], queue: str, marker: str) -> None:
        """Ask one worker of each other kind to sweep too, as this one may lack the run's type."""
        others = [worker for worker in workers if worker.serves(queue, marker)]
        random.shuffle(others)
        by_types = {frozenset(worker.types): worker.id for worker in others}
        by_types.pop(frozenset(self._worker.types), None)
        for id in by_types.values():
            self._publisher.post(id, Handoff(StreamEntry([]), queue))

    def hand_off(
        self,
        workers: Iterable[WorkerInfo],
        queue: str,
        marker: str,
        entry: StreamEntry,
        workflow: str = "",
    ) -> None:
        """Send work that this worker cannot do to one that can. With none, it waits in Postgres."""
        able = capable(workers, queue, marker, workflow=workflow, activity=entry.activity)
        if others := [worker for worker in able if worker.id != self._worker.id]:
            self._publisher.post(random.choice(others).id, Handoff(entry, queue))
