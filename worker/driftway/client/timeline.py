"""Summarize each event of a history in one line."""

from collections.abc import Iterable, Mapping
from itertools import islice
from typing import assert_never

import msgspec
from msgspec import Raw

from driftway.client.views import HistoryEvent, TimelineEntry
from driftway.model import events as e
from driftway.model.payloads.notes import without_notes
from driftway.model.payloads.serializer import brief
from driftway.model.payloads.signatures import NO_KEYWORDS
from driftway.model.status import explain

_SHOWN_BYTES = 120
_SHOWN_KEYWORDS = 5
_TIMER_PREFIXES = {"timer": "", "timeout": "a timeout of ", "condition": "a condition, for up to "}


def _brief(data: Raw) -> str:
    return brief(data, _SHOWN_BYTES)


def _undo(event: e.ActivityScheduled | e.ChildStarted) -> str:
    return "undo: " if event.undo else ""


def _decode_keywords(data: Raw) -> dict[str, Raw]:
    try:
        return msgspec.json.decode(data, type=dict[str, Raw])
    except msgspec.ValidationError:  # It is a placeholder for a value that is sealed or in a blob.
        return {"**keywords": data}


def _call(name: str, args: Raw, keywords: Raw = NO_KEYWORDS) -> str:
    args = without_notes(args)
    text = _brief(args)[1:]
    parts = [text if len(args) > _SHOWN_BYTES else text[:-1]]
    named = _decode_keywords(without_notes(keywords)) if keywords else {}
    parts += [f"{key}={_brief(value)}" for key, value in islice(named.items(), _SHOWN_KEYWORDS)]
    parts += ["..."] if len(named) > _SHOWN_KEYWORDS else []
    return f"{name}({', '.join(filter(None, parts))})"


def _summary(event: e.Event, names: Mapping[int, str]) -> str:
    match event:
        case e.WorkflowStarted(task=e.TaskCall(keywords=keywords)):
            return _call(event.workflow_type, event.args, keywords)
        case e.WorkflowStarted():
            return _call(event.workflow_type, event.args)
        case e.SignalReceived() | e.UpdateReceived():
            return _call(event.name, event.args)
        case e.ActivityScheduled():
            return _undo(event) + _call(event.name, event.args, event.keywords)
        case e.ChildStarted():
            return f"{_undo(event)}{_call(event.name, event.args)} as {event.workflow_id}"
        case e.SignalSent():
            return f"{_call(event.name, event.args)} to {event.workflow_id}"
        case e.CancelSent():
            return f"to {event.workflow_id}{event.reason and ': '}{event.reason}"
        case e.SendCompleted():
            return names[event.step]
        case e.SendFailed():
            return f"{names[event.step]}: the other run is {event.status}"
        case e.ActivityCompleted():
            return f"{names[event.step]} returned {_brief(event.result)}"
        case e.ActivityFailed():
            return f"{names[event.step]} failed on attempt {event.attempt}: {event.failure}"
        case e.ActivityCancelled() | e.ActivityCancelRequested() | e.ChildCancelRequested():
            return names[event.step]
        case e.ChildClosed(outcome=e.WorkflowCompleted(result=result)):
            return f"{names[event.step]} returned {_brief(result)}"
        case e.ChildClosed():
            return f"{names[event.step]} {explain(event.outcome)}"
        case e.TimerStarted():
            return f"{_TIMER_PREFIXES[event.purpose]}{event.seconds:.15g} s"
        case e.TimerFired() | e.TimerCancelled() | e.WorkflowTimedOut():
            return ""
        case e.SideEffectRecorded() | e.WorkflowCompleted() | e.UpdateCompleted():
            return _brief(event.result)
        case e.WorkflowFailed() | e.UpdateFailed():
            return str(event.failure)
        case e.CancelRequested() | e.WorkflowCancelled() | e.WorkflowTerminated():
            return event.reason
        case e.WorkflowContinuedAsNew():
            return _call("", event.args)
        case e.VersionMarkerRecorded():
            supported = f"[{event.min_supported}, {event.max_supported}]"
            return f"{event.change_id} = {event.version} of {supported}"
        case e.AttributesSet():
            return _brief(Raw(e.to_text(event.attributes)))
        case e.GeneratorClosed():
            return event.name
        case e.InboxPageRead():
            return "the last page" if event.last else "more pages follow"
        case e.HistoryGrewLarge():
            return "history_is_long is true from here on"
        case e.SchedulingRaised():
            return f"to {event.scheduling}"
        case e.MessageRejected():
            state = ", set aside" if event.set_aside else ""
            return f"{event.kind} {_call(event.name, event.args)}{state}: {event.reason}"
        case e.WorkflowUpgraded():
            return f"from {event.previous} to {event.compatibility}, by {event.operator}"
        case e.WorkflowReset():
            return f"from the run {event.previous_run_id}{event.reason and ': '}{event.reason}"
        case _:
            assert_never(event)


class _StepNames(dict[int, str]):
    def __missing__(self, step: int) -> str:
        return f"step {step}"


def timeline(
    history: Iterable[HistoryEvent], earlier: Mapping[int, str] | None = None
) -> list[TimelineEntry]:
    """Summarize the events. For part of a history, `earlier` names the steps started before it."""
    names = _StepNames(earlier or {})
    entries = []
    for item in history:
        event = item.event
        if isinstance(event, e.StepCommand):
            names[event.step] = event.name
        head = (item.turn, item.at, item.type, _summary(event, names), getattr(event, "step", None))
        if isinstance(event, e.VersionMarkerRecorded):
            marker = (event.change_id, event.version, event.min_supported, event.max_supported)
            entries.append(TimelineEntry(*head, *marker))
        else:
            entries.append(TimelineEntry(*head))
    return entries
