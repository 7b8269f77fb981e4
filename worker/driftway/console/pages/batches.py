"""Cancelling, signalling or repairing the runs that a filter finds, after counting them."""

from starlette.requests import Request
from starlette.responses import Response

from driftway.client import Selection
from driftway.console import forms
from driftway.console.actions import ON_SELECTIONS
from driftway.console.links import here, link
from driftway.console.pages.actions import action_in, nonce_of, status_of
from driftway.console.pages.runs import FILTERS, filters_in, typed_in
from driftway.console.site import Site
from driftway.model.errors import DriftwayError


async def show(site: Site, request: Request) -> Response:
    action, query = action_in(ON_SELECTIONS, request), request.query_params
    by = filters_in(query)
    if request.path_params["name"] == "repair":
        by["status"] = by["status"] or "blocked"
    chosen = await site.client.select(**by)
    values: forms.Values = {}
    status, problem, tally = 200, None, None
    if request.method == "POST":
        values = await forms.read_form(request)
        # Only those that the operator saw counted, and not any that have come to match since.
        counted = set(values.get("counted", "").split())
        chosen = Selection(site.client, [run for run in chosen.runs if run.cursor in counted])
        try:
            tally = await action.perform(chosen, values)
        except DriftwayError as error:
            status, problem = status_of(error), str(error)
        site.outdate()
    return site.render(
        "batch.html",
        status,
        action=action,
        run=None,
        chosen=chosen,
        filters=[(each.label, text) for each in FILTERS if (text := forms.text(query, each.name))],
        tally=tally,
        address=here(request),
        back=link("/runs", **typed_in(query)),
        values=values,
        nonce=nonce_of(request, values),
        problem=problem,
        answers=(),
    )
