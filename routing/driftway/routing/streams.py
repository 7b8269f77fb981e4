"""Reading and deleting streams. A queue has one for each compatibility marker and kind of work."""

from collections.abc import Awaitable, Callable, Container, Sequence
from dataclasses import dataclass, replace

import anyio
import msgspec
from anyio.abc import TaskGroup

from driftway.model.errors import UnavailableError
from driftway.routing import keys
from driftway.routing.connection import Backoff, Command, RedisConnection, RedisServer
from driftway.routing.messages import StreamEntry, decode_entry

_BLOCK_SECONDS = 2
_MAX_IDLE_READERS = 3

Delivery = tuple[str, str, StreamEntry]
"""An entry, after the queue and the compatibility marker of its stream."""


@dataclass(frozen=True, eq=False)
class QueueGroup:
    """Queues whose work takes the same slots, so that one command can read them all."""

    queues: tuple[str, ...]
    wait_for_capacity: Callable[[], Awaitable[int]]
    """Waits until there is room, and returns how many entries to read from each stream."""


class _CrossSlotError(Exception):
    """A proxy in front of several shards refused to read several queues in one command."""


class StreamConsumer:
    """Reads the runs or the tasks of all a worker's queues for the poller, on few connections.

    Each group of queues has one reader. If there are many groups, the idle ones share a reader, and
    a group has its own only while it is busy, so that a full group never holds up the others.
    """

    def __init__(
        self,
        server: RedisServer,
        kind: keys.StreamKind,
        markers: Callable[[], Sequence[str]],
        on_entry: Callable[[str, str, StreamEntry], Awaitable[None]],
        on_lost_stream: Callable[[], Awaitable[None]],
        skipped: Container[str] = (),
    ) -> None:
        self._server = server
        self._kind = kind
        self._markers = markers
        self._on_entry = on_entry
        self._on_lost_stream = on_lost_stream
        self._skipped = skipped
        """The queues that are not read for now. The caller may change it at any time."""
        self._busy: set[QueueGroup] = set()
        self._with_own_reader: set[QueueGroup] = set()
        self._in_shared_read: set[QueueGroup] = set()

    async def run(self, groups: Sequence[QueueGroup]) -> None:
        """Read until cancelled."""
        try:
            async with anyio.create_task_group() as tasks:
                if len(groups) > _MAX_IDLE_READERS:
                    await self._read_idle(groups, tasks)
                for group in groups:
                    tasks.start_soon(self._read_group, group)
        except* _CrossSlotError:
            pass  # Give each queue a reader instead. Its streams share a hash tag.
        async with anyio.create_task_group() as tasks:
            for group in groups:
                for queue in group.queues:
                    tasks.start_soon(self._read_group, replace(group, queues=(queue,)))

    async def _read_idle(self, groups: Sequence[QueueGroup], tasks: TaskGroup) -> None:
        group_of = {queue: group for group in groups for queue in group.queues}
        async with RedisConnection(self._server) as connection:
            reader = _StreamReader(connection, self._kind)
            while True:
                self._in_shared_read = set(groups) - self._busy
                idle = [queue for queue, group in group_of.items() if group not in self._busy]
                for queue, _, _ in await self._read(reader, idle, 1):
                    self._busy.add(group := group_of[queue])
                    if group not in self._with_own_reader:
                        self._with_own_reader.add(group)
                        tasks.start_soon(self._read_group, group)

    async def _read_group(self, group: QueueGroup) -> None:
        """Read one group, until it is idle and the shared reader, if any, has taken it over."""
        async with RedisConnection(self._server) as connection:
            reader = _StreamReader(connection, self._kind)
            while group in self._busy or group not in self._in_shared_read:
                if await self._read(reader, group.queues, await group.wait_for_capacity()):
                    self._busy.add(group)
                else:
                    self._busy.discard(group)
            self._with_own_reader.discard(group)

    async def _read(
        self, reader: "_StreamReader", queues: Sequence[str], count: int
    ) -> list[Delivery]:
        queues = [queue for queue in queues if queue not in self._skipped]
        found = await reader.read(queues, self._markers(), count)
        if found is None:
            await self._on_lost_stream()
        for delivery in found or ():
            await self._on_entry(*delivery)
        # Let the worker send its load or claim for this work before the next read.
        await anyio.lowlevel.checkpoint()
        return found or []


class _StreamReader:
    """Reads streams on one connection, through a consumer group.

    Entries are never acknowledged or reclaimed. If one is lost, a sweep finds its row when due.
    """

    def __init__(self, connection: RedisConnection, kind: keys.StreamKind) -> None:
        self._server = connection.server
        self._connection = connection
        self._kind = kind
        self._grouped: set[str] = set()
        self._trims: list[Command] = []
        self._backoff = Backoff()

    async def read(
        self, queues: Sequence[str], markers: Sequence[str], count: int
    ) -> list[Delivery] | None:
        """Wait briefly for up to `count` entries from each stream, so that no queue is starved.

        Return None if a stream was deleted or the server is unreachable.
        """
        if not queues or not markers:
            await anyio.sleep(self._backoff.next())
            return []
        server = self._server
        try:
            await self._connection.open()
            streams = {
                keys.stream(server.namespace, queue, self._kind, m, server.clustered): (queue, m)
                for queue in queues
                for m in markers
            }
            commands, self._trims = self._trims, []
            for stream in streams.keys() - self._grouped:
                commands.append(("XGROUP", "CREATE", stream, keys.GROUP, 0, "MKSTREAM"))
            self._grouped = set(streams)
            # All workers use one consumer name, so that stopped workers leave nothing behind.
            read: Command = ("XREADGROUP", "GROUP", keys.GROUP, "any", "NOACK", "COUNT", count)
            block: Command = ("BLOCK", _BLOCK_SECONDS * 1000)
            commands.append((*read, *block, "STREAMS", *streams, *">" * len(streams)))
            reply = (await self._connection.request(commands, _BLOCK_SECONDS))[-1]
        except UnavailableError as error:
            self._server.failed(error)
            reply = error
        if isinstance(reply, Exception):
            if len(queues) > 1 and "same slot" in str(reply):
                raise _CrossSlotError
            self._grouped.clear()  # A flush or a restart deletes the consumer groups.
            await anyio.sleep(self._backoff.next())
            return None
        self._backoff.reset()
        found = []
        for name, entries in reply or ():
            time, _, number = entries[-1][0].partition(b"-")
            self._trims.append(("XTRIM", name, "MINID", b"%b-%d" % (time, int(number) + 1)))
            queue, marker = streams[name.decode()]
            for _, fields in entries:
                try:
                    found.append((queue, marker, decode_entry(fields[1])))
                except msgspec.DecodeError:
                    continue  # Another release wrote it. A sweep finds the work.
        return found


async def delete_streams(server: RedisServer, marker: str | None = None) -> int:
    """Delete the namespace's streams, or only one compatibility marker's. Return how many."""
    connection, cursor, deleted = RedisConnection(server), b"0", 0
    try:
        while True:
            scan: Command = ("SCAN", cursor, "MATCH", f"{server.namespace}:{{*", "COUNT", 1000)
            [reply] = await connection.request([(*scan, "TYPE", "stream")])
            if isinstance(reply, Exception):
                raise connection.unavailable(reply)
            cursor, names = reply
            matching = [n for n in names if marker is None or keys.marker_of(n.decode()) == marker]
            deleted += len(await connection.request([("UNLINK", name) for name in matching]))
            if cursor == b"0":
                return deleted
    finally:
        await connection.close()
