"""Decide whether a crash on simulated inputs shows a bug, or only an input that never occurs."""

import ast
import enum
import linecache
from collections.abc import Callable, Iterable
from traceback import walk_tb
from types import CodeType

from driftway.model.errors import (
    DefinitionError,
    NondeterminismError,
    PayloadError,
    UsageError,
    VersionNotSupportedError,
)
from driftway.model.events import SignalReceived, UpdateReceived
from driftway.release.lookahead.explorer import Crash, Reached
from driftway.release.lookahead.inputs import Doubt

_WHATEVER_THE_VALUES = (ImportError, DefinitionError, NondeterminismError, VersionNotSupportedError)
_WRONG_CODE = (NameError, AttributeError, TypeError, PayloadError, UsageError)
"""A value of the annotated type should not cause these."""
_WRONG_DATA = (LookupError, ValueError, AssertionError, StopIteration)
"""Values that do not belong together cause these, such as a price list that lacks an item."""


class Verdict(enum.IntEnum):
    NOISE = enum.auto()
    """Other inputs get past that line, so these were probably unrealistic."""
    UNPROVEN = enum.auto()
    """No input got past that line, but the inputs may be at fault."""
    BUG = enum.auto()


def judge(reached: Reached, crash: Crash, others: Callable[[], Iterable[Reached]]) -> Verdict:
    """Judge a crash. `others` returns the other futures of the same run."""
    error, doubt = crash.error, reached.doubt
    if isinstance(error, _WHATEVER_THE_VALUES) or type(error) is NameError:
        return Verdict.BUG
    if isinstance(error, TypeError | AttributeError | KeyError) and _reads_details(error):
        doubt = Doubt.UNTYPED  # A made-up failure has no details.
    if doubt is Doubt.NONE or (doubt <= Doubt.BORROWED and isinstance(error, UnboundLocalError)):
        return Verdict.BUG
    passing = [other for other in others() if crash.lines and _gets_past(other, crash)]
    if doubt <= Doubt.BORROWED and (doubt is Doubt.ORDER or not _may_be_mismatch(error)):
        # The values are real. The only excuse is a message that came sooner than senders send it.
        sent = (type(i) in (SignalReceived, UpdateReceived) for m in reached.path for i in m.inputs)
        same_order = any(_order(other) == _order(reached) for other in passing)
        return Verdict.NOISE if passing and any(sent) and not same_order else Verdict.BUG
    if passing:
        return Verdict.NOISE
    typed = doubt <= Doubt.MADE_UP and not _is_failed_lookup(error)
    return Verdict.BUG if typed and isinstance(error, _WRONG_CODE) else Verdict.UNPROVEN


def _gets_past(other: Reached, crash: Crash) -> bool:
    waiting_at = {stack[-1] for stack in other.place.stacks} if other.place else set()
    return crash.lines <= other.lines - waiting_at


def _order(reached: Reached) -> list[object]:
    """Return which inputs came in which order, without their values."""
    inputs = (event for move in reached.path for event in move.inputs)
    return [(type(i), getattr(i, "name", None), getattr(i, "step", None)) for i in inputs]


def _raised_in(error: BaseException) -> list[CodeType]:
    return [frame.f_code for frame, _ in walk_tb(error.__traceback__)][-1:]


def _reads_details(error: BaseException) -> bool:
    return any({"cause", "details"} <= set(code.co_names) for code in _raised_in(error))


def _may_be_mismatch(error: BaseException) -> bool:
    """Whether a real value from another run could be to blame. A key in the source could not."""
    if isinstance(error, KeyError) and error.args:
        return not any(error.args[0] in code.co_consts for code in _raised_in(error))
    return isinstance(error, _WRONG_DATA) or _is_failed_lookup(error)


def _is_failed_lookup(error: BaseException) -> bool:
    """Whether the code looked up a value and found nothing, although it raised no `LookupError`."""
    if not isinstance(error, AttributeError | TypeError):
        return False
    frames = list(walk_tb(error.__traceback__))
    if "'NoneType'" in str(error):
        return any(_uses_lookup(frame.f_code, line) for frame, line in frames[-1:])
    # As in `getattr(self, "on_" + status)`, where the name is not in the source.
    name, codes = getattr(error, "name", None), [frame.f_code for frame, _ in frames]
    written = any(name in code.co_names for code in codes)
    return name is not None and not written and any("getattr" in code.co_names for code in codes)


def _uses_lookup(code: CodeType, line: int) -> bool:
    """Whether the line reads or calls the result of a search, such as `re.match(..., text)`."""
    nodes = list(ast.walk(ast.parse("".join(linecache.getlines(code.co_filename)))))
    last = max((number or 0 for *_, number in code.co_lines()), default=0)
    found = {
        ast.unparse(target)
        for node in nodes
        if isinstance(node, ast.Assign) and _is_lookup(node.value)
        if code.co_firstlineno <= node.lineno <= last
        for target in node.targets
    }
    used = (
        node.func if isinstance(node, ast.Call) else node.value
        for node in nodes
        if isinstance(node, ast.Attribute | ast.Subscript | ast.Call)
        if node.lineno <= line <= (node.end_lineno or 0)
    )
    return any(_is_lookup(value) or ast.unparse(value) in found for value in used)


def _is_lookup(node: ast.expr) -> bool:
    match node:
        case ast.Call(ast.Attribute(attr="get"), [key]):
            return not isinstance(key, ast.Constant)  # A key in the source may be mistyped.
        case ast.Call(ast.Attribute(attr="match" | "fullmatch" | "search")):
            return True
        case ast.Call(ast.Name("next"), [_, ast.Constant(None)]):
            return True
    return False
