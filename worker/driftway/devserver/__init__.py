"""Local Postgres and Redis servers on private sockets, for `dw dev` and tests. No Docker needed."""

from driftway.devserver.postgres import LocalPostgres
from driftway.devserver.redis import LocalRedis
from driftway.devserver.servers import LocalServers, ServerUrls, servers_for_tests

__all__ = ["LocalPostgres", "LocalRedis", "LocalServers", "ServerUrls", "servers_for_tests"]
