"""Short digests of the statements in a workflow's code that draw random values."""

import ast
from collections import defaultdict
from collections.abc import Iterable
from types import FrameType

from driftway.definition.outline import spelling
from driftway.definition.revision import short_digest
from driftway.definition.scanner import Unit

_DIGEST_LENGTH = 4
_NOT_WORKFLOW_CODE = "", ""


class DrawSites:
    """Identifies the draws of one workflow definition. Each line is analyzed when it first draws.

    Unlike a call site, a draw site includes the target of an assignment: that is all that tells
    `order_id = uuid4()` from `trace_id = uuid4()`.
    """

    def __init__(self, covered: Iterable[Unit]) -> None:
        self._code: defaultdict[object, list[ast.AST]] = defaultdict(list)
        for unit in covered:
            self._code[unit.context.source.namespace.get("__name__")].append(unit.node)
        self._lines: dict[tuple[object, int], tuple[str, str]] = {}

    def identify(self, frames: Iterable[FrameType]) -> tuple[str, str]:
        """Return digests of the statements that led to a draw, and of the kind of value drawn."""
        lines = [found for frame in frames if (found := self._line(frame))[0]]
        if len(lines) == 1:
            return lines[0]
        site = short_digest("".join(site for site, _ in lines), _DIGEST_LENGTH)
        return site, lines[0][1] if lines else ""

    def _line(self, frame: FrameType) -> tuple[str, str]:
        key = module, line = frame.f_globals.get("__name__"), frame.f_lineno
        if module not in self._code:
            return _NOT_WORKFLOW_CODE
        if key not in self._lines:
            around = [
                node
                for root in self._code[module]
                for node in ast.walk(root)
                if isinstance(node, ast.stmt) and node.lineno <= line <= (node.end_lineno or 0)
            ]
            innermost = max(around, key=lambda node: (node.lineno, node.col_offset), default=None)
            self._lines[key] = _digests(innermost) if innermost else _NOT_WORKFLOW_CODE
        return self._lines[key]


def _digests(statement: ast.stmt) -> tuple[str, str]:
    parts = [
        part
        for part in ast.iter_child_nodes(statement)
        if isinstance(part, ast.expr | ast.withitem)
    ]
    methods = []
    for node in (node for part in parts for node in ast.walk(part)):
        match node:
            case ast.Call(
                ast.Attribute(ast.Call(ast.Name("random") | ast.Attribute(attr="random")))
            ):
                literals = [n.value for n in ast.walk(node) if isinstance(n, ast.Constant)]
                methods.append(f"{getattr(node.func, 'attr', '')}{literals}")
    site = short_digest(" ".join(map(spelling, parts)), _DIGEST_LENGTH)
    return site, short_digest(" ".join(methods), _DIGEST_LENGTH) if methods else ""
