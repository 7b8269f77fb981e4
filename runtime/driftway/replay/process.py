"""Patches the process for workflow code. Importing Driftway patches nothing; the first turn does.

docs/architecture.md lists the patches and what they cost other code.
"""

import functools
import sys
import threading

from driftway.replay.asyncio_compat.install import patch_asyncio
from driftway.replay.guards.install import guard_new_modules, guard_standard_library
from driftway.replay.loop.finalizers import isolate_finalizers

_lock = threading.RLock()
_module_count = 0


def patch_process() -> None:
    """Call before each turn. After the first call, it only guards newly imported modules."""
    global _module_count
    if len(sys.modules) != _module_count:
        with _lock:
            _patch_once()
            _module_count = guard_new_modules()


@functools.cache
def _patch_once() -> None:
    patch_asyncio()
    isolate_finalizers()
    guard_standard_library(on_driver_import=patch_process)
