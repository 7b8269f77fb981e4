"""Short digests of the statements in a workflow's code that can start a step.

History keeps them with each step. When a later build passes other arguments, they tell a call
that was edited in place from a different call that has moved into its position.
"""

import ast
import base64
import hashlib
from collections import Counter
from collections.abc import Iterable, Iterator

from msgspec import Struct

from driftway.definition.outline import spelling
from driftway.definition.scan import Unit
from driftway.definition.syntax import Function

_DIGEST_LENGTH = 4
_SUCCESSORS = 3


def short_digest(text: str, length: int = _DIGEST_LENGTH) -> str:
    hashed = hashlib.sha256(text.encode(errors="surrogatepass")).digest()
    return base64.urlsafe_b64encode(hashed)[:length].decode()


class Statement(Struct, frozen=True):
    digest: str
    """Of the calls that it makes, so that it survives a move, a reformat or a new variable."""
    copies: int
    """How many statements of the workflow have that digest."""

    def __str__(self) -> str:
        return self.digest if self.copies == 1 else f"{self.digest}{self.copies}"

    @staticmethod
    def parse(text: str) -> "Statement":
        return Statement(text[:_DIGEST_LENGTH], int(text[_DIGEST_LENGTH:] or 1))


class CallSite(Struct, frozen=True):
    statement: Statement
    position: str
    """A digest of where it stands in its function. Editing only literals leaves it equal."""
    successors: tuple[Statement, ...]
    """The next statements in its function that could start the same step."""

    def __str__(self) -> str:
        return ",".join(map(str, (self.position, self.statement, *self.successors)))

    @staticmethod
    def parse(text: str) -> "CallSite":
        position, statement, *successors = text.split(",")
        return CallSite(
            Statement.parse(statement), position, tuple(map(Statement.parse, successors))
        )


class _Found(Struct):
    node: ast.stmt
    last_line: int
    """Of the statement itself, without any block under it."""
    digest: str
    shape: str
    starts: frozenset[int]
    """The ids of the activities and workflows that it names."""
    waits: bool

    def could_replace(self, other: "_Found") -> bool:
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
            found.digest for _, statements in functions.values() for found in statements
        )
        self._locations: dict[str, str] = {}
        self.by_line: dict[int, dict[int, str]] = {}
        """Each site as history stores it, by the `id` of its module's globals and by line."""
        for unit, statements in functions.values():
            source = unit.context.source
            lines = self.by_line.setdefault(id(source.namespace), {})
            shape = short_digest("".join(found.shape for found in statements))
            for index, found in enumerate(statements):
                site = self._site(statements, index, short_digest(f"{shape}{index}"))
                lines |= dict.fromkeys(range(found.node.lineno, found.last_line + 1), str(site))
                self._locations.setdefault(found.digest, source.place(found.node))

    def _site(self, statements: list[_Found], index: int, position: str) -> CallSite:
        found, successors = statements[index], list[Statement]()
        for later in statements[index + 1 :]:
            if later.could_replace(found):
                successors.append(self._statement(later))
                if len(successors) == _SUCCESSORS:
                    break
        return CallSite(self._statement(found), position, tuple(successors))

    def _statement(self, found: _Found) -> Statement:
        return Statement(found.digest, self._copies[found.digest])

    def location_of(self, statement: Statement) -> str | None:
        """Where a statement of an earlier build is now. None if it may have been edited."""
        kept = self._copies[statement.digest] >= statement.copies
        return self._locations[statement.digest] if kept else None


def _functions(unit: Unit) -> Iterator[tuple[ast.AST, list[_Found]]]:
    """Each function in the unit, with those of its statements that make a call, in order."""
    workflow_calls = set(unit.calls)  # Not those in the bodies of activities.
    served = {reference.node: reference.reach.served for reference in unit.references}
    for function in ast.walk(unit.node):
        if not isinstance(function, Function):
            continue
        found = []
        for statement, own in _statements(function):
            calls = [call for part in own for call in _outer_calls(part) if call in workflow_calls]
            if calls:
                nodes = [node for part in own for node in ast.walk(part)]
                found.append(
                    _Found(
                        statement,
                        max(getattr(node, "end_lineno", None) or 0 for node in nodes),
                        short_digest("".join(spelling(call) for call in calls)),
                        "".join(spelling(call, literals=False) for call in calls),
                        frozenset(id(item) for node in nodes for item in served.get(node, ())),  # type: ignore[call-overload]
                        isinstance(statement, ast.AsyncWith | ast.AsyncFor)
                        or any(isinstance(node, ast.Await) for node in nodes),
                    )
                )
        yield function, found


def _statements(function: Function) -> Iterator[tuple[ast.stmt, list[ast.AST]]]:
    """The function's statements in order, each with its parts other than nested blocks."""
    pending: list[ast.AST] = [*reversed(function.body)]
    while pending:
        node = pending.pop()
        if isinstance(node, Function | ast.ClassDef):
            continue
        own: list[ast.AST] = []
        blocks: list[ast.AST] = []
        for part in ast.iter_child_nodes(node):
            is_block = isinstance(part, ast.stmt | ast.ExceptHandler | ast.match_case)
            (blocks if is_block else own).append(part)
        if isinstance(node, ast.stmt):
            yield node, own
        pending += reversed(blocks)


def _outer_calls(root: ast.AST) -> Iterator[ast.Call]:
    pending = [root]
    while pending:
        node = pending.pop()
        if isinstance(node, ast.Call):
            yield node
        else:
            pending += reversed(list(ast.iter_child_nodes(node)))
