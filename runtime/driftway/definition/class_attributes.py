"""Giving each run its own copy of the mutable values in a workflow's class body."""

import ast
import copy
from collections import deque
from dataclasses import is_dataclass
from types import SimpleNamespace
from typing import Any, Final

import msgspec

from driftway.definition.scanner import Unit
from driftway.definition.syntax import last_name

_READING_METHODS: Final = frozenset({"get", "items", "keys", "values", "index", "count", "copy"})
_READING_FUNCTIONS: Final = frozenset({"len", "sorted", "list", "dict", "set", "tuple", "sum"})


def mutable_attributes(cls: type, covered: list[Unit]) -> tuple[str, ...]:
    """The class attributes that a run could change. A flat table that is only read is not one."""
    members = {name: value for base in reversed(cls.__mro__) for name, value in vars(base).items()}
    mutable = {
        name: value
        for name, value in members.items()
        if not name.startswith("__") and is_mutable(value)
    }
    if not mutable:
        return ()
    nodes = [node for unit in covered for node in ast.walk(unit.node)]
    read = {part for node in nodes for part in _only_read_by(node)}
    named = {node.attr for node in nodes if isinstance(node, ast.Attribute)}
    exposed = {node.attr for node in nodes if isinstance(node, ast.Attribute) and node not in read}
    return tuple(
        name
        for name, value in mutable.items()
        if name in exposed or name not in named or any(map(is_mutable, _parts(value)))
    )


def copy_attributes(cls: type, names: tuple[str, ...]) -> dict[str, object]:
    copies: dict[int, object] = {}
    return {name: _copy(getattr(cls, name), copies) for name in names}


def _only_read_by(node: ast.AST) -> list[ast.expr]:
    match node:
        case ast.Subscript(ctx=ast.Load()):
            return [node.value]
        case ast.Compare():
            return [node.left, *node.comparators]
        case ast.For() | ast.comprehension():
            return [node.iter]
        case ast.Call(func=ast.Attribute(value=owner, attr=name)) if name in _READING_METHODS:
            return [owner]
        case ast.Call(func=ast.Name()) if last_name(node.func) in _READING_FUNCTIONS:
            return node.args
    return []


def _is_record(kind: type) -> bool:
    return (
        is_dataclass(kind)
        or issubclass(kind, SimpleNamespace | msgspec.Struct)
        or hasattr(kind, "__pydantic_fields__")
    )


def is_mutable(value: Any) -> bool:
    kind = type(value)
    if kind is tuple:
        return any(map(is_mutable, value))
    if issubclass(kind, list | dict | set | deque | bytearray):
        return True
    # Driftway's own records, such as activities and retry policies, never change.
    return _is_record(kind) and not kind.__module__.startswith("driftway.")


def _fields(value: Any) -> list[str]:
    names = getattr(value, "__struct_fields__", None) or getattr(value, "__dataclass_fields__", ())
    return [name for name in names or getattr(value, "__dict__", ()) if hasattr(value, name)]


def _parts(value: Any) -> list[Any]:
    if _is_record(type(value)):
        return [getattr(value, name) for name in _fields(value)]
    return list(value.values() if isinstance(value, dict) else value)


def _copy(value: Any, copies: dict[int, Any]) -> Any:
    """Unlike `deepcopy`, it leaves the clients, activities and sentinels in a table as they are."""
    if not is_mutable(value):
        return value
    if type(value) is tuple:
        return tuple(_copy(part, copies) for part in value)
    if id(value) not in copies:
        made = copies[id(value)] = copy.copy(value)
        if isinstance(value, dict | list | deque):
            for key, part in value.items() if isinstance(value, dict) else enumerate(value):
                made[key] = _copy(part, copies)
        elif _is_record(type(value)):
            force = msgspec.structs.force_setattr
            assign = force if isinstance(value, msgspec.Struct) else object.__setattr__
            for name in _fields(value):
                assign(made, name, _copy(getattr(value, name), copies))
    return copies[id(value)]
