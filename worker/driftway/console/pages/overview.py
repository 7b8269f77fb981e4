"""What needs attention, and how much is starting and closing."""

import asyncio
from typing import NamedTuple

from starlette.requests import Request
from starlette.responses import Response

from driftway.client import Client
from driftway.client.views import summary_of
from driftway.console import forms
from driftway.console.drawing import Chart, chart_of
from driftway.console.pages.rollouts import count_waves
from driftway.console.site import Site
from driftway.model.errors import UsageError
from driftway.store.reads import lists, stats
from driftway.store.writes import workers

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
    database = await client.connection().database()
    since = (await workers.now(database) // period.step - period.intervals + 1) * period.step
    return chart_of(await stats.traffic(database, since, period.step, period.intervals))


async def show(site: Site, request: Request) -> Response:
    chosen = (forms.text(request.query_params, "period") or "24h").lower()
    if chosen not in _PERIODS:
        raise UsageError(f"There is no period {chosen!r:.60}. Use one of: {', '.join(_PERIODS)}.")
    database = await site.database()
    standings, traffic, members, blocked, latest = await asyncio.gather(
        site.tally(count_waves),
        site.tally(_count_traffic, _PERIODS[chosen]),
        workers.live(database),
        lists.search(database, lists.Filter(status="blocked"), None, _BLOCKED_SHOWN, 0),
        site.client.list(limit=_LATEST_SHOWN),
    )
    return site.render(
        "overview.html",
        standings=standings,
        overdue=[s for s in standings.value or () if s.waited >= _OLD_BACKLOG_SECONDS],
        traffic=traffic,
        periods=_PERIODS,
        chosen=chosen,
        workers=len(members),
        blocked=[summary_of(run) for run in blocked.runs],
        latest=latest,
    )
