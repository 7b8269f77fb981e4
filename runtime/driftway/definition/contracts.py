"""Building the contract of a workflow or an activity from its signatures."""

import ast
import inspect
import textwrap
import typing
from collections.abc import Iterable
from contextlib import suppress
from types import SimpleNamespace
from typing import Any

from msgspec.structs import replace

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

    activities = {
        name: found
        for found in reaches
        if is_a(found, Activity)
        for name in (found.name, *found.aliases)
    }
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
    activities = dict.fromkeys((activity.name, *activity.aliases), _activity(activity, reader))
    return Contract(activities=activities, types=dict(sorted(reader.types.items())))


def _body(cls: type[Workflow], reader: ShapeReader) -> Function:
    interface = interface_of(cls)
    return _function(interface.signature, interface.body, cls.workflow_queue, reader)


def _activity(activity: Activity[..., Any], reader: ShapeReader) -> Function:
    function = _function(activity.signature, activity.fn, activity.queue, reader)
    progress = progress_annotation(activity)
    return function if progress is None else replace(function, progress=reader.shape(progress))


def progress_annotation(activity: Activity[..., Any]) -> Any:
    """Return the type that the activity passes to `progress()`, or None if it names none."""
    fn = inspect.unwrap(activity.fn)
    if not inspect.isfunction(fn) or "progress" not in fn.__code__.co_names:
        return None
    with suppress(Exception):  # There may be no source, and the type may be a local variable.
        for node in ast.walk(ast.parse(textwrap.dedent(inspect.getsource(fn)))):
            match node:
                case ast.Call(ast.Attribute(attr="progress"), [annotation]) if _is_type(annotation):
                    return typing.get_type_hints(
                        SimpleNamespace(__annotations__={"progress": ast.unparse(annotation)}),
                        fn.__globals__,
                    )["progress"]
    return None


def _is_type(node: ast.expr) -> bool:
    return not any(isinstance(part, ast.Call) for part in ast.walk(node))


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
