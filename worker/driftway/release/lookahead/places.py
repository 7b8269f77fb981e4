"""Where a run waits, and which runs at one place differ enough to be worth exploring."""

import ast
import enum
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator
from decimal import Decimal
from itertools import islice
from types import FrameType
from typing import Any

from msgspec import Struct

from driftway.definition import Definition
from driftway.definition.live_objects import attributes
from driftway.definition.revision import project_modules
from driftway.definition.sources import Source
from driftway.model.locations import format_location
from driftway.model.payloads.environment import variables_in
from driftway.release.samples import Constant
from driftway.replay import Execution

Feature = tuple[str, Hashable]
"""A variable's path, such as `self.order.total`, and a summary of its value."""

_DEPTH = 4
_ITEMS = 2
_FEATURES = 200
_SMALL = 10
"""Numbers up to this size are told apart exactly, because they are often counters."""
_VALUES_PER_PATH = 6
"""Ids differ in every run, so a variable stops counting as news after this many texts."""


class Place(Struct, frozen=True):
    """A point at which a run waits. It is comparable only within one build."""

    stacks: tuple[tuple[tuple[str, int], ...], ...]
    """The file and line of each frame of the user's code, for each distinct waiting task."""
    versions: tuple[tuple[str, int], ...]
    """The run's version of each change that it has reached."""
    cancelled: bool

    @property
    def locations(self) -> list[str]:
        """The `file:line` at which each task waits."""
        return [format_location(*stack[-1]) for stack in self.stacks]


def place_of(execution: Execution, stacks: list[list[FrameType]]) -> Place:
    """Return the execution's place, given its `waiting_frames()`."""
    lines = {tuple([(f.f_code.co_filename, f.f_lineno) for f in stack]) for stack in stacks}
    answers = execution.version_answers.items() if execution.definition.change_points else ()
    return Place(tuple(sorted(lines)), tuple(sorted(answers)), execution.cancelled)


def literals_of(definition: Definition) -> frozenset[Constant]:
    """Return the constants that the workflow compares with or looks up. They pick its branches."""
    found: set[Constant] = set()
    for unit in definition.covered:
        for operand in (o for node in ast.walk(unit.node) for o in _operands(node)):
            for node in ast.walk(operand):
                value: Any = node.value if isinstance(node, ast.Constant) else None
                if isinstance(node, ast.Name):
                    value = unit.context.source.namespace.get(node.id)
                is_table = type(value) in (dict, tuple, list, set, frozenset)
                items: Any = value if is_table else [value]
                if len(items) <= _FEATURES:
                    found.update(item for item in items if type(item) in (str, int, float))
    source = project_source(definition)
    return frozenset(value for value in found if not variables_in(str(value), source))


def project_source(definition: Definition) -> str:
    modules = project_modules(definition.covered, definition.project)
    return "\n".join(Source.of(module).decoded() for module in modules)


def _operands(node: ast.AST) -> list[ast.expr]:
    match node:
        case ast.Compare():
            return [node.left, *node.comparators]
        case ast.MatchValue():
            return [node.value]
        case ast.Subscript(value=ast.Name() as table):
            return [table, node.slice]
        case ast.Subscript():
            return [node.slice]
        case ast.Call(func=ast.Attribute(attr="get" | "startswith" | "endswith")):
            return node.args[:1]
    return []


class Variety:
    """Summarises the variables of one workflow's runs, and remembers what each place has shown.

    It reads only plain attributes, so it calls none of the user's code.
    """

    def __init__(self, literals: frozenset[Constant]) -> None:
        self._literals = literals
        self._numbers = sorted(n for n in literals if not isinstance(n, str))
        # Keyed by place first, because hashing a place for each feature of each run is slow.
        self._ranks: defaultdict[Place, dict[Feature, int]] = defaultdict(dict)
        self._texts: defaultdict[Place, dict[str, int]] = defaultdict(dict)

    def features(self, execution: Execution, stacks: list[list[FrameType]]) -> list[Feature]:
        found: list[Feature] = []
        instance = execution.instance
        self._add(found, "self", instance, _DEPTH)
        for stack in stacks[: _ITEMS * 2]:
            for frame in stack:
                for name, value in frame.f_locals.items():
                    if value is not instance:
                        self._add(found, name, value, _DEPTH - 1)
        return found

    def is_new(self, place: Place, features: Iterable[Feature], rank: int = 0) -> bool:
        """Record the features. Return whether any is new at this place, or has a lower rank."""
        new, ranks, texts = False, self._ranks[place], self._texts[place]
        for feature in features:
            known = ranks.get(feature)
            if known is None and type(feature[1]) is str and feature[1] not in self._literals:
                count = texts.get(feature[0], 0)
                if count >= _VALUES_PER_PATH:
                    continue
                texts[feature[0]] = count + 1
            if known is None or rank < known:
                ranks[feature] = rank
                new = True
        return new

    def _add(self, found: list[Feature], path: str, value: Any, depth: int) -> None:
        kind = type(value)
        if value is None or kind is bool or isinstance(kind, enum.EnumType):
            found.append((path, value))
        elif kind is str:
            found.append((path, value[:100] or ()))
        elif kind is int or kind is float or (kind is Decimal and not value.is_nan()):
            found.append((path, self._size(value)))
        else:
            sized = kind in (list, tuple, dict, set, frozenset)
            found.append((path, (kind.__name__, min(len(value), _SMALL) if sized else 0)))
            if depth:
                for name, part in _parts(value):
                    if len(found) >= _FEATURES:
                        return
                    self._add(found, f"{path}.{name}", part, depth - 1)

    def _size(self, number: Any) -> Hashable:
        """Return what a branch is likely to ask: how the number compares with the literals."""
        if -_SMALL <= number <= _SMALL and number == int(number):
            return (int(number),)
        return number > 0, bisect_left(self._numbers, number), bisect_right(self._numbers, number)


def _parts(value: Any) -> Iterator[tuple[str, Any]]:
    kind = type(value)
    if kind is list or kind is tuple:
        yield from (("item", item) for item in value[:_ITEMS])
    elif kind is dict:
        # A short dict is probably a record, and a long one is keyed by ids.
        for number, item in enumerate(islice(value.values(), _SMALL)):
            yield str(number), item
    elif issubclass(kind, Struct):
        yield from ((name, getattr(value, name, None)) for name in kind.__struct_fields__)
    elif hasattr(kind, "__dataclass_fields__"):
        yield from ((name, getattr(value, name, None)) for name in kind.__dataclass_fields__)
    elif not (callable(value) or kind.__module__.startswith("driftway.")):
        yield from attributes(value).items()
