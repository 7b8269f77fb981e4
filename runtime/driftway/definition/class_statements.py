"""Finding the `class` statement that made a class."""

import ast
import sys
from types import FunctionType

from driftway.definition.live_objects import attributes, methods
from driftway.definition.sources import Namespace, Source
from driftway.definition.syntax import last_name


def home_of(cls: type) -> Namespace:
    """The globals that a class was written in.

    `sys.modules` comes last: it lacks a module loaded by path, and may hold a later build.
    """
    for function in _written_in(cls):
        return function.__globals__
    for base in cls.__mro__:
        if base.__module__ == cls.__module__:
            for function in _written_in(base):
                return function.__globals__
    return attributes(sys.modules.get(cls.__module__))


def statements_of(cls: type) -> list[tuple[Source, ast.ClassDef]]:
    """Empty if there is no source. Several only for namesakes that nothing tells apart."""
    for function in _written_in(cls):
        source = Source.of(function.__globals__, function.__code__)
        for node in source.find(function.__code__):
            around = source.syntax.inner[node].parent
            if around is not None and isinstance(around.node, ast.ClassDef):
                return [(source, around.node)]
    # `__firstlineno__` would settle it, but only from Python 3.13, and all must agree.
    source = Source.of(home_of(cls))
    namesakes = source.syntax.classes.get(cls.__qualname__, [])
    bases = [base.__name__ for base in cls.__bases__ if base is not object]
    fitting = [
        node
        for node in namesakes
        if [last_name(base) for base in node.bases] == bases
        and source.syntax.inner[node].bindings.keys() <= vars(cls).keys()
    ]
    return [(source, node) for node in fitting or namesakes]


def _written_in(cls: type) -> list[FunctionType]:
    """The methods written in the class's body, and not those that it borrows or is given."""
    found: dict[str, list[FunctionType]] = {}
    for function in methods(cls):
        code = function.__code__
        owner, _, name = code.co_qualname.rpartition(".")
        if name in vars(cls) and name != "__annotate__":
            found.setdefault(owner, []).append(function)
    if cls.__qualname__ in found:
        return found[cls.__qualname__]
    # A factory may rename the class that it returns.
    return [
        function
        for owner, functions in found.items()
        if "<locals>." in owner and not owner.endswith("<locals>")
        for function in functions
        if function.__globals__.get("__name__") == cls.__module__
    ]
