"""What a module stands for when it is named as an app: itself, its package, or its imports.

A module that has workflows or activities of its own stands only for itself. It may import another
team's module just to start their workflows, and a worker must not then serve those.
"""

import ast
import importlib
import inspect
import os
import re
import sys
from collections.abc import Iterator
from importlib.util import resolve_name
from pathlib import Path
from types import ModuleType

from driftway.definition.live_objects import (
    activity_methods,
    attributes,
    held_activities,
    is_a,
    is_served,
)
from driftway.definition.sources import Source
from driftway.workflow import Activity

_NOT_APP_CODE = re.compile(r"__main__|conftest|setup|migrations|tests?|test_.*|.*_test")


def contents(module: ModuleType) -> dict[ModuleType, list[object]]:
    """Return the modules that this one stands for, each with the values to take from it."""
    found = {module: _values(module)}
    if _has_served(module):
        return found
    for name in submodule_names(module):
        submodule = importlib.import_module(name)
        found[submodule] = [v for v in _values(submodule) if not _is_from_outside(v, module)]
    for imported in _imported_with_served(module, "", {module}):
        found.setdefault(imported, _values(imported))
    return found


def submodule_names(package: ModuleType) -> list[str]:
    """Return the modules to import for a package that has nothing to serve at its top level."""
    if _has_served(package):
        return []
    names = set()
    for top in vars(package).get("__path__", ()):
        for folder, folders, files in os.walk(top):
            if "pyvenv.cfg" in files:
                folders.clear()
                continue
            folders[:] = filter(_is_app_code, folders)
            parts = (package.__name__, *Path(folder).relative_to(top).parts)
            for stem in (file[:-3] for file in files if file.endswith(".py")):
                if _is_app_code(stem):
                    names.add(".".join(parts if stem == "__init__" else (*parts, stem)))
    return sorted(names - {package.__name__})


def _is_app_code(name: str) -> bool:
    return name.isidentifier() and not _NOT_APP_CODE.fullmatch(name)


def _values(module: ModuleType) -> list[object]:
    return list(attributes(module).values())


def _has_served(module: ModuleType) -> bool:
    return any(map(_is_or_has_served, _values(module)))


def _is_or_has_served(value: object) -> bool:
    return is_served(value) or bool(activity_methods(value) or held_activities(value))


def _is_from_outside(value: object, package: ModuleType) -> bool:
    """Return whether this is a workflow or an activity that another package declares."""
    if not _is_or_has_served(value):
        return False
    name = getattr(inspect.unwrap(value.fn) if is_a(value, Activity) else value, "__module__", "")
    if name not in sys.modules or f"{name}.".startswith(f"{package.__name__}."):
        return False
    return any(value is other for other in _values(sys.modules[name]))


def _imported_with_served(
    module: ModuleType, prefix: str, seen: set[ModuleType]
) -> Iterator[ModuleType]:
    """Yield the imports that have something to serve, following a package into its own modules."""
    for name in _imported_names(module):
        imported = sys.modules.get(name)
        if not is_a(imported, ModuleType) or imported in seen or not name.startswith(prefix):
            continue
        seen.add(imported)
        if _has_served(imported):
            yield imported
        elif "__path__" in attributes(imported):
            yield from _imported_with_served(imported, f"{name}.", seen)


def _imported_names(module: ModuleType) -> Iterator[str]:
    """Yield each name that the module imports, which may or may not be a module's.

    This reads the source, since `import a.b` leaves only `a` among the module's globals.
    """
    for node in ast.walk(ast.parse(Source.of(vars(module)).text)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and (module.__package__ or not node.level):
            base = resolve_name("." * node.level + (node.module or ""), module.__package__)
            yield from (f"{base}.{alias.name}" for alias in node.names)
