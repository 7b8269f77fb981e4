"""Evaluating an expression whose value is fixed by the source alone."""

import ast

from driftway.definition.resolver import MISSING, Context, Library, Resolver, Variable
from driftway.definition.syntax import Assigned
from driftway.model.changes import DEFAULT_VERSION


def constant(
    node: ast.expr, context: Context, resolver: Resolver, visiting: tuple[ast.expr, ...] = ()
) -> str | int | None:
    """Return a string or an integer, or None if the value could differ between two processes."""
    if node in visiting:
        return None

    def part(inner: ast.expr, inner_context: Context = context) -> str | int | None:
        return constant(inner, inner_context, resolver, (*visiting, node))

    match node:
        case ast.Constant(value=str() | int() as value):
            return value
        case ast.UnaryOp(op=ast.USub() | ast.UAdd()):
            if isinstance(number := part(node.operand), int):
                return -number if isinstance(node.op, ast.USub) else number
        case ast.BinOp():
            match part(node.left), node.op, part(node.right):
                case str(start), ast.Add(), str(end):
                    return start + end
                case int(left), ast.Add() | ast.Sub(), int(right):
                    return left + right if isinstance(node.op, ast.Add) else left - right
        case ast.JoinedStr():
            pieces = [part(piece) for piece in node.values]
            return None if None in pieces else "".join(map(str, pieces))
        case ast.FormattedValue(conversion=-1, format_spec=None):
            return part(node.value)
        case ast.Name() | ast.Attribute():
            match resolver.resolve(context, node):
                case [Library(path)]:
                    if path.startswith("driftway.") and path.endswith(".DEFAULT_VERSION"):
                        return DEFAULT_VERSION
                case [Variable(bindings=[Assigned(ast.expr() as origin, True)]) as variable]:
                    if _is_module_constant(variable):
                        written = part(origin, variable.context)
                        # Other code can assign to a module's attribute without its source showing.
                        if variable.value is MISSING or variable.value == written:
                            return written
    return None


def _is_module_constant(variable: Variable) -> bool:
    scope = variable.scope
    return scope.parent is None and not variable.attributes and variable.name not in scope.rebound
