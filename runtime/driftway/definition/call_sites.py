"""Short digests of the statements in a workflow's code that can start a step.

History keeps them with each step. When a later build passes other arguments, they tell a call
that was edited in place from a different call that has moved into its position.
"""

import ast
from collections import Counter
from collections.abc import Iterable, Iterator

from msgspec import Struct

from driftway.definition.loop_items import constant_items
from driftway.definition.outline import spelling
from driftway.definition.revision import short_digest
from driftway.definition.scanner import Unit
from driftway.definition.syntax import Function

_DIGEST_LENGTH = 4
_SUCCESSORS = 3


def _digest(parts: Iterable[str]) -> str:
    return short_digest("\n".join(parts), _DIGEST_LENGTH)


class StatementId(Struct, frozen=True):
    digest: str
    """A digest of the statement's calls only, so it survives a move, a reformat or a rename."""
    copies: int
    """How many statements of the workflow have that digest."""

    def __str__(self) -> str:
        return self.digest if self.copies == 1 else f"{self.digest}{self.copies}"

    @staticmethod
    def parse(text: str) -> "StatementId":
        return StatementId(text[:_DIGEST_LENGTH], int(text[_DIGEST_LENGTH:] or 1))


class LoopId(Struct, frozen=True):
    """Digests of the constant items that the loops around a statement iterate over."""

    length: int
    unordered: str
    ordered: str

    def __str__(self) -> str:
        return f"{self.length}.{self.unordered}.{self.ordered}"

    @staticmethod
    def parse(text: str) -> "LoopId":
        length, unordered, ordered = text.split(".")
        return LoopId(int(length), unordered, ordered)


class CallSite(Struct, frozen=True):
    """A statement that can start a step. Its text form is stored in the step's `origin`."""

    statement: StatementId
    position: str
    """A digest of the statement's position in its function, which ignores edits to literals."""
    successors: tuple[StatementId, ...]
    """The next statements in its function that could start the same step."""
    loop: LoopId | None

    def __str__(self) -> str:
        text = ",".join(map(str, (self.position, self.statement, *self.successors)))
        return text if self.loop is None else f"{text}*{self.loop}"

    @staticmethod
    def parse(text: str) -> "CallSite":
        text, _, loop = text.partition("*")
        position, statement, *successors = text.split(",")
        return CallSite(
            StatementId.parse(statement),
            position,
            tuple(map(StatementId.parse, successors)),
            LoopId.parse(loop) if loop else None,
        )


class _Statement(Struct, frozen=True):
    """A statement, without any block under it."""

    node: ast.stmt
    parts: list[ast.AST]
    depth: int
    iterables: tuple[ast.expr, ...]
    """The iterables of the `for` statements around it."""


class _CallStatement(Struct, frozen=True):
    node: ast.stmt
    last_line: int
    depth: int
    digest: str
    shape: str
    """Its calls, without their literals."""
    starts: frozenset[int]
    """The ids of the activities and workflows that it names."""
    waits: bool
    loop: LoopId | None

    def could_replace(self, other: "_CallStatement") -> bool:
        if self.starts and other.starts:
            return not self.starts.isdisjoint(other.starts)
        return self.waits or bool(self.starts)


class CallSites:
    """The call sites of one workflow definition."""

    def __init__(self, covered: Iterable[Unit]) -> None:
        functions = {
            function: (unit, statements)
            for unit in covered
            for function, statements in _functions(unit)
        }
        self._copies = Counter(
            statement.digest for _, statements in functions.values() for statement in statements
        )
        self._locations: dict[str, str] = {}
        self._nested: dict[CallSite, set[str]] = {}
        self.by_line: dict[int, dict[int, str]] = {}
        """Each site as history stores it, by the `id` of its module's globals and by line."""
        for unit, statements in functions.values():
            source = unit.context.source
            lines = self.by_line.setdefault(id(source.namespace), {})
            shape = _digest(statement.shape for statement in statements)
            for index, statement in enumerate(statements):
                site = self._add_site(statements, index, _digest((shape, str(index))))
                span = range(statement.node.lineno, statement.last_line + 1)
                lines |= dict.fromkeys(span, str(site))
                self._locations.setdefault(statement.digest, source.location(statement.node))

    def _add_site(self, statements: list[_CallStatement], index: int, position: str) -> CallSite:
        statement, successors = statements[index], list[_CallStatement]()
        for later in statements[index + 1 :]:
            if later.could_replace(statement):
                successors.append(later)
                if len(successors) == _SUCCESSORS:
                    break
        ids = tuple(map(self._id, successors))
        site = CallSite(self._id(statement), position, ids, statement.loop)
        self._nested[site] = {each.digest for each in successors if each.depth > statement.depth}
        return site

    def _id(self, statement: _CallStatement) -> StatementId:
        return StatementId(statement.digest, self._copies[statement.digest])

    def location_of(self, statement: StatementId) -> str | None:
        """Return where an earlier build's statement is now, or None if it may have been edited."""
        kept = self._copies[statement.digest] >= statement.copies
        return self._locations[statement.digest] if kept else None

    def is_conditional(self, site: CallSite, successor: StatementId) -> bool:
        """Return whether a successor of the site is in a deeper block, such as an `if`."""
        return successor.digest in self._nested[site]


def _functions(unit: Unit) -> Iterator[tuple[ast.AST, list[_CallStatement]]]:
    """Yield each function in the unit, with its statements that make a call, in order."""
    workflow_calls = set(unit.calls)  # Not those in the bodies of activities.
    served: dict[ast.AST, list[object]] = {each.node: each.reach.served for each in unit.references}

    def analyze(statement: _Statement) -> _CallStatement | None:
        outer = (call for part in statement.parts for call in _outer_calls(part))
        if not (calls := [call for call in outer if call in workflow_calls]):
            return None
        nodes = [node for part in statement.parts for node in ast.walk(part)]
        comprehended = (node.iter for node in nodes if isinstance(node, ast.comprehension))
        iterables = [*statement.iterables, *comprehended]
        items = constant_items(iterables, unit) if iterables else []
        return _CallStatement(
            node=statement.node,
            last_line=max(getattr(node, "end_lineno", None) or 0 for node in nodes),
            depth=statement.depth,
            digest=_digest(map(spelling, calls)),
            shape="".join(spelling(call, literals=False) for call in calls),
            starts=frozenset(id(item) for node in nodes for item in served.get(node, ())),
            waits=isinstance(statement.node, ast.AsyncWith | ast.AsyncFor)
            or any(isinstance(node, ast.Await) for node in nodes),
            loop=LoopId(len(items), _digest(sorted(items)), _digest(items)) if items else None,
        )

    for function in ast.walk(unit.node):
        if isinstance(function, Function):
            yield function, list(filter(None, map(analyze, _statements(function))))


def _statements(function: Function) -> Iterator[_Statement]:
    """Yield the function's statements in source order, without those of nested functions."""
    pending: list[tuple[ast.AST, int, tuple[ast.expr, ...]]]
    pending = [(node, 0, ()) for node in reversed(function.body)]
    while pending:
        node, depth, iterables = pending.pop()
        if isinstance(node, Function | ast.ClassDef):
            continue
        parts: list[ast.AST] = []
        blocks: list[ast.AST] = []
        for part in ast.iter_child_nodes(node):
            is_block = isinstance(part, ast.stmt | ast.ExceptHandler | ast.match_case)
            (blocks if is_block else parts).append(part)
        if isinstance(node, ast.stmt):
            yield _Statement(node, parts, depth, iterables)
        if isinstance(node, ast.For):
            iterables = (*iterables, node.iter)
        pending += [(block, depth + 1, iterables) for block in reversed(blocks)]


def _outer_calls(root: ast.AST) -> Iterator[ast.Call]:
    pending = [root]
    while pending:
        node = pending.pop()
        if isinstance(node, ast.Call):
            yield node
        else:
            pending += reversed(list(ast.iter_child_nodes(node)))
