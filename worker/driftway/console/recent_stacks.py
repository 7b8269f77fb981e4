"""Ask workers for runs' stacks in the background, so that no page waits for a replay."""

import asyncio
import time
from collections import OrderedDict
from collections.abc import Hashable
from typing import Any

from msgspec import Struct

from driftway.client import DriftwayError, Run, Stack
from driftway.console.cached_counts import WAIT_SECONDS
from driftway.console.live import REFRESHING

_KEPT = 500
_FRESH_SECONDS = 20.0
_RETRY_SECONDS = 2.0


class StackResult(Struct, frozen=True):
    """A stack, or why there is none. Both are None until a worker has answered."""

    stack: Stack | None = None
    problem: str | None = None


class _Entry(Struct):
    result: StackResult = StackResult()
    expires_at: float = 0
    asking: asyncio.Task[None] | None = None


class RecentStacks:
    """Owns the stacks that pages have asked for lately. `Site` creates and closes it."""

    def __init__(self) -> None:
        self._entries: OrderedDict[Hashable, _Entry] = OrderedDict()

    async def read(self, run: Run[Any], state: Hashable) -> StackResult:
        """Return the run's latest stack. One that was taken in another `state` is not used."""
        key = run.id, state
        entry = self._entries.setdefault(key, _Entry())
        self._entries.move_to_end(key)
        if len(self._entries) > _KEPT and (task := self._entries.popitem(last=False)[1].asking):
            task.cancel()
        if entry.asking is None and time.monotonic() >= entry.expires_at:
            entry.asking = asyncio.create_task(_ask(run, entry))
            # A page that refreshes itself will come back for the new answer.
            if entry.result == StackResult() or not REFRESHING.get():
                await asyncio.wait([entry.asking], timeout=WAIT_SECONDS)
        return entry.result

    async def close(self) -> None:
        asking = [entry.asking for entry in self._entries.values() if entry.asking]
        for task in asking:
            task.cancel()
        await asyncio.gather(*asking, return_exceptions=True)


async def _ask(run: Run[Any], entry: _Entry) -> None:
    try:
        entry.result, seconds = StackResult(await run.stack()), _FRESH_SECONDS
    except DriftwayError as error:
        entry.result, seconds = StackResult(problem=str(error)), _RETRY_SECONDS
    finally:
        entry.asking = None
    entry.expires_at = time.monotonic() + seconds
