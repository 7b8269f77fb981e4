"""The versions page: each workflow's definitions, and the open runs on each one and each branch."""

import asyncio
from collections import Counter, defaultdict

from msgspec import Struct, field
from starlette.requests import Request
from starlette.responses import Response

from driftway.client import Client, LoadedDefinition
from driftway.console.site import Site
from driftway.model.changes import DEFAULT_VERSION

_LATEST_SHOWN = 5
"""Definitions to show for each type. Those with an open run or a live worker are always shown."""


class WorkflowVersions(Struct):
    definitions: list[LoadedDefinition] = field(default_factory=list)
    open: Counter[str | None] = field(default_factory=Counter)
    """Open runs, by fingerprint."""
    branches: dict[str, Counter[int]] = field(default_factory=dict)
    """Open runs, by change id and then by version."""


async def _count_versions(client: Client) -> dict[str, WorkflowVersions]:
    workflows: defaultdict[str, WorkflowVersions] = defaultdict(WorkflowVersions)
    for group in await client.admin.open_run_counts():
        workflow = workflows[group.type]
        workflow.open[group.fingerprint] += group.open
        for change, version in group.versions.items():
            workflow.branches.setdefault(change, Counter())[version] += group.open
    workers = await client.admin.workers()
    live = {each for worker in workers if worker.state == "live" for each in worker.fingerprints}
    for loaded in await client.admin.definitions():
        workflow = workflows[loaded.type]
        in_use = loaded.fingerprint in live or loaded.fingerprint in workflow.open
        if in_use or len(workflow.definitions) < _LATEST_SHOWN:
            workflow.definitions.append(loaded)
        for change in loaded.change_points if in_use else ():
            workflow.branches.setdefault(change, Counter())
    for workflow in workflows.values():
        for versions in workflow.branches.values():
            versions[DEFAULT_VERSION] += workflow.open.total() - versions.total()
    return dict(sorted(workflows.items()))


async def show(site: Site, request: Request) -> Response:
    workflows, live = await asyncio.gather(site.cached(_count_versions), site.live_workers())
    serving: defaultdict[tuple[str, str], Counter[str | None]] = defaultdict(Counter)
    for worker in live:
        for definition in zip(worker.workflows, worker.fingerprints, strict=True):
            serving[definition][worker.compatibility] += 1
    return site.render("versions.html", workflows=workflows, serving=serving)
