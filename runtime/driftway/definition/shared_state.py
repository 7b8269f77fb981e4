"""State that the runs of one process would share: finding where workflow code changes it."""

import ast
import asyncio
import itertools
import random
from collections import deque
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from types import FunctionType, SimpleNamespace
from typing import Any, Final

from driftway.definition.class_attributes import is_mutable
from driftway.definition.live_objects import attributes, is_a
from driftway.definition.resolver import MISSING, Context, Library, Resolver, Variable
from driftway.definition.scanner import Reference, Unit
from driftway.definition.sources import Source
from driftway.definition.syntax import Assigned, Function, Scope, Syntax, dotted, last_name
from driftway.workflow import Workflow

PRIMITIVES: Final = (
    *(asyncio.Lock, asyncio.Semaphore, asyncio.Event),
    *(asyncio.Condition, asyncio.Queue, asyncio.Barrier),
)
_CONTAINERS: Final = (list, dict, set, deque, bytearray)
_MUTATORS: Final = frozenset(
    {
        *("append", "appendleft", "extend", "extendleft", "insert", "sort", "reverse", "rotate"),
        *("pop", "popleft", "popitem", "remove", "discard", "clear", "move_to_end"),
        *("add", "update", "setdefault", "subtract", "__setitem__", "__delitem__"),
        *("difference_update", "intersection_update", "symmetric_difference_update"),
    }
)
_MUTATING_FUNCTIONS: Final = frozenset(
    {"heappush", "heappop", "heapify", "heapreplace", "heappushpop", "insort", "shuffle"}
)
_CONTAINER_NAMES: Final = frozenset(
    {"list", "dict", "set", "deque", "bytearray", "defaultdict", "OrderedDict", "Counter"}
)
_SAMPLE: Final = 100

_ON_SELF = "Keep the value on `self`, or in a database through an activity"
_FRESH_DEFAULT = "Default to None, and make the value in the function"
OWN_PRIMITIVE = "Make it in __init__ or handle. To limit work across runs, use a queue limit"


@dataclass(frozen=True)
class Write:
    """A place where workflow code changes, or waits on, an object that outlives the run."""

    context: Context
    node: ast.expr
    what: str
    cure: str


def _is_any(value: object, kinds: tuple[type, ...]) -> bool:
    return issubclass(type(value), kinds)


def _items(values: list[Any]) -> list[Any]:
    """Some of what is in these containers. An empty one may come to hold containers."""
    found: list[Any] = []
    for value in values:
        if is_a(value, dict):
            found += list(itertools.islice(dict.values(value), _SAMPLE)) or [[]]
        elif type(value) in (list, tuple, deque):
            found += list(itertools.islice(value, _SAMPLE)) or [[]]
    return found[:_SAMPLE]


def _member(value: object, name: str) -> object:
    """An attribute, found without running any of the object's code."""
    classes: Any = value.__mro__ if is_a(value, type) else type(value).__mro__
    for namespace in (attributes(value), *map(vars, classes)):
        if name in namespace:
            return namespace[name]
    return MISSING


class Writes:
    """Follows shared objects through the project's code, to where they change."""

    def __init__(self, resolver: Resolver) -> None:
        self._resolver = resolver
        self._followed: set[tuple[ast.AST, type]] = set()

    def at_reference(self, context: Context, reference: Reference) -> Iterator[Write]:
        """The writes that start from a name of a module."""
        node = reference.node
        chain = dotted(node)
        assert chain is not None
        # The shortest prefix that is a variable: `stock` in `stock.items`, `lib.TABLE` in its own.
        prefix: ast.AST = chain[0]
        while isinstance(prefix, ast.Name | ast.Attribute):
            for target in self._resolver.resolve(context, prefix):
                if isinstance(target, Library):
                    if _is_any(target.value, PRIMITIVES):
                        yield from self._follow(context, prefix, [target.value], _ON_SELF)
                elif target.scope.parent is None and target.name != "(module)":
                    yield from self._at_variable(context, prefix, target)
                    return
            if prefix is node:
                return
            prefix = context.source.syntax.parents[prefix]

    def _at_variable(self, context: Context, node: ast.expr, variable: Variable) -> Iterator[Write]:
        value = variable.context.source.namespace.get(variable.name, MISSING)
        for name in variable.attributes:
            value = _member(value, name)
        if value is not MISSING:
            yield from self._follow(context, node, [value], _ON_SELF)

    def at_node(self, unit: Unit, node: ast.AST) -> Iterator[Write]:
        """The writes that start from `global`, a parameter's default, `cls` or `type(self)`."""
        context, syntax = unit.context, unit.context.source.syntax
        match node:
            case ast.Name(ctx=ast.Store() | ast.Del()):
                if isinstance(syntax.around[node].declared.get(node.id), ast.Global):
                    yield Write(context, node, f"The global {node.id}", _ON_SELF)
            case ast.Attribute(ctx=ast.Store() | ast.Del(), value=ast.Name()):
                owners = self._resolver.resolve(context, node.value)
                if any(isinstance(one, Variable) and one.name == "(module)" for one in owners):
                    yield Write(context, node, ast.unparse(node), _ON_SELF)
            case (
                ast.Call(func=ast.Name(id="type"), args=[ast.Name(id="self")])
                | ast.Attribute(value=ast.Name(id="self"), attr="__class__")
            ) if unit.cls is not None:
                yield from self._follow(context, node, [unit.cls], _ON_SELF)
            case ast.Attribute(value=ast.Name(id="self"), ctx=ast.Load()) if unit.cls is not None:
                value = _member(unit.cls, node.attr)
                copied = issubclass(unit.cls, Workflow) and is_mutable(value)
                if not (
                    copied
                    or _is_constant(value)
                    or hasattr(type(value), "__get__")
                    or _is_assigned(node.attr, syntax)
                ):
                    yield from self._follow(context, node, [value], "Make the value in __init__")
            case ast.FunctionDef() | ast.AsyncFunctionDef():
                scope = syntax.inner[node]
                if unit.cls and "classmethod" in map(last_name, node.decorator_list):
                    for first in (*node.args.posonlyargs, *node.args.args)[:1]:
                        yield from self._follow_name(
                            context, scope, first.arg, [unit.cls], _ON_SELF
                        )
                if not _is_in_function(scope):
                    yield from self._at_defaults(context, node, scope)

    def _at_defaults(self, context: Context, node: Function, scope: Scope) -> Iterator[Write]:
        args = node.args
        positional = reversed([*args.posonlyargs, *args.args])
        for arg, default in (
            *zip(positional, reversed(args.defaults), strict=False),
            *zip(args.kwonlyargs, args.kw_defaults, strict=True),
        ):
            value: object = None
            match default:
                case ast.List() | ast.ListComp() | ast.Set() | ast.Dict() | ast.DictComp():
                    value = []
                case ast.Call() if self._resolver.is_any(context, default.func, *PRIMITIVES):
                    yield Write(context, default, f"The default of {arg.arg}", OWN_PRIMITIVE)
                case ast.Call() if last_name(default.func) in _CONTAINER_NAMES:
                    value = []
                case ast.Call():
                    value = SimpleNamespace()  # Some object, whose attributes could be assigned.
                case ast.Name() | ast.Attribute():
                    targets = self._resolver.resolve(context, default)
                    value = next((t.value for t in targets if isinstance(t, Variable)), None)
            if not _is_constant(value):
                yield from self._follow_name(context, scope, arg.arg, [value], _FRESH_DEFAULT)

    def _follow(
        self, context: Context, node: ast.expr, values: list[Any], cure: str
    ) -> Iterator[Write]:
        """`node` evaluates to one of `values`, which are shared. See what is done with it."""
        values = [value for value in values if not _is_constant(value)]
        if not values or (node, type(values[0])) in self._followed:
            return
        self._followed.add((node, type(values[0])))
        parents = context.source.syntax.parents
        parent = parents.get(node)
        mutable = any(_is_any(value, _CONTAINERS) for value in values)

        def write(cure: str = cure) -> Write:
            return Write(context, node, ast.unparse(node), cure)

        if any(_is_any(value, PRIMITIVES) for value in values):
            yield write(OWN_PRIMITIVE)
            return
        match parent:
            case ast.Attribute(ctx=ast.Store() | ast.Del()):
                yield Write(context, parent, ast.unparse(parent), cure)
            case ast.Subscript(ctx=ast.Store() | ast.Del()) if parent.value is node and mutable:
                yield write()
            case ast.Subscript(ctx=ast.Load()) if parent.value is node:
                if not isinstance(parent.slice, ast.Slice):
                    yield from self._follow(context, parent, _items(values), cure)
            case ast.Attribute(attr=name):
                call = parents.get(parent)
                if not (isinstance(call, ast.Call) and call.func is parent):
                    members = [_member(value, name) for value in values]
                    yield from self._follow(context, parent, members, cure)
                elif (mutable and name in _MUTATORS) or type(values[0]) is random.Random:
                    yield write()
                elif mutable and name == "get":
                    yield from self._follow(context, call, _items(values), cure)
                elif mutable and name == "values":
                    yield from self._follow(context, call, [tuple(_items(values))], cure)
                elif not is_a(values[0], type):
                    yield from self._follow_call(_member(values[0], name), 0, values[:1], cure)
            case ast.BoolOp() | ast.IfExp() if node is not getattr(parent, "test", None):
                yield from self._follow(context, parent, values, cure)
            case ast.Assign(targets=[target]) | ast.AnnAssign(target=target) if (
                parent.value is node
            ):
                yield from self._follow_alias(context, target, values, cure)
            case ast.For(target=ast.Name() as target) if parent.iter is node:
                if not is_a(values[0], dict):
                    yield from self._follow_alias(context, target, _items(values), cure)
            case ast.Call() | ast.keyword() if node is not getattr(parent, "func", None):
                call = parent if isinstance(parent, ast.Call) else parents[parent]
                if not isinstance(call, ast.Call):
                    return
                called = last_name(call.func)
                if (mutable and called in _MUTATING_FUNCTIONS) or called in ("setattr", "delattr"):
                    yield from [write()] if call.args[:1] == [node] else []
                elif called == "next" and hasattr(type(values[0]), "__next__"):
                    yield write()
                yield from self._follow_argument(context, call, node, values, cure)
            case ast.Return():
                function = _enclosing(parent, Function, parents)
                for call in parents:
                    if isinstance(call, ast.Call) and _may_call(call, function, parents):
                        yield from self._follow(context, call, values, cure)

    def _follow_argument(
        self, context: Context, call: ast.Call, node: ast.expr, values: list[Any], cure: str
    ) -> Iterator[Write]:
        syntax = context.source.syntax
        keyword = next((given.arg for given in call.keywords if given.value is node), None)
        if keyword is None and node not in call.args:
            return
        index = 0 if keyword else call.args.index(node)
        for callee in self._resolver.resolve(context, call.func):
            if isinstance(callee, Variable) and not callee.attributes:
                function, skipped = callee.value, 0
                if is_a(function, type):
                    function, skipped = _member(function, "__init__"), 1
                yield from self._follow_call(function, keyword or index + skipped, values, cure)
        holder = _enclosing(call, ast.ClassDef, syntax.parents)
        for method in holder.body if holder else ():
            if isinstance(method, Function) and _may_call(call, method, syntax.parents):
                is_static = "staticmethod" in map(last_name, method.decorator_list)
                names = [arg.arg for arg in (*method.args.posonlyargs, *method.args.args)]
                for name in [keyword] if keyword else names[index + (not is_static) :][:1]:
                    yield from self._follow_name(context, syntax.inner[method], name, values, cure)

    def _follow_call(
        self, function: object, parameter: str | int, values: list[Any], cure: str
    ) -> Iterator[Write]:
        project = self._resolver.project
        if not is_a(function, FunctionType) or not project.owns_loaded(function.__globals__):
            return
        code = function.__code__
        names = code.co_varnames[: code.co_argcount]
        if isinstance(parameter, int):
            parameter = names[parameter] if parameter < len(names) else ""
        source = Source.of(function.__globals__, code)
        for node in source.find(code):
            scope = source.syntax.inner[node]
            yield from self._follow_name(Context(source), scope, parameter, values, cure)

    def _follow_alias(
        self, context: Context, target: ast.expr, values: list[Any], cure: str
    ) -> Iterator[Write]:
        syntax = context.source.syntax
        match target:
            case ast.Name() if isinstance((scope := syntax.owner(target)).node, Function):
                yield from self._follow_name(context, scope, target.id, values, cure)
            case ast.Attribute(value=ast.Name(id="self") as owner):
                holder = syntax.owner(owner).parent
                uses = [
                    node
                    for node in (ast.walk(holder.node) if holder else ())
                    if isinstance(node, ast.Attribute)
                    and (last_name(node.value), node.attr) == ("self", target.attr)
                ]
                yield from self._follow_uses(context, uses, values, cure)

    def _follow_name(
        self, context: Context, scope: Scope, name: str, values: list[Any], cure: str
    ) -> Iterator[Write]:
        syntax = context.source.syntax
        uses = [
            node
            for node in ast.walk(scope.node)
            if isinstance(node, ast.Name) and node.id == name and syntax.owner(node) is scope
        ]
        for binding in scope.bindings.get(name, ()):
            # After `items = list(items)` the name no longer means the shared object.
            if isinstance(binding, Assigned) and binding.exact and _is_new(binding.value):
                made = binding.value
                if made is not None and all(made is not node for node, _ in self._followed):
                    uses = [use for use in uses if use.lineno < made.lineno]
        yield from self._follow_uses(context, uses, values, cure)

    def _follow_uses(
        self, context: Context, uses: list[Any], values: list[Any], cure: str
    ) -> Iterator[Write]:
        for use in uses:
            if isinstance(use.ctx, ast.Load):
                yield from self._follow(context, use, values, cure)
            elif isinstance(context.source.syntax.parents.get(use), ast.AugAssign) and any(
                _is_any(value, _CONTAINERS) for value in values
            ):
                yield Write(context, use, ast.unparse(use), cure)


def _enclosing(node: ast.AST, kind: Any, parents: Mapping[ast.AST, ast.AST]) -> Any:
    around = parents.get(node)
    while around is not None and not isinstance(around, kind):
        around = parents.get(around)
    return around


def _may_call(call: ast.Call, function: Function, parents: Mapping[ast.AST, ast.AST]) -> bool:
    """Whether it calls the function by name, or the method on `self` in its own class."""
    if last_name(call.func) != function.name:
        return False
    if not isinstance(parents[function], ast.ClassDef):
        return isinstance(call.func, ast.Name)
    on_self = isinstance(call.func, ast.Attribute) and last_name(call.func.value) == "self"
    return on_self and _enclosing(call, ast.ClassDef, parents) is parents[function]


def _is_assigned(attribute: str, syntax: Syntax) -> bool:
    return any(
        isinstance(node, ast.Attribute)
        and node.attr == attribute
        and isinstance(node.ctx, ast.Store)
        and not isinstance(parent, ast.AugAssign)
        for node, parent in syntax.parents.items()
    )


def _is_new(node: ast.expr | None) -> bool:
    return not isinstance(node, ast.Name | ast.Attribute | ast.BoolOp | ast.IfExp | None)


def _is_constant(value: object) -> bool:
    return value is MISSING or type(value) in (str, bytes, int, float, bool, type(None), frozenset)


def _is_in_function(scope: Scope) -> bool:
    """Whether its `def` runs again on each call of another function, making new defaults."""
    return scope.parent is not None and isinstance(scope.parent.node, Function)
