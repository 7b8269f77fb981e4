"""Reading a Redis URL, and asking Sentinel or a cluster which server is the primary.

Import this lazily: redis-py would double the start-up of commands that only read Postgres.
"""

import asyncio
import inspect
from typing import Any
from urllib.parse import unquote, urlsplit

import anyio
from redis import exceptions
from redis.asyncio import Connection, ConnectionPool, Redis, Sentinel, SSLConnection
from redis.asyncio.connection import parse_url
from redis.asyncio.sentinel import MasterNotFoundError
from redis.crc import key_slot

from driftway.model.errors import UsageError

Address = tuple[str, int]

_LOOKUP_SECONDS = 1.0
"""How long one sentinel or cluster node has to answer before the next is asked."""
_REQUIRED = {"protocol": 2, "decode_responses": False, "socket_timeout": None}
"""These override the URL's options, which would change the shape of replies or cut reads short."""
_LOGIN = ["username", "password"]
_CLIENT_OPTIONS = inspect.signature(Redis.__init__).parameters.keys()
_NO_SETINFO = dict.fromkeys(
    ["driver_info"] if "driver_info" in _CLIENT_OPTIONS else ["lib_name", "lib_version"]
)
"""Saves a round trip on each new connection. redis-py has renamed the option."""


class Discovery:
    """Knows the servers that a URL leads to. `RedisServer` asks it for the current primary."""

    def __init__(self, url: str) -> None:
        self.service = ""
        """The name under which Sentinel knows the primary, if the URL is Sentinel's."""
        self._sentinels: list[Sentinel] = []
        try:
            self._parse(url)
            self.connection(None)  # Refuses unknown options now, instead of at the first use.
        except (ValueError, TypeError, exceptions.RedisError):
            # The parser's own message may quote part of the password.
            raise UsageError(
                "DW_REDIS_URL is malformed. Write redis://:password@host:port/database or"
                " redis+sentinel://:password@host:port,host:port/service/database,"
                " and percent-encode any special characters."
            ) from None
        self._nodes = self.seeds

    def _parse(self, url: str) -> None:
        parts = urlsplit(url)
        scheme, _, sentinel = parts.scheme.partition("+")
        login, at, hosts = parts.netloc.rpartition("@")
        self.seeds: list[Address] = [
            (unquote(host.hostname or "localhost"), host.port or (26379 if sentinel else 6379))
            for host in (urlsplit(f"//{text}") for text in hosts.split(","))
        ]
        path = parts.path
        if sentinel:
            service, _, database = path.strip("/").partition("/")
            if not service:
                raise ValueError
            self.service, path = unquote(service), f"/{int(database or 0)}"
        first = f"{scheme}://{login}{at}{hosts.partition(',')[0]}{path}?{parts.query}"
        options: dict[str, Any] = {**parse_url(first), **_REQUIRED, **_NO_SETINFO}
        own_login = {
            name: options.pop(f"sentinel_{name}")
            for name in _LOGIN
            if f"sentinel_{name}" in options
        }
        self._options = options
        if sentinel:
            settings = self._lookup_options()
            shared = {key: settings.pop(key) for key in _LOGIN if key in settings}
            # Sentinels often have no password, or else the same one as the servers.
            logins: list[dict[str, Any]] = [own_login] if own_login or not shared else [{}, shared]
            self._sentinels = [
                Sentinel(self.seeds, sentinel_kwargs=settings | each) for each in logins
            ]

    def _lookup_options(self) -> dict[str, Any]:
        options = {
            name: value
            for name, value in self._options.items()
            if name in _CLIENT_OPTIONS and name not in ("host", "port", "db")
        }
        return options | {
            "ssl": self._options.get("connection_class") is SSLConnection,
            "socket_timeout": _LOOKUP_SECONDS,
            "socket_connect_timeout": _LOOKUP_SECONDS,
        }

    def connection(self, address: Address | None) -> Connection:
        """Make an unopened connection to this address, or else to the one in the URL."""
        where: dict[str, Any] = {"host": address[0], "port": address[1]} if address else {}
        made: Connection = ConnectionPool(**self._options | where).make_connection()  # type: ignore[no-untyped-call]
        return made

    async def is_cluster(self) -> bool:
        if self.service or "path" in self._options:
            return False
        if len(self.seeds) > 1:
            return True
        try:
            # Unlike INFO and CLUSTER, HELLO needs no permission.
            reply = await self._ask(None, "HELLO", 2)
        except exceptions.ResponseError:
            return False  # A proxy that does not know the command.
        return bool(dict(zip(reply[::2], reply[1::2], strict=True)).get(b"mode") == b"cluster")

    async def ask_sentinels(self) -> Address:
        refused = False
        for sentinel in self._sentinels:
            try:
                host, port = await sentinel.discover_master(self.service)
            except MasterNotFoundError as error:
                if refused := "Authentication" in str(error):
                    continue
                break
            self._sentinels.sort(key=lambda other: other is not sentinel)
            return host, port
        raise exceptions.ConnectionError(
            "the sentinels refused the login; add sentinel_password to the URL's options"
            if refused
            else f"no sentinel could be reached that knows a live primary for {self.service!r}"
        )

    async def ask_cluster(self, key: str, suspect: Address | None) -> Address:
        """Return the primary that owns `key`. The `suspect`, which may be frozen, is asked last."""
        # redis-py's cluster client is not used: it may begin with the frozen node, and its older
        # releases have no way to prevent that.
        slot, failure = key_slot(key.encode()), "the cluster's slots are not assigned"
        for node in sorted(dict.fromkeys([*self._nodes, *self.seeds]), key=lambda n: n == suspect):
            try:
                async with asyncio.timeout(_LOOKUP_SECONDS):
                    ranges = await self._ask(node, "CLUSTER", "SLOTS")
            except (exceptions.RedisError, OSError) as error:
                failure = f"no node of the cluster answered ({str(error) or 'timed out'})"
                continue
            owner, members = None, []
            for first, last, *servers in ranges:
                # An empty host means that of the node which answered. The primary comes first.
                found = [(host.decode() if host else node[0], port) for host, port, *_ in servers]
                members += found
                if first <= slot <= last:
                    owner = found[0]
            if owner is not None:
                self._nodes = members
                return owner
            failure = "the cluster's slots are not assigned"
        raise exceptions.ConnectionError(failure)

    async def _ask(self, address: Address | None, *command: str | int) -> Any:
        connection = self.connection(address)
        try:
            await connection.connect()  # type: ignore[no-untyped-call]
            await connection.send_command(*command)
            return await connection.read_response()
        finally:
            with anyio.CancelScope(shield=True):
                await connection.disconnect(nowait=True)

    async def close(self) -> None:
        """Close the connections to sentinels. They reopen when needed."""
        for sentinel in self._sentinels:
            for client in sentinel.sentinels:
                await client.aclose()
