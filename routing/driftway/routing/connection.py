"""Connections to the Redis primary, which follow it through failovers and resharding."""

import asyncio
import contextlib
import math
import random
import time
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any, Self

import anyio

from driftway.model.config.settings import Settings, address_of
from driftway.model.errors import UnavailableError
from driftway.model.log import Outage
from driftway.routing import keys

if TYPE_CHECKING:
    from redis.asyncio import Connection

    from driftway.routing.discovery import Address, Discovery

Command = Sequence[str | bytes | int]

REPLY_SECONDS = 2.0
LONGEST_PAUSE = 1.0
_SHORTEST_PAUSE = 0.1
_QUIET_SECONDS = 5.0
_LATE_SECONDS = 0.25
"""A timeout that is noticed this late shows that the event loop was blocked."""


class _LoopBlockedError(UnavailableError):
    """A request timed out while this process was too busy to read the reply. It is no outage."""


class RedisServer:
    """Where a namespace's primary is now. A worker's or a client's connections share one.

    When one connection finds that the primary has moved, all of them move. Each outage is logged
    once. On a cluster, the primary is the one that owns the namespace's hash slot.
    """

    def __init__(self, settings: Settings) -> None:
        self.namespace = settings.namespace
        self.url = settings.redis_url
        self.clustered = False
        """Known once a connection has been opened."""
        self.generation = 0
        """Counts the moves of the primary. A connection from an earlier one must not be used."""
        self._address: Address | None = None
        self._identified = False
        self._located_at = self._doubted_at = self._disturbed_at = -math.inf
        self._lookup_error: Exception | None = None
        self._locating = asyncio.Lock()
        self._deadlines: set[asyncio.Timeout] = set()
        self._outage = Outage("Redis")
        self._failed_at = 0.0

    @cached_property
    def discovery(self) -> "Discovery":
        from driftway.routing.discovery import Discovery

        return Discovery(self.url)

    async def locate(self) -> "Address | None":
        """Return the primary's address, or None if it is the one in the URL."""
        asked_at = time.monotonic()
        async with self._locating:
            if self._lookup_error is not None and self._located_at > asked_at:
                raise self._lookup_error  # Callers that waited for one lookup share its outcome.
            if self._lookup_error is not None or self._located_at <= self._doubted_at:
                self._lookup_error = None
                try:
                    await self._look_up()
                except Exception as error:
                    # The last known primary may be fine while its sentinels are down.
                    if self._address is None:
                        self._lookup_error, self._located_at = error, time.monotonic()
                        raise
                finally:
                    with anyio.CancelScope(shield=True):
                        await self.discovery.close()
                self._located_at = time.monotonic()
            return self._address

    async def _look_up(self) -> None:
        discovery = self.discovery
        if not self._identified:
            async with asyncio.timeout(REPLY_SECONDS):
                self.clustered = await discovery.is_cluster()
            self._identified = True
        if discovery.service:
            self._use(await discovery.ask_sentinels())
        elif self.clustered:
            self._use(await discovery.ask_cluster(keys.probe(self.namespace), self._address))

    def _use(self, address: "Address") -> None:
        if self._address not in (None, address):
            self.moved()
        self._address = address

    async def follow_sentinels(self) -> None:
        """Keep asking the sentinels, if there are any, until cancelled.

        After a switchover, the old primary accepts writes for several seconds more.
        """
        from redis import RedisError

        try:
            while self.discovery.service:
                await anyio.sleep(LONGEST_PAUSE)
                async with self._locating:
                    with contextlib.suppress(RedisError, OSError):
                        self._use(await self.discovery.ask_sentinels())
        finally:
            with anyio.CancelScope(shield=True):
                await self.discovery.close()

    def doubt(self) -> None:
        """A connection failed, so look the primary up again before opening the next."""
        self._doubted_at = self._disturbed_at = time.monotonic()

    def moved(self) -> None:
        """Abandon every connection, including those that are waiting for a reply."""
        self.doubt()
        self.generation += 1
        for deadline in self._deadlines:
            if not deadline.expired():
                deadline.reschedule(0)

    @property
    def settling(self) -> bool:
        """Whether a connection was lost so recently that other processes may not be back yet."""
        return time.monotonic() - self._disturbed_at < _QUIET_SECONDS

    @contextlib.contextmanager
    def expiring_on_move(self, deadline: asyncio.Timeout) -> Iterator[None]:
        self._deadlines.add(deadline)
        try:
            yield
        finally:
            self._deadlines.remove(deadline)

    def failed(self, error: UnavailableError) -> None:
        if not isinstance(error, _LoopBlockedError):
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
        from redis import exceptions

        self.server = server
        self._discovery = server.discovery
        self._response_error = exceptions.ResponseError
        self._connection_errors = (exceptions.RedisError, OSError)
        self._not_primary = (
            exceptions.ReadOnlyError,
            exceptions.MovedError,
            exceptions.ClusterDownError,
        )
        self._lock = asyncio.Lock()
        self._connection: Connection | None = None
        self._generation = 0
        self._timed_out = False

    async def open(self) -> None:
        """Connect now. Do this before naming a key, since a cluster's keys differ."""
        if self._connection is None:
            await self.request(())

    async def request(self, commands: Sequence[Command], wait: float = 0) -> list[Any]:
        """Send commands in one write. The reply to a refused command is an exception object.

        If the connection was closed or led to a former primary, they are resent on a new one.
        """
        async with self._lock:
            if self._connection is not None and self._generation == self.server.generation:
                try:
                    return await self._exchange(commands, len(commands), wait + REPLY_SECONDS)
                except UnavailableError:
                    if self._timed_out:
                        raise
            await self.close()
            try:
                address = await self.server.locate()
            except self._connection_errors as error:
                raise self.unavailable(error) from None
            self._connection = self._discovery.connection(address)
            self._generation = self.server.generation
            if wait or not commands:  # A frozen server must not get the longer time to connect.
                await self._exchange([("PING",)], 1, REPLY_SECONDS)
            return await self._exchange(commands, len(commands), wait + REPLY_SECONDS)

    async def receive(self, wait: float) -> Any:
        """Wait for the next message on a subscribed connection."""
        return (await self._exchange((), 1, wait))[0]

    async def send(self, command: Command) -> None:
        """Send a command whose reply `receive` will get."""
        await self._exchange([command], 0, REPLY_SECONDS)

    async def _exchange(self, commands: Sequence[Command], count: int, limit: float) -> list[Any]:
        server, connection, replies = self.server, self._connection, []
        if connection is None or self._generation != server.generation:
            raise self.unavailable(ConnectionError("the connection was lost"))
        late_at = time.monotonic() + limit + _LATE_SECONDS
        try:
            async with asyncio.timeout(limit) as deadline:
                with server.expiring_on_move(deadline):
                    if commands:
                        packed = connection.pack_commands(commands)
                        await connection.send_packed_command(packed, False)
                    for _ in range(count):
                        try:
                            replies.append(await connection.read_response())
                        except self._response_error as refusal:
                            if self._is_not_primary(refusal):
                                raise
                            replies.append(refusal)
        except self._connection_errors as error:
            late = isinstance(error, TimeoutError) and time.monotonic() > late_at
            await self.close()
            if late:
                self._timed_out = False  # So `request` sends the commands again.
                raise _LoopBlockedError(str(self.unavailable(error))) from None
            cause: Exception = error
            if self._generation != server.generation:
                cause = ConnectionError("the primary has changed")
            elif self._is_not_primary(error):
                cause = ConnectionError(f"it is not the primary ({str(error).rstrip('.')})")
                server.moved()
            else:
                server.doubt()
            self._timed_out = isinstance(cause, TimeoutError)
            raise self.unavailable(cause) from None
        except asyncio.CancelledError:
            if count:
                await self.close()  # The next request would read this one's replies.
            raise
        server.worked()
        return replies

    def _is_not_primary(self, error: Exception) -> bool:
        # Older releases of redis-py give a cluster's errors no class on a plain connection.
        return isinstance(error, self._not_primary) or str(error).startswith(
            ("MOVED ", "CLUSTERDOWN ")
        )

    def unavailable(self, error: BaseException) -> UnavailableError:
        cause = str(error).partition("\n")[0].rstrip(".") or "no answer in time"
        return UnavailableError(
            f"Redis at {address_of(self.server.url)} cannot be used: {cause}. "
            "Check DW_REDIS_URL, and that the server is running."
        )

    async def close(self) -> None:
        connection, self._connection = self._connection, None
        if connection is not None:
            with anyio.CancelScope(shield=True):
                await connection.disconnect(nowait=True)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()
