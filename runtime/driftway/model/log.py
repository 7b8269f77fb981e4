"""The engine's log. It ends in the standard `logging` module, so that applications can route it."""

import logging
from functools import cache
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from structlog.stdlib import BoundLogger


@cache
def log() -> "BoundLogger":
    # Imported on first use: structlog doubles the start-up of a command that never logs.
    from structlog.stdlib import BoundLogger, filter_by_level, render_to_log_kwargs

    return BoundLogger(logging.getLogger("driftway"), [filter_by_level, render_to_log_kwargs], {})


class Outage:
    """Logs that a server went away once, and that it came back once."""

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
