"""Naming a module's global in the worker, and importing it again in an activity process."""

import importlib
import importlib.util
import multiprocessing.spawn
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import Any

from msgspec import Struct

from driftway.definition.sources import Namespace
from driftway.model.errors import UsageError

MAIN = "__main__"

_importing: list[None] = []


class Reference(Struct, frozen=True):
    module: str
    file: str
    path: tuple[str, ...] = ()
    """The attributes that lead from the module to the object."""
    main_module: str | None = None
    """For `__main__`, the name that was given to `python -m`."""


def module_reference(module: Namespace, *path: str) -> Reference | None:
    """Return None if the module has no file, as in a notebook."""
    name, file = module.get("__name__"), module.get("__file__")
    if not (isinstance(name, str) and isinstance(file, str)):
        return None
    started_as = getattr(module.get("__spec__"), "name", None) if name == MAIN else None
    return Reference(name, file, path, started_as)


def find(
    modules: Iterable[Namespace], paths_in: Callable[[object], Iterable[tuple[str, ...]]]
) -> Reference | None:
    """Return the first match. `paths_in` yields the attributes that lead from a global to it."""
    for module in modules:
        for name, value in list(module.items()):
            for path in paths_in(value):
                if reference := module_reference(module, name, *path):
                    return reference
    return None


def resolve(reference: Reference) -> Any:
    with _marked_as_importing():
        found = _import(reference)
    for name in reference.path:
        found = getattr(found, name)
    return found


def refuse_worker_during_import() -> None:
    """Stop a script with no main guard from starting workers and processes without end."""
    if _importing:
        raise UsageError(
            "An activity process imports the module that defines its activity, and that import "
            'started a worker. Start the worker under `if __name__ == "__main__":`.'
        )


@contextmanager
def _marked_as_importing() -> Iterator[None]:
    _importing.append(None)
    try:
        yield
    finally:
        _importing.pop()


def _import(reference: Reference) -> ModuleType:
    name = reference.module
    if name == MAIN:
        # This runs the script under another name, once, so that its main guard holds.
        if reference.main_module and not reference.main_module.endswith(MAIN):
            multiprocessing.spawn.prepare({"init_main_from_name": reference.main_module})
        else:
            multiprocessing.spawn.import_main_path(reference.file)
        return sys.modules[MAIN]
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        # The worker may have loaded it by its path, as pytest does with a test module.
        spec = importlib.util.spec_from_file_location(name, reference.file)
        if not f"{name}.".startswith(f"{error.name}.") or spec is None or spec.loader is None:
            raise
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
