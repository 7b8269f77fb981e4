"""Rewrite one file's version calls as `patches` advises, keeping its comments and formatting.

This is the only module that needs libcst.
"""

import ast
import operator
from collections.abc import Callable, Sequence
from typing import Final

import libcst as cst
from libcst import matchers as m
from libcst.helpers import get_full_name_for_node
from libcst.metadata import (
    MetadataWrapper,
    ParentNodeProvider,
    PositionProvider,
    QualifiedNameProvider,
)

from driftway.release.patch_usage import Patch

_API: Final = "driftway.workflow"
_DEPRECATE: Final = "deprecate_patch"
_VERSION_NAMES: Final = ("patched", _DEPRECATE, "get_version", "DEFAULT_VERSION")
_COMPARISONS: Final[dict[type, Callable[[int, int], bool]]] = {
    cst.Equal: operator.eq,
    cst.NotEqual: operator.ne,
    cst.LessThan: operator.lt,
    cst.LessThanEqual: operator.le,
    cst.GreaterThan: operator.gt,
    cst.GreaterThanEqual: operator.ge,
}
_JUMP: Final = m.SimpleStatementLine(
    [m.ZeroOrMore(), m.Return() | m.Raise() | m.Continue() | m.Break()]
)
_OTHER_SHAPE: Final = (
    "The call is not the whole test of an `if`, or the whole value of a statement."
)


class UnsafeEditError(Exception):
    """The edit must be made by hand. The message says why."""


def edit(source: bytes, calls: Sequence[tuple[int, Patch]]) -> tuple[bytes, dict[str, str]]:
    """Edit the call on each line. Return the new source, and the refusals by change id."""
    try:
        module = cst.parse_module(source)
    except cst.ParserSyntaxError:
        module = None
    if module is None or module.bytes != source:
        reason = "The file cannot be rewritten without changing other lines."
        return source, {patch.change_id: reason for _, patch in calls}
    refused, original = {}, module
    # From the bottom up, so that the lines of the calls still to be edited do not move.
    for line, patch in sorted(calls, key=lambda call: -call[0]):
        try:
            module = _Site(module, line, patch).edited()
        except UnsafeEditError as error:
            refused[patch.change_id] = str(error)
    if module is not original:
        module = module.visit(_ImportFixer(original, module))
    return module.bytes, refused


class _Site:
    """One version call in a module, and the edit to it."""

    def __init__(self, module: cst.Module, line: int, patch: Patch) -> None:
        wrapper = MetadataWrapper(module)
        self._module, self._patch = wrapper.module, patch
        self._parents = wrapper.resolve(ParentNodeProvider)
        positions, names = wrapper.resolve(PositionProvider), wrapper.resolve(QualifiedNameProvider)
        found = []
        for call in m.findall(self._module, m.Call()):
            assert isinstance(call, cst.Call)
            if positions[call].start.line == line:
                imported = names[call.func]
                known = {name.name for name in (imported() if callable(imported) else imported)}
                # A name from `import *` has no qualified name.
                if (known or {f"{_API}.{get_full_name_for_node(call)}"}) == {
                    f"{_API}.{patch.kind}"
                }:
                    found.append(call)
        if len(found) != 1:
            raise UnsafeEditError(
                f"The line does not have exactly one call of {patch.kind}() imported from {_API}."
            )
        self._call = found[0]

    def edited(self) -> cst.Module:
        call, patch = self._call, self._patch
        if patch.next_step == "raise_min_supported":
            bound = _argument(call, 1, "min_supported").value
            return self._replace(bound, cst.parse_expression(str(patch.next_min_supported)))
        # The call is replaced by its answer, and by `deprecate_patch` where that is the next step.
        version = 1 if patch.kind == "patched" else patch.max_supported
        answer: cst.BaseExpression = cst.parse_expression(
            "True" if patch.kind == "patched" else str(version)
        )
        test, taken = self._test(version)
        owner = self._parents[test]
        if isinstance(owner, cst.If) and taken is not None:
            return self._keep_branch(owner, taken)
        if isinstance(owner, cst.IfExp) and owner.test is test and taken is not None:
            kept = owner.body if taken else owner.orelse
            parentheses = {"lpar": [*owner.lpar, *kept.lpar], "rpar": [*kept.rpar, *owner.rpar]}
            return self._set_value(owner, kept.with_changes(**parentheses))
        if test is call:
            return self._set_value(call, None if isinstance(owner, cst.Expr) else answer)
        raise UnsafeEditError(_OTHER_SHAPE)

    def _test(self, version: int) -> tuple[cst.BaseExpression, bool | None]:
        """Return the largest expression that the version alone decides, and its truth."""
        test: cst.BaseExpression = self._call
        taken = True if self._patch.kind == "patched" else None
        parent = self._parents[test]
        if taken is None and isinstance(parent, cst.Comparison) and len(parent.comparisons) == 1:
            compare = _COMPARISONS.get(type(parent.comparisons[0].operator))
            other = self._module.code_for_node(parent.comparisons[0].comparator)
            number = "-1" if other.rpartition(".")[2] == "DEFAULT_VERSION" else other
            if compare is not None and number.removeprefix("-").isdecimal():
                test, taken = parent, compare(version, int(number))
        while taken is not None and m.matches(self._parents[test], m.UnaryOperation(m.Not())):
            test, taken = cst.ensure_type(self._parents[test], cst.UnaryOperation), not taken
        return test, taken

    def _replacement_call(self) -> list[cst.BaseSmallStatement]:
        if self._patch.next_step == "remove":
            return []
        func = self._call.func
        name = cst.Name(_DEPRECATE)
        change_id = _argument(self._call, 0, "change_id").value
        callee = func.with_changes(attr=name) if isinstance(func, cst.Attribute) else name
        return [cst.Expr(cst.Call(callee, [cst.Arg(change_id)]))]

    def _set_value(self, old: cst.BaseExpression, new: cst.BaseExpression | None) -> cst.Module:
        """Replace the whole value of a statement, or with None the statement itself."""
        statement = self._parents[old]
        if not isinstance(statement, cst.Expr | cst.Assign | cst.AnnAssign | cst.Return):
            raise UnsafeEditError(_OTHER_SHAPE)
        line = self._parents[statement]
        if not isinstance(line, cst.SimpleStatementLine) or len(line.body) > 1:
            raise UnsafeEditError("The call shares its line with another statement.")
        body = self._replacement_call() + ([statement.with_changes(value=new)] if new else [])
        lines = [cst.SimpleStatementLine([small]) for small in body]
        if lines:
            lines[-1] = lines[-1].with_changes(trailing_whitespace=line.trailing_whitespace)
        comments = [] if lines else _comment_lines(line.trailing_whitespace)
        return self._splice(line, lines, [*line.leading_lines, *comments], [])

    def _keep_branch(self, branch: cst.If, taken: bool) -> cst.Module:
        """Replace an `if` or an `elif` with the branch that every run now takes."""
        lines: list[cst.BaseStatement] = [
            cst.SimpleStatementLine([call]) for call in self._replacement_call()
        ]
        kept, before = branch if taken else branch.orelse, list(branch.leading_lines)
        footer: list[cst.EmptyLine] = []
        if m.findall(branch.test, m.Comment()):
            raise UnsafeEditError("The test of the `if` has a comment inside it.")
        if not taken and isinstance(kept, cst.If):
            lines.append(kept)
        elif kept is not None:
            suite = kept.body
            before += [] if taken else kept.leading_lines
            if isinstance(suite, cst.IndentedBlock):
                before += _comment_lines(suite.header)
                lines += suite.body
                footer += suite.footer
            else:
                suite = cst.ensure_type(suite, cst.SimpleStatementSuite)
                lines.append(cst.SimpleStatementLine(suite.body, (), suite.trailing_whitespace))
        if isinstance(self._parents[branch], cst.If):
            block = cst.IndentedBlock(lines, indent=getattr(branch.body, "indent", None))
            return self._replace(branch, cst.Else(block.with_changes(footer=footer), before))
        return self._splice(branch, lines, before, footer)

    def _splice(
        self,
        old: cst.BaseStatement,
        new: Sequence[cst.BaseStatement],
        before: Sequence[cst.EmptyLine],
        after: Sequence[cst.EmptyLine],
    ) -> cst.Module:
        """Put `new` in place of a statement, between the comment lines `before` and `after`."""
        block = cst.ensure_type(self._parents[old], cst.IndentedBlock)
        at = block.body.index(old)
        rest = list(block.body[at + 1 :])
        if isinstance(old, cst.If) and new and m.matches(new[-1], _JUMP):
            rest = []  # What followed an early return was the old branch.
        footer = list(block.footer)
        if rest:
            rest[0] = _with_comments(after, rest[0])
        else:
            footer[:0] = after
        tail = [*new, *rest]
        if not tail and not at:
            tail = [cst.SimpleStatementLine([cst.Pass()])]
        if tail:
            tail[0] = _with_comments(before, tail[0])
        else:
            footer[:0] = before
        return self._replace(
            block, block.with_changes(body=[*block.body[:at], *tail], footer=footer)
        )

    def _replace(self, old: cst.CSTNode, new: cst.CSTNode) -> cst.Module:
        return cst.ensure_type(self._module.deep_replace(old, new), cst.Module)


def _argument(call: cst.Call, position: int, name: str) -> cst.Arg:
    named = (arg for arg in call.args if arg.keyword is not None and arg.keyword.value == name)
    return next(named, None) or call.args[position]


def _comment_lines(end_of_line: cst.TrailingWhitespace) -> list[cst.EmptyLine]:
    return [cst.EmptyLine(comment=end_of_line.comment)] if end_of_line.comment else []


def _with_comments(lines: Sequence[cst.EmptyLine], node: cst.BaseStatement) -> cst.BaseStatement:
    return node.with_changes(leading_lines=[*lines, *getattr(node, "leading_lines", ())])


class _ImportFixer(cst.CSTTransformer):
    """Imports `deprecate_patch` if the edits need it, and drops the names they have left unused."""

    def __init__(self, original: cst.Module, edited: cst.Module) -> None:
        super().__init__()
        self._before, self._after = _names_used(original), _names_used(edited)

    def leave_ImportFrom(
        self, original_node: cst.ImportFrom, updated_node: cst.ImportFrom
    ) -> cst.ImportFrom | cst.RemovalSentinel:
        node = updated_node
        if isinstance(node.names, cst.ImportStar) or node.module is None:
            return node
        if get_full_name_for_node(node.module) != _API:
            return node
        aliases = list(node.names)
        names = [alias.evaluated_name for alias in aliases]
        bound = [alias.evaluated_alias or alias.evaluated_name for alias in aliases]
        if "patched" in names and _DEPRECATE in self._after and _DEPRECATE not in bound:
            at = next(index for index, name in enumerate(names) if name > _DEPRECATE)
            separator = _comma_like(aliases[at - 1].comma if at else node.lpar)
            aliases.insert(at, cst.ImportAlias(cst.Name(_DEPRECATE), comma=separator))
        unused = (self._before - self._after) & {
            local for name, local in zip(names, bound, strict=True) if name in _VERSION_NAMES
        }
        kept = [a for a in aliases if (a.evaluated_alias or a.evaluated_name) not in unused]
        if not kept:
            return cst.RemoveFromParent()
        if kept[-1] is not aliases[-1]:
            # The new last name ends the list as the old one did, but keeps its own comment.
            comma, last = aliases[-1].comma, kept[-1].comma
            if isinstance(last, cst.Comma) and m.findall(last, m.Comment()):
                space = last.whitespace_after.with_changes(last_line=cst.SimpleWhitespace(""))
                comma = last.with_changes(whitespace_after=space)
                node = node.with_changes(rpar=cst.RightParen())
            kept[-1] = kept[-1].with_changes(comma=comma)
        return node.with_changes(names=kept)


def _comma_like(neighbour: object) -> cst.Comma:
    """Return a comma that starts a new line if its neighbour in the list does."""
    space = getattr(neighbour, "whitespace_after", None)
    if isinstance(space, cst.ParenthesizedWhitespace):
        space = space.with_changes(first_line=cst.TrailingWhitespace(), empty_lines=())
        return cst.Comma(whitespace_after=space)
    return cst.Comma(whitespace_after=cst.SimpleWhitespace(" "))


def _names_used(module: cst.Module) -> set[str]:
    return {node.id for node in ast.walk(ast.parse(module.bytes)) if isinstance(node, ast.Name)}
