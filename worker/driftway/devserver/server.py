"""What the two servers share: start, wait until ready, stop, and explain a failure."""

import signal
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from driftway.devserver.keeper import POLL_SECONDS, ManagedProcess
from driftway.model.errors import DriftwayError, UnavailableError

# Long enough for crash recovery on a busy machine. A server that exits is noticed at once.
START_SECONDS = 120
_STOP_SECONDS = 30


class LocalServer(ABC):
    """One server. `url` stays the same across `stop()` and `start()`."""

    def __init__(self, *, title: str, url: str, log: Path, cure: str) -> None:
        self.url = url
        self.log = log
        self.settings: dict[str, str] = {}
        """The server's own settings by name. From the next start, they win over the defaults."""
        self._title = title
        self._cure = cure
        self._child: ManagedProcess | None = None

    @property
    def pid(self) -> int | None:
        """The id of the server's main process, or None if it is not running."""
        if self._child is None or self._child.status() is not None:
            return None
        return self._child.pid

    def start(self) -> None:
        """Start the server unless it is running, and return once it accepts connections."""
        with explaining_failure(self._title, self._cure):
            if self._child is None or self._child.status() is not None:
                self._child = self._spawn()
            child = self._child
            deadline = time.monotonic() + START_SECONDS
            while not self._is_ready(child):
                if child.status() is not None or time.monotonic() > deadline:
                    raise OSError(child.complaint())
                time.sleep(POLL_SECONDS)

    def _stop_with(self, *signals: signal.Signals) -> None:
        """Try each signal in turn until the server has ended."""
        if self._child is None:
            return
        for number in signals:
            self._child.send(number)
            if self._child.wait(_STOP_SECONDS) is not None:
                return

    @abstractmethod
    def _spawn(self) -> ManagedProcess: ...

    @abstractmethod
    def _is_ready(self, child: ManagedProcess) -> bool: ...


@contextmanager
def explaining_failure(title: str, cure: str) -> Iterator[None]:
    """Turn what the system refuses into one line with the cause and the cure."""
    try:
        yield
    except DriftwayError:
        raise
    except OSError as error:
        raise UnavailableError(f"{title} did not start: {error}. {cure}") from error
