"""Wait for runs' results and updates' replies: pushed through Redis, with polling as a fallback."""

import asyncio
import contextlib
import time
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
"""What a call waits for: the id of a row in `runs`, and the message id of an update.

The message id is None when the call waits for the run to close.
"""

_MAX_EARLY_PUSHES = 10_000
_MAX_EARLY_BYTES = 1024
_MAX_EARLY_SECONDS = 1.0
"""An older push is checked in Postgres, because a failover may since have lost its commit."""
_POLL_SECONDS = 1.0
_NOT_FOUND = (
    "The run has closed and has since been pruned, or the transaction that started it has not "
    "committed."
)


class ResultWaiter:
    """Owns the futures of a client's waiting calls.

    `Run.result` and `Run.update` wait on it. `Connection` feeds it pushes and runs its `poll` task.

    A push can arrive before anyone waits for it. Such early pushes are numbered and kept, up to a
    limit. A checkpoint is a position in that numbering. It tells `wait` whether a push may have
    been lost since the caller's write, in which case Postgres is read at once.
    """

    def __init__(self, database: Database, watcher: str) -> None:
        self._database = database
        self._watcher = watcher
        self._waiters: dict[Key, list[asyncio.Future[RunStatus | str]]] = {}
        self._until_accepted: set[asyncio.Future[RunStatus | str]] = set()
        """Those of the waiters that need only the start of an update's handler."""
        self._checks: Batcher[Key] = Batcher(self._check, self.fail)
        self._watches: Batcher[Key] = Batcher(self._watch, self.fail)
        self._early: OrderedDict[Key, tuple[int, str | None, float]] = OrderedDict()
        """Pushes that arrived before anyone waited: each one's checkpoint, small body and time."""
        self._lost_through = 0
        """Pushes up to this checkpoint may have been lost or evicted."""
        self.checkpoint = 0
        """Read this before the write that asks for a push, and then pass it to `wait`."""

    async def wait(
        self, key: Key, checkpoint: int | None, until_accepted: bool = False
    ) -> RunStatus | str:
        """Return the pushed outcome or reply as JSON, or else the run's status from Postgres.

        With no `checkpoint`, the client has not yet asked for a push, so this registers it as a
        watcher. With `until_accepted`, it returns as soon as an update's handler has started.
        """
        early = self._early.pop(key, None)
        if checkpoint is not None and early is not None:
            _, body, arrived_at = early
            if body is not None and time.monotonic() - arrived_at < _MAX_EARLY_SECONDS:
                return body
        future: asyncio.Future[RunStatus | str] = asyncio.get_running_loop().create_future()
        waiters = self._waiters.setdefault(key, [])
        waiters.append(future)
        if until_accepted:
            self._until_accepted.add(future)
        if checkpoint is None:
            self._watches.add(key)
        elif early is not None or checkpoint < self._lost_through:
            self._checks.add(key)
        try:
            return await future
        finally:
            waiters.remove(future)
            self._until_accepted.discard(future)
            if not waiters:
                del self._waiters[key]

    def keys(self) -> list[Key]:
        return list(self._waiters)

    def on_push(self, push: ResultPush) -> None:
        key, body = (push.run, push.message_id), push.body
        if key not in self._waiters:
            self.checkpoint += 1
            self._early[key] = (
                self.checkpoint,
                body if body and len(body) <= _MAX_EARLY_BYTES else None,
                time.monotonic(),
            )
            if len(self._early) > _MAX_EARLY_PUSHES:
                self._lost_through = max(self._lost_through, self._early.popitem(last=False)[1][0])
        elif body is None:
            self._checks.add(key)
        else:
            self._resolve(key, body)

    def distrust(self, run: str) -> None:
        """Read Postgres in place of a result that was pushed before the run was opened again."""
        if (early := self._early.get((run, None))) is not None:
            self._early[run, None] = early[0], None, early[2]

    def on_gap(self) -> None:
        """Check every waiter in Postgres, because pushes may have been lost."""
        self._lost_through = self.checkpoint = self.checkpoint + 1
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
        with contextlib.suppress(LockTimeoutError):  # Without a watch, polling finds the result.
            await runs.watch(self._database, keys, self._watcher)
        await self._check(keys)

    async def _check(self, keys: list[Key]) -> None:
        ids, message_ids = zip(*keys, strict=True)
        for status in await run_rows.statuses(self._database, ids, message_ids):
            key = status.run, status.message_id
            if status.status is None:
                self.fail(key, RunNotFoundError(_NOT_FOUND))
            else:
                self._resolve(key, status)

    def ends_a_wait(self, status: RunStatus) -> bool:
        """Return whether any waiting call will return once it sees this status."""
        return bool(self._answered((status.run, status.message_id), status))

    def _answered(self, key: Key, answer: RunStatus | str) -> list[asyncio.Future[RunStatus | str]]:
        waiters = self._waiters.get(key, [])
        if isinstance(answer, str) or answer.status != "running" or answer.reply is not None:
            return waiters
        return [future for future in waiters if future in self._until_accepted]

    def _resolve(self, key: Key, answer: RunStatus | str) -> None:
        for future in self._answered(key, answer):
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
