"""Building the contract of a workflow or an activity from its signatures."""

import inspect
from collections.abc import Iterable
from typing import Any

from driftway.definition.live_objects import is_a
from driftway.model.contracts import Contract, Function, Parameter, ParameterKind
from driftway.model.payloads.shape_reader import ShapeReader, default_of
from driftway.model.payloads.signatures import Signature
from driftway.workflow import Activity, Workflow
from driftway.workflow.declare import HandlerKind, interface_of

_KINDS: dict[Any, ParameterKind] = {
    inspect.Parameter.KEYWORD_ONLY: "keyword",
    inspect.Parameter.VAR_POSITIONAL: "*args",
    inspect.Parameter.VAR_KEYWORD: "**kwargs",
}


def workflow_contract(cls: type[Workflow], reaches: Iterable[Any], reader: ShapeReader) -> Contract:
    """Return a workflow's contract. `reaches` holds the activities and workflows that it calls."""
    interface = interface_of(cls)

    def handlers(wanted: HandlerKind) -> dict[str, Function]:
        return {
            name: _function(handler.signature, handler.fn, None, reader)
            for (kind, name), handler in sorted(interface.handlers.items())
            if kind == wanted
        }

    activities = {found.name: found for found in reaches if is_a(found, Activity)}
    children = {found.workflow_name: found for found in reaches if not is_a(found, Activity)}
    return Contract(
        body=_body(cls, reader),
        signals=handlers("signal"),
        updates=handlers("update"),
        queries=handlers("query"),
        activities={name: _activity(activities[name], reader) for name in sorted(activities)},
        children={name: _body(children[name], reader) for name in sorted(children)},
        types=dict(sorted(reader.types.items())),
    )


def activity_contract(activity: Activity[..., Any], reader: ShapeReader) -> Contract:
    activities = {activity.name: _activity(activity, reader)}
    return Contract(activities=activities, types=dict(sorted(reader.types.items())))


def _body(cls: type[Workflow], reader: ShapeReader) -> Function:
    interface = interface_of(cls)
    return _function(interface.signature, interface.body, cls.workflow_queue, reader)


def _activity(activity: Activity[..., Any], reader: ShapeReader) -> Function:
    return _function(activity.signature, activity.fn, activity.queue, reader)


def _function(signature: Signature, fn: object, queue: str | None, reader: ShapeReader) -> Function:
    parameters = tuple(
        Parameter(
            parameter.name,
            reader.shape(parameter.annotation),
            default_of(parameter.default, None, fn),
            _KINDS.get(parameter.kind, "positional"),
        )
        for parameter in signature.parameters
    )
    return Function(parameters, reader.shape(signature.result.annotation), queue)
