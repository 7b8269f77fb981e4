"""The operator's web pages. They need no workflow code."""

from driftway.console.access import Access
from driftway.console.server import DEFAULT_PORT, Console

__all__ = ["DEFAULT_PORT", "Access", "Console"]
