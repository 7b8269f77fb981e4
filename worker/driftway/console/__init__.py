"""The web console for operators. It reads through the client, and needs no workflow code."""

from driftway.console.access import Access
from driftway.console.server import DEFAULT_PORT, Console

__all__ = ["DEFAULT_PORT", "Access", "Console"]
