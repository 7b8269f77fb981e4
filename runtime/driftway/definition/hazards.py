"""Uses of the clock, randomness and the environment, which no run-time guard can see."""

import ast
from collections.abc import Iterator
from dataclasses import dataclass
from weakref import WeakKeyDictionary

from driftway.definition.names import Library, Resolver
from driftway.definition.scan import Reference, Unit
from driftway.definition.syntax import Function, dotted, last_name
from driftway.workflow import side_effect

_CLOCKS = ("time", "monotonic", "perf_counter", "process_time", "thread_time", "clock_gettime")
_ADVICE = {
    "driftway.workflow.now()": (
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
_REPLACEMENTS = {path: advice for advice, paths in _ADVICE.items() for path in paths}
_HARMLESS = frozenset({"secrets.compare_digest"})

# These read the clock unless they are given this many arguments, and Random seeds itself.
_SAFE_WITH_ARGUMENTS = {
    **{f"time.{name}": 1 for name in ("localtime", "gmtime", "ctime", "asctime")},
    "time.strftime": 2,
    "random.Random": 1,
}


@dataclass(frozen=True)
class Hazard:
    """Something in workflow code that can give another answer on replay."""

    location: str
    what: str
    replacement: str

    def __str__(self) -> str:
        return (
            f"{self.location}: {self.what} is not repeatable in workflow code. "
            f"Use {self.replacement}."
        )


_recorded: WeakKeyDictionary[Unit, set[ast.AST]] = WeakKeyDictionary()


def hazards(roots: list[Unit], resolver: Resolver) -> tuple[Hazard, ...]:
    """The hazards in the code that runs, and runs again on replay, when the roots do."""
    replayed = list(dict.fromkeys(roots))
    seen = set(replayed)
    for unit in replayed:
        references = _replayed_references(unit, resolver)
        for reach in (unit.members, *(reference.reach for reference in references)):
            for other in (*reach.named, *reach.held):
                if other not in seen:
                    seen.add(other)
                    replayed.append(other)
    nodes = {unit.node for unit in replayed}
    found = {
        (unit.context.source.filename, reference.node.lineno, hazard.what): hazard
        for unit in replayed
        if not unit.inside(nodes)
        for reference in _replayed_references(unit, resolver)
        for hazard in _hazards_at(reference, unit)
    }
    return tuple(found[key] for key in sorted(found))


def _hazards_at(reference: Reference, unit: Unit) -> Iterator[Hazard]:
    source = unit.context.source
    for target in reference.targets:
        if not isinstance(target, Library) or reference.node in source.syntax.annotations:
            continue
        what = ".".join(target.path.split(".")[: 3 if target.path.startswith("datetime.") else 2])
        what = target.path if target.path in _REPLACEMENTS else what
        replacement = _REPLACEMENTS.get(what) or _REPLACEMENTS.get(what.partition(".")[0])
        if what in _SAFE_WITH_ARGUMENTS:
            given = next((len(call.args) for call in unit.calls if call.func is reference.node), 0)
            if given >= _SAFE_WITH_ARGUMENTS[what]:
                continue
            replacement = replacement or _REPLACEMENTS["time.time"]
        if replacement and what not in _HARMLESS:
            yield Hazard(source.place(reference.node), what, replacement)


def _replayed_references(unit: Unit, resolver: Resolver) -> list[Reference]:
    if unit not in _recorded:
        _recorded[unit] = _under_side_effect(unit, resolver)
    recorded = _recorded[unit]
    return [reference for reference in unit.references if reference.node not in recorded]


def _under_side_effect(unit: Unit, resolver: Resolver) -> set[ast.AST]:
    """The nodes that run only inside `side_effect`, which a replay skips."""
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
