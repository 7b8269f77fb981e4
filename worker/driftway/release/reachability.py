"""Tell which change points a waiting run can no longer reach.

A run may go past a version call without making it, for example inside an `if`. Only the plain case
is recognised: the call is in `handle` itself. Any other call counts as still ahead.
"""

import ast
from functools import lru_cache

from driftway.definition import Definition
from driftway.definition.sources import Source

_LOOPS = ast.For, ast.AsyncFor, ast.While
_DEFERRED = ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda, ast.ClassDef, ast.GeneratorExp


@lru_cache(maxsize=4096)
def out_of_reach(definition: Definition, line: int | None) -> frozenset[str]:
    """Return the ids of the changes that a run cannot reach once `handle` waits at `line`."""
    function = definition.interface.body
    source = Source.of(function.__globals__, function.__code__)
    found = source.find(function.__code__)
    if line is None or len(found) != 1 or _is_called_again(definition, function.__name__):
        return frozenset()
    waiting = _statements_at(found[0], line)
    passed = set()
    for id, point in definition.change_points.items():
        for call in ast.walk(found[0]):
            if isinstance(call, ast.Call) and source.location(call) == point.location:
                if _is_behind(_statements_at(found[0], call.lineno), waiting):
                    passed.add(id)
                break
    return frozenset(passed)


def _is_called_again(definition: Definition, name: str) -> bool:
    return any(
        isinstance(call.func, ast.Attribute) and call.func.attr == name
        for unit in definition.covered
        for call in unit.calls
    )


def _statements_at(function: ast.AST, line: int) -> list[ast.stmt]:
    """Return the statements inside the function that span a line, outermost first."""
    return [
        node
        for node in ast.walk(function)
        if isinstance(node, ast.stmt)
        and node is not function
        and node.lineno <= line <= (node.end_lineno or 0)
    ]


def _is_behind(call: list[ast.stmt], waiting: list[ast.stmt]) -> bool:
    """Return whether control cannot flow from the `waiting` statements to the `call` ones."""
    if not call or not waiting:
        return False
    shared = [statement for statement in call if statement in waiting]
    if (
        any(isinstance(statement, _LOOPS) for statement in shared)
        or any(isinstance(statement, _DEFERRED) for statement in call)
        or any(isinstance(node, _DEFERRED) for node in ast.walk(call[-1]))
    ):
        return False
    if (call[-1].end_lineno or 0) < waiting[-1].lineno:
        return True
    return any(
        isinstance(branch, ast.If)
        and any(statement in waiting for statement in branch.body)
        and any(statement in call for statement in branch.orelse)
        and not any(statement in waiting for statement in branch.orelse)
        for branch in shared
    )
