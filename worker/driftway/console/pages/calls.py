"""The form that sends a run one of the signals, updates or queries in its contract."""

from typing import get_args

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import RedirectResponse, Response

from driftway.client.handlers import signature_of
from driftway.client.run import QUERY_SECONDS
from driftway.console import forms
from driftway.console.handler_forms import HandlerForm
from driftway.console.links import link, run_link
from driftway.console.pages.actions import nonce_of, status_of, submission_id
from driftway.console.site import Site
from driftway.model.errors import DriftwayError
from driftway.workflow.declare import HandlerKind


async def show(site: Site, request: Request) -> Response:
    query = request.query_params
    snapshot = await site.client.admin.snapshot(query.get("id", ""), forms.text(query, "run"))
    run, contract, name = snapshot.summary, await snapshot.contract(), query.get("handler", "")
    kind = request.path_params["kind"]
    if not (contract and kind in get_args(HandlerKind) and name in contract.handlers(kind)):
        raise HTTPException(404, f"{run.type} has no such handler. The run's page lists them.")
    function = contract.handlers(kind)[name]
    form = HandlerForm(function, contract.types)
    values: forms.Values = {}
    status, problem, answers = 200, None, []
    if request.method == "POST":
        values = await forms.read_form(request)
        id = submission_id(form.inputs, values)
        handle = snapshot.handle.acting_as(site.operator, request_id=id)
        try:
            args = form.arguments(values)
            if kind == "signal":
                await handle.signal(name, *args)
                return RedirectResponse(run_link(run.id, run=run.run_id, done=kind), 303)
            if kind == "update":
                reply = handle.update(name, *args, timeout=QUERY_SECONDS)
                answers.append(await reply)
            else:
                answers.append(await handle.query(name, *args))
        except DriftwayError as error:
            status, problem = status_of(error), str(error)
        except TimeoutError:
            status = 504
            problem = (
                "The update has no answer yet, and may still be handled. "
                "Submit the form again unchanged to wait for it."
            )
    return site.render(
        "call.html",
        status,
        run=run,
        kind=kind,
        signature=signature_of(kind, name, function),
        inputs=form.inputs.values(),
        values=values,
        address=link(f"/actions/call/{kind}", id=run.id, run=run.run_id, handler=name),
        nonce=nonce_of(request, values),
        problem=problem,
        answers=answers,
    )
