"""The actions that an operator can take. Each makes the same call as the matching `dw` command."""

import hashlib
from collections.abc import Awaitable, Callable
from typing import Any, Final, Literal, NamedTuple, get_args

from driftway.client import Run, Selection, Tally
from driftway.client.attribute_filters import parse_attributes
from driftway.client.schedules import Schedules
from driftway.console import forms
from driftway.console.forms import Values
from driftway.model.durations import seconds_in
from driftway.model.errors import UsageError
from driftway.model.ticks import Missed, Overlap
from driftway.release import RefusedError, Rollouts


class FormField(NamedTuple):
    name: str
    label: str
    hint: str = ""
    kind: Literal["text", "json", "checkbox"] = "text"
    required: bool = False
    choices: tuple[str, ...] = ()
    """The options of a drop-down list. The first is the default."""


class Action(NamedTuple):
    """An action's confirmation form, and the call that performs it."""

    title: str
    effect: str
    """The explanation that the operator is asked to confirm."""
    fields: tuple[FormField, ...]
    perform: Callable[[Any, Values], Awaitable[object]]
    done: str | None
    """The success message. If it is None, the form is shown again with the call's result."""
    destructive: bool = False


async def _signal(run: Run[Any] | Selection, form: Values) -> Tally | None:
    # Derive the message id from the form, so that submitting it twice unchanged sends one signal.
    submitted = repr([form.get(name) for name in ("nonce", "name", "args")])
    id = hashlib.sha256(submitted.encode()).hexdigest()[:32] if form.get("nonce") else None
    return await run.signal(form.get("name", ""), *forms.arguments(form, "args"), message_id=id)


async def _query(run: Run[Any], form: Values) -> object:
    return await run.query(form.get("name", ""), *forms.arguments(form, "args"))


async def _cancel(run: Run[Any] | Selection, form: Values) -> Tally | None:
    return await run.cancel(forms.text(form, "reason") or "")


async def _terminate(run: Run[Any], form: Values) -> None:
    await run.terminate(forms.text(form, "reason") or "")


async def _repair(run: Run[Any], form: Values) -> None:
    if not await run.repair():
        raise RefusedError(f"Run {run.id} is not blocked, so there is nothing to repair.")


def _rollout_options(form: Values) -> dict[str, Any]:
    return {"queues": forms.text(form, "queue"), "force": form.get("force") == "on"}


async def _promote(rollouts: Rollouts, form: Values) -> None:
    await rollouts.promote(form.get("marker", ""), **_rollout_options(form))


async def _ramp(rollouts: Rollouts, form: Values) -> None:
    await rollouts.ramp(
        form.get("marker", ""),
        forms.percentage(form, "percent"),
        replace_ramp=form.get("replace_ramp") == "on",
        **_rollout_options(form),
    )


async def _rollback(rollouts: Rollouts, form: Values) -> None:
    change = (forms.text(form, "change") or "").removeprefix("#")
    if change and not (change.isdecimal() and len(change) < 20):
        raise UsageError(f"The change is {change!r}. Give its id from the list of changes.")
    await rollouts.rollback(change=int(change) if change else None, **_rollout_options(form))


async def _create_schedule(target: tuple[Schedules, None], form: Values) -> None:
    words = ("cron", "time_zone", "overlap", "missed", "queue")
    options: dict[str, Any] = {name: text for name in words if (text := forms.text(form, name))}
    if every := forms.text(form, "every"):
        options["every"] = seconds_in(every, bare=True)
    options["attributes"] = parse_attributes(forms.listed(form, "attributes"))
    name, type = form.get("name", ""), form.get("type", "")
    await target[0].create(name, type, *forms.arguments(form, "args"), **options)


def _on_schedule(method: Callable[[Schedules, str], Awaitable[object]], *words: str) -> Action:
    title, effect, done = words
    destructive = method is Schedules.delete
    return Action(title, effect, (), lambda target, _: method(*target), done, destructive)


_CALL = (
    FormField("name", "Handler", required=True),
    FormField("args", "Arguments", "One JSON value for each, with commas between them.", "json"),
)
_REASON = (FormField("reason", "Reason", "Kept in the run's history."),)
_MARKER = FormField("marker", "Marker", required=True)
_QUEUE = FormField(
    "queue", "Queue", "Leave it empty for every queue where a worker serves the marker."
)
_FORCE = FormField("force", "Even if the marker's workers cannot take new runs", kind="checkbox")

ON_RUNS: Final = {
    "signal": Action(
        "Signal",
        "Send the run a message. It cannot be taken back.",
        _CALL,
        _signal,
        "Signal sent.",
    ),
    "query": Action(
        "Query", "Ask a worker for the run's state. Nothing changes.", _CALL, _query, None
    ),
    "cancel": Action(
        "Cancel run",
        "Ask the run to stop. Its code may clean up first.",
        _REASON,
        _cancel,
        "The run was asked to cancel.",
        destructive=True,
    ),
    "terminate": Action(
        "Terminate",
        "Close the run now. None of its code runs, so nothing that it did is undone.",
        _REASON,
        _terminate,
        "The run was terminated.",
        destructive=True,
    ),
    "repair": Action(
        "Repair",
        "Have the workers retry this blocked run. Its history is not changed.",
        (),
        _repair,
        "The workers will try the run again.",
    ),
}
ON_ROLLOUTS: Final = {
    "promote": Action(
        "Promote",
        "Give all new runs this marker. Open runs keep theirs.",
        (_MARKER, _QUEUE, _FORCE),
        _promote,
        "The marker was promoted.",
    ),
    "ramp": Action(
        "Ramp",
        "Give a share of new runs this marker. Open runs keep theirs.",
        (
            _MARKER,
            FormField("percent", "Percent", "From 0 to 100.", required=True),
            _QUEUE,
            _FORCE,
            FormField("replace_ramp", "Replace another marker's ramp", kind="checkbox"),
        ),
        _ramp,
        "The share was changed.",
    ),
    "rollback": Action(
        "Roll back",
        "End the queue's ramp, or else undo its last promotion. Open runs keep their markers.",
        (
            FormField("queue", "Queue", "Leave it empty for the queues that were last changed."),
            FormField("change", "Change", "The id of the change to undo. It must be the last."),
            _FORCE,
        ),
        _rollback,
        "The last change was rolled back.",
        destructive=True,
    ),
}
ON_SCHEDULES: Final = {
    "create-schedule": Action(
        "Create schedule",
        "Start a run at each tick. Give either a cron expression or an interval.",
        (
            FormField("name", "Name", required=True),
            FormField("type", "Workflow", required=True),
            _CALL[1],
            FormField("cron", "Cron expression", "Five fields, such as 30 6 * * MON-FRI."),
            FormField("time_zone", "Time zone", "Such as Europe/Oslo. By default, UTC."),
            FormField("every", "Interval", "Such as 90s, 15min or 12h."),
            FormField("overlap", "While an earlier run is open", choices=get_args(Overlap)),
            FormField("missed", "Missed ticks", choices=get_args(Missed)),
            FormField("queue", "Queue", "By default, the one that the workflow declares."),
            FormField("attributes", "Attributes", "Such as tenant=acme, tier=2."),
        ),
        _create_schedule,
        "The schedule was created.",
    ),
    "pause": _on_schedule(
        Schedules.pause,
        "Pause",
        "Stop starting runs. Open runs continue.",
        "The schedule is paused.",
    ),
    "resume": _on_schedule(
        Schedules.resume,
        "Resume",
        "Continue from the next tick. Ticks that passed during the pause are dropped.",
        "The schedule was resumed.",
    ),
    "trigger": _on_schedule(
        Schedules.trigger,
        "Trigger",
        "Start one run now, even if one is open.",
        "A run was started.",
    ),
    "delete": _on_schedule(
        Schedules.delete,
        "Delete",
        "Delete the schedule. Its runs stay.",
        "The schedule was deleted.",
    ),
}
ACTIONS: Final = ON_RUNS | ON_ROLLOUTS | ON_SCHEDULES
ON_SELECTIONS: Final = {
    "signal": Action(
        "Signal all",
        "Send each run a signal. It cannot be taken back.",
        _CALL,
        _signal,
        "got the signal",
    ),
    "cancel": Action(
        "Cancel all",
        "Ask each run to stop. Its code may clean up first.",
        _REASON,
        _cancel,
        "got the cancel",
        destructive=True,
    ),
    "repair": Action(
        "Repair all",
        "Have the workers retry each run. No history is changed.",
        (),
        lambda chosen, _: chosen.repair(),
        "will be tried again",
    ),
}
