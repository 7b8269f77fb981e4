"""Subscribing to the Redis channel that carries messages for one worker or client."""

import asyncio
from collections.abc import Callable

import anyio
import msgspec

from driftway.model.errors import UnavailableError
from driftway.routing import keys
from driftway.routing.connection import REPLY_SECONDS, Backoff, RedisConnection, RedisServer
from driftway.routing.messages import Message, decode_messages

_PING_SECONDS = 10


class Listener:
    """Keeps one subscription alive for a worker session or a client, and passes on its messages.

    `on_gap` is called after each new subscription, because messages sent before it were lost.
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
        self._channel = keys.channel(server.namespace, id)
        self._on_message = on_message
        self._on_gap = on_gap
        self._backoff = Backoff()
        self.first_attempt = asyncio.Event()
        """Set once the first attempt to subscribe has succeeded or failed."""
        self.error: UnavailableError | None = None
        """Why there is no subscription, or None if there is one."""

    async def run(self) -> None:
        try:
            while True:
                try:
                    await self._listen()
                except UnavailableError as error:
                    self.error = error
                    self._server.failed(error)
                    self.first_attempt.set()
                await anyio.sleep(self._backoff.next())
        finally:
            with anyio.CancelScope(shield=True):
                await self._connection.close()

    async def _listen(self) -> None:
        connection = self._connection
        [reply] = await connection.request([("SUBSCRIBE", self._channel)])
        if isinstance(reply, Exception):
            raise connection.unavailable(reply)
        self._backoff.reset()
        self.error = None
        self._on_gap()
        self.first_attempt.set()
        pinger = asyncio.create_task(self._ping())
        try:
            while True:
                reply = await connection.receive(_PING_SECONDS + REPLY_SECONDS)
                if isinstance(reply, list) and reply[0] == b"message":
                    self._receive(reply[2])
        finally:
            pinger.cancel()

    def _receive(self, data: bytes) -> None:
        try:
            messages = decode_messages(data)
        except msgspec.DecodeError:
            return  # Another release sent it. Polling finds the same information.
        for message in messages:
            self._on_message(message)

    async def _ping(self) -> None:
        """Ping regularly, so that a long silence can only mean a dead connection."""
        try:
            while True:
                await anyio.sleep(_PING_SECONDS)
                await self._connection.send(("PING",))
        except UnavailableError:
            return
