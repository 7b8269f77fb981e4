"""Show an action's confirmation form, and perform the action when the form is posted."""

from collections.abc import Mapping

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import RedirectResponse, Response

from driftway.client import RunNotFoundError, ScheduleNotFoundError
from driftway.console import forms
from driftway.console.actions import ACTIONS, ON_RUNS, ON_SCHEDULES, Action
from driftway.console.links import here, link, run_link
from driftway.console.site import Site
from driftway.model.errors import DriftwayError, SchemaError, UnavailableError, UsageError
from driftway.model.ids import new_id
from driftway.release import Rollouts


def status_of(error: DriftwayError) -> int:
    """Return the HTTP status for an error."""
    if isinstance(error, UnavailableError | SchemaError):
        return 503
    if isinstance(error, RunNotFoundError | ScheduleNotFoundError):
        return 404
    return 400 if isinstance(error, UsageError) else 409


def confirmation(request: Request) -> str | None:
    """Return the success message of the action that the URL's `done` names.

    The URL carries only the action's name, so that a crafted link cannot put text on the page.
    """
    action = ACTIONS.get(request.query_params.get("done", ""))
    return None if action is None else action.done


def action_in(actions: Mapping[str, Action], request: Request) -> Action:
    if (action := actions.get(request.path_params["name"])) is None:
        raise HTTPException(404, f"There is no such action. Use one of: {', '.join(actions)}.")
    return action


def nonce_of(request: Request, values: forms.Values) -> str:
    """Return the form's nonce, by which a form that is submitted twice is recognized."""
    return (request.method == "POST" and values.get("nonce")) or new_id()


async def show(site: Site, request: Request) -> Response:
    name, query = request.path_params["name"], request.query_params
    action, schedule = action_in(ACTIONS, request), None
    target: object
    if name in ON_RUNS:
        snapshot = await site.client.admin.snapshot(query.get("id", ""), forms.text(query, "run"))
        target, run = snapshot.handle, snapshot.summary
        back = run_link(run.id, run=run.run_id)
        then = run_link(run.id, run=run.run_id, done=name)
        address = link(f"/actions/{name}", id=run.id, run=run.run_id)
    elif name in ON_SCHEDULES:
        if name != "create-schedule":
            schedule = await site.client.schedules.describe(query.get("schedule", ""))
        target, run, address = (
            (site.client.schedules, schedule and schedule.name),
            None,
            here(request),
        )
        back = link("/schedule", name=schedule.name) if schedule else "/schedules"
        stays = schedule is not None and name != "delete"
        then = f"{back}&done={name}" if stays else link("/schedules", done=name)
    else:
        target, run = Rollouts(site.client, operator=site.operator), None
        back, then, address = "/rollouts", link("/rollouts", done=name), here(request)

    values: forms.Values = query
    status, problem, answers = 200, None, []
    if request.method == "POST":
        values = await forms.read_form(request)
        try:
            answers.append(await action.perform(target, values))
        except DriftwayError as error:
            status, problem = status_of(error), str(error)
        else:
            if action.done is not None:
                site.invalidate_counts()
                return RedirectResponse(then, 303)
    return site.render(
        "action.html",
        status,
        action=action,
        run=run,
        address=address,
        back=back,
        values=values,
        schedule=schedule,
        nonce=nonce_of(request, values),
        problem=problem,
        answers=answers,
    )
