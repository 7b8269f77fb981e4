"""A worker's memory budget: its default, and its division among the things that a worker holds."""

import re
from functools import cached_property
from typing import Self

from msgspec import Struct

from driftway.model.errors import UsageError
from driftway.model.limits import MIB
from driftway.model.log import log
from driftway.store.batcher import BATCH_BYTES
from driftway.worker import memory_limit

DEFAULT_BYTES = 512 * MIB
"""The budget of each process when there is no container limit."""
MIN_BYTES = 8 * MIB

_SIZE = re.compile(r"([0-9]{1,18}(?:\.[0-9]+)?)\s*(?:([kmgt])(i?))?b?", re.IGNORECASE)


class MemoryBudget(Struct, frozen=True, dict=True):
    """The bytes that one worker process may hold, and each part's share of them.

    The shares are fixed, so that no part waits for memory that only its own progress could free.
    Each part takes work while it is under its share, so an item that is larger than the share still
    gets through, alone.
    """

    total: int

    @classmethod
    def of(cls, memory: int | str | None, processes: int = 1) -> Self:
        """Return one process's budget, given the setting for all `processes` together."""
        limit = memory_limit.container_limit()
        if memory is None:
            # The other half is for the interpreter, the application's code, and fragmentation.
            wanted = DEFAULT_BYTES * processes if limit is None else limit // 2
            return cls(max(min(wanted, memory_limit.physical_bytes() // 2) // processes, MIN_BYTES))
        total = _parse(memory)
        if total < MIN_BYTES * processes:
            raise UsageError(
                f"memory (DW_MEMORY) is {memory!r}, which is {total:,} bytes. Give at least "
                f"{MIN_BYTES // MIB} MiB for each process, with a unit, such as 512MiB."
            )
        if limit is not None and total >= limit:
            log().warning(
                "The memory budget is not below the container's limit; lower it or unset it",
                budget_mib=total // MIB,
                limit_mib=limit // MIB,
            )
        return cls(total // processes)

    @property
    def cache(self) -> int:
        """For the live objects of idle runs."""
        return self.total * 3 // 8

    @property
    def query_cache(self) -> int:
        """For the live objects of the runs that answer queries."""
        return self.total // 16

    @property
    def replays(self) -> int:
        """For the history so far of runs that take several loads to replay."""
        return self.total // 16

    @property
    def activities(self) -> int:
        """For activities' arguments, and their results that are not yet committed."""
        return self.total // 4

    @property
    def blob_loads(self) -> int:
        """For the large payloads of the turns that are being replayed or taken."""
        return self.total // 16

    @property
    def blob_cache(self) -> int:
        """For the last large values that activities loaded, and as much again for those of runs.

        The next ones are often deltas to them.
        """
        return self.total // 32

    @cached_property
    def batch(self) -> int:
        """The JSON in one load or one commit, and the results or messages in one turn.

        It is small because the text is copied on its way to or from Postgres, and can be twenty
        times larger as objects. These batches together use the rest of the budget.
        """
        return min(self.total // 64, BATCH_BYTES)


def _parse(memory: object) -> int:
    if type(memory) is int:
        return memory
    if not isinstance(memory, str) or (found := _SIZE.fullmatch(memory.strip())) is None:
        raise UsageError(f"memory (DW_MEMORY) is {memory!r}. Give a size, such as 512MiB or 2GB.")
    number, prefix, binary = found.groups()
    power = "kmgt".index(prefix.lower()) + 1 if prefix else 0
    return int(float(number) * (1024 if binary else 1000) ** power)
