"""The state of each build on each queue, as `dw rollout:status` shows it."""

from collections import Counter, defaultdict
from collections.abc import Sequence

from msgspec import Struct

from driftway.model.admin import Policy
from driftway.model.names import EVERY_MARKER, NO_MARKER
from driftway.routing.fleet import capable
from driftway.store.database import Database
from driftway.store.reads import demand
from driftway.store.writes import rollouts, workers
from driftway.store.writes.rollouts import OpenWork
from driftway.store.writes.workers import WorkerInfo


class Wave(Struct, frozen=True, kw_only=True):
    """The state of one build, named by its compatibility marker, on one queue.

    ```python
    for wave in await Rollouts(client).status():
        print(wave.queue, wave.marker, wave.open, wave.retirable)
    ```
    """

    queue: str
    marker: str | None
    share: float | None
    """The percentage of new runs that the queue's policy gives it, or None if there is no policy.
    """
    workers: int
    """The number of live workers that serve it, as their own build or as one that they support."""
    open: int
    activities: int
    """The number of unfinished activities on this queue, whichever queue their runs are on."""
    blocked: int
    unserved: int
    """The number of open runs and activities that no live worker can take."""
    backlog: int
    """The number of turns and activities that are due and that no worker has taken."""
    retired: bool
    retirable: bool
    """Whether it can be retired: no open run on any queue has it, and no policy names it."""
    warnings: list[str]


def _share(policy: Policy | None, marker: str) -> float | None:
    if policy is None or (policy.current is None and marker != policy.ramp):
        return None
    if marker == policy.ramp:
        return policy.percent
    return 100 - policy.percent if marker == policy.current else 0


def _warnings(live_workers: Sequence[WorkerInfo], marker: str) -> list[str]:
    by_type: defaultdict[str, set[str]] = defaultdict(set)
    for worker in live_workers:
        if worker.marker == marker:
            for type, fingerprint in zip(worker.workflows, worker.fingerprints, strict=True):
                by_type[type].add(fingerprint)
    return [
        f"Live workers have {len(fingerprints)} different definitions of {type} under "
        f"{f'the marker {marker}' if marker else 'no marker'}. Give each build its own marker."
        for type, fingerprints in sorted(by_type.items())
        if len(fingerprints) > 1
    ]


async def waves(database: Database) -> list[Wave]:
    policies = {policy.queue: policy for policy in await rollouts.policies(database)}
    live_workers = await workers.live(database)
    loads: defaultdict[tuple[str, str], list[OpenWork]] = defaultdict(list)
    for load in await rollouts.open_work(database):
        loads[load.queue, load.marker].append(load)
    backlog: Counter[tuple[str, str]] = Counter()
    for row in await demand.read(database):
        backlog[row.queue, row.marker] += row.ready
    in_policies = {
        (p.queue, m) for p in policies.values() for m in (p.current, p.ramp) if m is not None
    }
    needed = {marker for _, marker in (*loads, *in_policies)}
    own = {(queue, worker.marker) for worker in live_workers for queue in worker.queues}
    supported = {
        (queue, marker)
        for worker in live_workers
        for queue in worker.queues
        for marker in worker.markers
        if marker not in (NO_MARKER, EVERY_MARKER)
    }
    retired = await rollouts.retired_among(database, list({marker for _, marker in supported}))
    found = []
    for queue, marker in sorted(
        {*loads, *in_policies, *own, *(s for s in supported if s[1] not in retired)}
    ):
        serving = [worker for worker in live_workers if worker.serves(queue, marker)]
        here = loads.get((queue, marker), [])
        found.append(
            Wave(
                queue=queue,
                marker=marker or None,
                share=_share(policies.get(queue), marker),
                workers=len(serving),
                open=sum(load.open for load in here if load.workflow),
                activities=sum(load.open for load in here if load.activity),
                blocked=sum(load.blocked for load in here),
                unserved=sum(
                    load.open
                    for load in here
                    if not capable(
                        serving, queue, marker, workflow=load.workflow, activity=load.activity
                    )
                ),
                backlog=backlog[queue, marker],
                retired=marker in retired,
                retirable=bool(marker) and marker not in needed,
                warnings=_warnings(serving, marker),
            )
        )
    return found
