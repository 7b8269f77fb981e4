"""Finding hazards: uses of the clock, randomness, the environment or shared state in a workflow."""

import ast
import io
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import date
from functools import cached_property
from typing import Any
from uuid import UUID

from driftway.definition.resolver import Library, Resolver, Variable
from driftway.definition.scanner import Reference, Unit
from driftway.definition.shared_state import WriteFinder
from driftway.definition.sources import OPT_OUT, Source
from driftway.definition.syntax import Assigned, Function, dotted, last_name
from driftway.model.errors import DefinitionError
from driftway.workflow import activity, side_effect

_CLOCKS = ("time", "monotonic", "perf_counter", "process_time", "thread_time", "clock_gettime")
_NOW = "driftway.workflow.now()"
_ADVICE = {
    _NOW: (
        *(f"time.{clock}{unit}" for clock in _CLOCKS for unit in ("", "_ns")),
        *(f"datetime.datetime.{name}" for name in ("now", "utcnow", "today")),
        "datetime.date.today",
        "django.utils.timezone.now",
    ),
    "await driftway.workflow.sleep()": ("time.sleep", "anyio.sleep", "anyio.sleep_until"),
    "driftway.workflow.random()": ("random",),
    "driftway.workflow.side_effect() or an activity": (
        "secrets",
        *(f"os.{name}" for name in ("urandom", "getrandom")),
        *(f"os.{name}" for name in ("environ", "environb", "getenv", "getenvb")),
    ),
    "driftway.workflow.uuid4()": tuple(f"uuid.uuid{version}" for version in (1, 4, 6, 7, 8)),
    "asyncio.TaskGroup": ("anyio.create_task_group",),
    "asyncio.timeout() or asyncio.shield()": tuple(
        f"anyio.{name}"
        for name in ("CancelScope", "fail_after", "fail_at", "move_on_after", "move_on_at")
    ),
}
_REPLACEMENT_BY_PATH = {path: advice for advice, paths in _ADVICE.items() for path in paths}
_HARMLESS = frozenset({"secrets.compare_digest"})

# These read the clock unless they are given this many arguments, and Random seeds itself.
_SAFE_WITH_ARGUMENTS = {
    **{f"time.{name}": 1 for name in ("localtime", "gmtime", "ctime", "asctime")},
    "time.strftime": 2,
    "random.Random": 1,
}


_FILES = (io.TextIOWrapper, io.BufferedReader, io.BufferedRandom, io.FileIO)
_LOG_METHODS = frozenset(
    {"debug", "info", "warning", "error", "exception", "critical", "log", "observe", "print"}
)
_POST_INITS = frozenset({"__post_init__", "model_post_init"})
_CONSTRUCTORS = _POST_INITS | {"__new__", "__init__"}
_CLOCK_READERS = frozenset({"query", "field_validator", "model_validator"})
_NO_ARGUMENTS = ast.Call(ast.Name("Workflow"), [], [])
_NOT_REPEATABLE = "is not repeatable in workflow code"
_RUN_AT_IMPORT = frozenset({"__init_subclass__", "__set_name__", "__class_getitem__"})
# Any other decorator may hand the method to a library, which calls it without naming it.
_PLAIN_DECORATORS = frozenset({"property", "cached_property", "staticmethod", "classmethod"})


@dataclass(frozen=True)
class Hazard:
    """A line of workflow code that can give a different result on replay, and how to fix it."""

    location: str
    what: str
    problem: str
    cure: str

    def __str__(self) -> str:
        return f"{self.location}: {self.what} {self.problem}. {self.cure}."


class HazardsError(DefinitionError):
    """One or more workflows were refused at load. The message lists every hazard."""

    def __init__(self, hazards: Mapping[str, Sequence[Hazard]]) -> None:
        self.summary = (
            f"The code of {', '.join(hazards)} is not deterministic. Change each line that is "
            f"listed, or end it with `{OPT_OUT}` if it cannot affect what a run does."
        )
        self.lines = list(dict.fromkeys(str(one) for found in hazards.values() for one in found))
        super().__init__("\n  ".join([self.summary, *self.lines]))


@dataclass(eq=False)
class _Fragment:
    """A function, or one statement of a class body. Its analysis is shared by all workflows."""

    unit: Unit
    node: ast.AST
    nodes: set[ast.AST]
    """The nodes that a replay runs, which excludes activities and side effects."""
    resolver: Resolver

    @cached_property
    def references(self) -> list[Reference]:
        return [reference for reference in self.unit.references if reference.node in self.nodes]

    @cached_property
    def attributes(self) -> set[str]:
        return {node.attr for node in self.nodes if isinstance(node, ast.Attribute)}

    @cached_property
    def reaches(self) -> list[tuple[Unit, ast.Call | None]]:
        """The units that the code refers to, each with the call if it is called there."""
        calls = {node.func: node for node in self.nodes if isinstance(node, ast.Call)}
        return [
            (unit, calls.get(reference.node) if unit in reference.reach.named else None)
            for reference in self.references
            for unit in (*reference.reach.named, *reference.reach.held)
        ]

    @cached_property
    def findings(self) -> list[tuple[Source, ast.expr, str, str, str]]:
        """Each hazard, as (source, node, what, problem, cure)."""
        unit, source = self.unit, self.unit.context.source
        found = []
        writes = WriteFinder(self.resolver)
        shared = [write for node in self.nodes for write in writes.at_node(unit, node)]
        for reference in self.references:
            if reference.node not in source.syntax.annotations:
                shared += writes.at_reference(unit.context, reference)
                for hazard in _hazards_at(reference, unit, self.resolver):
                    found.append((source, reference.node, *hazard))
        problem = "is shared by all the runs in a process"
        return found + [(w.context.source, w.node, w.what, problem, w.cure) for w in shared]


def hazards(roots: list[Unit], resolver: Resolver) -> tuple[Hazard, ...]:
    """Return the hazards in the code that runs, and runs again on replay, when the roots do."""
    parts = _replayed(roots, resolver)
    found: dict[tuple[str, int, str], Hazard] = {}
    for part in parts:
        for source, node, what, problem, cure in part.findings:
            if node.lineno in source.opted_out or not any(node in other.nodes for other in parts):
                continue
            reads_clock = (problem, cure) == (_NOT_REPEATABLE, f"Use {_NOW}")
            if reads_clock and part not in _replayed(roots, resolver, skip=_may_read_clock):
                continue
            found[source.filename, node.lineno, what] = Hazard(
                source.location(node), what, problem, cure
            )
    return tuple(found[key] for key in sorted(found))


def _may_read_clock(method: Function) -> bool:
    """Return whether the method is a query, which is never replayed, or validates a payload.

    Clients use a payload's class too, so it cannot call `now()`. It gets the turn's time anyway.
    """
    decorators = (
        each.func if isinstance(each, ast.Call) else each for each in method.decorator_list
    )
    return method.name in _POST_INITS or not _CLOCK_READERS.isdisjoint(map(last_name, decorators))


def _replayed(
    roots: list[Unit], resolver: Resolver, skip: Callable[[Function], bool] | None = None
) -> list[_Fragment]:
    """Return the code that a replay can run. Methods that `skip` selects count only if mentioned.

    In a class other than the workflow's, a method counts once replayed code mentions its name.
    Constructors and validators count once that code calls the class, and a field's default once a
    call leaves the field out. The run-time guards catch what this misses.
    """
    running: list[_Fragment] = []
    waiting: list[_Fragment] = []
    calls: dict[Unit, set[ast.Call | None]] = {}
    mentioned: set[str] = set()
    pending: list[tuple[Unit, ast.Call | None]] = [(root, _NO_ARGUMENTS) for root in roots]

    def runs(part: _Fragment) -> bool:
        node = part.node
        if node is part.unit.node:
            return True
        constructions = [call for call in calls[part.unit] if call is not None]
        if not isinstance(node, Function):
            return not all(_passes_field(call, node, part.unit) for call in constructions)
        if skip is not None and skip(node):
            return node.name in mentioned
        if node.name in _CONSTRUCTORS:
            return bool(constructions)
        if node.name.startswith("__") and node.name.endswith("__"):
            return node.name not in _RUN_AT_IMPORT
        is_hook = not _PLAIN_DECORATORS.issuperset(map(last_name, node.decorator_list))
        return part.unit in roots or node.name in mentioned or (is_hook and bool(constructions))

    def take(part: _Fragment) -> bool:
        if taken := runs(part):
            running.append(part)
            mentioned.update(part.attributes)
            pending.extend(part.reaches)
        return taken

    size = None
    while pending or size != len(running):
        size = len(running)
        while pending:
            unit, call = pending.pop()
            is_new = unit not in calls
            if call not in calls.setdefault(unit, set()):
                calls[unit].add(call)
                pending += [(member, call) for member in unit.members.held]
            if is_new:
                waiting += [part for part in _fragments(unit, resolver) if not take(part)]
        waiting = [part for part in waiting if not take(part)]
    return running


def _passes_field(call: ast.Call, statement: ast.AST, unit: Unit) -> bool:
    """Return whether a call of a class passes the field that this statement declares."""
    if not isinstance(statement, ast.AnnAssign):
        return False
    given = [keyword.arg for keyword in call.keywords]
    if not any(isinstance(argument, ast.Starred) for argument in call.args):
        given += getattr(unit.cls, "__match_args__", ())[: len(call.args)]
    return last_name(statement.target) in given


def _fragments(unit: Unit, resolver: Resolver) -> list[_Fragment]:
    if not unit.parts:
        node, recorded = unit.node, _under_side_effect(unit, resolver)
        pieces = node.body if isinstance(node, ast.ClassDef) else [node]
        unit.parts += [
            _Fragment(unit, piece, set(_walk(unit, piece, resolver)) - recorded, resolver)
            for piece in pieces
        ]
    return unit.parts


def _walk(unit: Unit, root: ast.AST, resolver: Resolver) -> Iterator[ast.AST]:
    """Yield the nodes under `root`, except activities, and its decorators, which ran at import."""
    at_import = getattr(root, "decorator_list", ())
    pending = [root]
    while pending:
        node = pending.pop()
        if node not in at_import and not resolver.decorated(unit.context, node, activity):
            yield node
            pending += ast.iter_child_nodes(node)


def _hazards_at(
    reference: Reference, unit: Unit, resolver: Resolver
) -> Iterator[tuple[str, str, str]]:
    for target in reference.targets:
        if isinstance(target, Variable):
            yield from _import_time_hazards(target, resolver)
            continue
        parent = unit.context.source.syntax.parents[reference.node]
        if _is_type_test(reference.node, unit):
            continue
        is_called = isinstance(parent, ast.Call) and parent.func is reference.node
        what, replacement = _unrepeatable(target, parent if is_called else None)
        if replacement and not (replacement == _NOW and _is_only_logged(reference.node, unit)):
            yield what, _NOT_REPEATABLE, f"Use {replacement}"


def _is_type_test(node: ast.AST, unit: Unit) -> bool:
    """Return whether the name only says which class to test for, as in `isinstance(x, Random)`."""
    parents = unit.context.source.syntax.parents
    while isinstance(parents[node], ast.Tuple | ast.BinOp):
        node = parents[node]
    match parents[node]:
        case ast.Call(func=ast.Name(id="isinstance" | "issubclass"), args=[_, classes]):
            return classes is node
        case parent:
            return isinstance(parent, ast.MatchClass)


def _unrepeatable(target: Library, call: Any) -> tuple[str, str | None]:
    """Return the display name of a library object, and its replacement if it is a hazard."""
    what = ".".join(target.path.split(".")[: 3 if target.path.startswith("datetime.") else 2])
    what = target.path if target.path in _REPLACEMENT_BY_PATH else what
    replacement = _REPLACEMENT_BY_PATH.get(what) or _REPLACEMENT_BY_PATH.get(what.partition(".")[0])
    if what in _SAFE_WITH_ARGUMENTS:
        given = [*call.args, *(keyword.value for keyword in call.keywords)] if call else []
        given = [value for value in given if getattr(value, "value", ...) is not None]
        return what, None if len(given) >= _SAFE_WITH_ARGUMENTS[what] else replacement or _NOW
    return what, None if what in _HARMLESS else replacement


def _import_time_hazards(variable: Variable, resolver: Resolver) -> Iterator[tuple[str, str, str]]:
    """Report a module variable such as `STARTED = time.time()`, which differs in each process."""
    if variable.scope.parent is not None:
        return
    if type(variable.value) in _FILES and "r" in getattr(variable.value, "mode", ""):
        yield variable.name, "is an open file, which a replay would read again", "Use an activity"
    for binding in variable.bindings:
        value = binding.value if isinstance(binding, Assigned) else None
        for call in ast.walk(value) if value and _is_scalar(variable.value) else ():
            if not isinstance(call, ast.Call):
                continue
            for target in resolver.resolve(variable.context, call.func):
                if isinstance(target, Library):
                    what, replacement = _unrepeatable(target, call)
                    if replacement and not what.startswith(("os.environ", "os.getenv")):
                        problem = f"is set from {what} at import, so it differs in each process"
                        yield variable.name, problem, f"Use {replacement}"


def _is_scalar(value: object) -> bool:
    return issubclass(type(value), str | bytes | int | float | date | UUID)


def _is_only_logged(node: ast.expr, unit: Unit) -> bool:
    """Return whether the value goes only to logs and metrics, directly or via local variables."""
    syntax = unit.context.source.syntax
    parents = syntax.parents
    pending: list[ast.AST] = [node]
    for use in pending:
        calls = []
        while not isinstance(use := parents.get(use, use), ast.stmt) and use is not unit.node:
            calls += [use] if isinstance(use, ast.Call | ast.Await | ast.NamedExpr) else []
        if not all(isinstance(call, ast.Call) for call in calls):
            return False
        match use:
            case ast.Expr(value=ast.Call(func=called)) if last_name(called) in _LOG_METHODS:
                continue
            case (
                ast.Assign(targets=[ast.Name() as name]) | ast.AnnAssign(target=ast.Name() as name)
            ):
                scope = syntax.owner(name)
                reads = [
                    part
                    for part in ast.walk(scope.node)
                    if isinstance(part, ast.Name)
                    and part.id == name.id
                    and isinstance(part.ctx, ast.Load)
                ]
                if reads and isinstance(scope.node, Function):
                    pending += [read for read in reads if read not in pending]
                    continue
        return False
    return True


def _under_side_effect(unit: Unit, resolver: Resolver) -> set[ast.AST]:
    """Return the nodes that run only inside `side_effect`, which a replay skips."""
    recorded: set[ast.AST] = set()
    for call in unit.calls:
        if resolver.is_any(unit.context, call.func, side_effect):
            for argument in (*call.args[:1], *(keyword.value for keyword in call.keywords)):
                if isinstance(argument, ast.Call) and last_name(argument.func) == "partial":
                    argument = argument.args[0] if argument.args else argument
                if isinstance(argument, ast.Lambda) or dotted(argument):
                    recorded.update(ast.walk(argument))
    if not recorded:
        return recorded
    # Add the nested functions, methods and named lambdas that nothing else mentions.
    bodies: list[tuple[str, ast.AST]] = []
    uses: dict[str | None, set[ast.AST]] = {}
    for node in ast.walk(unit.node):
        match node:
            case ast.Assign(targets=[ast.Name(id=name)], value=ast.Lambda()):
                bodies.append((name, node.value))
            case ast.Name(ctx=ast.Load()) | ast.Attribute():
                uses.setdefault(last_name(node), set()).add(node)
            case _ if isinstance(node, Function) and node is not unit.node:
                bodies.append((node.name, node))
    while only_recorded := [
        body
        for name, body in bodies
        if body not in recorded and name in uses and uses[name] <= recorded
    ]:
        for body in only_recorded:
            recorded.update(ast.walk(body))
    return recorded
