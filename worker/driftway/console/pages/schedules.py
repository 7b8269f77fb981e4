"""The list of schedules, and the page of one schedule."""

from typing import Final

from starlette.requests import Request
from starlette.responses import Response

from driftway.console import forms
from driftway.console.pages.actions import confirmation
from driftway.console.pages.runs import SEARCH_SECONDS
from driftway.console.site import Site
from driftway.model.attributes import SCHEDULE

PAGE_SIZE: Final = 100
_RUNS_SHOWN = 20


async def show(site: Site, request: Request) -> Response:
    after = forms.text(request.query_params, "after")
    found = await site.client.schedules.list(limit=PAGE_SIZE + 1, after=after)
    return site.render(
        "schedules.html",
        schedules=found[:PAGE_SIZE],
        after=after,
        more=len(found) > PAGE_SIZE,
        done=confirmation(request),
    )


async def show_one(site: Site, request: Request) -> Response:
    schedule = await site.client.schedules.describe(request.query_params.get("name", ""))
    found = await site.client.admin.search(
        attributes={SCHEDULE: schedule.name},
        started_after=schedule.created_at,  # A deleted schedule may have had the same name.
        limit=_RUNS_SHOWN,
        within=SEARCH_SECONDS,
    )
    return site.render(
        "schedule.html",
        schedule=schedule,
        runs=found.runs,
        done=confirmation(request),
    )
