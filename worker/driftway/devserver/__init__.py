"""Postgres and Redis on private sockets, with no Docker and nothing installed beforehand."""

from driftway.devserver.postgres import LocalPostgres
from driftway.devserver.redis import LocalRedis
from driftway.devserver.servers import LocalServers, ServerUrls, servers_for_tests

__all__ = ["LocalPostgres", "LocalRedis", "LocalServers", "ServerUrls", "servers_for_tests"]
