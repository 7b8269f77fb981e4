"""Finding all the code of the project that a workflow class can reach."""

from __future__ import annotations

import ast
import hashlib
import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from types import FunctionType
from typing import Any

from driftway.definition.class_statements import home_of, statements_of
from driftway.definition.live_objects import (
    activity_methods,
    attributes,
    cells,
    code_in,
    held_activities,
    is_a,
    is_served,
    methods,
)
from driftway.definition.outline import local_path, name_token
from driftway.definition.project import Project
from driftway.definition.resolver import MISSING, Context, Library, Resolver, Target, Variable
from driftway.definition.sources import Source
from driftway.definition.syntax import Code, Defined, Statement, dotted
from driftway.workflow import Activity, activity


@dataclass(eq=False)
class Reach:
    """The code that one name, or the members of one class, lead to."""

    token: str = ""
    """The text that represents the name in the fingerprint."""
    named: list[Unit] = field(default_factory=list)
    """The functions or classes that the name itself refers to."""
    held: list[Unit] = field(default_factory=list)
    """Code inside the name's value, such as the entries of a table or a decorator's wrapper."""
    builders: list[Unit] = field(default_factory=list)
    """Code that ran at import to build the name's value."""
    served: list[Any] = field(default_factory=list)
    """The activities and workflow classes that it leads to."""

    @property
    def units(self) -> list[Unit]:
        return [*self.named, *self.held, *self.builders]


@dataclass(frozen=True)
class Reference:
    """One use, inside a unit, of a name that is defined outside it."""

    node: ast.expr
    targets: list[Target]
    reach: Reach


@dataclass(eq=False)
class Unit:
    """One function, class or lambda. The scanner fills it in when a workflow first reaches it."""

    context: Context
    node: Code
    cls: type | None
    digest: str = ""
    references: list[Reference] = field(default_factory=list)
    calls: list[ast.Call] = field(default_factory=list)
    members: Reach = field(default_factory=Reach)
    parts: list[Any] = field(default_factory=list)
    """A cache for `hazards`, which splits the unit into fragments."""

    def inside(self, nodes: set[Code]) -> bool:
        """Return whether this unit is nested in one of `nodes`, as a closure is in its factory."""
        scope = self.context.source.syntax.inner[self.node].parent
        while scope is not None and scope.node not in nodes:
            scope = scope.parent
        return scope is not None


class Scanner:
    """Scans the workflows of one project, for `define`.

    It owns the project's resolver and caches each unit, so a shared helper is analyzed once.
    """

    def __init__(self, project: Project) -> None:
        self.project = project
        self.resolver = Resolver(project)
        self._units: dict[object, Unit] = {}
        self._classes: dict[type, list[Unit]] = {}
        self._owned: dict[type, bool] = {}
        self._reaches: dict[object, Reach] = {}

    def cover(self, roots: Iterable[Unit]) -> list[Unit]:
        """Return the roots and every unit that they reach."""
        covered = list(dict.fromkeys(roots))
        seen = set(covered)
        for unit in covered:
            if not unit.digest:
                self._fill(unit)
            for reach in (unit.members, *(reference.reach for reference in unit.references)):
                for other in reach.units:
                    if other not in seen:
                        seen.add(other)
                        covered.append(other)
        return covered

    def owns(self, cls: type) -> bool:
        """Return whether the class belongs to the project and not to a library."""
        if cls not in self._owned:
            module = sys.modules.get(cls.__module__)
            self._owned[cls] = self.project.owns_loaded(
                home_of(cls) if module is None else attributes(module)
            )
        return self._owned[cls]

    def class_units(self, cls: type) -> list[Unit]:
        if cls not in self._classes:
            found = statements_of(cls)
            self._classes[cls] = [self._class_unit(cls, source, node) for source, node in found]
        return self._classes[cls]

    def _class_unit(self, cls: type, source: Source, node: ast.ClassDef) -> Unit:
        closed: dict[str, object] = {}
        for method in methods(cls):
            if _is_defined_in(method, source, node):
                closed |= cells(method)
        return self._unit(Context(source, closed), node, cls)

    def _unit(self, context: Context, node: Code, cls: type | None = None) -> Unit:
        key = node, id(cls), _cells_key(context)
        if key not in self._units:
            self._units[key] = Unit(context, node, cls)
        return self._units[key]

    def _fill(self, unit: Unit) -> None:
        text = "".join(self._text(unit, unit.node, unit.cls))
        if unit.cls is not None:
            self._add_members(unit, unit.cls)
        unit.digest = hashlib.sha256(text.encode()).hexdigest()

    def _text(self, unit: Unit, node: Code, cls: object) -> Iterator[str]:
        outline = unit.context.source.outline(node)
        unit.calls += outline.calls
        for part in outline.parts:
            if isinstance(part, str):
                yield part
            elif isinstance(part, Statement):
                member = vars(cls).get(part.name) if is_a(cls, type) else None
                if is_served(member) or self.resolver.decorated(unit.context, part, activity):
                    yield f"<served {part.name}>"
                else:
                    yield from self._text(unit, part, member)
            elif local := local_path(part, unit.node, unit.context.source.syntax):
                yield name_token(local)
            else:
                targets = self.resolver.resolve(unit.context, part)
                reach = self._reach_all(targets)
                unit.references.append(Reference(part, targets, reach))
                yield reach.token

    def _add_members(self, unit: Unit, cls: type) -> None:
        """Add what only the live class shows: computed bases, attached methods, filled tables."""
        for base in cls.__mro__[1:]:
            if self.owns(base):
                unit.members.held += self.class_units(base)
        source = unit.context.source
        written = source.syntax.inner[unit.node].bindings
        for name, member in list(vars(cls).items()):
            if name in written or is_a(member, FunctionType):
                for found in code_in(member, self.owns):
                    if not (is_a(found, FunctionType) and _is_defined_in(found, source, unit.node)):
                        self._add_held(unit.members, found)

    def _reach_all(self, targets: list[Target]) -> Reach:
        reaches = [self._reach(target) for target in targets]
        if len(reaches) == 1:
            return reaches[0]
        merged = Reach("|".join(sorted({reach.token for reach in reaches})))
        for reach in reaches:
            merged.named += reach.named
            merged.held += reach.held
            merged.builders += reach.builders
            merged.served += reach.served
        return merged

    def _reach(self, target: Target) -> Reach:
        if isinstance(target, Library):
            path = target.path
            served: list[object] = []
            while path:  # `charge.options` reaches `charge`.
                found = Library(path).value
                served += [found] if is_served(found) else held_activities(found)
                path = path.rpartition(".")[0]
            return Reach(f"<library {target.path}>", served=served)
        value, rest = target.value, target.attributes
        if held := held_activities(value):
            # The functions that it was built from, such as an agent's tools, run in its activities.
            return Reach(name_token(".".join((target.name, *rest))), served=[*held])
        if rest and (method := activity_methods(value).get(rest[0])):
            # The object's other code runs in the activity, so it is no part of the workflow.
            value, rest = method, rest[1:]
        if is_served(value):
            return Reach(f"<served {'.'.join((_served_name(value), *rest))}>", served=[value])
        reach = self._variable(target)
        token = name_token(".".join((target.name, *rest)))
        return Reach(token, reach.named, reach.held, reach.builders, reach.served)

    def _variable(self, variable: Variable) -> Reach:
        context = variable.context
        key = variable.scope, variable.name, id(variable.value), _cells_key(context)
        if key not in self._reaches:
            self._reaches[key] = reach = Reach()
            self._add_value(reach, variable)
            self._add_origins(reach, variable)
        return self._reaches[key]

    def _add_value(self, reach: Reach, variable: Variable) -> None:
        context, value = variable.context, variable.value
        defined = [binding.node for binding in variable.bindings if isinstance(binding, Defined)]
        match defined:
            case [ast.ClassDef() as node] if (
                is_a(value, type)
                and value.__qualname__ == context.source.syntax.inner[node].qualname
            ):
                reach.named.append(self._class_unit(value, context.source, node))
                return
        if value is not MISSING:
            for found in code_in(value, self.owns):
                self._add_held(reach, found)
        running = {unit.node: unit for unit in reach.held if unit.node in defined}
        closed_over = variable.scope.parent is not None
        if not variable.bindings or (closed_over and (running or not defined)):
            # A closure variable has one known value, whichever branch defined it.
            reach.named += running.values() or self.units_of(value)
            return
        # Hash every branch, so that the fingerprint is the same on any platform and environment.
        reach.named += [
            running.get(node) or self._unit(context, node)
            for node in defined
            if not self.resolver.decorated(context, node, activity)
        ]

    def _add_origins(self, reach: Reach, variable: Variable) -> None:
        """Add the code named in the assignments to a variable, and to the variables they name."""
        pending = [variable]
        seen = {(variable.scope, variable.name)}
        built: set[tuple[object, str]] = set()
        while pending:
            current = pending.pop()
            context = current.context
            for binding in current.bindings:
                if isinstance(binding, Defined) or binding.value is None:
                    continue
                for node, called in self._names_in(context, binding.value):
                    if isinstance(node, ast.Lambda):
                        reach.held.append(self._unit(context, node))
                        continue
                    for target in self.resolver.resolve(context, node):
                        if (
                            isinstance(target, Library)
                            or is_served(target.value)
                            or held_activities(target.value)
                        ):
                            reach.served += self._reach(target).served
                            continue
                        part = Reach()
                        self._add_value(part, target)
                        at_import = called or (current.scope, current.name) in built
                        (reach.builders if at_import else reach.held).extend(part.units)
                        reach.served += part.served
                        if (key := (target.scope, target.name)) not in seen:
                            seen.add(key)
                            built.update([key] if at_import else [])
                            pending.append(target)

    def _names_in(self, context: Context, value: ast.expr) -> Iterator[tuple[ast.expr, bool]]:
        """Yield the names and lambdas in an expression, each with whether it is called there."""
        pending: list[ast.AST] = [value]
        called: set[ast.AST] = set()
        while pending:
            node = pending.pop()
            if isinstance(node, ast.Lambda) or (isinstance(node, ast.expr) and dotted(node)):
                yield node, node in called
                continue
            if isinstance(node, ast.Call):
                maker = node.func.func if isinstance(node.func, ast.Call) else node.func
                if self.resolver.is_any(context, maker, activity):
                    continue
                called.add(node.func)
            pending.extend(ast.iter_child_nodes(node))

    def _add_held(self, reach: Reach, found: object) -> None:
        if is_served(found):
            reach.served.append(found)
        else:
            reach.held += self.units_of(found)

    def units_of(self, value: object) -> list[Unit]:
        """Return the code of a function or class, if it belongs to the project."""
        if is_a(value, type):
            return self.class_units(value) if self.owns(value) else []
        if not is_a(value, FunctionType) or not self.project.owns_loaded(value.__globals__):
            return []
        context = Context(Source.of(value.__globals__, value.__code__), cells(value))
        return [
            self._unit(context, node)
            for node in context.source.find(value.__code__)
            if not self.resolver.decorated(context, node, activity)
        ]


def _cells_key(context: Context) -> frozenset[tuple[str, int]]:
    return frozenset((name, id(value)) for name, value in context.cells.items())


def _served_name(value: Any) -> str:
    return str(value.name if is_a(value, Activity) else value.workflow_name)


def _is_defined_in(function: FunctionType, source: Source, node: Code) -> bool:
    return function.__globals__ is source.namespace and any(
        source.syntax.nested(found, node) for found in source.find(function.__code__)
    )
