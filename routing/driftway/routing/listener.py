"""A process's own channel, on which it hears messages that are meant for it alone."""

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
    """`on_gap` is called each time it has subscribed: what was sent before that is lost."""

    def __init__(
        self,
        server: RedisServer,
        id: str,
        on_message: Callable[[Message], None],
        on_gap: Callable[[], None],
    ) -> None:
        self._server = server
        self._link = RedisConnection(server)
        self._channel = keys.channel(server.namespace, id)
        self._on_message = on_message
        self._on_gap = on_gap
        self._backoff = Backoff()
        self.first_attempt = asyncio.Event()
        """Set once the first attempt to subscribe has ended, either way."""
        self.error: UnavailableError | None = None
        """Why it is not subscribed."""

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
                await self._link.close()

    async def _listen(self) -> None:
        link = self._link
        [reply] = await link.request([("SUBSCRIBE", self._channel)])
        if isinstance(reply, Exception):
            raise link.unavailable(reply)
        self._backoff.reset()
        self.error = None
        self._on_gap()
        self.first_attempt.set()
        pinger = asyncio.create_task(self._ping())
        try:
            while True:
                heard = await link.receive(_PING_SECONDS + REPLY_SECONDS)
                if isinstance(heard, list) and heard[0] == b"message":
                    self._receive(heard[2])
        finally:
            pinger.cancel()

    def _receive(self, data: bytes) -> None:
        try:
            messages = decode_messages(data)
        except msgspec.DecodeError:
            return  # From another release. Polling makes up for it.
        for message in messages:
            self._on_message(message)

    async def _ping(self) -> None:
        """Silence then means a dead connection."""
        try:
            while True:
                await anyio.sleep(_PING_SECONDS)
                await self._link.send(("PING",))
        except UnavailableError:
            return
