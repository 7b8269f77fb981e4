"""Count the runs that match a filter, ask for confirmation, then act on them all."""

from starlette.requests import Request
from starlette.responses import Response

from driftway.console import forms
from driftway.console.actions import ON_SELECTIONS
from driftway.console.links import link
from driftway.console.pages.actions import action_in, nonce_of, request_id_of, status_of
from driftway.console.pages.runs import FILTERS, filter_texts_in, filters_in
from driftway.console.site import Site
from driftway.model.errors import DriftwayError
from driftway.model.status import RETRYABLE

_DEFAULT_FILTERS: dict[str, dict[str, object]] = {
    "repair": {"status": "blocked"},
    "retry": {"status": "failed"},
    "resume-run": {"paused": True},
}


async def show(site: Site, request: Request) -> Response:
    action, query = action_in(ON_SELECTIONS, request), request.query_params
    filters = filters_in(query)
    name = request.path_params["name"]
    for field, default in _DEFAULT_FILTERS.get(name, {}).items():
        filters[field] = filters[field] or default
    chosen = await site.client.select(**filters)
    values: forms.Values = {}
    status, problem, tally, counted = 200, None, None, set()
    if request.method == "POST":
        values = await forms.read_form(request)
        # Act only on the runs that the operator confirmed, not on any that have matched since.
        counted = set(values.get("counted", "").split())
        chosen = chosen.only(counted)
        # A reload or a second try has the same request id, so it reports the first one's runs too.
        chosen = chosen.acting_as(site.operator, request_id=request_id_of(action, values))
        try:
            tally = await action.perform(chosen, values)
        except DriftwayError as error:
            status, problem = status_of(error), str(error)
        site.invalidate_counts()
    nonce = nonce_of(request, values)
    return site.render(
        "batch.html",
        status,
        action=action,
        run=None,
        chosen=chosen,
        filters=[(each.label, text) for each in FILTERS if (text := forms.text(query, each.name))],
        tally=tally,
        retrying=filters["status"] in RETRYABLE,
        confirmed=len(counted),
        address=link(f"/actions/batch/{name}", **dict(query) | {"nonce": nonce}),
        preview=(),
        back=link("/runs", **filter_texts_in(query)),
        values=values,
        nonce=nonce,
        problem=problem,
        answers=(),
    )
