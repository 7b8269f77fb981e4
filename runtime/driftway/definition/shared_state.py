"""Finding where workflow code changes an object that all the runs in a process share."""

import ast
import asyncio
import dataclasses
import functools
import random
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from types import FunctionType, MappingProxyType, SimpleNamespace
from typing import Any, Final

from driftway.definition.class_attributes import is_mutable
from driftway.definition.class_statements import statements_of
from driftway.definition.live_objects import attributes, is_a
from driftway.definition.resolver import MISSING, Context, Library, Resolver, Variable
from driftway.definition.scanner import Reference, Unit
from driftway.definition.shared_values import (
    CONTAINERS,
    UNKNOWN_KEY,
    OwnRecord,
    holds_nothing_shared,
    is_any,
    is_mapping,
    is_stand_in,
    items_of,
    member_of,
    shallow_copy,
)
from driftway.definition.sources import Source
from driftway.definition.syntax import Assigned, Code, Function, Scope, Syntax, dotted, last_name
from driftway.workflow import Workflow

PRIMITIVES: Final = (
    *(asyncio.Lock, asyncio.Semaphore, asyncio.Event),
    *(asyncio.Condition, asyncio.Queue, asyncio.Barrier),
)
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
_COPYING_FUNCTIONS: Final = frozenset({"copy", "dict", "replace"})
_LISTING_FUNCTIONS: Final = frozenset({"list", "tuple", "sorted", "reversed", "deque"})
_CACHED_FUNCTION: Final = type(functools.cache(len))

_KEEP_ON_SELF = "Keep the value on `self`, or in a database through an activity"
_IN_INIT = "Make the value in __init__"
_COPY_RESULT = "Copy the cached result before changing it"
_DEEP_COPY = "Make the run's own copy with copy.deepcopy()"
_FRESH_DEFAULT = "Default to None, and make the value in the function"
OWN_PRIMITIVE = "Make it in __init__ or handle. To limit work across runs, use a queue limit"


@dataclass(frozen=True)
class Write:
    """A place where workflow code changes, or waits on, an object that outlives the run."""

    context: Context
    node: ast.expr
    what: str
    cure: str
    """The advice to show with the hazard."""


class WriteFinder:
    """Follows shared objects through the project's code to the places that change them."""

    def __init__(self, resolver: Resolver) -> None:
        self._resolver = resolver
        self._followed: set[tuple[ast.AST, type]] = set()

    def at_reference(self, context: Context, reference: Reference) -> Iterator[Write]:
        """Yield the writes to the module-level object that a reference names."""
        node = reference.node
        chain = dotted(node)
        assert chain is not None
        # Find the shortest prefix that is a variable: `stock` in `stock.items`, or `lib.TABLE`.
        prefix: ast.AST = chain[0]
        while isinstance(prefix, ast.Name | ast.Attribute):
            for target in self._resolver.resolve(context, prefix):
                if isinstance(target, Library):
                    if is_any(target.value, PRIMITIVES):
                        yield from self._follow(context, prefix, [target.value], _KEEP_ON_SELF)
                elif target.scope.parent is None and target.name != "(module)":
                    yield from self._at_variable(context, prefix, target)
                    return
            if prefix is node:
                return
            prefix = context.source.syntax.parents[prefix]

    def _at_variable(self, context: Context, node: ast.expr, variable: Variable) -> Iterator[Write]:
        value = variable.context.source.namespace.get(variable.name, MISSING)
        for name in variable.attributes:
            value = member_of(value, name)
        call = context.source.syntax.parents.get(node)
        if isinstance(call, ast.Call) and call.func is node:
            if type(value) is _CACHED_FUNCTION and self._returns_container(value):
                yield from self._follow(context, call, [[]], _COPY_RESULT)
            elif is_a(value, type) and not issubclass(value, Workflow):
                instance = OwnRecord(value, self._class_containers(value))
                yield from self._follow(context, call, [instance], _IN_INIT)
        if value is not MISSING:
            yield from self._follow(context, node, [value], _KEEP_ON_SELF)

    def _returns_container(self, cached: object) -> bool:
        """Return whether a `functools.cache` function returns a list, a dict or the like."""
        for source, node in self._definitions(attributes(cached).get("__wrapped__")):
            bindings = source.syntax.inner[node].bindings
            results = [each.value for each in ast.walk(node) if isinstance(each, ast.Return)]
            for name in [result.id for result in results if isinstance(result, ast.Name)]:
                results += [
                    one.value for one in bindings.get(name, ()) if isinstance(one, Assigned)
                ]
            annotation = getattr(node, "returns", None)
            declared = annotation.value if isinstance(annotation, ast.Subscript) else annotation
            if any(map(_makes_container, results)) or (
                declared and last_name(declared) in _CONTAINER_NAMES
            ):
                return True
        return False

    def _class_containers(self, cls: type) -> dict[str, object]:
        """Return the containers in a class body that its instances do not replace."""
        found = {
            name: value
            for base in reversed(cls.__mro__)
            for name, value in vars(base).items()
            if not name.startswith("_") and is_any(value, CONTAINERS) and name != "model_config"
        }
        files = (
            [source.syntax for base in cls.__mro__[:-1] for source, _ in statements_of(base)]
            if found
            else []
        )
        return {
            name: value
            for name, value in found.items()
            if files and not any(_is_assigned(name, syntax) for syntax in files)
        }

    def _definitions(self, function: object) -> list[tuple[Source, Code]]:
        """Return the `def` of a function of the project, or nothing for any other object."""
        project = self._resolver.project
        if not is_a(function, FunctionType) or not project.owns_loaded(function.__globals__):
            return []
        source = Source.of(function.__globals__, function.__code__)
        return [(source, node) for node in source.find(function.__code__)]

    def at_node(self, unit: Unit, node: ast.AST) -> Iterator[Write]:
        """Yield the writes made through `global`, a parameter's default, `cls` or `type(self)`."""
        context, syntax = unit.context, unit.context.source.syntax
        match node:
            case ast.Name(ctx=ast.Store() | ast.Del()):
                if isinstance(syntax.around[node].declared.get(node.id), ast.Global):
                    yield Write(context, node, f"The global {node.id}", _KEEP_ON_SELF)
            case ast.Attribute(ctx=ast.Store() | ast.Del(), value=ast.Name()):
                owners = self._resolver.resolve(context, node.value)
                if any(isinstance(one, Variable) and one.name == "(module)" for one in owners):
                    yield Write(context, node, ast.unparse(node), _KEEP_ON_SELF)
            case (
                ast.Call(func=ast.Name(id="type"), args=[ast.Name(id="self")])
                | ast.Attribute(value=ast.Name(id="self"), attr="__class__")
            ) if unit.cls is not None:
                yield from self._follow(context, node, [unit.cls], _KEEP_ON_SELF)
            case ast.Attribute(value=ast.Name(id="self"), ctx=ast.Load()) if unit.cls is not None:
                value = member_of(unit.cls, node.attr)
                copied = issubclass(unit.cls, Workflow) and is_mutable(value)
                if not (
                    copied
                    or holds_nothing_shared(value)
                    or hasattr(type(value), "__get__")
                    or _is_assigned(node.attr, syntax)
                ):
                    yield from self._follow(context, node, [value], _IN_INIT)
            case ast.FunctionDef() | ast.AsyncFunctionDef():
                scope = syntax.inner[node]
                if unit.cls and "classmethod" in map(last_name, node.decorator_list):
                    for first in (*node.args.posonlyargs, *node.args.args)[:1]:
                        yield from self._follow_name(
                            context, scope, first.arg, [unit.cls], _KEEP_ON_SELF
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
                case _ if _makes_container(default):
                    value = []
                case ast.Call() if self._resolver.is_any(context, default.func, *PRIMITIVES):
                    yield Write(context, default, f"The default of {arg.arg}", OWN_PRIMITIVE)
                case ast.Call():
                    value = SimpleNamespace()  # Some object, whose attributes could be assigned.
                case ast.Name() | ast.Attribute():
                    targets = self._resolver.resolve(context, default)
                    value = next((t.value for t in targets if isinstance(t, Variable)), None)
            if not holds_nothing_shared(value):
                yield from self._follow_name(context, scope, arg.arg, [value], _FRESH_DEFAULT)

    def _follow(
        self, context: Context, node: ast.expr, values: list[Any], cure: str
    ) -> Iterator[Write]:
        """Yield the writes made through `node`, which evaluates to one of the shared `values`."""
        values = [value for value in values if not holds_nothing_shared(value)]
        if not values or (node, type(values[0])) in self._followed:
            return
        self._followed.add((node, type(values[0])))
        parents = context.source.syntax.parents
        parent = parents.get(node)
        mutable = any(is_any(value, CONTAINERS) for value in values)

        def write(cure: str = cure) -> Write:
            return Write(context, node, ast.unparse(node), cure)

        if any(is_any(value, PRIMITIVES) for value in values):
            yield write(OWN_PRIMITIVE)
            return
        match parent:
            case ast.Attribute(ctx=ast.Store() | ast.Del()):
                if not all(map(is_stand_in, values)):
                    yield Write(context, parent, ast.unparse(parent), cure)
            case ast.Subscript(ctx=ast.Store() | ast.Del()) if parent.value is node and mutable:
                yield write()
            case ast.Subscript(ctx=ast.Load()) if parent.value is node:
                if isinstance(parent.slice, ast.Slice):
                    yield from self._follow(context, parent, [tuple(items_of(values))], _DEEP_COPY)
                elif is_a(values[0], defaultdict) and _is_enumerated(node, parents):
                    yield write("Use .get(), since looking up a missing key adds it")
                else:
                    yield from self._follow(context, parent, items_of(values, parent.slice), cure)
            case ast.Attribute(attr=name):
                call = parents.get(parent)
                if not (isinstance(call, ast.Call) and call.func is parent):
                    members = [member_of(value, name) for value in values]
                    yield from self._follow(context, parent, members, cure)
                elif (mutable and name in _MUTATORS) or type(values[0]) is random.Random:
                    yield write()
                elif results := _method_results(name, call, values):
                    cure = _DEEP_COPY if name.endswith("copy") else cure
                    yield from self._follow(context, call, results, cure)
                elif not is_a(values[0], type):
                    yield from self._follow_call(member_of(values[0], name), 0, values[:1], cure)
            case ast.BoolOp() | ast.IfExp() if node is not getattr(parent, "test", None):
                yield from self._follow(context, parent, values, cure)
            case ast.Assign(targets=[target]) | ast.AnnAssign(target=target) if (
                parent.value is node
            ):
                yield from self._follow_alias(context, target, values, cure)
            case ast.Dict() | ast.List() | ast.Tuple() | ast.Starred() | ast.BinOp():
                for holder, stand_in in _displays(parent, node, values, parents):
                    yield from self._follow(context, holder, [stand_in], _DEEP_COPY)
            case ast.For(target=target) | ast.comprehension(target=target) if parent.iter is node:
                if not is_mapping(values[0]):
                    yield from self._follow_alias(context, target, items_of(values), cure)
            case ast.Call() | ast.keyword() if node is not getattr(parent, "func", None):
                call = parent if isinstance(parent, ast.Call) else parents[parent]
                if not isinstance(call, ast.Call):
                    return
                called = last_name(call.func)
                if (mutable and called in _MUTATING_FUNCTIONS) or called in ("setattr", "delattr"):
                    yield from [write()] if call.args[:1] == [node] else []
                elif called == "next" and hasattr(type(values[0]), "__next__"):
                    yield write()
                for stand_in in self._holders_made_by(context, call, node, values):
                    yield from self._follow(context, call, [stand_in], _DEEP_COPY)
                yield from self._follow_argument(context, call, node, values, cure)
            case ast.Return():
                function = _enclosing(parent, Function, parents)
                for call in parents:
                    if isinstance(call, ast.Call) and _may_call(call, function, parents):
                        yield from self._follow(context, call, values, cure)

    def _holders_made_by(
        self, context: Context, call: ast.Call, node: ast.expr, values: list[Any]
    ) -> Iterator[object]:
        """Yield a stand-in for the call's result, if that still holds the argument or its items."""
        called = last_name(call.func)
        keyword = next((given.arg for given in call.keywords if given.value is node), None)
        is_first = call.args[:1] == [node]
        if is_first and called in _COPYING_FUNCTIONS:
            yield shallow_copy(values[0], {given.arg for given in call.keywords})
        elif is_first and called in _LISTING_FUNCTIONS and not is_mapping(values[0]):
            yield tuple(items_of(values))
        elif is_first and called == "enumerate" and not is_mapping(values[0]):
            yield tuple((None, item) for item in items_of(values))
        elif keyword and called == "dict":
            yield MappingProxyType({keyword: values[0]})
        for callee in self._resolver.resolve(context, call.func):
            cls: Any = callee.value if isinstance(callee, Variable) else None
            # pydantic copies a list that it is given, and a hand-written __init__ is followed.
            if is_a(cls, type) and _stores_arguments(cls):
                fields = dict(zip(call.args, getattr(cls, "__match_args__", ()), strict=False))
                if name := keyword or fields.get(node):
                    yield OwnRecord(cls, {name: values[0]})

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
                    function, skipped = member_of(function, "__init__"), 1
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
        for source, node in self._definitions(function):
            assert not isinstance(node, ast.ClassDef)
            names = [arg.arg for arg in (*node.args.posonlyargs, *node.args.args)]
            for name in [parameter] if isinstance(parameter, str) else names[parameter:][:1]:
                scope = source.syntax.inner[node]
                yield from self._follow_name(Context(source), scope, name, values, cure)

    def _follow_alias(
        self, context: Context, target: ast.expr, values: list[Any], cure: str
    ) -> Iterator[Write]:
        syntax = context.source.syntax
        match target:
            case ast.Tuple(elts=names):
                rows = [
                    row for row in values if type(row) in (tuple, list) and len(row) == len(names)
                ]
                for index, name in enumerate(names):
                    yield from self._follow_alias(context, name, [row[index] for row in rows], cure)
            case ast.Name() if _is_local(scope := syntax.owner(target)):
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
            if isinstance(binding, Assigned) and binding.exact and _makes_new_object(binding.value):
                made = binding.value
                if made is not None and not any((made, type(v)) in self._followed for v in values):
                    inside = set(ast.walk(made))
                    uses = [use for use in uses if use.lineno < made.lineno or use in inside]
        yield from self._follow_uses(context, uses, values, cure)

    def _follow_uses(
        self, context: Context, uses: list[Any], values: list[Any], cure: str
    ) -> Iterator[Write]:
        # After `own["cc"] = []` that part of a shallow copy is no longer shared.
        if replaced := _replaced_parts(uses, context.source.syntax.parents):
            values = [shallow_copy(v, replaced) if is_stand_in(v) else v for v in values]
        for use in uses:
            if isinstance(use.ctx, ast.Load):
                yield from self._follow(context, use, values, cure)
            elif isinstance(context.source.syntax.parents.get(use), ast.AugAssign) and any(
                is_any(value, CONTAINERS) for value in values
            ):
                yield Write(context, use, ast.unparse(use), cure)


def _makes_container(node: ast.AST | None) -> bool:
    if isinstance(node, ast.Call):
        return last_name(node.func) in _CONTAINER_NAMES
    return isinstance(
        node, ast.List | ast.ListComp | ast.Set | ast.SetComp | ast.Dict | ast.DictComp
    )


def _stores_arguments(cls: type) -> bool:
    """Return whether the class's generated `__init__` keeps its arguments as they are."""
    is_record = dataclasses.is_dataclass(cls) or hasattr(cls, "__struct_fields__")
    return (
        is_record and not hasattr(cls, "__post_init__") and not hasattr(cls, "__pydantic_fields__")
    )


def _method_results(name: str, call: ast.Call, values: list[Any]) -> list[Any]:
    """Return what a reading method of a built-in container returns, or of a stand-in for one."""
    if name == "model_copy" and not any(given.arg == "deep" for given in call.keywords):
        updates = (given.value for given in call.keywords if isinstance(given.value, ast.Dict))
        return [shallow_copy(values[0], {key for each in updates for key in _literal_keys(each)})]
    if not any(is_any(value, (*CONTAINERS, tuple, MappingProxyType)) for value in values):
        return []
    match name:
        case "get" | "pop" | "setdefault":
            return items_of(values, *call.args[:1])
        case "values":
            return [tuple(items_of(values))]
        case "items":
            return [tuple((None, item) for item in items_of(values))]
        case "copy":
            return [shallow_copy(value, set()) for value in values]
    return []


def _literal_keys(display: ast.AST) -> set[Any]:
    return {key.value for key in getattr(display, "keys", ()) if isinstance(key, ast.Constant)}


def _displays(
    parent: ast.expr, node: ast.expr, values: list[Any], parents: Mapping[ast.AST, ast.AST]
) -> Iterator[tuple[ast.expr, object]]:
    """Yield the collection that is written around `node`, with a stand-in for its value."""
    match parent:
        case ast.Dict() if node in parent.values:
            key = parent.keys[parent.values.index(node)]
            if key is None:
                yield parent, shallow_copy(values[0], _literal_keys(parent))
            else:
                name = key.value if isinstance(key, ast.Constant) else UNKNOWN_KEY
                yield parent, MappingProxyType({name: values[0]})
        case ast.List(elts=parts) | ast.Tuple(elts=parts):
            yield parent, tuple(values[0] if part is node else None for part in parts)
        case ast.Starred() if isinstance(display := parents[parent], ast.List | ast.Tuple):
            if not is_mapping(values[0]):
                yield display, tuple(items_of(values))
        case ast.BinOp(op=ast.BitOr() | ast.Add()) if is_any(values[0], (dict, list)):
            yield parent, shallow_copy(values[0], _literal_keys(parent.right))


def _replaced_parts(uses: list[ast.AST], parents: Mapping[ast.AST, ast.AST]) -> set[Any]:
    """Return the literal keys and the attributes that are assigned through these uses of a name."""
    found: set[Any] = set()
    for use in uses:
        match parent := parents[use]:
            case _ if isinstance(parents.get(parent), ast.AugAssign):
                pass
            case ast.Subscript(ctx=ast.Store(), slice=ast.Constant(value=key)):
                found.add(key)
            case ast.Attribute(ctx=ast.Store(), attr=name):
                found.add(name)
    return found


def _is_enumerated(table: ast.expr, parents: Mapping[ast.AST, ast.AST]) -> bool:
    """Return whether a function in the file can see which keys this `defaultdict` has."""
    return any(
        last_name(node) == last_name(table)
        and isinstance(getattr(node, "ctx", None), ast.Load)
        and not isinstance(parent, ast.Subscript)
        and getattr(parent, "attr", None) != "get"
        and _enclosing(node, Function, parents) is not None
        for node, parent in parents.items()
    )


def _is_local(scope: Scope) -> bool:
    return scope.parent is not None and not isinstance(scope.node, ast.ClassDef)


def _enclosing(node: ast.AST, kind: Any, parents: Mapping[ast.AST, ast.AST]) -> Any:
    around = parents.get(node)
    while around is not None and not isinstance(around, kind):
        around = parents.get(around)
    return around


def _may_call(call: ast.Call, function: Function, parents: Mapping[ast.AST, ast.AST]) -> bool:
    """Return whether this calls the function by name, or the method on `self` in its own class."""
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


def _makes_new_object(node: ast.expr | None) -> bool:
    return not isinstance(node, ast.Name | ast.Attribute | ast.BoolOp | ast.IfExp | None)


def _is_in_function(scope: Scope) -> bool:
    """Return whether the `def` is nested in a function, so that its defaults are made anew."""
    return scope.parent is not None and isinstance(scope.parent.node, Function)
