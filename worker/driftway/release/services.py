"""Tell this build's workflows and activities from those of other services in the namespace."""

from collections.abc import Sequence, Set
from dataclasses import dataclass

from driftway.definition import App
from driftway.model.exports import Export
from driftway.model.names import DEFAULT_QUEUE
from driftway.store.database import Database
from driftway.store.reads import histories
from driftway.store.writes import workers
from driftway.store.writes.workers import WorkerInfo


@dataclass(frozen=True, slots=True)
class OtherServices:
    """What other services own. This build may lack it, since it does not replace their workers.

    A name that this build lacks may also be one that it has renamed or removed. So a name counts
    as another service's only on evidence, and the default instance excuses nothing.
    """

    workflows: Set[str] = frozenset()
    """Workflows that some worker has loaded, but not together with one of this build's."""
    activities: Set[tuple[str, str]] = frozenset()
    """The (activity, queue) pairs that live workers of other services take."""
    own_markers: Set[str] = frozenset()
    """The compatibility markers of this service's live workers."""
    own_queues: Set[str] = frozenset()
    """The queues that this build's workflows start on."""

    def own(self, run: Export) -> bool:
        """Return whether the run is another service's."""
        if (run.type, run.queue) in self.activities and run.is_task:
            return self._deployed_beside(run)
        return run.type in self.workflows and (
            run.queue not in self.own_queues or self._deployed_beside(run)
        )

    def take(self, activity: str, queue: str, run: Export) -> bool:
        """Return whether another service executes this activity of the run."""
        if self.own(run) and queue == run.queue:
            return True
        return (activity, queue) in self.activities and self._deployed_beside(run)

    def _deployed_beside(self, run: Export) -> bool:
        """Return whether this service has workers of its own in the run's build.

        If it has none, the workers that have the name may be the ones that this build replaces.
        """
        if run.compatibility is None:
            return bool(self.own_markers)
        return run.compatibility in self.own_markers


async def other_services(database: Database, app: App) -> OtherServices:
    live = await workers.live(database)
    own = [worker for worker in live if _is_same_service(worker, app)]
    loaded = await histories.loaded_together(database, list(app.workflows))
    own_workflows = {*app.workflows, *(type for worker in own for type in worker.workflows)}
    own_activities = {name for worker in own for name in worker.activities}
    return OtherServices(
        workflows={type for type, together in loaded.items() if not together} - own_workflows,
        activities=_activities([worker for worker in live if worker not in own], own_activities),
        own_markers={worker.marker for worker in own},
        own_queues={definition.queue or DEFAULT_QUEUE for definition in app.workflows.values()},
    )


def _is_same_service(worker: WorkerInfo, app: App) -> bool:
    # Services may share a library of activities, so those decide only when workflows cannot.
    if worker.workflows and app.workflows:
        return not app.workflows.keys().isdisjoint(worker.workflows)
    return not app.activities.keys().isdisjoint(worker.activities)


def _activities(others: Sequence[WorkerInfo], excluded: Set[str]) -> set[tuple[str, str]]:
    return {
        (name, queue)
        for worker in others
        for name in worker.activities
        if name not in excluded
        for queue in worker.queues
    }
