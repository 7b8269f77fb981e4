"""The exit statuses of `dw`, and the one that each error leads to."""

from typing import Final

from driftway.model.errors import DefinitionError, SchemaError, UnavailableError, UsageError

FAILED: Final = 1
"""The command ran and the answer is no: a run failed, a check failed, or a change was refused."""
BAD_USAGE: Final = 2
"""The arguments, the settings, the app or the schema are wrong. Trying again will not help."""
UNREACHABLE: Final = 3
"""Postgres or Redis could not be reached."""


def status_of(error: Exception) -> int:
    if isinstance(error, UnavailableError):
        return UNREACHABLE
    if isinstance(error, UsageError | DefinitionError | SchemaError):
        return BAD_USAGE
    return FAILED
