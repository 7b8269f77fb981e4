"""Starts and messages that are part of the caller's own transaction.

Their rows have due times like any other. But a worker that is woken before the commit finds
nothing, so the wake-up is kept back until Postgres says that the transaction has committed.
"""

import asyncio
import contextlib
import time
from collections.abc import Callable, Iterable
from contextvars import Context

import anyio

from driftway.client.errors import retired
from driftway.store import plaintext
from driftway.store.database import Database
from driftway.store.results import (
    MarkerRetired,
    Notification,
    RunReady,
)
from driftway.store.writes import external_transactions, rollouts, runs
from driftway.store.writes.external_transactions import Borrowed
from driftway.store.writes.runs import (
    IdTaken,
    MessageAccepted,
    NewMessage,
    NewRun,
    SendResult,
)

_FIRST_LOOK = 0.002
_LONGEST_PAUSE = 0.05


class _Refused(Exception):
    """Leaves the savepoint, so that the caller does not keep a lock for nothing."""


class ExternalTransaction:
    def __init__(
        self, database: Database, pass_on: Callable[[Iterable[Notification]], None]
    ) -> None:
        self._database = database
        self._pass_on = pass_on
        self._wakes: dict[str, list[Notification]] = {}
        """By the id of the transaction that they wait for."""
        self._newest = 0.0
        self._watcher: asyncio.Task[None] | None = None

    async def start(
        self, connection: Borrowed, run: NewRun, watcher: str
    ) -> RunReady | IdTaken | None:
        """The verdict, as from `Connection.start`."""
        taken = None
        with contextlib.suppress(_Refused):
            async with external_transactions.savepoint(self._database, connection) as transaction:
                result = (await runs.start(transaction, [run], watcher)).get(run.id)
                if isinstance(result, MarkerRetired):
                    raise retired(run.marker)
                if not isinstance(result, RunReady):
                    taken = result
                    raise _Refused
                id, frozen = await external_transactions.about(transaction)
                if frozen and (taken := await self._check_afresh(run, result.marker)):
                    raise _Refused
            self._keep_back(id, [result])
            return result
        return taken

    async def _check_afresh(self, run: NewRun, marker: str) -> IdTaken | None:
        """Repeat a start's checks outside the caller's snapshot, which may be old.

        The caller holds the marker's lock and the workflow id by now, so the answers stay true.
        """
        await plaintext.check(self._database)
        if marker and await rollouts.retired_among(self._database, [marker]):
            raise retired(marker)
        return None if run.reuse == "always" else await runs.holder(self._database, run)

    async def send(self, connection: Borrowed, message: NewMessage) -> SendResult:
        with contextlib.suppress(_Refused):
            async with external_transactions.savepoint(self._database, connection) as transaction:
                [verdict], wakes = await runs.send(transaction, [message])
                if not isinstance(verdict, MessageAccepted) or verdict.duplicate:
                    raise _Refused
                id, frozen = await external_transactions.about(transaction)
                if frozen:  # Its snapshot may be from before a codec was required.
                    await plaintext.check(self._database)
                if wakes:
                    self._keep_back(id, wakes)
        return verdict

    def _keep_back(self, id: str, wakes: list[Notification]) -> None:
        self._wakes.setdefault(id, []).extend(wakes)
        self._newest = time.monotonic()
        if self._watcher is None or self._watcher.done():
            self._watcher = asyncio.create_task(self._watch(), context=Context())

    async def _watch(self) -> None:
        while self._wakes:
            # Most transactions end within moments. One that lingers is asked about less often.
            age = time.monotonic() - self._newest
            await anyio.sleep(min(max(age / 4, _FIRST_LOOK), _LONGEST_PAUSE))
            await self._look()

    async def _look(self) -> None:
        try:
            ended = await external_transactions.ended(self._database, list(self._wakes))
        except Exception:
            self._wakes.clear()  # Sweeps find whatever was committed.
            return
        for id, committed in ended.items():
            wakes = self._wakes.pop(id)
            if committed:
                self._pass_on(wakes)

    async def close(self) -> None:
        if self._watcher is not None:
            self._watcher.cancel()
            await asyncio.wait([self._watcher])
        if self._wakes:
            with anyio.move_on_after(1):
                await self._look()
