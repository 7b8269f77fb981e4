"""The actions that an operator can take. Each makes the same call as the matching `dw` command."""

from collections.abc import Awaitable, Callable
from difflib import get_close_matches
from typing import Any, Final, Literal, NamedTuple, get_args

from driftway.client import Client, Run, Selection, Tally
from driftway.client.attribute_filters import parse_attributes
from driftway.client.schedules import Schedules
from driftway.console import forms
from driftway.console.forms import Values
from driftway.model.durations import seconds_in
from driftway.model.errors import UsageError
from driftway.model.failures import ApplicationError
from driftway.model.names import trim
from driftway.model.ticks import Missed, Overlap
from driftway.release import RefusedError, Rollouts
from driftway.release.rollouts import describe_policy

Target = Run[Any] | Selection


class FormField(NamedTuple):
    name: str
    label: str
    hint: str = ""
    kind: Literal["text", "json", "checkbox", "hidden"] = "text"
    required: bool = False
    choices: tuple[str, ...] = ()
    """The options of a drop-down list. The first is the default."""


class ScheduleTarget(NamedTuple):
    client: Client
    name: str
    """Empty if the schedule is still to be created."""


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
    preview: Callable[[Any, Values], Awaitable[list[str]]] | None = None
    """Says what would happen to this target. The form shows it before anything is confirmed."""


async def _signal(run: Target, form: Values) -> Tally | None:
    return await run.signal(form.get("name", ""), *forms.arguments(form, "args"))


async def _query(run: Run[Any], form: Values) -> object:
    return await run.query(form.get("name", ""), *forms.arguments(form, "args"))


def _reason(form: Values) -> str:
    return forms.text(form, "reason") or ""


async def _reset(run: Target, form: Values) -> object:
    if (turn := forms.integer(form, "turn")) is None:
        raise UsageError("Give the last turn to keep.")
    return await run.reset(turn, _reason(form))


async def _preview_retry(run: Run[Any], form: Values) -> list[str]:
    return [(await run.preview_retry(step=forms.text(form, "step"))).summary]


async def _retry_step(run: Target, form: Values) -> object:
    args = forms.arguments(form, "args") or None
    kwargs = forms.keywords(form, "kwargs")
    return await run.retry_step(
        form.get("step", ""), args=args, kwargs=kwargs, reason=_reason(form)
    )


async def _complete_step(run: Target, form: Values) -> object:
    given = forms.arguments(form, "result")
    result = given[0] if given else None
    if len(given) > 1:
        raise UsageError("The result must be one JSON value. Put several in a list.")
    return await run.complete_step(form.get("step", ""), result, reason=_reason(form))


async def _fail_step(run: Target, form: Values) -> object:
    error = ApplicationError(form.get("message", ""), type=forms.text(form, "type"))
    return await run.fail_step(form.get("step", ""), error, reason=_reason(form))


async def _repair(run: Target, form: Values) -> object:
    if (repaired := await run.repair()) is False:
        raise RefusedError("The run is not blocked, so there is nothing to repair.")
    return repaired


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


def _change_in(form: Values) -> int | None:
    change = (forms.text(form, "change") or "").removeprefix("#")
    if change and not (change.isdecimal() and len(change) < 20):
        raise UsageError(f"The change is {change!r}. Give its id from the list of changes.")
    return int(change) if change else None


async def _rollback(rollouts: Rollouts, form: Values) -> None:
    await rollouts.rollback(change=_change_in(form), **_rollout_options(form))


async def _preview_rollback(rollouts: Rollouts, form: Values) -> list[str]:
    pairs = await rollouts.preview_rollback(
        change=_change_in(form), queues=forms.text(form, "queue")
    )
    return [
        f"On the queue {old.queue}, {describe_policy(old)}. Afterwards, {describe_policy(new)}."
        for old, new in pairs
    ]


async def _trigger(target: ScheduleTarget, form: Values) -> None:
    # Forms that were opened before the same last run start one run between them.
    schedules, name = target.client.schedules, target.name
    before = (await schedules.describe(name)).runs_started
    run = await schedules.trigger(name, message_id=forms.text(form, "seen"))
    if (await schedules.describe(name)).runs_started == before:
        raise RefusedError(
            f"The schedule was triggered after this form was opened, and that started {run.id}. "
            "No other run was started. For one more, open the form again from the schedule's page."
        )


async def _create_schedule(target: ScheduleTarget, form: Values) -> None:
    words = ("cron", "time_zone", "overlap", "missed", "queue")
    options: dict[str, Any] = {name: text for name in words if (text := forms.text(form, name))}
    if every := forms.text(form, "every"):
        options["every"] = seconds_in(every, bare=True)
    options["attributes"] = parse_attributes(forms.listed(form, "attributes"))
    name, type = form.get("name", ""), form.get("type", "")
    client, args = target.client, forms.arguments(form, "args")
    if form.get("force") != "on" and trim(type):
        await _require_known(client, trim(type))
    await client.schedules.create(name, type, *args, check_args=True, **options)


async def _require_known(client: Client, type: str) -> None:
    known = {name for w in await client.admin.workers() for name in (*w.workflows, *w.activities)}
    if type not in known and not await client.admin.definitions(type):
        nearest = "".join(f" Did you mean {name}?" for name in get_close_matches(type, known, n=1))
        raise UsageError(
            f"No worker has loaded a workflow named {type}, so its runs would wait.{nearest} "
            "If it is yet to be deployed, tick the box below."
        )


def _on_schedule(method: Callable[[Schedules, str], Awaitable[object]], *words: str) -> Action:
    title, effect, done = words
    destructive = method is Schedules.delete
    return Action(
        title, effect, (), lambda on, _: method(on.client.schedules, on.name), done, destructive
    )


_CALL = (
    FormField("name", "Handler", required=True),
    FormField("args", "Arguments", "One JSON value for each, with commas between them.", "json"),
)
_REASON = (FormField("reason", "Reason", "Kept in the run's log, with your name."),)
_STEP = FormField("step", "Step", "Its number, or the activity's name.", required=True)
_MESSAGE = FormField("message", "Message", "Its id or its handler's name, if there are several.")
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
        lambda run, form: run.cancel(_reason(form)),
        "The run was asked to cancel.",
        destructive=True,
    ),
    "terminate": Action(
        "Terminate",
        "Close the run now. None of its code runs, so nothing that it did is undone.",
        _REASON,
        lambda run, form: run.terminate(_reason(form)),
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
    "pause-run": Action(
        "Pause",
        "Hold the run. It takes no turn and starts no attempt, but still accepts messages. "
        "Running attempts finish, children go on, and timeouts still apply.",
        _REASON,
        lambda run, form: run.pause(_reason(form)),
        "The run is paused.",
    ),
    "resume-run": Action(
        "Resume",
        "Let the run go on. It reads its messages, and timers that are overdue fire.",
        _REASON,
        lambda run, form: run.resume(_reason(form)),
        "The run was resumed.",
    ),
    "retry": Action(
        "Retry",
        "Take the run on from the step that failed, failed children included. Finished steps are "
        "not repeated, even if undo steps have undone them.",
        (FormField("step", "Step", "Only to go on from another failed step."), *_REASON),
        lambda run, form: run.retry(_reason(form), step=forms.text(form, "step")),
        "The run was retried.",
        preview=_preview_retry,
    ),
    "reset": Action(
        "Reset",
        "Start a new run from an earlier turn. The steps after that turn run again, and later "
        "signals are delivered again. An open run is terminated first.",
        (FormField("turn", "Last turn to keep", "0 begins again.", required=True), *_REASON),
        _reset,
        "The run was reset.",
        destructive=True,
    ),
    "retry-step": Action(
        "Retry step",
        "Try a waiting or quarantined activity now.",
        (
            _STEP,
            FormField("args", "Other arguments", f"Optional. {_CALL[1].hint}", "json"),
            FormField("kwargs", "Other keywords", "Optional. One JSON object.", "json"),
            *_REASON,
        ),
        _retry_step,
        "The step is due.",
    ),
    "complete-step": Action(
        "Complete step",
        "Give the activity's result, in place of running it. It cannot be taken back.",
        (
            _STEP,
            FormField("result", "Result", "One JSON value. Empty means null.", "json"),
            *_REASON,
        ),
        _complete_step,
        "The step was completed.",
    ),
    "fail-step": Action(
        "Fail step",
        "Fail the activity, with no retry. The workflow's code gets the error.",
        (
            _STEP,
            FormField("message", "Error message", required=True),
            FormField("type", "Error type", "What the code sees as error.cause.type."),
            *_REASON,
        ),
        _fail_step,
        "The step was failed.",
        destructive=True,
    ),
    "set-aside": Action(
        "Set aside",
        "Let a blocked or paused run go on without a message. A signal is kept, to be restored or "
        "discarded. An update is refused to its caller.",
        (_MESSAGE, *_REASON),
        lambda run, form: run.set_aside_message(forms.text(form, "message"), reason=_reason(form)),
        "The message was set aside.",
    ),
    "restore": Action(
        "Restore",
        "Deliver a signal that an operator set aside.",
        (_MESSAGE, *_REASON),
        lambda run, form: run.restore_message(forms.text(form, "message"), reason=_reason(form)),
        "The signal was restored.",
    ),
    "discard": Action(
        "Discard",
        "Drop a signal that was set aside. It will never be delivered.",
        (_MESSAGE, *_REASON),
        lambda run, form: run.discard_message(forms.text(form, "message"), reason=_reason(form)),
        "The signal was discarded.",
        destructive=True,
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
        preview=_preview_rollback,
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
            FormField("force", "Even if no worker has loaded the workflow yet", kind="checkbox"),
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
    "trigger": Action(
        "Trigger",
        "Start one run now, even if one is open.",
        (FormField("seen", "", kind="hidden"),),
        _trigger,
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


def _for_all(name: str, title: str, done: str) -> tuple[str, Action]:
    one = ON_RUNS[name]
    effect = f"For each run: {one.effect[0].lower()}{one.effect[1:]}"
    return name, one._replace(title=title, effect=effect, done=done, preview=None)


ON_SELECTIONS: Final = dict(
    _for_all(*words)
    for words in (
        ("signal", "Signal all", "got the signal"),
        ("repair", "Repair all", "will be tried again"),
        ("retry", "Retry all", "will go on"),
        ("pause-run", "Pause all", "got the pause"),
        ("resume-run", "Resume all", "will go on"),
        ("retry-step", "Retry a step in all", "will try the step"),
        ("complete-step", "Complete a step in all", "got the result"),
        ("fail-step", "Fail a step in all", "got the error"),
        ("set-aside", "Set a message aside in all", "had a message set aside"),
        ("restore", "Restore a signal in all", "got the signal back"),
        ("discard", "Discard a signal in all", "had a signal discarded"),
        ("reset", "Reset all", "got the reset"),
        ("cancel", "Cancel all", "got the cancel"),
        ("terminate", "Terminate all", "got the termination"),
    )
)
"""A tally's message is the number of runs, followed by `done`."""
