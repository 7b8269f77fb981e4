"""A client's connections to Postgres and Redis, and the batching of its writes."""

import asyncio
from collections.abc import Callable, Iterable
from contextvars import Context
from functools import partial
from typing import Any, TypeVar

import anyio

from driftway.client.errors import retired
from driftway.client.external_transaction import ExternalTransactions
from driftway.client.known_builds import KnownBuilds, Outgoing
from driftway.client.queries import QuerySender
from driftway.client.results import ResultWaiter
from driftway.client.run_streams import StreamReader
from driftway.model.config.settings import Settings
from driftway.model.envelopes import SealedError
from driftway.model.errors import DriftwayError, UsageError
from driftway.model.ids import new_id
from driftway.routing.connection import LONGEST_PAUSE, RedisServer
from driftway.routing.fleet import FleetView
from driftway.routing.listener import Listener
from driftway.routing.messages import Message, NewItems, QueryResponse, ResultPush
from driftway.routing.publisher import Publisher
from driftway.store import schema
from driftway.store.batcher import Batcher
from driftway.store.blobs import loading, writing
from driftway.store.database import Database
from driftway.store.drivers import ExternalConnection
from driftway.store.results import MarkerRetired, Notification, RunReady
from driftway.store.writes import async_completion, runs
from driftway.store.writes.runs import IdTaken, MessageRefused, NewMessage, NewRun, SendResult

T = TypeVar("T")

RETRY_SECONDS = 10.0
"""How long a call keeps retrying while Postgres is unreachable."""

_Start = tuple[NewRun, "asyncio.Future[RunReady | IdTaken | None]"]
_Send = tuple[Outgoing, "asyncio.Future[SendResult]"]


def _fail(call: tuple[object, "asyncio.Future[Any]"], error: Exception) -> None:
    if not call[1].done():
        call[1].set_exception(error)


class Connection:
    """Owns one client's database pool, Redis connections, write batches and background tasks.

    A `Connector` creates it on the event loop of the client's first call, and the client and its
    handles call it. Each part is opened on first use, so a client that only reads never connects to
    Redis.
    """

    def __init__(self, settings: Settings) -> None:
        self.id = new_id()
        self.loop = asyncio.get_running_loop()
        self._database = Database(settings, retry_seconds=RETRY_SECONDS)
        self._redis = RedisServer(settings)
        self._schema_checked = False
        self._schema_check: asyncio.Task[None] | None = None
        self._publisher: Publisher | None = None
        self._listener: Listener | None = None
        self._queries: QuerySender | None = None
        self._background: list[asyncio.Task[None]] = []
        self._secret: bytes | None = None
        self.listening = False
        self.external_transactions = ExternalTransactions(self._database, self.notify)
        self.known_builds = KnownBuilds(self._database)
        self.fleet = FleetView(self._database)
        self.results = ResultWaiter(self._database, self.id)
        self.streams = StreamReader(self._database, self.id)
        self._starts: Batcher[_Start] = Batcher(
            self._start_batch, _fail, lambda call: len(call[0].start), RETRY_SECONDS
        )
        self._sends: Batcher[_Send] = Batcher(
            self._send_batch, _fail, lambda call: len(call[0].new.body), RETRY_SECONDS
        )

    async def database(self) -> Database:
        """Return the database. The first call checks its schema version."""
        if not self._schema_checked:
            # Concurrent first calls share one check, and then continue in their original order.
            if self._schema_check is None or self._schema_check.done():
                self._schema_check = self.loop.create_task(schema.check(self._database))
            await asyncio.shield(self._schema_check)
            self._schema_checked = True
        return self._database

    async def write(self, value: object) -> str:
        """Return the text to store for a start or an event. Its large payloads become blobs."""
        if writing.large_payloads(value):
            return await writing.write(await self.database(), value)
        return self._database.envelope.write(value)

    async def read(self, decoder: Callable[[str], T], text: str) -> T:
        """Decode stored text, with the payloads that it keeps in blobs."""
        return await loading.read(self._database, decoder, text)

    async def migrate(self) -> list[str]:
        """Apply missing migrations. This is the one call that skips the schema check."""
        return await schema.migrate(self._database)

    async def token_secret(self) -> bytes:
        """Return the namespace's secret, with which activity tokens are signed."""
        if self._secret is None:
            self._secret = await async_completion.secret(await self.database())
        return self._secret

    def notify(self, notifications: Iterable[Notification]) -> None:
        """Tell workers and waiting clients, through Redis, about changes that have committed."""
        if self._publisher is None:
            self._publisher = Publisher(self._redis)
        for notification in notifications:
            self._publisher.notify(notification)

    async def listen(self) -> Listener:
        """Subscribe to this client's Redis channel. While Redis is down, results are polled."""
        await self.database()
        if self._listener is None:
            self._listener = Listener(self._redis, self.id, self._on_message, self._on_gap)
            for work in (self._listener.run(), self.results.poll()):
                self._background.append(self.loop.create_task(work, context=Context()))
        await self._listener.first_attempt.wait()
        self.listening = True
        return self._listener

    async def queries(self) -> QuerySender:
        listener = await self.listen()
        for _ in range(25):  # Redis may be back, with the listener about to reconnect.
            if listener.error is not None:
                await anyio.sleep(LONGEST_PAUSE / 20)
        if listener.error is not None:
            raise type(listener.error)(f"Queries travel over Redis. {listener.error}")
        if self._queries is None:
            self._queries = QuerySender(self._redis, self.fleet, self.id, self._database.envelope)
        return self._queries

    def _on_gap(self) -> None:
        self.results.on_gap()
        self.streams.wake_all()

    def _on_message(self, message: Message) -> None:
        if type(message) is ResultPush:
            self.results.on_push(message)
            self.streams.wake(message.run)
        elif type(message) is NewItems:
            self.streams.wake(message.run)
        elif type(message) is QueryResponse and self._queries is not None:
            self._queries.on_response(message)

    def start(self, run: NewRun) -> "asyncio.Future[RunReady | IdTaken | None]":
        """Add a run to the next batch. The result is None if it lost a race and can be retried."""
        future: asyncio.Future[RunReady | IdTaken | None] = self.loop.create_future()
        self._starts.add((run, future))
        return future

    async def _start_batch(self, batch: list[_Start]) -> None:
        results = await runs.start(self._database, [run for run, _ in batch], self.id)
        self.notify(result for result in results.values() if type(result) is RunReady)
        for run, future in batch:
            result = results.get(run.id)
            if isinstance(result, MarkerRetired):
                _fail((run, future), retired(run.marker))
            elif not future.done():
                future.set_result(result)

    async def send(
        self, message: Outgoing, transaction: "ExternalConnection | None" = None
    ) -> SendResult:
        """Send a message, retrying while the run refuses messages because it is closing."""
        pause = 0.002
        while True:
            if transaction is None:
                future: asyncio.Future[SendResult] = self.loop.create_future()
                self._sends.add((message, future))
                result = await future
            else:
                await self.database()
                write = partial(self.external_transactions.send, transaction)
                [answer] = await self.known_builds.send([message], write)
                if isinstance(answer, DriftwayError):
                    raise answer
                result = answer
            if result is not MessageRefused.RUN_CLOSING:
                return result
            await anyio.sleep(pause)
            pause = min(pause * 2, 0.1)

    async def _send_batch(self, batch: list[_Send]) -> None:
        await self.database()
        try:
            results = await self.known_builds.send([message for message, _ in batch], self._write)
        except SealedError as error:  # A cancel with no reason needs no codec, so resend those.
            for call in batch:
                if call[0].new.has_payload:
                    _fail(call, error)
                else:
                    self._sends.add(call)
            return
        for call, result in zip(batch, results, strict=True):
            if isinstance(result, DriftwayError):
                _fail(call, result)
            elif not call[1].done():
                call[1].set_result(result)

    async def _write(self, messages: list[NewMessage]) -> list[SendResult | runs.TypeNotChecked]:
        results, notifications = await runs.send(self._database, messages)
        self.notify(notifications)
        return results

    def check_loop(self) -> None:
        if asyncio.get_running_loop() is not self.loop:
            raise UsageError(
                "This Client belongs to another event loop. Make one for each loop, call it from "
                "an activity rather than from workflow code, or use SyncClient."
            )

    async def close(self) -> None:
        with anyio.CancelScope(shield=True):
            for batcher in (self._starts, self._sends):
                with anyio.move_on_after(RETRY_SECONDS):
                    await batcher.flush()
                batcher.abandon(DriftwayError("The client was closed before this call was sent."))
            await self.external_transactions.close()
            self.results.close()
            self.streams.close()
            for task in self._background:
                task.cancel()
            await asyncio.gather(*self._background, return_exceptions=True)
            for part in (self._publisher, self._queries, self._database):
                if part is not None:
                    await part.close()
