"""Finding the version calls in workflow code, and refusing those that could not be replayed."""

import ast
import inspect
import itertools
import unicodedata
from collections.abc import Iterable
from types import CodeType, FrameType, FunctionType
from weakref import WeakKeyDictionary

from driftway.definition.constant_values import constant
from driftway.definition.project import Project
from driftway.definition.resolver import Context, Library, Resolver
from driftway.definition.scanner import Unit
from driftway.definition.sources import Source
from driftway.definition.syntax import Function, Scope
from driftway.model.changes import DEFAULT_VERSION, ChangeKind, ChangePoint
from driftway.model.errors import DefinitionError
from driftway.model.locations import format_location
from driftway.workflow import deprecate_patch, get_version, patched
from driftway.workflow.declare import Interface

_MAX_ID_LENGTH = 255
_PARAMETERS = ("change_id", "min_supported", "max_supported")
_KINDS: dict[int, ChangeKind] = {
    id(get_version): "get_version",
    id(patched): "patched",
    id(deprecate_patch): "deprecate_patch",
}

_points: WeakKeyDictionary[Unit, dict[ast.Call, ChangePoint]] = WeakKeyDictionary()
_checked_sites: dict[tuple[int, int], CodeType] = {}
"""Keyed by identity, because equal code objects in two modules read different constants."""


def change_points(
    units: Iterable[Unit], interface: Interface, resolver: Resolver
) -> dict[str, ChangePoint]:
    """Return the change points in the code of one definition, by change id."""
    sites: dict[ast.Call, ChangePoint] = {}
    handlers = _handler_nodes(interface, resolver.project)
    for unit in units:
        for call, point in version_calls(unit, resolver).items():
            _refuse_in_handler(point, unit.context.source.syntax.around[call], handlers)
            sites[call] = point
    points: dict[str, ChangePoint] = {}
    for point in sites.values():
        first = points.setdefault(point.change_id, point)
        if first is not point:
            raise DefinitionError(
                f"{point.location}: change id {point.change_id!r} is also used at "
                f"{first.location}. Give each call its own id, or call once and keep the answer."
            )
    return points


def version_calls(unit: Unit, resolver: Resolver) -> dict[ast.Call, ChangePoint]:
    """Return the version calls in one function or class, in source order."""
    if unit not in _points:
        _points[unit] = {
            call: _change_point(call, kind, unit.context, resolver)
            for call in sorted(unit.calls, key=lambda call: (call.lineno, call.col_offset))
            if (kind := _kind(call, unit.context, resolver))
        }
    return _points[unit]


def unseen_call_error(where: str, kind: ChangeKind, change_id: str) -> DefinitionError:
    return DefinitionError(
        f"{where}: {kind}({change_id!r}) is in a library or is reached dynamically, so the "
        "workflow's fingerprint does not show which runs started with it. Pass in_flight=True, or "
        "make the call in project code that the workflow refers to by name."
    )


def _handler_nodes(interface: Interface, project: Project) -> set[ast.AST]:
    return {
        node
        for handler in interface.handlers.values()
        for declared in (handler.fn, handler.validator)
        if declared is not None
        and isinstance(function := inspect.unwrap(declared), FunctionType)
        and project.owns_loaded(function.__globals__)
        for node in Source.of(function.__globals__, function.__code__).find(function.__code__)
    }


def _refuse_in_handler(point: ChangePoint, scope: Scope, handlers: set[ast.AST]) -> None:
    while scope.parent is not None and not isinstance(scope.node, Function):
        scope = scope.parent
    if scope.node in handlers:
        raise DefinitionError(
            f"{point.location}: {point.kind}({point.change_id!r}) is called in the handler "
            f"{scope.qualname}. Call it in handle() and keep the answer on self."
        )


def check_call_site(frame: FrameType) -> None:
    """Refuse the version call that `frame` is making, unless its id and bounds are constants.

    Replay calls this for version calls that the scan could not see: those in a library, or reached
    through `getattr`.
    """
    site = id(frame.f_code), frame.f_lasti
    if site in _checked_sites:
        return
    context = Context(Source.of(frame.f_globals, frame.f_code))
    resolver = Resolver(Project(frame.f_globals))
    calls = _calls_at(frame, context, resolver)
    if not calls:
        raise DefinitionError(
            f"{format_location(frame.f_code.co_filename, frame.f_lineno)}: the source of this "
            "version call cannot be read, so its id cannot be checked. Make the call from a .py "
            "file."
        )
    for call in calls:
        _arguments(call, _kind(call, context, resolver), context, resolver)
    _checked_sites[site] = frame.f_code


def _calls_at(frame: FrameType, context: Context, resolver: Resolver) -> list[ast.Call]:
    """Return the call that the frame is executing, or the candidates if that is ambiguous."""
    code = frame.f_code
    if not context.source.holds(code):
        return []
    _, line, _, column = next(itertools.islice(code.co_positions(), frame.f_lasti // 2, None))
    calls = [
        node
        for node in context.source.syntax.around
        if isinstance(node, ast.Call) and node.lineno <= frame.f_lineno <= (node.end_lineno or 0)
    ]
    exact = [call for call in calls if (call.end_lineno, call.end_col_offset) == (line, column)]
    # There are no columns under `-X no_debug_ranges`.
    return exact or [call for call in calls if _kind(call, context, resolver)] or calls


def _kind(call: ast.Call, context: Context, resolver: Resolver) -> ChangeKind | None:
    for target in resolver.resolve(context, call.func):
        if isinstance(target, Library) and (kind := _KINDS.get(id(target.value))):
            return kind
    return None


def _arguments(
    call: ast.Call, kind: ChangeKind | None, context: Context, resolver: Resolver
) -> list[str | int]:
    """Return the id and bounds that a call passes. If `kind` is unknown, check those present."""
    where = context.source.location(call)
    given = dict(zip(_PARAMETERS, call.args, strict=False))
    given |= {keyword.arg: keyword.value for keyword in call.keywords if keyword.arg}
    if kind is None:
        wanted = [name for name in _PARAMETERS if name in given] or ["change_id"]
    else:
        wanted = list(_PARAMETERS if kind == "get_version" else _PARAMETERS[:1])
    values: list[str | int] = []
    for name in wanted:
        subject = f"{name} of change {values[0]!r}" if values else name.replace("_id", " id")
        if name not in given:
            raise DefinitionError(
                f"{where}: the {subject} is not written in `{_source_text(call)}`. "
                "Pass it there, as a literal or a module constant."
            )
        value = constant(given[name], context, resolver)
        if value is None:
            raise DefinitionError(
                f"{where}: the {subject} is `{_source_text(given[name])}`, which is not a "
                "constant, so it could differ on replay. Use a literal, or a module constant set "
                "to one."
            )
        values.append(value)
    return values


def _change_point(
    call: ast.Call, kind: ChangeKind, context: Context, resolver: Resolver
) -> ChangePoint:
    where = context.source.location(call)
    change_id, *bounds = _arguments(call, kind, context, resolver)
    if (
        not isinstance(change_id, str)
        or not change_id.strip()
        or len(change_id) > _MAX_ID_LENGTH
        or any(unicodedata.category(letter) in ("Cc", "Cs") for letter in change_id)
    ):
        raise DefinitionError(
            f"{where}: change id {_truncate(repr(change_id))} is not valid. Use a string of 1 to "
            f"{_MAX_ID_LENGTH} characters with no control characters, such as 'add-fraud-check'."
        )
    low, high = bounds or (DEFAULT_VERSION if kind == "patched" else 1, 1)
    if type(low) is not int or type(high) is not int:
        raise DefinitionError(
            f"{where}: change {change_id!r} has the bounds {low!r} and {high!r}. Use integers."
        )
    if low > high:
        raise DefinitionError(
            f"{where}: change {change_id!r} has min_supported {low} above max_supported {high}. "
            "Pass the oldest version that the code supports, then the newest."
        )
    given = (keyword.value for keyword in call.keywords if keyword.arg == "in_flight")
    in_flight = any(isinstance(value, ast.Constant) and value.value is True for value in given)
    return ChangePoint(change_id, kind, low, high, where, in_flight)


def _source_text(node: ast.expr) -> str:
    return _truncate(" ".join(ast.unparse(node).split()))


def _truncate(text: str) -> str:
    return text if len(text) <= 60 else f"{text[:57]}..."
