"""Measure the memory that a run's live objects take, which its history's length cannot tell."""

import asyncio
import gc
import logging
import sys
import time
import types
from typing import NamedTuple

from msgspec import Raw

from driftway.definition import Definition
from driftway.definition.call_sites import CallSites
from driftway.model.payloads.serializer import Serializer
from driftway.model.payloads.unknown_fields import FieldFinder
from driftway.replay import Execution
from driftway.replay.versions import Deployment

_SHARED_TYPES = (
    type,
    types.ModuleType,
    types.CodeType,
    logging.Logger,
    CallSites,
    Definition,
    Deployment,
    FieldFinder,
    Serializer,
)
_GLOBALS_SECONDS = 60.0
"""How long the list of module-level objects is reused."""


class Footprint(NamedTuple):
    bytes: int
    objects: int


class FootprintMeter:
    """Adds up the objects that a run can reach, without code and module-level values."""

    def __init__(self) -> None:
        self._globals: set[int] = set()
        self._globals_expire = 0.0

    def measure(self, execution: Execution, max_bytes: int) -> Footprint:
        """Stop early once the total is over `max_bytes`."""
        shared, total = self._module_level_ids(), 0
        seen = {id(asyncio.get_running_loop())}  # Through it, a run can reach the whole worker.
        level: list[object] = [execution]
        while level and total <= max_bytes:
            owned: list[object] = []
            for item in level:
                key, kind = id(item), type(item)
                if key in seen or key in shared or issubclass(kind, _SHARED_TYPES):
                    continue
                seen.add(key)
                if type(item) is types.FunctionType:
                    owned.append(item.__closure__)  # Its other referents belong to its module.
                    continue
                owned.append(item)
                try:
                    total += len(item) if type(item) is Raw else sys.getsizeof(item)
                except Exception:  # The application's own `__sizeof__` failed.
                    total += object.__sizeof__(item)
            level = gc.get_referents(*owned)
        return Footprint(total, len(seen))

    def _module_level_ids(self) -> set[int]:
        if (now := time.monotonic()) >= self._globals_expire:
            self._globals, self._globals_expire = set(), now + _GLOBALS_SECONDS
            # Reading `__dict__` in the usual way would make a lazily imported module load.
            for namespace in gc.get_referents(*sys.modules.values()):
                if type(namespace) is dict:
                    self._globals.add(id(namespace))
                    self._globals.update(map(id, list(namespace.values())))
        return self._globals
