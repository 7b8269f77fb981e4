"""Find the statement at a `file:line`, to quote it and to recognise it after it has moved."""

import ast
import copy
import inspect
import textwrap
import tokenize
from functools import lru_cache
from pathlib import Path
from typing import Any

from msgspec import Struct

from driftway.model.locations import format_location


class Statement(Struct, frozen=True):
    scope: tuple[str, ...]
    """The names of the classes and functions around it, outermost first."""
    text: str
    """Its source, not indented. A block under it is shown as `...`."""
    canonical: str
    """Its source with no comments and in one fixed format."""


def statement_at(location: str) -> Statement | None:
    """Return the innermost statement at `file:line`, or None if there is no such source."""
    file, _, line = location.rpartition(":")
    try:
        return _statement_at(file, Path(file).stat().st_mtime_ns, int(line))
    except (OSError, SyntaxError, ValueError):
        return None


@lru_cache(maxsize=1024)
def _statement_at(file: str, _modified: int, line: int) -> Statement | None:
    with tokenize.open(file) as opened:
        source = opened.read()
    path = [
        node
        for node in ast.walk(ast.parse(source))
        if isinstance(node, ast.stmt) and _first_line(node) <= line <= (node.end_lineno or 0)
    ]
    if not path:
        return None
    *outer, node = path
    scope = tuple(each.name for each in outer if hasattr(each, "name"))
    if not hasattr(node, "body") and not hasattr(node, "cases"):
        text = textwrap.dedent(ast.get_source_segment(source, node, padded=True) or "")
        return Statement(scope, text, ast.unparse(node))
    head = copy.copy(node)
    vars(head).update(orelse=[], finalbody=[], handlers=[], cases=[])
    vars(head).update(body=[ast.Expr(ast.Constant(...))])
    text = ast.unparse(head)
    return Statement(scope, text, text)


def _first_line(node: ast.stmt) -> int:
    return min(each.lineno for each in (node, *getattr(node, "decorator_list", ())))


def location_of(fn: Any) -> str:
    """Return the `file:line` at which a function is defined."""
    code = getattr(inspect.unwrap(fn), "__code__", None)
    return "" if code is None else format_location(code.co_filename, code.co_firstlineno)
