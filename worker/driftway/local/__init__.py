"""Postgres and Redis on private sockets, with no Docker and nothing installed beforehand."""

from driftway.local.postgres import LocalPostgres
from driftway.local.redis import LocalRedis
from driftway.local.servers import LocalServers, ServerUrls, servers_for_tests

__all__ = ["LocalPostgres", "LocalRedis", "LocalServers", "ServerUrls", "servers_for_tests"]
