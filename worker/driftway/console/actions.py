"""What an operator can do. Each is the call that the `dw` command of the same name makes."""

import hashlib
from collections.abc import Awaitable, Callable
from typing import Any, Final, Literal, NamedTuple, get_args

from driftway.client import Run, Selection, Tally
from driftway.client.attribute_filters import parse_attributes
from driftway.client.schedules import Schedules
from driftway.console import forms
from driftway.console.forms import Values
from driftway.model.durations import seconds_in
from driftway.model.ticks import Missed, Overlap
from driftway.release import RefusedError, Rollouts


class Field(NamedTuple):
    name: str
    label: str
    hint: str = ""
    kind: Literal["text", "json", "checkbox"] = "text"
    required: bool = False
    choices: tuple[str, ...] = ()
    """The first is the default."""


class Action(NamedTuple):
    title: str
    effect: str
    """What the operator is asked to confirm."""
    fields: tuple[Field, ...]
    perform: Callable[[Any, Values], Awaitable[object]]
    done: str | None
    """What the next page says. With None, the form stays, and shows the answer."""
    drastic: bool = False


async def _signal(run: Run[Any] | Selection, form: Values) -> Tally | None:
    # The same form sent twice is one message, and one that was edited in between is two.
    sent = repr([form.get(name) for name in ("nonce", "name", "args")])
    id = hashlib.sha256(sent.encode()).hexdigest()[:32] if form.get("nonce") else None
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


def _reach(form: Values) -> dict[str, Any]:
    return {"queues": forms.text(form, "queue"), "force": form.get("force") == "on"}


async def _promote(rollouts: Rollouts, form: Values) -> None:
    await rollouts.promote(form.get("marker", ""), **_reach(form))


async def _ramp(rollouts: Rollouts, form: Values) -> None:
    await rollouts.ramp(form.get("marker", ""), forms.percentage(form, "percent"), **_reach(form))


async def _rollback(rollouts: Rollouts, form: Values) -> None:
    await rollouts.rollback(**_reach(form))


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
    drastic = method is Schedules.delete
    return Action(title, effect, (), lambda target, _: method(*target), done, drastic)


_CALL = (
    Field("name", "Handler", required=True),
    Field("args", "Arguments", "One JSON value for each, with commas between them.", "json"),
)
_REASON = (Field("reason", "Reason", "Kept in the run's history."),)
_MARKER = Field("marker", "Marker", required=True)
_QUEUE = Field("queue", "Queue", "Leave it empty for every queue where a worker serves the marker.")
_FORCE = Field("force", "Even if no live worker serves the marker", kind="checkbox")

ON_RUNS: Final = {
    "signal": Action(
        "Signal", "Send the run a message. It cannot be taken back.", _CALL, _signal, "Signal sent."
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
        drastic=True,
    ),
    "terminate": Action(
        "Terminate",
        "Close the run now. None of its code runs, so nothing that it did is undone.",
        _REASON,
        _terminate,
        "The run was terminated.",
        drastic=True,
    ),
    "repair": Action(
        "Repair",
        "Have the workers try this blocked run again. Its history is not changed.",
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
        (_MARKER, Field("percent", "Percent", "From 0 to 100.", required=True), _QUEUE, _FORCE),
        _ramp,
        "The share was changed.",
    ),
    "rollback": Action(
        "Roll back",
        "End the queue's ramp, or else undo its last promotion. Open runs keep their markers.",
        (Field("queue", "Queue", "Leave it empty for the queues that were last changed."), _FORCE),
        _rollback,
        "The last change was rolled back.",
        drastic=True,
    ),
}
ON_SCHEDULES: Final = {
    "create-schedule": Action(
        "Create schedule",
        "Start a run at each tick. Give either a cron expression or an interval.",
        (
            Field("name", "Name", required=True),
            Field("type", "Workflow", required=True),
            _CALL[1],
            Field("cron", "Cron expression", "Five fields, such as 30 6 * * MON-FRI."),
            Field("time_zone", "Time zone", "Such as Europe/Oslo. By default, UTC."),
            Field("every", "Interval", "Such as 90s, 15min or 12h."),
            Field("overlap", "While an earlier run is open", choices=get_args(Overlap)),
            Field("missed", "Missed ticks", choices=get_args(Missed)),
            Field("queue", "Queue", "By default, the one that the workflow declares."),
            Field("attributes", "Attributes", "Such as tenant=acme, tier=2."),
        ),
        _create_schedule,
        "The schedule was created.",
    ),
    "pause": _on_schedule(
        Schedules.pause, "Pause", "Start no more runs. Open ones go on.", "The schedule is paused."
    ),
    "resume": _on_schedule(
        Schedules.resume,
        "Resume",
        "Go on from the next tick. Those of the pause start nothing.",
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
        "Send each a message. It cannot be taken back.",
        _CALL,
        _signal,
        "got the signal",
    ),
    "cancel": Action(
        "Cancel all",
        "Ask each to stop. Its code may clean up first.",
        _REASON,
        _cancel,
        "got the cancel",
        drastic=True,
    ),
    "repair": Action(
        "Repair all",
        "Have the workers try each again. No history is changed.",
        (),
        lambda chosen, _: chosen.repair(),
        "will be tried again",
    ),
}
