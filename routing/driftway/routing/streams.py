"""Reading and deleting streams. A queue has one for each compatibility marker and kind of work."""

from collections.abc import Sequence
from typing import Self

import anyio
import msgspec

from driftway.model.errors import UnavailableError
from driftway.routing import keys
from driftway.routing.connection import Backoff, Command, RedisConnection, RedisServer
from driftway.routing.messages import StreamEntry, decode_entry

_BLOCK_SECONDS = 2


class StreamReader:
    """Reads one queue's runs or tasks for the poller, through a consumer group.

    Entries are never acknowledged or reclaimed. If one is lost, a sweep finds its row when due.
    """

    def __init__(self, server: RedisServer, queue: str, kind: keys.StreamKind) -> None:
        self._server = server
        self._connection = RedisConnection(server)
        self._queue = queue
        self._kind = kind
        self._grouped: set[str] = set()
        self._trims: list[Command] = []
        self._backoff = Backoff()

    async def read(
        self, markers: Sequence[str], count: int
    ) -> list[tuple[str, StreamEntry]] | None:
        """Wait briefly for up to `count` entries per stream, each with its compatibility marker.

        Return None if a stream was deleted or the server is unreachable.
        """
        namespace = self._server.namespace
        streams = {keys.stream(namespace, self._queue, self._kind, m): m for m in markers}
        commands, self._trims = self._trims, []
        for stream in streams.keys() - self._grouped:
            commands.append(("XGROUP", "CREATE", stream, keys.GROUP, 0, "MKSTREAM"))
        self._grouped = set(streams)
        # All workers use one consumer name, so that stopped workers leave nothing behind.
        read: Command = ("XREADGROUP", "GROUP", keys.GROUP, "any", "NOACK", "COUNT", count)
        block: Command = ("BLOCK", _BLOCK_SECONDS * 1000, "STREAMS", *streams, *">" * len(streams))
        try:
            reply = (await self._connection.request([*commands, (*read, *block)], _BLOCK_SECONDS))[
                -1
            ]
        except UnavailableError as error:
            self._server.failed(error)
            reply = error
        if isinstance(reply, Exception):
            self._grouped.clear()  # A flush or a restart deletes the consumer groups.
            await anyio.sleep(self._backoff.next())
            return None
        self._backoff.reset()
        found = []
        for name, entries in reply or ():
            time, _, number = entries[-1][0].partition(b"-")
            self._trims.append(("XTRIM", name, "MINID", b"%b-%d" % (time, int(number) + 1)))
            marker = streams[name.decode()]
            for _, fields in entries:
                try:
                    found.append((marker, decode_entry(fields[1])))
                except msgspec.DecodeError:
                    continue  # Another release wrote it. A sweep finds the work.
        return found

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        with anyio.CancelScope(shield=True):
            await self._connection.close()


async def delete_streams(server: RedisServer, marker: str | None = None) -> int:
    """Delete the namespace's streams, or only one compatibility marker's. Return how many."""
    connection, cursor, deleted = RedisConnection(server), b"0", 0
    try:
        while True:
            scan: Command = ("SCAN", cursor, "MATCH", f"{server.namespace}:{{*", "COUNT", 1000)
            [reply] = await connection.request([scan])
            if isinstance(reply, Exception):
                raise connection.unavailable(reply)
            cursor, names = reply
            matching = [n for n in names if marker is None or keys.marker_of(n.decode()) == marker]
            deleted += len(await connection.request([("UNLINK", name) for name in matching]))
            if cursor == b"0":
                return deleted
    finally:
        await connection.close()
