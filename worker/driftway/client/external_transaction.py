"""Start runs and send messages inside the caller's own Postgres transaction.

A worker that is notified before the commit would find nothing. So notifications are deferred until
Postgres reports that the transaction has committed. If they are lost, the sweep finds the rows by
their due times.
"""

import asyncio
import contextlib
import time
from collections.abc import Callable, Iterable
from contextvars import Context

import anyio

from driftway.client.errors import retired
from driftway.model.errors import UsageError
from driftway.store import plaintext
from driftway.store.database import Database
from driftway.store.drivers import ExternalConnection, async_driver
from driftway.store.results import MarkerRetired, Notification, RunReady
from driftway.store.writes import external_transactions, rollouts, runs
from driftway.store.writes.runs import (
    IdTaken,
    MessageAccepted,
    NewMessage,
    NewRun,
    SendResult,
    TypeNotChecked,
)

_SHORTEST_POLL_SECONDS = 0.002
_LONGEST_POLL_SECONDS = 0.05


class _RollBack(Exception):
    """Rolls back to the savepoint, so that a refused call leaves the caller holding no lock."""


class ExternalTransactions:
    """Writes in callers' transactions, and owns the task that polls for their commits.

    Each `Connection` has one, which serves the calls that are given `connection=`.
    """

    def __init__(
        self, database: Database, notify: Callable[[Iterable[Notification]], None]
    ) -> None:
        self._database = database
        self._notify = notify
        self._identity: str | None = None
        self._deferred: dict[str, list[Notification]] = {}
        """Notifications, by the id of the transaction that must commit first."""
        self._last_deferred_at = 0.0
        self._watcher: asyncio.Task[None] | None = None

    async def start(
        self, connection: ExternalConnection, run: NewRun, watcher: str
    ) -> RunReady | IdTaken | None:
        """Start a run. The result means the same as that of `Connection.start`."""
        taken = None
        with contextlib.suppress(_RollBack):
            async with self._savepoint(connection) as transaction:
                result = (await runs.start(transaction, [run], watcher)).get(run.id)
                if isinstance(result, MarkerRetired):
                    raise retired(run.marker)
                if not isinstance(result, RunReady):
                    taken = result
                    raise _RollBack
                id, fixed_snapshot = await self._describe(transaction)
                if fixed_snapshot and (
                    taken := await self._check_outside_snapshot(run, result.marker)
                ):
                    raise _RollBack
            self._defer(id, [result])
            return result
        return taken

    def _savepoint(
        self, connection: ExternalConnection
    ) -> contextlib.AbstractAsyncContextManager[Database]:
        return external_transactions.savepoint(self._database, async_driver(connection))

    async def _describe(self, transaction: Database) -> tuple[str, bool]:
        """Return the transaction's id, and whether its snapshot may be stale.

        Refuse another database that has this namespace too: no worker would see the write.
        """
        id, fixed_snapshot, database = await external_transactions.describe(transaction)
        if database != self._identity:
            self._identity = await external_transactions.identity(self._database)
        if database != self._identity:
            raise UsageError(
                "The connection is to another database than this client's, so nothing was sent. "
                "Pass a connection to the database of DW_DATABASE_URL."
            )
        return id, fixed_snapshot

    async def _check_outside_snapshot(self, run: NewRun, marker: str) -> IdTaken | None:
        """Repeat a start's checks outside the caller's snapshot, which may be old.

        The caller holds the marker's lock and the workflow id by now, so the answers stay true.
        """
        await plaintext.check(self._database)
        if marker and await rollouts.retired_among(self._database, [marker]):
            raise retired(marker)
        return None if run.reuse == "always" else await runs.holder(self._database, run)

    async def send(
        self, connection: ExternalConnection, messages: list[NewMessage]
    ) -> list[SendResult | TypeNotChecked]:
        """Send one message, which is given as a batch."""
        with contextlib.suppress(_RollBack):
            async with self._savepoint(connection) as transaction:
                [result], notifications = await runs.send(transaction, messages)
                if not isinstance(result, MessageAccepted) or result.duplicate:
                    raise _RollBack
                id, fixed_snapshot = await self._describe(transaction)
                if fixed_snapshot:  # The snapshot may predate the requirement for a codec.
                    await plaintext.check(self._database)
                if notifications:
                    self._defer(id, notifications)
        return [result]

    def _defer(self, id: str, notifications: list[Notification]) -> None:
        self._deferred.setdefault(id, []).extend(notifications)
        self._last_deferred_at = time.monotonic()
        if self._watcher is None or self._watcher.done():
            self._watcher = asyncio.create_task(self._watch(), context=Context())

    async def _watch(self) -> None:
        while self._deferred:
            # Most transactions end within milliseconds. Poll less often for one that stays open.
            age = time.monotonic() - self._last_deferred_at
            await anyio.sleep(min(max(age / 4, _SHORTEST_POLL_SECONDS), _LONGEST_POLL_SECONDS))
            await self._poll()

    async def _poll(self) -> None:
        try:
            ended = await external_transactions.ended(self._database, list(self._deferred))
        except Exception:
            self._deferred.clear()  # Sweeps find whatever was committed.
            return
        for id, committed in ended.items():
            notifications = self._deferred.pop(id)
            if committed:
                self._notify(notifications)

    async def close(self) -> None:
        if self._watcher is not None:
            self._watcher.cancel()
            await asyncio.wait([self._watcher])
        if self._deferred:
            with anyio.move_on_after(1):
                await self._poll()
