"""Show an action's confirmation form, and perform the action when the form is posted."""

import hashlib
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import RedirectResponse, Response

from driftway.client import (
    ActionResult,
    RunNotFoundError,
    RunSummary,
    Schedule,
    ScheduleNotFoundError,
)
from driftway.console import forms
from driftway.console.actions import ACTIONS, ON_RUNS, ON_SCHEDULES, Action, ScheduleTarget
from driftway.console.links import link, run_link
from driftway.console.site import Site
from driftway.model.errors import DriftwayError, SchemaError, UnavailableError, UsageError
from driftway.model.ids import new_id
from driftway.release import RefusedError, Rollouts

_START_A_GENERATION = ("retry", "reset")
_NAME_A_TURN_OR_STEP = (*_START_A_GENERATION, "retry-step", "complete-step", "fail-step")
_REPEATED = "repeated"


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
    if (name := request.query_params.get("done", "")) == _REPEATED:
        return "This form had already been sent, so nothing was done again."
    action = ACTIONS.get(name)
    return None if action is None else action.done


def action_in(actions: Mapping[str, Action], request: Request) -> Action:
    if (action := actions.get(request.path_params["name"])) is None:
        raise HTTPException(404, f"There is no such action. Use one of: {', '.join(actions)}.")
    return action


def nonce_of(request: Request, values: forms.Values) -> str:
    """Return the form's nonce, by which a form that is submitted twice is recognized.

    The page's script puts it in the address, so that going back to the form keeps it.
    """
    return values.get("nonce") or request.query_params.get("nonce") or new_id()


def request_id_of(action: Action, values: forms.Values) -> str | None:
    return submission_id([field.name for field in action.fields if field.name != "reason"], values)


def submission_id(fields: Iterable[str], values: forms.Values) -> str | None:
    """Derive an id from the form, so that submitting it twice unchanged acts once."""
    submitted = repr([values.get("nonce"), [values.get(name) for name in fields]])
    return hashlib.sha256(submitted.encode()).hexdigest()[:32] if values.get("nonce") else None


class _Subject(NamedTuple):
    """What a form acts on, and where it leads."""

    target: Any
    back: str
    then: str
    pinned: dict[str, Any]
    """The query of the form's own address. It fixes the state that the operator was shown."""
    run: RunSummary | None = None
    schedule: Schedule | None = None
    outdated: bool = False
    """The form is about a generation of the run that is no longer the latest."""


async def _run_in(site: Site, name: str, query: forms.Values, request_id: str | None) -> _Subject:
    snapshot = await site.client.admin.snapshot(query.get("id", ""), forms.text(query, "run"))
    run, handle = snapshot.summary, snapshot.handle.acting_as(site.operator, request_id=request_id)
    after = run.run_id
    if name in _START_A_GENERATION:
        after = snapshot.run_id_of(run.generation + 1)
    back, then = run_link(run.id, run=run.run_id), run_link(run.id, run=after, done=name)
    outdated = name in _NAME_A_TURN_OR_STEP and run.generation < snapshot.last_generation
    return _Subject(handle, back, then, {**query, "run": run.run_id}, run, outdated=outdated)


async def _schedule_in(site: Site, name: str, query: forms.Values) -> _Subject:
    listed = link("/schedules", done=name)
    if name == "create-schedule":
        return _Subject(ScheduleTarget(site.client, ""), "/schedules", listed, dict(query))
    schedule = await site.client.schedules.describe(query.get("schedule", ""))
    back = link("/schedule", name=schedule.name)
    then = listed if name == "delete" else f"{back}&done={name}"
    seen = f"{schedule.created_at.timestamp()}-{schedule.runs_started}"
    target = ScheduleTarget(site.client, schedule.name)
    return _Subject(target, back, then, {"seen": seen, **query}, schedule=schedule)


async def _rollouts_in(site: Site, name: str, query: forms.Values) -> _Subject:
    rollouts, pinned = Rollouts(site.client, operator=site.operator), dict(query)
    if name == "rollback" and not forms.text(query, "change"):
        with suppress(DriftwayError):  # The form's preview shows it.
            pairs = await rollouts.preview_rollback(queues=forms.text(query, "queue"))
            pinned["change"] = str(pairs[0][0].change)
    return _Subject(rollouts, "/rollouts", link("/rollouts", done=name), pinned)


async def show(site: Site, request: Request) -> Response:
    name, query = request.path_params["name"], request.query_params
    action, posted = action_in(ACTIONS, request), request.method == "POST"
    values: forms.Values = await forms.read_form(request) if posted else {}
    if name in ON_RUNS:
        subject = await _run_in(site, name, query, request_id_of(action, values))
    elif name in ON_SCHEDULES:
        subject = await _schedule_in(site, name, query)
    else:
        subject = await _rollouts_in(site, name, query)

    values = values if posted else subject.pinned
    status, problem, answers, preview = 200, None, [], []
    try:
        if subject.outdated:
            raise RefusedError(
                "The run has been retried, reset or continued as new since this form was opened, "
                "so nothing was done. Look at its latest generation first."
            )
        if posted:
            answers.append(await action.perform(subject.target, values))
        else:
            preview = await action.preview(subject.target, values) if action.preview else []
    except DriftwayError as error:
        status, problem = status_of(error) if posted else 200, str(error)
    else:
        if posted and action.done is not None:
            site.invalidate_counts()
            repeated = isinstance(answers[0], ActionResult) and answers[0].repeated
            again = subject.back + "&done=" + _REPEATED
            return RedirectResponse(again if repeated else subject.then, 303)
    nonce = nonce_of(request, values)
    return site.render(
        "action.html",
        status,
        action=action,
        run=subject.run,
        address=link(f"/actions/{name}", **subject.pinned | {"nonce": nonce}),
        back=subject.back,
        values=values,
        schedule=subject.schedule,
        nonce=nonce,
        problem=problem,
        answers=answers,
        preview=preview,
    )
