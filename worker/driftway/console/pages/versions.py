"""The versions page: each workflow's definitions, and the open runs on each one and each branch."""

import asyncio
from collections import Counter, defaultdict

from msgspec import Struct, field
from starlette.requests import Request
from starlette.responses import Response

from driftway.client import Client, LoadedDefinition, OpenRunCount, RunSummary
from driftway.console.site import Site

_LATEST_SHOWN = 5
"""Definitions to show for each type. Those with an open run or a live worker are always shown."""
_MOST_REPLAYED = 50
"""Workers are asked to replay at most this many runs, to tell how far those have come."""


class Branches(Struct):
    """The open runs of one workflow at one change point, split as the filter `reached` does."""

    reached: Counter[int] = field(default_factory=Counter)
    """By version."""
    not_reached: int = 0
    unknown: int = 0
    to_replay: list[RunSummary] = field(default_factory=list)
    """The `unknown` runs, if they are few."""


class Replays(Struct, frozen=True):
    """What workers have found by replaying the runs whose rows do not tell."""

    by_version: dict[int | None, list[RunSummary]]
    """None stands for the runs that have not reached the change."""
    pending: bool

    @property
    def count(self) -> int:
        return sum(map(len, self.by_version.values()))


class WorkflowVersions(Struct):
    definitions: list[LoadedDefinition] = field(default_factory=list)
    open: Counter[str | None] = field(default_factory=Counter)
    """Open runs, by fingerprint."""
    branches: dict[str, Branches] = field(default_factory=dict)
    """By change id."""


def _branches(change: str, groups: list[OpenRunCount], with_change: set[str]) -> Branches:
    branches = Branches()
    for group in groups:
        if change in group.versions:
            branches.reached[group.versions[change]] += group.open
        elif group.fingerprint is None or group.fingerprint in with_change:
            branches.not_reached += group.open
        else:
            branches.unknown += group.open
    return branches


async def _count_versions(client: Client) -> dict[str, WorkflowVersions]:
    workflows: defaultdict[str, WorkflowVersions] = defaultdict(WorkflowVersions)
    groups: defaultdict[str, list[OpenRunCount]] = defaultdict(list)
    changes: set[tuple[str, str]] = set()
    with_change: defaultdict[str, set[str]] = defaultdict(set)
    for group in await client.admin.open_run_counts():
        workflows[group.type].open[group.fingerprint] += group.open
        groups[group.type].append(group)
        changes.update((group.type, change) for change in group.versions)
    workers = await client.admin.workers()
    live = {each for worker in workers if worker.state == "live" for each in worker.fingerprints}
    for loaded in await client.admin.definitions():
        workflow = workflows[loaded.type]
        in_use = loaded.fingerprint in live or loaded.fingerprint in workflow.open
        if in_use or len(workflow.definitions) < _LATEST_SHOWN:
            workflow.definitions.append(loaded)
        for change in loaded.change_points:
            with_change[change].add(loaded.fingerprint)
            if in_use:
                changes.add((loaded.type, change))
    room = _MOST_REPLAYED
    for type, change in sorted(changes):
        branches = _branches(change, groups[type], with_change[change])
        workflows[type].branches[change] = branches
        if 0 < branches.unknown <= room:
            room -= branches.unknown
            branches.to_replay = await client.list(
                open=True, type=type, change=change, reached="unknown", limit=branches.unknown
            )
    return dict(sorted(workflows.items()))


async def _replays(site: Site, change: str, runs: list[RunSummary]) -> Replays:
    reads = (site.stacks.read(site.client.run(run.id), run.run_id) for run in runs)
    results = await asyncio.gather(*reads)
    by_version: dict[int | None, list[RunSummary]] = {}
    for run, result in zip(runs, results, strict=True):
        if (stack := result.stack) and stack.replayed and change in stack.versions:
            by_version.setdefault(stack.versions[change], []).append(run)
    return Replays(by_version, any(not (each.stack or each.problem) for each in results))


async def show(site: Site, request: Request) -> Response:
    workflows, live = await asyncio.gather(site.cached(_count_versions), site.live_workers())
    serving: defaultdict[tuple[str, str], Counter[str | None]] = defaultdict(Counter)
    for worker in live:
        for definition in zip(worker.workflows, worker.fingerprints, strict=True):
            serving[definition][worker.compatibility] += 1
    reads = {
        (type, change): _replays(site, change, branches.to_replay)
        for type, workflow in (workflows.value or {}).items()
        for change, branches in workflow.branches.items()
    }
    replays = dict(zip(reads, await asyncio.gather(*reads.values()), strict=True))
    return site.render("versions.html", workflows=workflows, serving=serving, replays=replays)
