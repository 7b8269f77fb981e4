"""The HTTP API, as an ASGI application. It calls the client, and needs no workflow code."""

from driftway.api.app import Api

__all__ = ["Api"]
