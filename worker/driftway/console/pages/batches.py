"""Count the runs that match a filter, ask for confirmation, then cancel, signal or repair them."""

from starlette.requests import Request
from starlette.responses import Response

from driftway.console import forms
from driftway.console.actions import ON_SELECTIONS
from driftway.console.links import here, link
from driftway.console.pages.actions import action_in, nonce_of, status_of
from driftway.console.pages.runs import FILTERS, filter_texts_in, filters_in
from driftway.console.site import Site
from driftway.model.errors import DriftwayError


async def show(site: Site, request: Request) -> Response:
    action, query = action_in(ON_SELECTIONS, request), request.query_params
    filters = filters_in(query)
    if request.path_params["name"] == "repair":
        filters["status"] = filters["status"] or "blocked"
    chosen = await site.client.select(**filters)
    values: forms.Values = {}
    status, problem, tally = 200, None, None
    if request.method == "POST":
        values = await forms.read_form(request)
        # Act only on the runs that the operator confirmed, not on any that have matched since.
        counted = set(values.get("counted", "").split())
        chosen = chosen.only(counted)
        try:
            tally = await action.perform(chosen, values)
        except DriftwayError as error:
            status, problem = status_of(error), str(error)
        site.invalidate_counts()
    return site.render(
        "batch.html",
        status,
        action=action,
        run=None,
        chosen=chosen,
        filters=[(each.label, text) for each in FILTERS if (text := forms.text(query, each.name))],
        tally=tally,
        address=here(request),
        back=link("/runs", **filter_texts_in(query)),
        values=values,
        nonce=nonce_of(request, values),
        problem=problem,
        answers=(),
    )
