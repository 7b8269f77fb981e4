"""The base class of the local servers: start, wait until ready, stop, and explain a failure."""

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

    def __init__(self, *, title: str, url: str, log: Path, advice: str) -> None:
        self.url = url
        self.log = log
        self.settings: dict[str, str] = {}
        """Server settings by name. They override the defaults from the next start."""
        self._title = title
        self._advice = advice
        self._child: ManagedProcess | None = None

    @property
    def pid(self) -> int | None:
        """The id of the server's main process, or None if it is not running."""
        if self._child is None or self._child.status() is not None:
            return None
        return self._child.pid

    def start(self) -> None:
        """Start the server unless it is running, and return once it accepts connections."""
        with explaining_failure(self._title, self._advice):
            if self._child is None or self._child.status() is not None:
                self._child = self._spawn()
            child = self._child
            deadline = time.monotonic() + START_SECONDS
            while not self._is_ready(child):
                if child.status() is not None or time.monotonic() > deadline:
                    raise OSError(child.failure_reason())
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
def explaining_failure(title: str, advice: str) -> Iterator[None]:
    """Turn an `OSError` into an `UnavailableError` that gives the cause and what to do."""
    try:
        yield
    except DriftwayError:
        raise
    except OSError as error:
        raise UnavailableError(f"{title} did not start: {error}. {advice}") from error
