"""Reading a Redis URL, and asking Sentinel or a cluster which server is the primary.

Import this lazily: redis-py would double the start-up of commands that only read Postgres.
"""

import inspect
from typing import Any
from urllib.parse import unquote, urlsplit

import anyio
from redis import exceptions
from redis.asyncio import Connection, ConnectionPool, RedisCluster, Sentinel, SSLConnection
from redis.asyncio.cluster import ClusterNode
from redis.asyncio.connection import parse_url
from redis.asyncio.sentinel import MasterNotFoundError

from driftway.model.errors import UsageError

Address = tuple[str, int]

_LOOKUP_SECONDS = 1.0
"""How long one sentinel or cluster node has to answer before the next is asked."""
_REQUIRED = {"protocol": 2, "decode_responses": False, "socket_timeout": None, "driver_info": None}
"""These override the URL's options, which would change the shape of replies or cut reads short."""
_LOGIN = ["username", "password"]
_CLUSTER_OPTIONS = inspect.signature(RedisCluster.__init__).parameters.keys()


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
        options: dict[str, Any] = {**parse_url(first), **_REQUIRED}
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
            if name in _CLUSTER_OPTIONS and name not in ("host", "port", "db")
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
        connection = self.connection(None)
        try:
            await connection.connect()  # type: ignore[no-untyped-call]
            # Unlike INFO and CLUSTER, HELLO needs no permission.
            await connection.send_command("HELLO", 2)
            try:
                reply = await connection.read_response()
            except exceptions.ResponseError:
                return False  # A proxy that does not know the command.
            return bool(dict(zip(reply[::2], reply[1::2], strict=True)).get(b"mode") == b"cluster")
        finally:
            await connection.disconnect(nowait=True)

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
        nodes = [ClusterNode(*address) for address in dict.fromkeys([*self._nodes, *self.seeds])]
        cluster = RedisCluster(
            startup_nodes=nodes, require_full_coverage=False, **self._lookup_options()
        )
        try:
            # The client's own `initialize` would also fetch the table of commands, from a node
            # that may be the frozen one.
            await cluster.nodes_manager.initialize(
                last_failed_node_name=suspect and ClusterNode(*suspect).name
            )
            self._nodes = [(node.host, int(node.port)) for node in cluster.get_nodes()]
            owner = cluster.get_node_from_key(key)
        except exceptions.RedisClusterException as error:
            raise exceptions.ConnectionError(str(error)) from None
        except IndexError:  # What redis-py raises for a cluster with no primaries.
            owner = None
        finally:
            with anyio.CancelScope(shield=True):
                for node in cluster.nodes_manager.startup_nodes.values():
                    await node.disconnect()
                await cluster.aclose()
        if owner is None:
            raise exceptions.ConnectionError("the cluster's slots are not assigned")
        return owner.host, int(owner.port)

    async def close(self) -> None:
        """Close the connections to sentinels. They reopen when needed."""
        for sentinel in self._sentinels:
            await sentinel.aclose()
