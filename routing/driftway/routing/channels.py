"""Sending to one worker's or client's channel, without overflowing its subscription.

Redis disconnects a subscriber that has 32 MB of unread messages, or 8 MB for a minute. So only a
little is published directly. The rest is stored under keys, which the listener fetches at its pace.
"""

import time
from collections import Counter

from driftway.model.ids import new_id
from driftway.model.limits import MIB
from driftway.routing import keys
from driftway.routing.connection import Command, RedisConnection, RedisServer

TRANSFER_SECONDS = 10.0
"""The extra time that Redis gets to take or return a large message."""
_STORED_SECONDS = 60
_SMALL_BYTES = 1024
_WINDOW_BYTES = MIB // 8
_WINDOW_SECONDS = 0.5


class Allowance:
    """Limits the bytes that one sender publishes directly to each listener."""

    def __init__(self) -> None:
        self._spent: Counter[str] = Counter()
        self._renews_at = 0.0

    def take(self, listener: str, size: int) -> bool:
        """Return whether a message of this size may be published. A small one always may."""
        if size <= _SMALL_BYTES:
            return True
        if (now := time.monotonic()) >= self._renews_at:
            self._spent.clear()
            self._renews_at = now + _WINDOW_SECONDS
        if self._spent[listener] + size > _WINDOW_BYTES:
            return False
        self._spent[listener] += size
        return True


def _publish(server: RedisServer, channel: str, data: bytes | str) -> Command:
    # On a cluster, PUBLISH would copy the message to every node.
    return ("SPUBLISH" if server.clustered else "PUBLISH", channel, data)


def publish_command(server: RedisServer, listener: str, data: bytes) -> Command:
    return _publish(server, keys.channel(server.namespace, listener, server.clustered), data)


async def send(connection: RedisConnection, listener: str, data: bytes, *, stored: bool) -> bool:
    """Send encoded messages, through a key if `stored`. Return whether anyone was subscribed."""
    await connection.open()
    server = connection.server
    commands = [publish_command(server, listener, data)]
    wait = TRANSFER_SECONDS if stored else 0
    if stored:
        key = keys.large_message(server.namespace, new_id())
        announce = _publish(server, keys.fetch_channel(server.namespace, listener), key)
        replies = await connection.request(
            [("SET", key, data, "EX", _STORED_SECONDS), announce], wait
        )
        if replies == [b"OK", 1]:
            return True
        # Redis is full, or the listener is gone, or it is of a release that does not fetch.
        commands.insert(0, ("UNLINK", key))
    subscribers = (await connection.request(commands, wait))[-1]
    if isinstance(subscribers, Exception):
        raise connection.unavailable(subscribers)
    return bool(subscribers)
