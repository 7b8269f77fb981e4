"""The overview page: what needs attention, and how many runs start and close."""

import asyncio
from collections.abc import Sequence
from typing import NamedTuple

from starlette.requests import Request
from starlette.responses import Response

from driftway.client import Client, RunSummary
from driftway.console import forms
from driftway.console.drawing import Chart, chart_of
from driftway.console.links import link
from driftway.console.pages.rollouts import count_rollouts
from driftway.console.site import Site
from driftway.model.errors import UsageError
from driftway.monitoring.doctor import Diagnosis, examine_postgres

_RUNS_NAMED = 5
_FINDINGS_WITH_RUNS = 5
"""Later findings only link to their runs, because each search makes the next check wait longer."""
_LATEST_SHOWN = 8


class Period(NamedTuple):
    title: str
    step: int
    intervals: int
    label: str


_PERIODS = {
    "1h": Period("1 hour", 60, 60, "%H:%M"),
    "24h": Period("24 hours", 1800, 48, "%H:%M"),
    "7d": Period("7 days", 3 * 3600, 56, "%b %d"),
}


class Finding(NamedTuple):
    """Something that `dw doctor` reports, with a link to its runs and the newest few of them."""

    diagnosis: Diagnosis
    address: str | None = None
    runs: Sequence[RunSummary] = ()
    more: bool = False


async def _examine(client: Client) -> list[Finding]:
    faults = [each for each in await examine_postgres(client) if each.status != "ok"]
    findings = []
    for n, fault in enumerate(sorted(faults, key=lambda each: each.status == "warning")):
        finding = Finding(fault)
        if fault.runs:
            query = {name: "yes" if v is True else v for name, v in fault.runs.items() if v}
            finding = Finding(fault, link("/runs", **query))
            if n < _FINDINGS_WITH_RUNS:
                found = await client.admin.search(limit=_RUNS_NAMED, within=0, **fault.runs)
                # Only ticks may be waiting, and then there is no run to lead to.
                address = finding.address if found.runs or found.next else None
                finding = Finding(fault, address, found.runs, found.next is not None)
        findings.append(finding)
    return findings


async def _count_traffic(client: Client, period: Period) -> Chart:
    return chart_of(await client.admin.traffic(period.step, period.intervals))


async def show(site: Site, request: Request) -> Response:
    chosen = (forms.text(request.query_params, "period") or "24h").lower()
    if chosen not in _PERIODS:
        raise UsageError(f"There is no period {chosen!r:.60}. Use one of: {', '.join(_PERIODS)}.")
    examined, redis, rollout_rows, traffic, live, latest = await asyncio.gather(
        site.cached(_examine),
        site.redis_findings(),
        site.cached(count_rollouts),
        site.cached(_count_traffic, _PERIODS[chosen]),
        site.live_workers(),
        site.client.list(limit=_LATEST_SHOWN),
    )
    return site.render(
        "overview.html",
        rollout_rows=rollout_rows,
        findings=[Finding(each) for each in redis.value or () if each.status != "ok"]
        + (examined.value or []),
        examined=examined,
        checked=all(result.value is not None for result in (examined, redis, rollout_rows)),
        traffic=traffic,
        periods=_PERIODS,
        chosen=chosen,
        workers=len(live),
        latest=latest,
    )
