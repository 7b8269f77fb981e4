"""Sending a process's stream entries and messages to Redis, batched into one write at a time."""

import asyncio
import time
from collections import defaultdict, deque
from typing import assert_never

import anyio

from driftway.model.errors import UnavailableError
from driftway.model.limits import MIB
from driftway.routing import channels, keys
from driftway.routing.connection import (
    REPLY_SECONDS,
    Backoff,
    Command,
    RedisConnection,
    RedisServer,
)
from driftway.routing.messages import (
    Handoff,
    Message,
    NewItems,
    QueryResponse,
    RecheckTasks,
    ResultPush,
    StreamEntry,
    encode,
)
from driftway.store.results import (
    ItemsEmitted,
    Notification,
    ResultReady,
    RunHandedOff,
    RunReady,
    TaskReady,
    TasksChanged,
)

RUNS_PER_ENTRY = 64
TASKS_PER_ENTRY = 32
_STREAM_ENTRIES = 20_000
"""A stream that nobody reads is trimmed to this length. Sweeps find the trimmed work."""
_PUSHED_BYTES = MIB // 16


class Publisher:
    """Buffers what a worker session or a client sends, and writes it in the background.

    Sending never waits or raises. Whatever Redis does not accept is dropped, and a sweep or a poll
    finds the work later.
    """

    def __init__(self, server: RedisServer) -> None:
        self._server = server
        self._connection = RedisConnection(server)
        self._ids: defaultdict[tuple[str, str, str, bool], list[str]] = defaultdict(list)
        self._sweeps: set[tuple[str, str]] = set()
        """The queues and compatibility markers that need a sweep."""
        self._messages: defaultdict[str, list[Message]] = defaultdict(list)
        self._sender: asyncio.Task[None] | None = None
        self._allowance = channels.Allowance()
        # Large answers have their own connection, so that notifications never wait behind them.
        self._large_connection = RedisConnection(server)
        self._large: deque[tuple[str, bytes]] = deque()
        self._large_sender: asyncio.Task[None] | None = None
        self._backoff_until = 0.0
        self._backoff = Backoff()

    def publish(
        self, queue: str, marker: str, id: str, activity: str = "", is_new: bool = False
    ) -> None:
        """Put a run, or with `activity` a task, on its stream."""
        self._ids[queue, marker, activity, is_new].append(id)
        if self._sender is None:
            self._sender = asyncio.create_task(self._send())

    def post(self, listener: str, message: Message) -> None:
        """Send a message to the channel of one worker or client."""
        self._messages[listener].append(message)
        if self._sender is None:
            self._sender = asyncio.create_task(self._send())

    def answer(self, client: str, response: QueryResponse) -> None:
        """Send the response to a query, whatever its size."""
        data = encode([response])
        if self._allowance.take(client, len(data)):
            self.post(client, response)
            return
        self._large.append((client, data))
        if self._large_sender is None:
            self._large_sender = asyncio.create_task(self._send_large())

    def notify(self, notification: Notification, body: str | None = None) -> None:
        """Send a notification from the store. A small `body` saves a waiting client one read."""
        match notification:
            case RunReady(by_sweep=True):
                self._sweeps.add((notification.queue, notification.marker))
                if self._sender is None:
                    self._sender = asyncio.create_task(self._send())
            case RunReady(run, queue, marker, is_new):
                self.publish(queue, marker, run, is_new=is_new)
            case ResultReady():
                if body is not None and not (
                    len(body) <= _PUSHED_BYTES
                    and self._allowance.take(notification.client, len(body.encode()))
                ):
                    body = None
                push = ResultPush(notification.run, notification.message_id, body)
                self.post(notification.client, push)
            case TaskReady(key, activity, queue, marker):
                self.publish(queue, marker, key, activity)
            case TasksChanged(worker):
                self.post(worker, RecheckTasks())
            case RunHandedOff(worker, run):
                self.post(worker, Handoff(StreamEntry([run])))
            case ItemsEmitted(client, run):
                self.post(client, NewItems(run))
            case _:
                assert_never(notification)

    def _take(self) -> list[Command]:
        server = self._server
        commands: list[Command] = [
            channels.publish_command(server, listener, encode(messages))
            for listener, messages in self._messages.items()
        ]
        entries: list[tuple[str, keys.StreamKind, str, StreamEntry]] = [
            (queue, "runs", marker, StreamEntry([])) for queue, marker in self._sweeps
        ]
        for (queue, marker, activity, is_new), ids in self._ids.items():
            kind: keys.StreamKind = "tasks" if activity else "runs" if is_new else "inputs"
            size = TASKS_PER_ENTRY if activity else RUNS_PER_ENTRY
            for at in range(0, len(ids), size):
                entries.append((queue, kind, marker, StreamEntry(ids[at : at + size], activity)))
        for queue, kind, marker, entry in entries:
            stream = keys.stream(server.namespace, queue, kind, marker, server.clustered)
            body = encode(entry)
            commands.append(("XADD", stream, "MAXLEN", "~", _STREAM_ENTRIES, "*", "e", body))
        self._sweeps.clear()
        self._messages.clear()
        self._ids.clear()
        return commands

    async def _send(self) -> None:
        try:
            while self._messages or self._ids or self._sweeps:
                if time.monotonic() < self._backoff_until:
                    self._take()
                    continue
                try:
                    await self._connection.open()
                    for reply in await self._connection.request(self._take()):
                        if isinstance(reply, Exception):
                            raise self._connection.unavailable(reply)  # For example, out of memory.
                except UnavailableError as error:
                    self._backoff_until = time.monotonic() + self._backoff.next()
                    self._server.failed(error)
                else:
                    self._backoff.reset()
        finally:
            self._sender = None

    async def _send_large(self) -> None:
        try:
            while self._large:
                await channels.send(self._large_connection, *self._large.popleft(), stored=True)
        except UnavailableError as error:
            self._large.clear()
            self._server.failed(error)
        finally:
            self._large_sender = None

    async def close(self) -> None:
        senders = [task for task in (self._sender, self._large_sender) if task is not None]
        with anyio.CancelScope(shield=True):
            if senders:
                for late in (await asyncio.wait(senders, timeout=REPLY_SECONDS))[1]:
                    late.cancel()
                await asyncio.wait(senders)
            await self._connection.close()
            await self._large_connection.close()
