"""Giving each run its own copy of the mutable values in a workflow's class body.

Copying costs time and changes identity, so the parts that the code provably only reads stay shared.
"""

import ast
import copy
from collections import deque
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, is_dataclass
from types import SimpleNamespace
from typing import Any, Final

import msgspec

from driftway.definition.scanner import Unit
from driftway.definition.syntax import Syntax

_SCALAR_FUNCTIONS: Final = frozenset({"len", "str", "repr", "bool", "isinstance", "any", "all"})


@dataclass(frozen=True)
class ClassAttributes:
    """The class attributes that a run could change."""

    names: tuple[str, ...]
    read_only: Mapping[int, object]
    """The objects inside them that are not copied, by `id`."""

    def copy_for_run(self, cls: type) -> dict[str, object]:
        copies: dict[int, object] = {}
        return {name: self._copy(getattr(cls, name), copies) for name in self.names}

    def _copy(self, value: Any, copies: dict[int, Any]) -> Any:
        """Unlike `deepcopy`, leave the clients, activities and sentinels in a table as they are."""
        if id(value) in self.read_only or not is_mutable(value):
            return value
        if type(value) is tuple:
            return tuple(self._copy(part, copies) for part in value)
        if id(value) not in copies:
            made = copies[id(value)] = copy.copy(value)
            if isinstance(value, dict | list | deque):
                for key, part in value.items() if isinstance(value, dict) else enumerate(value):
                    made[key] = self._copy(part, copies)
            elif _is_record(type(value)):
                force = msgspec.structs.force_setattr
                assign = force if isinstance(value, msgspec.Struct) else object.__setattr__
                for name in _fields(value):
                    assign(made, name, self._copy(getattr(value, name), copies))
        return copies[id(value)]


def mutable_attributes(cls: type, covered: list[Unit]) -> ClassAttributes | None:
    """Return what each run of the class needs a copy of, or None if there is nothing."""
    members = {name: value for base in reversed(cls.__mro__) for name, value in vars(base).items()}
    mutable = {
        name: value
        for name, value in members.items()
        if not name.startswith("__") and is_mutable(value)
    }
    if not mutable:
        return None
    changeable: list[Any] = []
    unmentioned = dict(mutable)
    for unit in covered:
        uses = _Uses(unit)
        for node in ast.walk(unit.node):
            if isinstance(node, ast.Attribute) and node.attr in mutable:
                unmentioned.pop(node.attr, None)
                changeable += uses.changeable(node, [mutable[node.attr]])
    # A library's base class, or `getattr`, may do anything with an attribute.
    changeable += _with_parts(unmentioned.values())
    everything = _with_parts(mutable.values())
    copied = _with_holders(changeable, everything)
    names = tuple(name for name, value in mutable.items() if id(value) in copied)
    read_only = {id(value): value for value in everything if id(value) not in copied}
    return ClassAttributes(names, read_only) if names else None


class _Uses:
    """Follows an expression's value through one unit. A use that is not known to read may write."""

    def __init__(self, unit: Unit) -> None:
        self._syntax: Syntax = unit.context.source.syntax
        self._steps = {each.node for each in unit.references if each.reach.served}
        self._following: set[ast.AST] = set()

    def changeable(self, node: ast.AST, values: list[Any]) -> Iterable[Any]:
        """Return the objects that may be changed, given that `node` is one of `values`."""
        if not (values := list(filter(is_mutable, values))):
            return ()
        parents = self._syntax.parents
        match parent := parents.get(node):
            case ast.Compare() | ast.FormattedValue() | ast.UnaryOp(op=ast.Not()):
                return ()
            case ast.If() | ast.While() | ast.IfExp() if parent.test is node:
                return ()
            case (
                ast.Subscript(ctx=ast.Store() | ast.Del())
                | ast.Attribute(ctx=ast.Store() | ast.Del())
            ) if parent.value is node and not isinstance(parents[parent], ast.AugAssign):
                return values
            case ast.Subscript(ctx=ast.Load()) if parent.value is node and _are_plain(values):
                if not isinstance(parent.slice, ast.Slice):
                    return self.changeable(parent, _items(values, parent.slice))
            case ast.Attribute(ctx=ast.Load(), attr=name):
                if all(_is_record(type(value)) and name in _fields(value) for value in values):
                    return self.changeable(parent, [getattr(value, name) for value in values])
                call = parents[parent]
                if isinstance(call, ast.Call) and call.func is parent and _are_plain(values):
                    return self._after_method(call, name, values)
            case ast.Call(func=ast.Name(id=name)) if name in _SCALAR_FUNCTIONS:
                return ()
            case ast.Call() if parent.func in self._steps:
                return ()  # An activity or a child receives a decoded copy.
            case ast.Call(func=ast.Name(id="sorted" | "list" | "dict" | "set" | "tuple" | "sum")):
                if _are_plain(values) and len(parent.args) == 1:
                    return _with_parts(_items(values))
            case ast.For() | ast.comprehension() if parent.iter is node and _are_plain(values):
                sequences = [value for value in values if not isinstance(value, dict)]
                return self._after_assignment(parent.target, _items(sequences))
            case ast.Assign(targets=[target]) | ast.AnnAssign(target=target) if (
                parent.value is node
            ):
                return self._after_assignment(target, values)
        return _with_parts(values)

    def _after_method(self, call: ast.Call, name: str, values: list[Any]) -> Iterable[Any]:
        match name:
            case "keys" | "index" | "count":
                return ()
            case "get":
                return self.changeable(call, _items(values, *call.args[:1]))
            case "values":
                return self.changeable(call, [tuple(_items(values))])
            case "items":
                return self.changeable(call, [tuple((None, item) for item in _items(values))])
            case "copy":
                return _with_parts(_items(values))
            case "append" | "extend" | "insert" | "add" | "remove" | "discard" | "update" | "clear":
                return values
        return _with_parts(values)

    def _after_assignment(self, target: ast.expr, values: list[Any]) -> Iterable[Any]:
        if isinstance(target, ast.Tuple) and _are_plain(values):
            items = _items(values)
            return [found for name in target.elts for found in self._after_assignment(name, items)]
        if not isinstance(target, ast.Name) or target in self._following:
            return _with_parts(values)
        scope = self._syntax.owner(target)
        if scope.parent is None or isinstance(scope.node, ast.ClassDef):
            return _with_parts(values)
        self._following.add(target)
        found: list[Any] = []
        for use in ast.walk(scope.node):
            if isinstance(use, ast.Name) and use.id == target.id:
                is_augmented = isinstance(self._syntax.parents[use], ast.AugAssign)
                if is_augmented or isinstance(use.ctx, ast.Load):
                    found += self.changeable(use, values)
        self._following.remove(target)
        return found


def _are_plain(values: list[Any]) -> bool:
    """Return whether reading these runs no code of a subclass, as it does in a `defaultdict`."""
    return all(type(value) in (list, tuple, dict, set, deque) for value in values)


def _items(containers: list[Any], key: ast.expr | None = None) -> list[Any]:
    found: list[Any] = []
    for container in containers:
        if isinstance(container, dict) and isinstance(key, ast.Constant):
            found.append(container.get(key.value))
        else:
            found += _parts(container)
    return found


def _with_parts(values: Iterable[Any]) -> list[Any]:
    """Return the mutable objects among these values and inside them."""
    found: dict[int, Any] = {}
    pending = list(values)
    while pending:
        value = pending.pop()
        if id(value) not in found and is_mutable(value):
            found[id(value)] = value
            pending += _parts(value)
    return list(found.values())


def _with_holders(changeable: list[Any], everything: list[Any]) -> set[int]:
    """Return the ids of these objects and of all that contain them, which must be copied too."""
    holders: dict[int, list[int]] = {}
    for holder in everything:
        for part in _parts(holder):
            holders.setdefault(id(part), []).append(id(holder))
    found: set[int] = set()
    pending = list(map(id, changeable))
    while pending:
        if (address := pending.pop()) not in found:
            found.add(address)
            pending += holders.get(address, ())
    return found


def _is_record(kind: type) -> bool:
    return (
        is_dataclass(kind)
        or issubclass(kind, SimpleNamespace | msgspec.Struct)
        or hasattr(kind, "__pydantic_fields__")
    )


def _is_frozen(kind: Any) -> bool:
    options = getattr(kind, "__dataclass_params__", None) or getattr(
        kind, "__struct_config__", None
    )
    return bool(options.frozen if options else getattr(kind, "model_config", {}).get("frozen"))


def is_mutable(value: Any) -> bool:
    """Return whether the value is a built-in container or a record that can be changed."""
    kind = type(value)
    if kind in (str, int, float, bool):
        return False
    if issubclass(kind, list | dict | set | deque | bytearray):
        return True
    # Driftway's own records, such as activities and retry policies, never change.
    if kind is tuple or (_is_record(kind) and not kind.__module__.startswith("driftway.")):
        return not (kind is tuple or _is_frozen(kind)) or any(map(is_mutable, _parts(value)))
    return False


def _fields(value: Any) -> list[str]:
    names = getattr(value, "__struct_fields__", None) or getattr(value, "__dataclass_fields__", ())
    return [name for name in names or getattr(value, "__dict__", ()) if hasattr(value, name)]


def _parts(value: Any) -> list[Any]:
    if isinstance(value, dict):
        return list(value.values())
    if _is_record(type(value)):
        return [getattr(value, name) for name in _fields(value)]
    return list(value)
