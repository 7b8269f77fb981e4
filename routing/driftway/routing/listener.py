"""Subscribing to the Redis channel that carries messages for one worker or client."""

import asyncio
from collections.abc import Callable

import anyio
import msgspec

from driftway.model.errors import UnavailableError
from driftway.routing import keys
from driftway.routing.channels import TRANSFER_SECONDS
from driftway.routing.connection import Backoff, RedisConnection, RedisServer
from driftway.routing.messages import Message, decode_messages

_CHECK_SECONDS = 1.0
_SILENT_SECONDS = 12.0


class Listener:
    """Keeps one subscription alive for a worker session or a client, and passes on its messages.

    `on_gap` is called after each new subscription, because messages sent before it were lost.
    It also checks every second that the server is still the primary, on behalf of all the
    process's connections: a subscription to a demoted or frozen server just goes quiet.
    """

    def __init__(
        self,
        server: RedisServer,
        id: str,
        on_message: Callable[[Message], None],
        on_gap: Callable[[], None],
    ) -> None:
        self._server = server
        self._connection = RedisConnection(server)
        self._requests = RedisConnection(server)
        """For checks and fetches, which a subscribed connection cannot make."""
        self._id = id
        self._to_fetch: asyncio.Queue[bytes] = asyncio.Queue()
        self._heard = False
        self._on_message = on_message
        self._on_gap = on_gap
        self._backoff = Backoff()
        self.first_attempt = asyncio.Event()
        """Set once the first attempt to subscribe has succeeded or failed."""
        self.error: UnavailableError | None = None
        """Why there is no subscription, or None if there is one."""

    async def run(self) -> None:
        async with self._connection, self._requests, anyio.create_task_group() as group:
            group.start_soon(self._server.follow_sentinels)
            group.start_soon(self._fetch)
            while True:
                try:
                    await self._listen()
                except UnavailableError as error:
                    self.error = error
                    self._server.failed(error)
                    self.first_attempt.set()
                await self._connection.close()
                await anyio.sleep(self._backoff.next())

    async def _listen(self) -> None:
        server, connection = self._server, self._connection
        await self._check_primary()  # A replica would accept the subscription.
        subscribe = "SSUBSCRIBE" if server.clustered else "SUBSCRIBE"
        direct = keys.channel(server.namespace, self._id, server.clustered)
        fetch = keys.fetch_channel(server.namespace, self._id).encode()
        for reply in await connection.request([(subscribe, fetch), (subscribe, direct)]):
            if isinstance(reply, Exception):
                raise connection.unavailable(reply)
        self._backoff.reset()
        self.error = None
        self._on_gap()
        self.first_attempt.set()
        watcher = asyncio.create_task(self._watch())
        try:
            while True:
                reply = await connection.receive(_SILENT_SECONDS)
                self._heard = True
                match reply:
                    case [b"message" | b"smessage", channel, key] if channel == fetch:
                        self._to_fetch.put_nowait(key)
                    case [b"message" | b"smessage", _, data]:
                        self._receive(data)
                    case [b"sunsubscribe", *_]:  # The hash slot has gone to another node.
                        server.moved()
        finally:
            watcher.cancel()

    async def _fetch(self) -> None:
        while True:
            key = await self._to_fetch.get()
            try:
                [data] = await self._requests.request([("GETDEL", key)], TRANSFER_SECONDS)
            except UnavailableError:
                self._on_gap()
            else:
                if isinstance(data, bytes):
                    self._receive(data)

    def _receive(self, data: bytes) -> None:
        try:
            messages = decode_messages(data)
        except msgspec.DecodeError:
            return  # Another release sent it. Polling finds the same information.
        for message in messages:
            self._on_message(message)

    async def _check_primary(self) -> None:
        """Try a write that changes nothing. It needs no permission that streams do not need."""
        await self._requests.request([("XTRIM", keys.probe(self._server.namespace), "MAXLEN", 0)])

    async def _watch(self) -> None:
        while True:
            await anyio.sleep(_CHECK_SECONDS)
            self._heard = False
            try:
                await self._connection.send(("PING",))
                await self._check_primary()
            except UnavailableError:
                # If only our event loop was blocked, the answer to the ping is about to be read.
                await anyio.sleep(_CHECK_SECONDS / 10)
                if not self._heard:
                    self._server.moved()
