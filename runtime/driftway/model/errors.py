"""The errors that Driftway raises. Each message names the cause and, where there is one, the cure."""


class DriftwayError(Exception):
    """The base of every error that Driftway raises on purpose."""


class UsageError(DriftwayError, ValueError):
    """An argument or a setting is wrong."""


class PayloadError(UsageError):
    """A value cannot be stored, or stored JSON does not fit its annotation."""


class DefinitionError(DriftwayError):
    """A workflow or an activity is declared in a way that cannot work."""


class UnavailableError(DriftwayError, ConnectionError):
    """Postgres or Redis could not be reached, or could not be started."""
