"""The overview page: what needs attention, and how many runs start and close."""

import asyncio
from typing import NamedTuple

from starlette.requests import Request
from starlette.responses import Response

from driftway.client import Client
from driftway.console import forms
from driftway.console.drawing import Chart, chart_of
from driftway.console.pages.rollouts import count_rollouts
from driftway.console.site import Site
from driftway.model.errors import UsageError

_OLD_BACKLOG_SECONDS = 60
_BLOCKED_SHOWN = 5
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


async def _count_traffic(client: Client, period: Period) -> Chart:
    return chart_of(await client.admin.traffic(period.step, period.intervals))


async def show(site: Site, request: Request) -> Response:
    chosen = (forms.text(request.query_params, "period") or "24h").lower()
    if chosen not in _PERIODS:
        raise UsageError(f"There is no period {chosen!r:.60}. Use one of: {', '.join(_PERIODS)}.")
    rollout_rows, traffic, live, blocked, latest = await asyncio.gather(
        site.cached(count_rollouts),
        site.cached(_count_traffic, _PERIODS[chosen]),
        site.live_workers(),
        site.client.admin.search(status="blocked", limit=_BLOCKED_SHOWN, within=0),
        site.client.list(limit=_LATEST_SHOWN),
    )
    return site.render(
        "overview.html",
        rollout_rows=rollout_rows,
        overdue=[s for s in rollout_rows.value or () if s.waited >= _OLD_BACKLOG_SECONDS],
        traffic=traffic,
        periods=_PERIODS,
        chosen=chosen,
        workers=len(live),
        blocked=blocked.runs,
        latest=latest,
    )
