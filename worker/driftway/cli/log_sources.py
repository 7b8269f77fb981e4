"""Keeping libraries' INFO and DEBUG records out of the log. They may hold URLs with keys."""

import logging
import re
import sys
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from driftway.definition import App
    from driftway.definition.project import Project


class _Sources(logging.Filter):
    """Judges by the code that logs, since a logger may have any name and be made at any time."""

    def __init__(self) -> None:
        super().__init__()
        self._packages = {"driftway"}
        self._projects: list[Project] = []

    def expect(self, spec: str) -> None:
        """Before the app is imported, when only its name is known."""
        from driftway.definition.project import Project

        self._packages = {"driftway", re.split(r"[./]", spec.strip())[0]}
        self._projects = [Project({})]

    def learn(self, app: "App") -> None:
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


SOURCES = _Sources()


def _has_own_level(logger: logging.Logger) -> bool:
    """Whether someone has asked for these records with `setLevel`, other than on the root."""
    return logger.parent is not None and (bool(logger.level) or _has_own_level(logger.parent))


class _Logger(logging.Logger):
    def __init__(self, name: str, level: int | str = logging.NOTSET) -> None:
        super().__init__(name, level)
        self.addFilter(SOURCES)


def quieten_libraries(handler: logging.Handler) -> None:
    """On loggers too, so that a handler that the app adds, such as a file's, is no way round."""
    logging.setLoggerClass(_Logger)
    for filterer in (handler, logging.root, *logging.root.manager.loggerDict.values()):
        if isinstance(filterer, logging.Filterer):
            filterer.addFilter(SOURCES)
