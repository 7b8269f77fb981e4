"""Decide from the live workers whether a build can take a queue's new runs, and which has them."""

from collections.abc import Sequence, Set

from driftway.model.names import NO_MARKER
from driftway.store.writes.workers import WorkerInfo


def previous_build(live: Sequence[WorkerInfo], queue: str, marker: str) -> str | None:
    """Return the marker of the only other build that takes the queue's runs, if any."""
    here = [worker for worker in live if queue in worker.queues]
    others = {w.marker for w in [w for w in here if w.workflows] or here} - {marker}
    return others.pop() if len(others) == 1 and NO_MARKER not in others else None


def why_unready(
    live: Sequence[WorkerInfo],
    queue: str,
    marker: str,
    starting_here: Set[str],
    had_workflows: bool,
) -> str | None:
    """Return why the queue's new runs would wait if they got `marker`, or None if they would not.

    `starting_here` has the workflows that start on this queue by default. `had_workflows` says
    whether any ever did. An app that has only activities needs no workflow worker.
    """
    here = [worker for worker in live if queue in worker.queues]
    serving = [worker for worker in here if worker.serves(queue, marker)]
    if not serving:
        return f"No live worker serves {marker} on the queue {queue}"
    build = [w for w in live if any(w.serves(each, marker) for each in w.queues)]
    workflows = {type for worker in serving for type in worker.workflows}
    # Only plain tasks start on a queue that only has activities, so it needs no workflow worker.
    has_runs = starting_here or any(worker.workflows for worker in here)
    earlier = {worker.marker for worker in here}
    expected = had_workflows or any(w.workflows and w.marker in earlier for w in live)
    lacks_workflows = expected and not any(worker.workflows for worker in build)
    if not workflows and (has_runs or lacks_workflows):
        return f"The workers that serve {marker} on the queue {queue} run only activities"
    if not any(w.activities for w in build) and any(w.activities for w in here):
        return f"The workers that serve {marker} on the queue {queue} run no activities"
    for worker in here:
        # One missing workflow may have been removed on purpose. A whole service has not.
        stranded = starting_here & set(worker.workflows)
        if stranded and workflows.isdisjoint(worker.workflows):
            return f"No worker that serves {marker} on the queue {queue} has {min(stranded)}"
    return None
