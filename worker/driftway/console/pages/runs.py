"""The runs page: a filter form and the runs that match it."""

from collections.abc import Callable, Sequence
from typing import Any, Final, NamedTuple

from starlette.requests import Request
from starlette.responses import Response

from driftway.client import RunPage
from driftway.client.attribute_filters import parse_attribute_filter
from driftway.client.filters import ACTIVITY_STATES, REACHED
from driftway.client.views import latest_generation_first
from driftway.console import forms
from driftway.console.site import Site
from driftway.model.errors import UsageError
from driftway.model.status import STATUSES

PAGE_SIZE: Final = 50
SEARCH_SECONDS: Final = 0.06
_EXACT_SHOWN = 5


class FilterField(NamedTuple):
    name: str
    """Its name in the query string, which is also its keyword in `Client.list`."""
    label: str
    read: Callable[[forms.Values, str], Any] = forms.text
    choices: Sequence[str] = ()
    rare: bool = False
    """Whether the form hides it under "More filters" while none of those is in use."""


FILTERS: Final = (
    FilterField("id_prefix", "Id begins with"),
    FilterField("status", "Status", choices=STATUSES),
    FilterField("open", "Only open", forms.flag, ("yes",)),
    FilterField("type", "Type"),
    FilterField("queue", "Queue"),
    FilterField("compatibility", "Marker"),
    FilterField("change", "Change id"),
    FilterField("version", "Version", forms.integer),
    FilterField(
        "attributes", "Attributes", lambda *field: parse_attribute_filter(forms.listed(*field))
    ),
    FilterField("paused", "Only paused", forms.flag, ("yes",), rare=True),
    FilterField("id", "Exact id", rare=True),
    FilterField("reached", "Reached the change", choices=REACHED, rare=True),
    FilterField("fingerprint", "Fingerprint", rare=True),
    FilterField("started_after", "Started after", forms.moment, rare=True),
    FilterField("activity", "Unfinished activity", rare=True),
    FilterField("activity_queue", "Activity's queue", rare=True),
    FilterField("activity_state", "Activity's state", choices=ACTIVITY_STATES, rare=True),
    FilterField("backlog", "In a backlog", forms.flag, ("yes",), rare=True),
    FilterField("unserved", "With no worker", forms.flag, ("yes",), rare=True),
)


def filters_in(query: forms.Values) -> dict[str, Any]:
    """Parse the query string into keywords for `Client.list`."""
    return {each.name: each.read(query, each.name) for each in FILTERS}


def filter_texts_in(query: forms.Values) -> dict[str, str]:
    """Return each filter as the user typed it, to fill the form and to build links."""
    return {each.name: forms.text(query, each.name) or "" for each in FILTERS}


async def show(site: Site, request: Request) -> Response:
    query = request.query_params
    found, before, problem = RunPage([], None), forms.text(query, "before"), None
    exact = RunPage([], None)
    try:
        found = await site.client.admin.search(
            limit=PAGE_SIZE, before=before, within=SEARCH_SECONDS, **filters_in(query)
        )
        given = {name: text for name, text in filter_texts_in(query).items() if text}
        if given.keys() == {"id_prefix"} and not before:
            exact = await site.client.admin.find(given["id_prefix"], limit=_EXACT_SHOWN)
    except UsageError as error:
        problem = str(error)
    runs = latest_generation_first(found.runs)
    if not found.next and runs[:_EXACT_SHOWN] == exact.runs:
        exact = RunPage([], None)  # The list begins with them anyway.
    live = await site.live_workers()
    return site.render(
        "runs.html",
        400 if problem else 200,
        filters=FILTERS,
        given=filter_texts_in(query),
        suggestions={
            "type": sorted(
                {name for worker in live for name in (*worker.workflows, *worker.activities)}
            ),
            "queue": sorted({name for worker in live for name in worker.queues}),
            "compatibility": sorted(
                {worker.compatibility for worker in live if worker.compatibility}
            ),
        },
        exact=exact,
        runs=runs,
        before=before,
        next_cursor=found.next,
        page_size=PAGE_SIZE,
        problem=problem,
    )
