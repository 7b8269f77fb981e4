"""The errors that Driftway raises. Each message names the cause and, if there is one, the fix."""


class DriftwayError(Exception):
    """The base class of every error that Driftway raises on purpose.

    ```python
    try:
        await client.start(Checkout, order)
    except DriftwayError as error:
        print(error)
    ```
    """


class UsageError(DriftwayError, ValueError):
    """An argument or a setting is invalid.

    ```python
    Retry(max_attempts=0)  # Raises UsageError.
    ```
    """


class PayloadError(UsageError):
    """A value cannot be stored, or stored JSON does not fit its annotation.

    ```python
    await client.start(Checkout, float("nan"))  # Raises PayloadError: JSON has no NaN.
    ```
    """


class DefinitionError(DriftwayError):
    """A workflow or an activity is declared in a way that cannot work.

    It is raised when the code is loaded, before any run is affected.

    ```python
    class Report(Workflow):
        async def handle(self) -> float:
            return time.time()  # A worker raises DefinitionError when it loads this class.
    ```
    """


class UnavailableError(DriftwayError, ConnectionError):
    """Postgres or Redis could not be reached, or could not be started.

    ```python
    try:
        await client.start(Checkout, order, id=order.id)
    except UnavailableError:
        ...  # Try again later, with the same id.
    ```
    """


class SchemaError(DriftwayError):
    """The namespace's tables are missing, or are not the version that this release expects."""


class NondeterminismError(DriftwayError):
    """On replay, the code did not do what the run's history records. The run blocks."""

    sides: tuple[str, str, str] | None = None
    """For a step that differs: what history has, what the code asked for, and how to fix it."""
    step: int = 0
    """The number of the step that differs."""


class VersionNotSupportedError(DriftwayError):
    """The run is on a version of a change that the code no longer supports. The run blocks.

    ```python
    get_version("new-pricing", 2, 3)  # Blocks a run that recorded version 1.
    ```
    """


class UnknownInputError(DriftwayError):
    """A run has a message, or a field of one, that this build does not know."""


class LimitError(DriftwayError):
    """Workflow code exceeded one of the documented limits. The run blocks."""
