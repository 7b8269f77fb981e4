"""Refusing version calls that a workflow reaches but that its fingerprint cannot cover.

The version rule learns from the fingerprint whether a run started with a change. For a call in a
library, or in a module with no source, it would have to guess. Calls that this scan misses are
refused when they run.
"""

import sys
from collections.abc import Iterable, Iterator
from functools import lru_cache
from types import CodeType, FunctionType

from driftway import workflow
from driftway.definition.change_points import unseen_call_error, version_calls
from driftway.definition.class_statements import home_of
from driftway.definition.live_objects import attributes, is_a, is_served, methods
from driftway.definition.project import Project
from driftway.definition.resolver import Library
from driftway.definition.scanner import Scanner, Unit
from driftway.definition.sources import Source
from driftway.model.errors import DefinitionError

_CALLS = frozenset({"patched", "get_version", "deprecate_patch"})
_API = frozenset({id(workflow), *(id(getattr(workflow, name)) for name in _CALLS)})


def refuse_unseen_calls(covered: list[Unit]) -> None:
    """Raise `DefinitionError` if the code reaches such a call, unless its answer needs no guess."""
    pending = list(_outside(covered))
    seen: set[int] = set()
    while pending:
        code = pending.pop()
        if id(code) in seen:
            continue
        seen.add(id(code))
        home = code.__globals__ if isinstance(code, FunctionType) else home_of(code)
        if not Source.of(home).text:
            pending += _follow_bytecode(code)
            continue
        scanner = Scanner(Project(home))
        units = scanner.cover(scanner.units_of(code))
        for unit in units:
            for point in version_calls(unit, scanner.resolver).values():
                if not point.in_flight and point.kind != "deprecate_patch":
                    raise unseen_call_error(point.location, point.kind, point.change_id)
        pending += _outside(units)


def _outside(units: Iterable[Unit]) -> Iterator[FunctionType | type]:
    """Yield the functions and classes that the units name, and that the scan did not read."""
    for unit in units:
        for reference in unit.references:
            for target in reference.targets:
                if isinstance(target, Library):
                    if not _imports_version_calls(target.path.partition(".")[0], len(sys.modules)):
                        continue
                elif target.context.source.text:
                    continue
                if _is_code(value := target.value):
                    yield value  # type: ignore[misc]


def _is_code(value: object) -> bool:
    return (is_a(value, FunctionType) or is_a(value, type)) and not is_served(value)


@lru_cache(maxsize=1024)
def _imports_version_calls(package: str, _loaded_modules: int) -> bool:
    """A quick test that spares nearly every library from being parsed."""
    if package == "driftway" or package in sys.stdlib_module_names:
        return False
    return any(
        not _API.isdisjoint(map(id, list(attributes(module).values())))
        for name, module in list(sys.modules.items())
        if name.partition(".")[0] == package
    )


def _follow_bytecode(code: FunctionType | type) -> Iterator[FunctionType | type]:
    """Raise if code with no source makes a version call. Yield what it uses from its own module."""
    for function in [code] if isinstance(code, FunctionType) else methods(code):
        namespace = function.__globals__
        names = set(_names(function.__code__))
        used = [namespace[name] for name in names if name in namespace]
        if any(id(value) in _API and (value is not workflow or names & _CALLS) for value in used):
            raise DefinitionError(
                f"{function.__module__}.{function.__qualname__} makes a version call, and its "
                "source cannot be read. Ship the module's .py file with the worker."
            )
        yield from (v for v in used if _is_code(v) and v.__module__ == function.__module__)


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names(constant)
