"""The engine's logger. It writes to the standard `logging` module, which applications configure."""

import logging
from functools import cache
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    from structlog.stdlib import BoundLogger


class Entry(NamedTuple):
    """The message of a log record.

    Its text includes the fields, for formatters that ignore `extra`.
    """

    event: str
    fields: dict[str, Any]

    def __str__(self) -> str:
        return " ".join([self.event, *(f"{name}={value!r}" for name, value in self.fields.items())])


def keep_enabled(logger: logging.Logger) -> None:
    """Undo `dictConfig` and `fileConfig`, which disable every existing logger that they omit.

    An application may call them at any time, so this runs before each record.
    """
    logger.disabled = False


def _enabled(logger: logging.Logger, method: str, call: Any) -> Any:
    keep_enabled(logger)
    return call


def _with_fields(logger: object, method: str, call: Any) -> Any:
    return {**call, "msg": Entry(call["msg"], call.get("extra", {}))}


@cache
def log() -> "BoundLogger":
    # Imported on first use: structlog doubles the start-up of a command that never logs.
    from structlog.stdlib import BoundLogger, filter_by_level, render_to_log_kwargs

    processors: list[Any] = [_enabled, filter_by_level, render_to_log_kwargs, _with_fields]
    return BoundLogger(logging.getLogger("driftway"), processors, {})


class Outage:
    """Logs one line when a server becomes unreachable, and one when it is reachable again."""

    def __init__(self, server: str) -> None:
        self._server = server
        self.ongoing = False

    def began(self, error: object) -> None:
        if not self.ongoing:
            self.ongoing = True
            log().warning(f"{self._server} is unreachable; retrying", error=str(error))

    def ended(self) -> None:
        if self.ongoing:
            self.ongoing = False
            log().info(f"{self._server} is reachable again")
