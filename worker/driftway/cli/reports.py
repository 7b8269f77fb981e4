"""Format runs and their histories as text. All times are UTC."""

from collections.abc import Iterator, Mapping, Sequence
from datetime import UTC, datetime
from functools import lru_cache

import msgspec

from driftway.cli.output import table
from driftway.client import Description, RunSummary
from driftway.client.views import (
    LoggedAction,
    MessageView,
    PendingActivity,
    TimelineEntry,
    latest_generation_first,
)
from driftway.model.failures import Failure
from driftway.model.stacks import Stack
from driftway.model.stream_items import StreamItem
from driftway.process.terminal import indented

_VALUE_SHOWN = 400
_TRACEBACKS_SHOWN = 3
_ITEMS_SHOWN = 10
_EVENTS_SHOWN = 30


@lru_cache(maxsize=1)  # The events of a turn share their time.
def _time(moment: datetime | None) -> str:
    return "" if moment is None else moment.astimezone(UTC).isoformat(" ", "seconds")[:19]


def brief(value: object) -> str:
    text = msgspec.json.encode(value).decode()
    return text if len(text) <= _VALUE_SHOWN else f"{text[:_VALUE_SHOWN]}... (--json has it all)"


def value_lines(value: object) -> list[str]:
    return msgspec.json.format(msgspec.json.encode(value)).decode().split("\n")


def item_line(item: StreamItem[msgspec.Raw]) -> str:
    source = f"{item.activity} (step {item.step}, attempt {item.attempt})"
    return f"{item.cursor}  {source if item.activity else 'workflow'}  {str(item.value, 'utf-8')}"


def run_table(runs: Sequence[RunSummary]) -> list[str]:
    runs = latest_generation_first(runs)
    head = ("ID", "TYPE", "STATUS", "QUEUE", "COMPATIBILITY", "STARTED (UTC)")
    rows = [
        (run.id, run.type, run.status, run.queue, run.compatibility or "-", _time(run.started_at))
        for run in runs
    ]
    if any(run.generation or run.status == "continued" for run in runs):
        numbered = [(*row, str(run.generation)) for row, run in zip(rows, runs, strict=True)]
        return table([(*head, "GENERATION"), *numbered])
    return table([head, *rows])


def event_table(entries: Sequence[TimelineEntry]) -> list[str]:
    head = ("TURN", "TIME (UTC)", "STEP", "EVENT", "DETAIL")
    rows = [
        (str(e.turn), _time(e.at), "" if e.step is None else str(e.step), e.type, e.summary)
        for e in entries
    ]
    return table([head, *rows])


def _status(run: RunSummary) -> str:
    return f"{run.status}, paused" if run.paused else run.status


def _action(entry: LoggedAction) -> str:
    notes = (entry.given and f" Given: {entry.given}") + (
        entry.reason and f" Reason: {entry.reason}"
    )
    return f"{_time(entry.at)} UTC, {entry.operator}: {entry.summary}{notes}"


def _retrying(activity: PendingActivity) -> str:
    due = f", again at {_time(activity.retry_at)} UTC" if activity.retry_at else ""
    return f"{activity.name}, attempt {activity.attempt}{due}, after {activity.last_failure}"


def _message(message: MessageView) -> str:
    why = f": {message.reason}" if message.reason else ""
    why = f", set aside{why}" if message.set_aside else why
    id = f" (id {message.id})" if message.id else ""
    return f"{message.kind} {message.name}".rstrip() + f" {brief(message.args)}{why}{id}"


def _causes(failure: Failure | None) -> list[str]:
    lines: list[str] = []
    while failure is not None:
        details = f" {brief(failure.details)}" if failure.details else ""
        lines.append(f"{'caused by ' if lines else ''}{failure}{details}")
        failure = failure.cause
    return lines


def _truncated(lines: list[str]) -> list[str]:
    more = len(lines) - _ITEMS_SHOWN
    return lines if more <= 0 else [*lines[:_ITEMS_SHOWN], f"and {more:,} more"]


def _fields(run: Description) -> dict[str, Sequence[str | None]]:
    begin = "Delayed until" if run.delayed else "Started"
    moments = {begin: run.started_at, "Closed": run.closed_at, "Times out": run.deadline}
    matches = {True: "yes", False: "no", None: "unknown"}[run.workflow_definition_matches_current]
    return {
        "Id": [run.id],
        "Status": [_status(run)],
        "Type": [run.type],
        "Queue": [run.queue],
        "Priority": [str(run.priority)] if run.priority else [],
        "Limit key": [run.limit_key],
        "Compatibility": [run.compatibility or "none"],
        "Run id": [run.run_id],
        "Generation": [str(run.generation)] if run.generation else [],
        "Parent": [run.parent_id],
        **{label: [f"{_time(at)} UTC"] for label, at in moments.items() if at},
        "Fingerprint": [run.workflow_definition_fingerprint or "none"],
        "Current fingerprint": [run.workflow_definition_current_fingerprint or "unknown"],
        "Matches current": [matches],
        "Versions": _truncated(
            [f"{change} = {version}" for change, version in run.versions.items()]
        ),
        "Attributes": attribute_lines(run.attributes),
        "Arguments": [brief(run.args)],
        "Keywords": [brief(run.kwargs)] if run.kwargs else [],
        "Result": [brief(run.result)] if run.status == "completed" else [],
        "Failure": _causes(run.failure),
        "Undo failed": _truncated([str(failure) for failure in run.undo_failures]),
        "Blocked by": [str(run.block)] if run.block else [],
        "Waiting for": run.waiting_for,
        "Retrying": _truncated([_retrying(a) for a in run.pending_activities if a.last_failure]),
        "Progress": _truncated(
            [
                f"{a.name} (step {a.step}): {brief(a.progress)}"
                for a in run.pending_activities
                if a.progress is not None
            ]
        ),
        "Takes": [f"{handler.kind} {handler.signature}" for handler in run.handlers],
        "Unread": _truncated([_message(message) for message in run.unread_messages]),
        "Rejected": _truncated([_message(message) for message in run.rejected_messages]),
        "Set aside": _truncated([_message(message) for message in run.set_aside_messages]),
        "Actions": _truncated([_action(entry) for entry in run.actions]),
    }


def attribute_lines(attributes: Mapping[str, object]) -> list[str]:
    return [f"{key} = {brief(value)}" for key, value in sorted(attributes.items())]


def field_lines(fields: Mapping[str, Sequence[str | None]]) -> list[str]:
    return table(
        ("" if index else label, line)
        for label, lines in fields.items()
        for index, line in enumerate(filter(None, lines))
    )


def _tracebacks(run: Description) -> Iterator[tuple[str, str]]:
    """Yield each traceback that explains the run's state, with a title."""
    if run.block:
        yield "Blocked at:", run.block.traceback
    if run.failure:
        if run.failure.origin is not run.failure:
            yield "Root cause:", run.failure.origin.traceback
        yield "Failed at:", run.failure.traceback
    for failure in run.undo_failures[:_TRACEBACKS_SHOWN]:
        yield "An undo step failed at:", failure.origin.traceback
    retrying = {
        (a.name, a.last_failure.origin.traceback): None
        for a in run.pending_activities
        if a.last_failure
    }
    for name, text in list(retrying)[:_TRACEBACKS_SHOWN]:
        yield f"The last attempt of {name} failed at:", text


def stack_lines(stack: Stack) -> Iterator[str]:
    """Format each task as a traceback, followed by the error that blocks the run."""
    for index, task in enumerate(stack.tasks):
        yield from [""] * bool(index)
        waits = f"waits for {task.waiting_for}" if task.waiting_for else "raised the error"
        until = f", until {_time(task.times_out_at)} UTC" if task.times_out_at else ""
        yield f"{task.name} {waits}{until}:"
        for frame in task.frames:
            yield f"  {frame.location} in {frame.function}"
            yield from indented(frame.source, "    ")
    if stack.omitted:
        yield from ("", f"And {stack.omitted:,} more tasks.")
    if stack.block:
        yield from [""] * bool(stack.tasks)
        title = "The next turn is blocked by" if stack.replayed else "Replay stopped with"
        yield from indented(f"{title} {stack.block}", "")
        yield from indented(stack.block.traceback, "  | ") if stack.block.traceback else ()


def description_lines(run: Description) -> Iterator[str]:
    yield from field_lines(_fields(run))
    for title, text in _tracebacks(run):
        if text:
            yield from ("", *indented(title, ""), *indented(text, "  | "))
    if run.timeline:
        yield ""
        if (earlier := len(run.timeline) - _EVENTS_SHOWN) > 0:
            yield f"After {earlier:,} earlier events, which `dw workflow:history` shows:"
        yield from event_table(run.timeline[-_EVENTS_SHOWN:])
