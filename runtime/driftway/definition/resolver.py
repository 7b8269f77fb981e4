"""Resolving a name in the source to a library object or to a variable of the project.

Names are followed through import statements. An object's `__module__` is not used, because it
differs between releases of a library and is unavailable for imports inside a function.
"""

import ast
import importlib
import importlib.util
import sys
from collections.abc import Mapping
from dataclasses import dataclass, field
from types import FunctionType, ModuleType
from typing import Final

from driftway import workflow
from driftway.definition.live_objects import attributes, is_a, is_served
from driftway.definition.project import Project
from driftway.definition.sources import Namespace, Source
from driftway.definition.syntax import Assigned, Defined, Imported, Scope, dotted

MISSING: Final = object()

_WORKFLOW_API: Final = {
    id(value): f"{workflow.__name__}.{name}"
    for name in workflow.__all__
    if callable(value := getattr(workflow, name))
}

Attributes = tuple[str, ...]
_Visited = frozenset[tuple[Scope, str]]


@dataclass(frozen=True)
class Context:
    """The file that contains an expression, and the variables that its function closes over."""

    source: Source
    cells: Mapping[str, object] = field(default_factory=dict)


@dataclass(frozen=True)
class Library:
    """An object outside the project, such as `datetime.datetime.now`."""

    path: str

    @property
    def value(self) -> object:
        """The object, if it belongs to a module that is already imported."""
        module, _, name = self.path.rpartition(".")
        # A module can be an attribute of another without being its submodule.
        parent = sys.modules.get(module) or (Library(module).value if "." in module else None)
        return attributes(parent).get(name, MISSING) if is_a(parent, ModuleType) else MISSING


@dataclass(frozen=True)
class Variable:
    """A variable of the project, with the attributes that are read from it."""

    context: Context
    scope: Scope
    name: str
    attributes: Attributes
    bindings: tuple[Defined | Assigned, ...]
    value: object


Target = Library | Variable


class Resolver:
    """Resolves names for one project.

    Its `Scanner` owns it, and it caches the modules it imports.
    """

    def __init__(self, project: Project) -> None:
        self.project = project
        self._modules: dict[str, Namespace | None] = {}

    def resolve(self, context: Context, node: ast.AST) -> list[Target]:
        """Return what `a.b.c` can refer to.

        A name bound under `if` or `try` has several targets.
        """
        return self._expression(context, node, (), frozenset())

    def is_any(self, context: Context, node: ast.AST, *objects: object) -> bool:
        """Return whether the expression refers to one of these library objects."""
        return any(
            target.value is candidate
            for target in self.resolve(context, node)
            if isinstance(target, Library)
            for candidate in objects
        )

    def decorated(self, context: Context, node: ast.AST, *decorators: object) -> bool:
        return any(
            self.is_any(context, used.func if isinstance(used, ast.Call) else used, *decorators)
            for used in getattr(node, "decorator_list", ())
        )

    def _expression(
        self, context: Context, node: ast.AST, rest: Attributes, visited: _Visited
    ) -> list[Target]:
        chain = dotted(node)
        if chain is None:
            return []
        scope = context.source.syntax.owner(chain[0])
        return self._variable(context, scope, chain[0].id, chain[1] + rest, visited)

    def _variable(
        self, context: Context, scope: Scope, name: str, rest: Attributes, visited: _Visited
    ) -> list[Target]:
        source = context.source
        if scope.parent is None:
            context = Context(source)
        value = (context.cells if scope.parent else source.namespace).get(name, MISSING)
        if name in scope.rebound:
            value = MISSING  # A function reassigns it, so its current value proves nothing.
        unbound = Variable(context, scope, name, rest, (), value)
        if (scope, name) in visited:
            return [unbound]
        visited |= {(scope, name)}
        bindings = scope.bindings.get(name) or self._star_imports(source, name)
        targets: list[Target] = []
        own: list[Defined | Assigned] = []
        for binding in bindings:
            if isinstance(binding, Imported):
                path = (binding.attribute, *rest) if binding.attribute else rest
                module = _absolute(binding.module, source)
                targets += self._member(module, path, visited, unbound)
            elif (
                isinstance(binding, Assigned)
                and binding.exact
                and binding.value is not None
                and dotted(binding.value)
                and len(bindings) == 1
                and name not in scope.rebound
            ):
                targets += self._expression(context, binding.value, rest, visited)
            else:
                own.append(binding)
        if own:
            return [*targets, Variable(context, scope, name, rest, tuple(own), value)]
        if not bindings or (len(bindings) == 1 and self._was_rebound(targets, value, rest)):
            # The name was bound outside this file, for example by an earlier notebook cell.
            if is_a(value, ModuleType):
                return self._member(value.__name__, rest, visited, unbound)
            if id(value) in _WORKFLOW_API:
                return [Library(".".join((_WORKFLOW_API[id(value)], *rest)))]
            return [unbound]
        return targets

    def _was_rebound(self, targets: list[Target], value: object, rest: Attributes) -> bool:
        """Return whether an imported or aliased name has since been bound to other code."""
        if not is_served(value) and not (
            is_a(value, FunctionType) and self.project.owns_loaded(value.__globals__)
        ):
            return False
        return not any(
            isinstance(target, Library) or (target.value is value and target.attributes == rest)
            for target in targets
        )

    def _star_imports(self, source: Source, name: str) -> list[Imported]:
        for module in reversed(source.syntax.stars):
            exported = attributes(sys.modules.get(_absolute(module, source)))
            if name in exported and exported[name] is source.namespace.get(name, MISSING):
                return [Imported(module, name)]
        return []

    def _member(
        self, module: str, path: Attributes, visited: _Visited, origin: Variable
    ) -> list[Target]:
        namespace = self._project_globals(module)
        if namespace is None:
            return [Library(".".join((module, *path)))]
        if not path:
            return [Variable(origin.context, origin.scope, "(module)", (), (), MISSING)]
        name, rest = path[0], path[1:]
        submodule = f"{module}.{name}"
        if namespace.get("__file__") is None and "__path__" in namespace:
            return self._member(submodule, rest, visited, origin)
        source = Source.of(namespace)
        top = source.syntax.top
        bound = name in namespace or (name in top.bindings and (top, name) not in visited)
        is_submodule = attributes(namespace.get(name)).get("__name__") == submodule
        if "__path__" in namespace and (
            is_submodule or (not bound and self._project_globals(submodule))
        ):
            return self._member(submodule, rest, visited, origin)
        return self._variable(Context(source), top, name, rest, visited)

    def _project_globals(self, module: str) -> Namespace | None:
        """Return the globals of a project module or a namespace package, or None for a library."""
        if module not in self._modules:
            self._modules[module] = self._import(module)
        return self._modules[module]

    def _import(self, module: str) -> Namespace | None:
        """Import a module that the project imports lazily. Never import a library."""
        if sys.modules.get(module) is not None:
            namespace = attributes(sys.modules[module])
            if namespace.get("__file__") is None:
                return namespace if "__path__" in namespace else None
            return namespace if self.project.owns_loaded(namespace) else None
        parent = module.rpartition(".")[0]
        if module.startswith(".") or (parent and self._project_globals(parent) is None):
            return None
        try:
            spec = importlib.util.find_spec(module)
        except (Exception, SystemExit):  # It imports the parent, which can raise anything.
            return None
        if spec is None:
            return None
        if spec.origin and not (spec.has_location and self.project.owns(module, spec.origin)):
            return None
        try:
            return vars(importlib.import_module(module))
        except SyntaxError:
            return None
        except (Exception, SystemExit):
            # The code may never import it, or may catch this. Its source still counts.
            return vars(importlib.util.module_from_spec(spec))


def _absolute(module: str, source: Source) -> str:
    try:
        return importlib.util.resolve_name(module, source.namespace.get("__package__"))
    except ImportError:
        return module
