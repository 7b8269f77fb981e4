"""Stubs declare what another service runs. This module keeps their bodies from running here."""

import ast
import functools
import inspect
import textwrap
from collections.abc import Callable
from typing import Any, Literal, NoReturn

from driftway.model.failures import ApplicationError

Placeholder = Literal["no result", "result"]


def placeholder_of(fn: object) -> Placeholder | None:
    """If the function's body is only `...`, return whether its annotation promises a result."""
    # Reading source is slow, and a body that has a name in it is not a placeholder.
    if not inspect.isfunction(fn) or fn.__code__.co_names or len(fn.__code__.co_code) > 32:
        return None
    try:
        node = ast.parse(textwrap.dedent(inspect.getsource(fn))).body[0]
    except (OSError, SyntaxError):
        return None
    if not isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
        return None
    body = node.body[ast.get_docstring(node) is not None :]
    # Linters remove the `...` that follows a docstring.
    if any(ast.unparse(statement) != "..." for statement in body):
        return None
    annotation = "None" if node.returns is None else ast.unparse(node.returns).strip("'")
    return "no result" if annotation == "None" else "result"


def is_undeclared_stub(fn: object, queue: str | None) -> bool:
    """Whether a `...` body stands for missing code. With no result and no queue, it is a no-op."""
    placeholder = placeholder_of(fn)
    return placeholder == "result" or (placeholder is not None and queue is not None)


def placeholder_error(label: str) -> str:
    return (
        f"{label} has only `...` or a docstring for a body, so it would return None here. If "
        "another service runs it, declare it with stub=True. To do nothing, write `return`."
    )


def refusal_for(fn: object, name: str, stub: bool, queue: str | None) -> str | None:
    """Return why an activity's body must not run, or None if it may."""
    if stub:
        return (
            f"The activity {name} is a stub, so only another service's worker can run it. Call it "
            "from a workflow. In a test, give WorkflowEnvironment a fake for it in replace=."
        )
    return placeholder_error(f"The activity {name}") if is_undeclared_stub(fn, queue) else None


def refusing(fn: Callable[..., Any], message: str) -> Callable[..., Any]:
    """Return a function that looks like `fn`, and fails with no retry when it is called."""

    @functools.wraps(fn)
    def refuse(*args: object, **keywords: object) -> NoReturn:
        raise ApplicationError(message, retryable=False)

    return refuse
