"""The table of tasks that this worker holds a lease on."""

from driftway.worker.activities.attempt import ActivityTask


class HeldTasks(dict[str, ActivityTask]):
    """Tasks by key, from their admission until their outcome is committed.

    `Admission` adds them. `ActivityWorker.reconcile` releases any lease in Postgres that has no
    entry here, so to give a task up it is enough to forget it.
    """

    def forget(self, task: ActivityTask) -> None:
        task.release_bytes()
        if self.get(task.key) is task:  # A later attempt may have replaced it.
            del self[task.key]
