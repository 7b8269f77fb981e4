"""The table of tasks that this worker holds a lease on."""

from driftway.worker.activities.attempt import ActivityTask


class HeldTasks(dict[str, ActivityTask]):
    """Tasks by key, from their admission until their outcome is committed.

    `Admission` adds them. `ActivityWorker.reconcile` releases any lease in Postgres that has no
    entry here, so to give a task up it is enough to forget it.
    """

    def __init__(self) -> None:
        self.forgotten: list[str] = []
        """Keys with no entry, whose leases may not have ended yet."""

    def take_possible_leases(self) -> list[str]:
        """Return the keys that are held, and those that were forgotten since the last call."""
        forgotten, self.forgotten = self.forgotten, []
        return [*self, *forgotten]

    def forget(self, task: ActivityTask, lease_ended: bool = False) -> None:
        """Drop a task. Unless its lease is known to have ended, the next scan looks for it."""
        task.release_bytes()
        if self.get(task.key) is task:  # A later attempt may have replaced it.
            del self[task.key]
            if not lease_ended:
                self.forgotten.append(task.key)
