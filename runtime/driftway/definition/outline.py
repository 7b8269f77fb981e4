"""Turning a function or class into the normalized text that its fingerprint hashes.

This is a stored format: any change to the text changes the fingerprints of deployed workflows. It
avoids `ast.dump` and `ast.unparse`, whose output differs between Python releases.
"""

import ast
import json
from dataclasses import dataclass

from driftway.definition.syntax import Code, Imported, Statement, Syntax, dotted

# These record how the code was spelled, or what the position of a node already implies.
_IGNORED_FIELDS = frozenset({"ctx", "kind", "simple", "str", "type_comment"})


@dataclass(frozen=True)
class Outline:
    parts: tuple[str | ast.expr | Statement, ...]
    """Text, with nodes as placeholders for non-local names and nested `def` and `class`."""
    calls: tuple[ast.Call, ...]


def outline(root: Code, syntax: Syntax) -> Outline:
    """Flatten `root` to text. The scanner fills the placeholders, which need other modules."""
    parts: list[str | ast.expr | Statement] = []
    text: list[str] = []
    calls: list[ast.Call] = []
    pending: list[str | ast.AST] = [root]
    while pending:
        item = pending.pop()
        if isinstance(item, str):
            text.append(item)
        elif isinstance(item, ast.expr) and (local := local_path(item, root, syntax)):
            text.append(name_token(local))
        elif (isinstance(item, Statement) and item is not root) or (
            isinstance(item, ast.expr) and dotted(item)
        ):
            parts += ["".join(text), item]
            text.clear()
        else:
            if isinstance(item, ast.Call):
                calls.append(item)
            pending.extend(reversed(_expand(item)))
    return Outline((*parts, "".join(text)), tuple(calls))


def spelling(root: ast.AST, *, literals: bool = True) -> str:
    """Return an expression as text that is independent of formatting and the Python release."""
    text: list[str] = []
    pending: list[str | ast.AST] = [root]
    while pending:
        item = pending.pop()
        if isinstance(item, str):
            text.append(item)
        elif literals or not isinstance(item, ast.Constant):
            pending.extend(reversed(_expand(item)))
    return "".join(text)


def local_path(node: ast.expr, root: ast.AST, syntax: Syntax) -> str | None:
    """Return `a.b.c` as text if it is being assigned, or if `a` is a local variable of `root`."""
    chain = dotted(node)
    if chain is None:
        return None
    name, attributes = chain
    owner = syntax.owner(name)
    if isinstance(name.ctx, ast.Load) and (
        not owner.within(root)
        or any(isinstance(binding, Imported) for binding in owner.bindings[name.id])
    ):
        return None
    return ".".join((name.id, *attributes))


def _expand(node: ast.AST) -> list[str | ast.AST]:
    match node:
        case ast.Constant() | ast.MatchSingleton():
            return [_literal(node.value)]
        case ast.JoinedStr():
            return _f_string(node)
    out: list[str | ast.AST] = [f"{type(node).__name__}("]
    for name in sorted(set(node._fields) - _IGNORED_FIELDS):
        value = getattr(node, name, None)
        if isinstance(node, ast.Delete):
            value = _ungrouped(node.targets)
        elif isinstance(value, list):
            value = [item for item in value if not _is_inert(item)]
        elif name == "format_spec" and value is not None and _f_string(value) == ['""']:
            value = None
        # Leaving out empty fields hides those that newer Pythons add, such as `type_params`.
        if value:
            out.append(f"{name}=")
            for item in value if isinstance(value, list) else [value]:
                out += [item if isinstance(item, ast.AST) else _literal(item), ","]
    return [*out, ")"]


def name_token(path: str) -> str:
    return f"<name {path}>"


def _is_inert(item: object) -> bool:
    """Return whether to skip a docstring, `pass`, `...` or import. Imports count where used."""
    if isinstance(item, ast.Expr) and isinstance(item.value, ast.Constant):
        return True
    return isinstance(item, ast.Pass | ast.Import | ast.ImportFrom)


def _ungrouped(targets: list[ast.expr]) -> list[ast.expr]:
    """Flatten `del (a, b)`, which formatters write for a `del a, b` that does not fit a line."""
    return [
        part
        for target in targets
        for part in (_ungrouped(target.elts) if isinstance(target, ast.Tuple) else [target])
    ]


def _f_string(node: ast.expr) -> list[str | ast.AST]:
    """Normalize an f-string. Parsers differ in how they split its text and keep empty pieces."""
    out: list[str | ast.AST] = []
    text = ""
    pending = [node]
    while pending:
        piece = pending.pop()
        if isinstance(piece, ast.JoinedStr):
            pending.extend(reversed(piece.values))
        elif isinstance(piece, ast.Constant):
            text += str(piece.value)
        else:
            out += [_literal(text), piece]
            text = ""
    return ["f(", *out, _literal(text), ")"] if out else [_literal(text)]


def _literal(value: object) -> str:
    # Not repr(): it follows each release's Unicode tables, and refuses very long integers.
    match value:
        case str():
            return json.dumps(value)
        case bytes():
            return f"b'{value.hex()}'"
        case bool() | None:
            return str(value)
        case int():
            return hex(value)
        case float():
            return value.hex()
        case complex():
            return f"{value.imag.hex()}j"
        case _:
            return "..."
