"""Installs the guards: once on the standard library, and then on each module that is imported."""

import sys
from collections.abc import Callable
from types import ModuleType

from driftway.definition.live_objects import attributes, is_a
from driftway.replay.guards.clock import guard_clock
from driftway.replay.guards.connections import guard_connections
from driftway.replay.guards.environment import guard_environment
from driftway.replay.guards.new_io import guard_new_io
from driftway.replay.guards.primitives import guard_if_primitive, guard_waits
from driftway.replay.guards.randomness import guard_randomness
from driftway.replay.patching import rebind, rebind_models

_guarded: dict[str, object] = {}


def guard_standard_library(on_driver_import: Callable[[], None]) -> None:
    """Call once. `on_driver_import` runs when workflow code has imported a database driver."""
    guard_clock()
    guard_randomness()
    guard_environment()
    guard_waits()
    guard_new_io(on_driver_import)


def guard_new_modules() -> int:
    """Guard the modules imported since the last call.

    Return the number of loaded modules, or 0 if one is still being imported and needs another call.
    """
    modules, classes = sys.modules.copy(), []
    count = len(modules)
    for name, module in modules.items():
        if _guarded.get(name) is module or not is_a(module, ModuleType):
            continue
        if getattr(attributes(module).get("__spec__"), "_initializing", False):
            count = 0
            continue
        _guarded[name] = module
        guard_connections(name)
        # The standard library's own waits and timeouts need the real clock. `timeit` has none.
        package = name.partition(".")[0]
        if name == "timeit" or (package != "driftway" and package not in sys.stdlib_module_names):
            for held in rebind(module, name):
                guard_if_primitive(held)
                classes += [held] if is_a(held, type) else []
    rebind_models(classes)
    return count
