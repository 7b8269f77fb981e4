"""Parsing one file, and indexing its scopes and the bindings of each name."""

from __future__ import annotations

import ast
import warnings
from dataclasses import dataclass, field
from functools import cached_property

Function = ast.FunctionDef | ast.AsyncFunctionDef
Statement = Function | ast.ClassDef
Code = Statement | ast.Lambda
_Comprehension = ast.ListComp | ast.SetComp | ast.DictComp | ast.GeneratorExp


@dataclass(frozen=True)
class Defined:
    """A `def` or `class` statement."""

    node: Statement


@dataclass(frozen=True)
class Imported:
    module: str
    """With its leading dots, if relative."""
    attribute: str | None


@dataclass(frozen=True)
class Assigned:
    value: ast.expr | None
    """The expression that the value comes from, if the source shows one."""
    exact: bool = False
    """True for `name = value`; False where the name gets a part of it, as in a `for`."""


Binding = Defined | Imported | Assigned


@dataclass(eq=False)
class Scope:
    """A module, class, function or comprehension, with the names that it binds."""

    node: ast.AST
    parent: Scope | None
    bindings: dict[str, list[Binding]] = field(default_factory=dict)
    bound_from: dict[str, tuple[int, int]] = field(default_factory=dict)
    """Where each name's first binding ends. Before that, a class body sees the outer name."""
    declared: dict[str, ast.Global | ast.Nonlocal] = field(default_factory=dict)
    rebound: set[str] = field(default_factory=set)
    """Names that some function assigns through `global` or `nonlocal`."""

    def within(self, node: ast.AST) -> bool:
        return self.node is node or (self.parent is not None and self.parent.within(node))

    @property
    def qualname(self) -> str:
        name: str = getattr(self.node, "name", "")
        if self.parent is None or self.parent.parent is None:
            return name
        joint = "." if isinstance(self.parent.node, ast.ClassDef) else ".<locals>."
        return self.parent.qualname + joint + name


def dotted(node: ast.AST) -> tuple[ast.Name, tuple[str, ...]] | None:
    """Split `a.b.c` into the name and its attributes. None for any other expression."""
    attributes: list[str] = []
    while isinstance(node, ast.Attribute):
        attributes.append(node.attr)
        node = node.value
    return (node, tuple(reversed(attributes))) if isinstance(node, ast.Name) else None


def last_name(node: ast.AST) -> str | None:
    """Return `c` for both `c` and `a.b.c`, or None for any other expression."""
    if isinstance(node, ast.Attribute):
        return node.attr
    return node.id if isinstance(node, ast.Name) else None


class Syntax:
    """A file's syntax tree, with indexes of its scopes, classes and functions."""

    def __init__(self, text: str | bytes, filename: str) -> None:
        with warnings.catch_warnings(action="ignore"):  # The import has already shown them.
            self.tree = ast.parse(text, filename)
        self.top = Scope(self.tree, None)
        self.stars: list[str] = []
        self.inner: dict[ast.AST, Scope] = {}
        """The scope that each function, class and lambda opens."""
        self.around: dict[ast.AST, Scope] = {}
        """The scope that contains each name and call."""
        self.annotations: set[ast.AST] = set()
        """Every node of a type annotation."""
        self.classes: dict[str, list[ast.ClassDef]] = {}
        self.functions: dict[tuple[str, int], list[Code]] = {}
        """By `co_name` and `co_firstlineno`."""
        self._statements = set(self.tree.body)
        # No recursion: a long chain of `+` or `elif` is deeper than the interpreter's stack.
        pending: list[tuple[ast.AST, Scope]] = [(self.tree, self.top)]
        while pending:
            pending.extend(reversed(self._visit(*pending.pop())))

    @cached_property
    def parents(self) -> dict[ast.AST, ast.AST]:
        return {child: node for node in ast.walk(self.tree) for child in ast.iter_child_nodes(node)}

    def owner(self, name: ast.Name) -> Scope:
        """Return the scope whose variable this name reads.

        Builtins belong to the module's scope.
        """
        start = scope = self.around[name]
        while scope.parent is not None:
            is_class = isinstance(scope.node, ast.ClassDef)
            if scope is start or not is_class:
                if isinstance(scope.declared.get(name.id), ast.Global):
                    return self.top
                if name.id in scope.bindings and (
                    not is_class or scope.bound_from[name.id] <= (name.lineno, name.col_offset)
                ):
                    return scope
            scope = scope.parent
        return scope

    def nested(self, node: Code, outer: Code) -> bool:
        return node is not outer and self.inner[node].within(outer)

    def _visit(self, node: ast.AST, scope: Scope) -> list[tuple[ast.AST, Scope]]:
        """Index one node, and return its children, each with the scope it runs in."""
        if isinstance(node, ast.Name):
            self.around[node] = scope
            return []
        if isinstance(node, Code):
            return self._open(node, scope)
        if isinstance(node, _Comprehension):
            inner = Scope(node, scope)
            children: list[tuple[ast.AST, Scope]] = []
            for clause in node.generators:
                self._assign(inner, clause.target, None, node)
                children.append((clause.iter, inner if children else scope))
                children += [(part, inner) for part in (clause.target, *clause.ifs)]
            parts = (part for part in ast.iter_child_nodes(node) if isinstance(part, ast.expr))
            return children + [(part, inner) for part in parts]
        if isinstance(node, ast.Call):
            self.around[node] = scope
        else:
            self._note_bindings(node, scope)
        return [(child, scope) for child in ast.iter_child_nodes(node)]

    def _open(self, node: Code, scope: Scope) -> list[tuple[ast.AST, Scope]]:
        inner = self.inner[node] = Scope(node, scope)
        if isinstance(node, ast.Lambda):
            self.functions.setdefault(("<lambda>", node.lineno), []).append(node)
        else:
            self._bind(scope, node.name, Defined(node), node, final=node in self._statements)
        if isinstance(node, ast.ClassDef):
            self.classes.setdefault(inner.qualname, []).append(node)
        else:
            args = node.args
            for arg in (*args.posonlyargs, *args.args, args.vararg, *args.kwonlyargs, args.kwarg):
                if arg is not None:
                    self._bind(inner, arg.arg, Assigned(None), arg)
                    arg.annotation = arg.annotation and self._annotation(arg.annotation)
        if isinstance(node, Function):
            node.returns = node.returns and self._annotation(node.returns)
            first = node.decorator_list[0] if node.decorator_list else node
            self.functions.setdefault((node.name, first.lineno), []).append(node)
        body = {node.body} if isinstance(node, ast.Lambda) else set(node.body)
        return [(part, inner if part in body else scope) for part in ast.iter_child_nodes(node)]

    def _note_bindings(self, node: ast.AST, scope: Scope) -> None:
        match node:
            case ast.Assign():
                for target in node.targets:
                    self._assign(scope, target, node.value, node, exact=True)
            case ast.AnnAssign():
                node.annotation = self._annotation(node.annotation)
                if node.value is not None or isinstance(scope.node, Function):
                    self._assign(scope, node.target, node.value, node, exact=True)
            case ast.AugAssign():
                self._assign(scope, node.target, node.value, node)
            case ast.For() | ast.AsyncFor():
                self._assign(scope, node.target, node.iter, node.iter)
            case ast.withitem(optional_vars=ast.expr() as target):
                self._assign(scope, target, node.context_expr, target)
            case ast.NamedExpr():
                while isinstance(scope.node, _Comprehension) and scope.parent is not None:
                    scope = scope.parent
                self._assign(scope, node.target, node.value, node)
            case (
                ast.ExceptHandler(name=str(name))
                | ast.MatchAs(name=str(name))
                | ast.MatchStar(name=str(name))
                | ast.MatchMapping(rest=str(name))
            ):
                self._bind(scope, name, Assigned(None), node)
            case ast.Global() | ast.Nonlocal() if scope.parent is not None:
                scope.declared.update(dict.fromkeys(node.names, node))
            case ast.Import() | ast.ImportFrom():
                self._import(node, scope)
            case _ if type(node).__name__ == "TypeAlias":  # Python 3.12 and later
                fields = dict(ast.iter_fields(node))
                self._assign(scope, fields["name"], fields["value"], node)

    def _import(self, node: ast.Import | ast.ImportFrom, scope: Scope) -> None:
        for alias in node.names:
            if isinstance(node, ast.Import):
                module = alias.name if alias.asname else alias.name.partition(".")[0]
                name, binding = alias.asname or module, Imported(module, None)
            else:
                module = "." * node.level + (node.module or "")
                name, binding = alias.asname or alias.name, Imported(module, alias.name)
            if name == "*":
                self.stars.append(module)
            else:
                self._bind(scope, name, binding, node, final=node in self._statements)

    def _assign(
        self,
        scope: Scope,
        target: ast.expr,
        value: ast.expr | None,
        at: ast.AST,
        *,
        exact: bool = False,
    ) -> None:
        match target:
            case ast.Name():
                self._bind(scope, target.id, Assigned(value, exact), at)
            case ast.Starred():
                self._assign(scope, target.value, value, at)
            case ast.Tuple(elts=names) | ast.List(elts=names):
                values = value.elts if isinstance(value, ast.Tuple | ast.List) else []
                paired = exact and len(names) == len(values)
                paired &= not any(isinstance(part, ast.Starred) for part in (*names, *values))
                for index, name in enumerate(names):
                    self._assign(scope, name, values[index] if paired else value, at, exact=paired)

    def _bind(
        self, scope: Scope, name: str, binding: Binding, at: ast.AST, *, final: bool = False
    ) -> None:
        """Record a binding. A `final` one always runs at import, so it hides the earlier ones."""
        if declaration := scope.declared.get(name):
            while scope.parent is not None:
                scope = scope.parent
                if isinstance(declaration, ast.Nonlocal) and isinstance(scope.node, Function):
                    break
            scope.rebound.add(name)
            if not isinstance(binding, Imported):
                return
        bindings = scope.bindings.setdefault(name, [])
        if final:
            bindings.clear()
        if binding not in bindings:
            bindings.append(binding)
        end = getattr(at, "end_lineno", 0), getattr(at, "end_col_offset", 0)
        scope.bound_from.setdefault(name, end)

    def _annotation(self, node: ast.expr) -> ast.expr:
        node = _unquote(node)
        self.annotations.update(ast.walk(node))
        return node


def _unquote(node: ast.expr) -> ast.expr:
    """Parse the quoted parts of an annotation, so that `"Order"` reaches the class as well."""
    match node:
        case ast.Constant(value=str(text)):
            try:
                parsed = ast.parse(f"({text})", mode="eval").body
            except (SyntaxError, ValueError):
                return node
            for part in ast.walk(parsed):
                ast.copy_location(part, node)
            return _unquote(parsed)
        case ast.Subscript(slice=ast.Tuple(elts=[first, *_]) as arguments) if (
            last_name(node.value) == "Annotated"
        ):
            arguments.elts[0] = _unquote(first)
        case ast.Subscript() if last_name(node.value) != "Literal":
            node.slice = _unquote(node.slice)
        case ast.Tuple() | ast.List():
            node.elts = [_unquote(part) for part in node.elts]
        case ast.BinOp():
            node.left, node.right = _unquote(node.left), _unquote(node.right)
    return node
