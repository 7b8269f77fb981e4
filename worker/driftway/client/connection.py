"""What a client and its handles share: the servers, the batches and the channel for answers."""

import asyncio
from collections.abc import Iterable
from contextvars import Context
from typing import Any

import anyio

from driftway.client.errors import retired
from driftway.client.external_transaction import ExternalTransaction
from driftway.client.queries import Queries
from driftway.client.results import ResultWaiter
from driftway.model.config.settings import Settings
from driftway.model.envelopes import SealedError
from driftway.model.errors import DriftwayError, UsageError
from driftway.model.ids import new_id
from driftway.routing.connection import LONGEST_PAUSE, Redis
from driftway.routing.fleet import FleetView
from driftway.routing.listener import Listener
from driftway.routing.messages import Message, QueryResponse, ResultPush
from driftway.routing.publisher import Publisher
from driftway.store import schema
from driftway.store.batcher import Batcher
from driftway.store.database import Database
from driftway.store.results import (
    MarkerRetired,
    Notification,
    RunReady,
)
from driftway.store.writes import async_completion, runs
from driftway.store.writes.external_transactions import Borrowed
from driftway.store.writes.runs import (
    IdTaken,
    MessageRefused,
    NewMessage,
    NewRun,
    SendResult,
)

PATIENCE_SECONDS = 10.0
"""How long a call rides out an outage of Postgres."""

_Start = tuple[NewRun, "asyncio.Future[RunReady | IdTaken | None]"]
_Send = tuple[NewMessage, "asyncio.Future[SendResult]"]


def _fail(member: tuple[object, "asyncio.Future[Any]"], error: Exception) -> None:
    if not member[1].done():
        member[1].set_exception(error)


class Connection:
    """Opens what each call needs, when it first needs it: reading never touches Redis."""

    def __init__(self, settings: Settings) -> None:
        self.id = new_id()
        self.loop = asyncio.get_running_loop()
        self._database = Database(settings, retry_seconds=PATIENCE_SECONDS)
        self._redis = Redis(settings)
        self._checked = False
        self._checking: asyncio.Task[None] | None = None
        self._outbox: Publisher | None = None
        self._listener: Listener | None = None
        self._queries: Queries | None = None
        self._background: list[asyncio.Task[None]] = []
        self._secret: bytes | None = None
        self.listening = False
        self.borrowing = ExternalTransaction(self._database, self.pass_on)
        self.fleet = FleetView(self._database)
        self.waiting = ResultWaiter(self._database, self.id)
        self._starts: Batcher[_Start] = Batcher(
            self._start_all, _fail, lambda member: len(member[0].start), PATIENCE_SECONDS
        )
        self._sends: Batcher[_Send] = Batcher(
            self._send_all, _fail, lambda member: len(member[0].body), PATIENCE_SECONDS
        )

    async def database(self) -> Database:
        if not self._checked:
            # One check for all the first calls, which then go on in the order that they came.
            if self._checking is None or self._checking.done():
                self._checking = self.loop.create_task(schema.check(self._database))
            await asyncio.shield(self._checking)
            self._checked = True
        return self._database

    async def migrate(self) -> list[str]:
        return await schema.migrate(self._database)

    async def secret(self) -> bytes:
        if self._secret is None:
            self._secret = await async_completion.secret(await self.database())
        return self._secret

    def outbox(self) -> Publisher:
        if self._outbox is None:
            self._outbox = Publisher(self._redis)
        return self._outbox

    def pass_on(self, notifications: Iterable[Notification]) -> None:
        outbox = self.outbox()
        for notification in notifications:
            outbox.notify(notification)

    async def listen(self) -> Listener:
        """Subscribe to this client's channel. With Redis down, answers come by polling."""
        await self.database()
        if self._listener is None:
            self._listener = Listener(self._redis, self.id, self._hear, self.waiting.gap)
            for work in (self._listener.run(), self.waiting.poll()):
                self._background.append(self.loop.create_task(work, context=Context()))
        await self._listener.tried.wait()
        self.listening = True
        return self._listener

    async def queries(self) -> Queries:
        listener = await self.listen()
        for _ in range(25):  # It may be between two attempts, with the server back.
            if listener.error is not None:
                await anyio.sleep(LONGEST_PAUSE / 20)
        if listener.error is not None:
            raise type(listener.error)(f"Queries travel over Redis. {listener.error}")
        if self._queries is None:
            self._queries = Queries(self._redis, self.fleet, self.id, self._database.seals)
        return self._queries

    def _hear(self, message: Message) -> None:
        if type(message) is ResultPush:
            self.waiting.told(message)
        elif type(message) is QueryResponse and self._queries is not None:
            self._queries.answered(message)

    def start(self, run: NewRun) -> "asyncio.Future[RunReady | IdTaken | None]":
        """The result is None if the start lost a race and may be tried again."""
        future: asyncio.Future[RunReady | IdTaken | None] = self.loop.create_future()
        self._starts.add((run, future))
        return future

    async def _start_all(self, batch: list[_Start]) -> None:
        results = await runs.start(self._database, [run for run, _ in batch], self.id)
        self.pass_on(result for result in results.values() if type(result) is RunReady)
        for run, future in batch:
            result = results.get(run.id)
            if isinstance(result, MarkerRetired):
                _fail((run, future), retired(run.marker))
            elif not future.done():
                future.set_result(result)

    async def send(self, message: NewMessage, within: "Borrowed | None" = None) -> SendResult:
        """The verdict on the message, once the run is not holding senders back to close."""
        pause = 0.002
        while True:
            if within is None:
                future: asyncio.Future[SendResult] = self.loop.create_future()
                self._sends.add((message, future))
                verdict = await future
            else:
                await self.database()
                verdict = await self.borrowing.send(within, message)
            if verdict is not MessageRefused.RUN_CLOSING:
                return verdict
            await anyio.sleep(pause)
            pause = min(pause * 2, 0.1)

    async def _send_all(self, batch: list[_Send]) -> None:
        database = await self.database()
        try:
            results, notifications = await runs.send(database, [message for message, _ in batch])
        except SealedError as error:  # A cancel with no reason needs no codec, and goes on.
            for member in batch:
                if member[0].has_payload:
                    _fail(member, error)
                else:
                    self._sends.add(member)
            return
        self.pass_on(notifications)
        for (_, future), result in zip(batch, results, strict=True):
            if not future.done():
                future.set_result(result)

    def check_loop(self) -> None:
        if asyncio.get_running_loop() is not self.loop:
            raise UsageError(
                "This Client belongs to another event loop. Make one for each loop, call it from "
                "an activity rather than from workflow code, or use SyncClient."
            )

    async def close(self) -> None:
        with anyio.CancelScope(shield=True):
            for batches in (self._starts, self._sends):
                with anyio.move_on_after(PATIENCE_SECONDS):
                    await batches.flush()
                batches.abandon(DriftwayError("The client was closed before this call was sent."))
            await self.borrowing.close()
            self.waiting.close()
            for task in self._background:
                task.cancel()
            await asyncio.gather(*self._background, return_exceptions=True)
            for part in (self._outbox, self._queries, self._database):
                if part is not None:
                    await part.close()
