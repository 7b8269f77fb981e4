"""Keep libraries' INFO and DEBUG records out of the log, because they may hold URLs with keys."""

import logging
import re
import sys
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from driftway.definition import App
    from driftway.definition.project import Project


class _LibraryFilter(logging.Filter):
    """Passes warnings, and any record that Driftway or the app logs.

    It goes by the file that logs, because a logger may have any name and be created at any time.
    """

    def __init__(self) -> None:
        super().__init__()
        self._packages = {"driftway"}
        self._projects: list[Project] = []

    def set_app_name(self, spec: str) -> None:
        """Guess which code is the app's before it is imported, when only its name is known."""
        from driftway.definition.importing import split_app
        from driftway.definition.project import Project

        self._packages = {"driftway", *(re.split(r"[./]", part)[0] for part in split_app(spec))}
        self._projects = [Project({})]

    def set_app(self, app: "App") -> None:
        """Use the loaded app's own projects to tell its code from libraries."""
        from driftway.definition.project import Project

        self._packages = {"driftway"}
        self._projects = list({p.key: p for p in map(Project, app.homes)}.values())

    def filter(self, record: logging.LogRecord) -> bool:
        name = record.name or ""
        if record.levelno >= logging.WARNING or name.partition(".")[0] in self._packages:
            return True
        # A wrapper such as structlog may be the caller, on a logger that is named after the app.
        files = filter(None, (record.pathname, getattr(sys.modules.get(name), "__file__", None)))
        own = any(project.owns(name, file) for file in files for project in self._projects)
        return own or _has_own_level(logging.getLogger(name))


LIBRARY_FILTER = _LibraryFilter()


def _has_own_level(logger: logging.Logger) -> bool:
    """Return whether `setLevel` was called on this logger or on a parent other than the root."""
    return logger.parent is not None and (bool(logger.level) or _has_own_level(logger.parent))


class _FilteredLogger(logging.Logger):
    def __init__(self, name: str, level: int | str = logging.NOTSET) -> None:
        super().__init__(name, level)
        self.addFilter(LIBRARY_FILTER)


def install_library_filter(handler: logging.Handler) -> None:
    """Filter the loggers as well as `handler`, so that handlers added by the app are covered."""
    logging.setLoggerClass(_FilteredLogger)
    for filterer in (handler, logging.root, *logging.root.manager.loggerDict.values()):
        if isinstance(filterer, logging.Filterer):
            filterer.addFilter(LIBRARY_FILTER)
