"""Connections to Redis, with timeouts and outage logging. Retrying is left to their callers."""

import asyncio
import random
import time
from collections.abc import Sequence
from typing import Any

from driftway.model.config.settings import Settings, address_of
from driftway.model.errors import UnavailableError, UsageError
from driftway.model.log import Outage

Command = Sequence[str | bytes | int]

REPLY_SECONDS = 2.0
LONGEST_PAUSE = 1.0
_SHORTEST_PAUSE = 0.1
_QUIET_SECONDS = 5.0


class RedisServer:
    """A server's address and outage state, shared so that each outage is logged once."""

    def __init__(self, settings: Settings) -> None:
        self.namespace = settings.namespace
        self.url = settings.redis_url
        self._outage = Outage("Redis")
        self._failed_at = 0.0

    def failed(self, error: UnavailableError) -> None:
        self._failed_at = time.monotonic()
        self._outage.began(error)

    def worked(self) -> None:
        # A server that is out of memory refuses only some commands. Count that as one outage.
        if self._outage.ongoing and time.monotonic() - self._failed_at > _QUIET_SECONDS:
            self._outage.ended()


class Backoff:
    """Exponential backoff with jitter, so that processes do not all reconnect at once."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._pause = _SHORTEST_PAUSE

    def next(self) -> float:
        pause, self._pause = self._pause, min(self._pause * 2, LONGEST_PAUSE)
        return pause * random.uniform(0.5, 1)


class RedisConnection:
    """One connection, opened on first use. A network failure raises `UnavailableError`."""

    def __init__(self, server: RedisServer) -> None:
        # Imported here: it would double the start-up of commands that only read Postgres.
        from redis import RedisError, ResponseError
        from redis.asyncio import ConnectionPool

        self._server = server
        self._response_error, self._connection_errors = ResponseError, (RedisError, OSError)
        self._lock = asyncio.Lock()
        try:
            pool = ConnectionPool.from_url(
                server.url, protocol=2, socket_timeout=None, driver_info=None
            )
            self._connection = pool.make_connection()  # type: ignore[no-untyped-call]
        except (ValueError, TypeError):
            # The parser's own message may quote part of the password.
            raise UsageError(
                "DW_REDIS_URL is malformed. Write redis://:password@host:port/database"
                " and percent-encode any special characters."
            ) from None

    async def request(self, commands: Sequence[Command], wait: float = 0) -> list[Any]:
        """Send commands in one write. The reply to a refused command is an exception object."""
        async with self._lock:
            return await self._exchange(commands, len(commands), wait + REPLY_SECONDS)

    async def receive(self, wait: float) -> Any:
        """Wait for the next message on a subscribed connection."""
        return (await self._exchange((), 1, wait))[0]

    async def send(self, command: Command) -> None:
        """Send a command whose reply `receive` will get."""
        await self._exchange([command], 0, REPLY_SECONDS)

    async def _exchange(self, commands: Sequence[Command], count: int, limit: float) -> list[Any]:
        connection, replies = self._connection, []
        try:
            async with asyncio.timeout(limit):
                if commands:
                    await connection.send_packed_command(connection.pack_commands(commands), False)
                for _ in range(count):
                    try:
                        replies.append(await connection.read_response())
                    except self._response_error as refusal:
                        replies.append(refusal)
        except self._connection_errors as error:
            await self.close()
            raise self.unavailable(error) from None
        self._server.worked()
        return replies

    def unavailable(self, error: BaseException) -> UnavailableError:
        cause = str(error).partition("\n")[0].rstrip(".") or "no answer in time"
        return UnavailableError(
            f"Redis at {address_of(self._server.url)} cannot be used: {cause}. "
            "Check DW_REDIS_URL, and that the server is running."
        )

    async def close(self) -> None:
        await self._connection.disconnect(nowait=True)
