"""Import the user's app for a command, and show why if that fails."""

from typing import TYPE_CHECKING

from driftway.model.errors import DefinitionError, UsageError
from driftway.process import hash_seed, terminal
from driftway.process.log_filter import LIBRARY_FILTER

if TYPE_CHECKING:
    from driftway.definition import App


def load(spec: str, need: hash_seed.SchemaNeed = "required") -> "App":
    """Import the app with the namespace's hash seed, which may re-execute this process.

    If the import raises, the traceback of the user's code is printed.
    """
    with hash_seed.loading_app(need):
        from driftway.definition import AppImportError, HazardsError, load_app

        LIBRARY_FILTER.set_app_name(spec)
        try:
            app = load_app(spec)
        except AppImportError as error:
            terminal.note(*terminal.indented(error.user_traceback, ""))
            raise UsageError(str(error)) from None
        except HazardsError as error:
            terminal.note(*error.lines)
            raise DefinitionError(error.summary) from None
    LIBRARY_FILTER.set_app(app)
    return app
