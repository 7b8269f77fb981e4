"""Finding the `class` statement that defined a class."""

import ast
import sys
from types import FunctionType

from driftway.definition.live_objects import attributes, methods
from driftway.definition.sources import Namespace, Source
from driftway.definition.syntax import last_name


def home_of(cls: type) -> Namespace:
    """Return the globals of the module in which a class was defined.

    `sys.modules` is the last resort: it lacks a module loaded by path, and may hold a later build.
    """
    for function in _own_methods(cls):
        return function.__globals__
    for base in cls.__mro__:
        if base.__module__ == cls.__module__:
            for function in _own_methods(base):
                return function.__globals__
    return attributes(sys.modules.get(cls.__module__))


def statements_of(cls: type) -> list[tuple[Source, ast.ClassDef]]:
    """Return the class's statement, or an empty list if it has no source.

    There are several only if statements with the same name cannot be told apart.
    """
    for function in _own_methods(cls):
        source = Source.of(function.__globals__, function.__code__)
        for node in source.find(function.__code__):
            around = source.syntax.inner[node].parent
            if around is not None and isinstance(around.node, ast.ClassDef):
                return [(source, around.node)]
    # `__firstlineno__` needs Python 3.13, and every Python must compute the same fingerprint.
    source = Source.of(home_of(cls))
    same_name = source.syntax.classes.get(cls.__qualname__, [])
    bases = [base.__name__ for base in cls.__bases__ if base is not object]
    matching = [
        node
        for node in same_name
        if [last_name(base) for base in node.bases] == bases
        and source.syntax.inner[node].bindings.keys() <= vars(cls).keys()
    ]
    return [(source, node) for node in matching or same_name]


def _own_methods(cls: type) -> list[FunctionType]:
    """Return the methods defined in the class's body, without those assigned from elsewhere."""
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
