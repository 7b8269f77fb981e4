"""Finding the items that a loop iterates over, when they are constants and not a run's data."""

import ast
from collections.abc import Collection, Iterable, Iterator

from driftway.definition.outline import spelling
from driftway.definition.resolver import Variable
from driftway.definition.revision import describe
from driftway.definition.scanner import Unit
from driftway.definition.syntax import Assigned

_CONTAINERS = (list, tuple, dict)
_PASS_THROUGH = frozenset({"enumerate", "list", "range", "reversed", "sorted", "tuple", "zip"})


def constant_items(iterables: Iterable[ast.expr], unit: Unit) -> list[str]:
    """Return text for each constant item of these nested loops."""
    values = {
        reference.node: target.value
        for reference in unit.references
        for target in reference.targets
        if isinstance(target, Variable)
    }

    def items(node: ast.expr, followed: frozenset[str]) -> Iterator[str]:
        match node:
            case ast.List(elts=parts) | ast.Tuple(elts=parts):
                yield from map(spelling, parts)
            case ast.Dict(keys=keys):
                yield from (spelling(key) for key in keys if key is not None)
            case ast.Call(func=ast.Name(id="range"), args=bounds):
                # One item, since a longer range moves none of the earlier ones.
                if all(isinstance(bound, ast.Constant) or bound in values for bound in bounds):
                    shifting = [*bounds[:-1][:1], *bounds[2:]]  # The start and the step.
                    yield str([(spelling(each), describe(values.get(each))) for each in shifting])
            case ast.Call(func=ast.Name(id=name), args=parts) if name in _PASS_THROUGH:
                for part in parts:
                    yield from items(part, followed)
            case ast.Call(func=ast.Attribute(attr="items" | "keys" | "values") as method):
                yield from _described(values.get(method)) or items(method.value, followed)
            case _ if node in values:
                yield from _described(values[node])
            case ast.Attribute(value=ast.Name(id="self"), attr=name):
                yield from _described(getattr(unit.cls, name, None))
            case ast.Name(id=name) if name not in followed:
                match unit.context.source.syntax.owner(node).bindings.get(name):
                    case [Assigned(value=ast.expr() as value, exact=True)]:
                        yield from items(value, followed | {name})

    return [item for iterable in iterables for item in items(iterable, frozenset())]


def _described(value: object) -> Collection[str]:
    return list(map(describe, value)) if isinstance(value, _CONTAINERS) else ()
