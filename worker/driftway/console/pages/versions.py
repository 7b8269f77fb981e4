"""Each workflow type's definitions, and the open runs on each definition and branch."""

import asyncio
from collections import Counter, defaultdict

from msgspec import Struct, field
from starlette.requests import Request
from starlette.responses import Response

from driftway.client import Client
from driftway.console.site import Site
from driftway.model.changes import DEFAULT_VERSION
from driftway.store.reads import stats
from driftway.store.reads.stats import Known
from driftway.store.writes import workers

_LATEST_SHOWN = 5
"""Of each type, besides every definition that has an open run or a live worker."""


class Lineage(Struct):
    definitions: list[Known] = field(default_factory=list)
    open: Counter[str | None] = field(default_factory=Counter)
    """By fingerprint."""
    branches: dict[str, Counter[int]] = field(default_factory=dict)
    """By change id, and then by version."""


async def _count_lineages(client: Client) -> dict[str, Lineage]:
    database = await client.connection().database()
    lineages: defaultdict[str, Lineage] = defaultdict(Lineage)
    for cohort in await stats.cohorts(database):
        lineage = lineages[cohort.type]
        lineage.open[cohort.fingerprint] += cohort.open
        for change, version in cohort.versions.items():
            lineage.branches.setdefault(change, Counter())[version] += cohort.open
    live = {each for member in await workers.live(database) for each in member.fingerprints}
    for known in await stats.definitions(database):
        lineage = lineages[known.type]
        in_use = known.fingerprint in live or known.fingerprint in lineage.open
        if in_use or len(lineage.definitions) < _LATEST_SHOWN:
            lineage.definitions.append(known)
        for change in known.change_points if in_use else ():
            lineage.branches.setdefault(change, Counter())
    for lineage in lineages.values():
        for versions in lineage.branches.values():
            versions[DEFAULT_VERSION] += lineage.open.total() - versions.total()
    return dict(sorted(lineages.items()))


async def show(site: Site, request: Request) -> Response:
    database = await site.database()
    lineages, members = await asyncio.gather(site.tally(_count_lineages), workers.live(database))
    serving: defaultdict[tuple[str, str], Counter[str]] = defaultdict(Counter)
    for member in members:
        for definition in zip(member.workflows, member.fingerprints, strict=True):
            serving[definition][member.marker] += 1
    return site.render("versions.html", lineages=lineages, serving=serving)
