"""Finding runs."""

from collections.abc import Callable, Sequence
from typing import Any, Final, NamedTuple

from starlette.requests import Request
from starlette.responses import Response

from driftway.client.attribute_filters import typed_filter
from driftway.client.filters import cursor_of, filter_of
from driftway.client.views import summary_of
from driftway.console import forms
from driftway.console.site import Site
from driftway.model.errors import UsageError
from driftway.model.status import STATUSES
from driftway.store.reads import lists
from driftway.store.writes import workers

PAGE_SIZE: Final = 50
SEARCH_SECONDS: Final = 0.06


class Criterion(NamedTuple):
    name: str
    """In the address, and as a keyword of `Client.list`."""
    label: str
    read: Callable[[forms.Values, str], Any] = forms.text
    choices: Sequence[str] = ()


FILTERS: Final = (
    Criterion("id_prefix", "Id begins with"),
    Criterion("status", "Status", choices=STATUSES),
    Criterion("type", "Type"),
    Criterion("queue", "Queue"),
    Criterion("compatibility", "Marker"),
    Criterion("change", "Change id"),
    Criterion("version", "Version", forms.integer),
    Criterion("attributes", "Attributes", lambda *field: typed_filter(forms.listed(*field))),
)


def filters_in(query: forms.Values) -> dict[str, Any]:
    return {each.name: each.read(query, each.name) for each in FILTERS}


def typed_in(query: forms.Values) -> dict[str, str]:
    return {each.name: forms.text(query, each.name) or "" for each in FILTERS}


async def show(site: Site, request: Request) -> Response:
    query, database = request.query_params, await site.database()
    found, before, problem = lists.Found([], None), None, None
    try:
        by = filter_of(**filters_in(query))
        before = cursor_of(forms.text(query, "before"))
        found = await lists.search(database, by, before, PAGE_SIZE, SEARCH_SECONDS)
    except UsageError as error:
        problem = str(error)
    members = await workers.live(database)
    return site.render(
        "runs.html",
        400 if problem else 200,
        filters=FILTERS,
        given=typed_in(query),
        suggestions={
            "type": sorted({name for member in members for name in member.workflows}),
            "queue": sorted({name for member in members for name in member.queues}),
            "compatibility": sorted({member.marker for member in members} - {""}),
        },
        runs=[summary_of(run) for run in found.runs],
        before=before,
        rest=found.rest,
        page_size=PAGE_SIZE,
        problem=problem,
    )
