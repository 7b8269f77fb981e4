"""The errors that Driftway raises. Each names the cause and, where there is one, the cure."""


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


class SchemaError(DriftwayError):
    """The namespace's tables are missing, or are not the ones that this release expects."""


class NondeterminismError(DriftwayError):
    """The code did not do what the run's history says it did. The run blocks."""

    sides: tuple[str, str, str] | None = None
    """Where two steps differ: what history has, what the code asked for, and the cure."""


class VersionNotSupportedError(DriftwayError):
    """The run is on a version of a change that the code has dropped. The run blocks."""


class LimitError(DriftwayError):
    """Workflow code went past one of the stated limits. The run blocks."""
