"""Waiting for runs to close and for updates' replies: a push, with a slow poll behind it."""

import asyncio
import contextlib
from collections import OrderedDict

import anyio

from driftway.client.errors import RunNotFoundError
from driftway.model.errors import DriftwayError
from driftway.routing.messages import ResultPush
from driftway.store.batcher import Batcher
from driftway.store.database import Database, LockTimeoutError
from driftway.store.reads import run_rows
from driftway.store.reads.run_rows import RunStatus
from driftway.store.writes import runs

Key = tuple[str, str | None]
"""A run, and the id of a message if its reply is what is awaited."""

_EARLY_PUSHES = 10_000
_EARLY_BYTES = 1024
_POLL_SECONDS = 1.0
_GONE = (
    "The run has closed and has since been pruned, or the transaction that started it has not "
    "committed."
)


class ResultWaiter:
    def __init__(self, database: Database, watcher: str) -> None:
        self._database = database
        self._watcher = watcher
        self._waiters: dict[Key, list[asyncio.Future[RunStatus | str]]] = {}
        self._checks: Batcher[Key] = Batcher(self._check, self.fail)
        self._watches: Batcher[Key] = Batcher(self._watch, self.fail)
        self._early: OrderedDict[Key, tuple[int, str | None]] = OrderedDict()
        self._forgotten = 0
        self.mark = 0
        """Read it before asking to be told. It shows later whether a push may have been missed."""

    async def wait(self, key: Key, mark: int | None) -> RunStatus | str:
        """The outcome or the reply as it was pushed, or else how the run stands."""
        early = self._early.pop(key, None)
        if mark is not None and early is not None and early[1] is not None:
            return early[1]
        future: asyncio.Future[RunStatus | str] = asyncio.get_running_loop().create_future()
        waiters = self._waiters.setdefault(key, [])
        waiters.append(future)
        if mark is None:
            self._watches.add(key)
        elif early is not None or mark < self._forgotten:
            self._checks.add(key)
        try:
            return await future
        finally:
            waiters.remove(future)
            if not waiters:
                del self._waiters[key]

    def keys(self) -> list[Key]:
        return list(self._waiters)

    def told(self, push: ResultPush) -> None:
        key, body = (push.run, push.message_id), push.body
        if key not in self._waiters:
            self.mark += 1
            self._early[key] = self.mark, body if body and len(body) <= _EARLY_BYTES else None
            if len(self._early) > _EARLY_PUSHES:
                self._forgotten = max(self._forgotten, self._early.popitem(last=False)[1][0])
        elif body is None:
            self._checks.add(key)
        else:
            self._settle(key, body)

    def gap(self) -> None:
        """Pushes may have been lost."""
        self._forgotten = self.mark = self.mark + 1
        for key in self._waiters:
            self._checks.add(key)

    async def poll(self) -> None:
        while True:
            seen = set(self._waiters)
            await anyio.sleep(_POLL_SECONDS / 2)
            for key in seen & self._waiters.keys():
                self._checks.add(key)
            await self._checks.flush()

    async def _watch(self, keys: list[Key]) -> None:
        with contextlib.suppress(LockTimeoutError):  # The poll will do.
            await runs.watch(self._database, [run for run, _ in keys], self._watcher)
        await self._check(keys)

    async def _check(self, keys: list[Key]) -> None:
        ids, message_ids = zip(*keys, strict=True)
        for standing in await run_rows.standings(self._database, ids, message_ids):
            key = standing.run, standing.message_id
            if standing.status is None:
                self.fail(key, RunNotFoundError(_GONE))
            else:
                self._settle(key, standing)

    def _settle(self, key: Key, answer: RunStatus | str) -> None:
        for future in self._waiters.get(key, ()):
            if not future.done():
                future.set_result(answer)

    def fail(self, key: Key, error: Exception) -> None:
        for future in self._waiters.get(key, ()):
            if not future.done():
                future.set_exception(error)

    def close(self) -> None:
        self._checks.abandon()
        self._watches.abandon()
        for key in self._waiters:
            self.fail(key, DriftwayError("The client was closed while this call was waiting."))
