"""Stopping workflow code that never gives the process back.

Only a signal can: a runaway regular expression holds the interpreter against every other thread.
"""

import signal
import threading
from types import FrameType

from driftway.model.errors import LimitError
from driftway.model.limits import TURN_SECONDS
from driftway.replay import Execution, is_collector_callback

_TICKS = 10
"""The limit is counted in ticks, so time that the process spent frozen is not held against it."""


class Overrun(BaseException):
    """Not an `Exception`, so that `except Exception` lets it by."""


class _Watchdog(threading.local):
    """`with WATCHDOG:` around a batch, and `watch` before each turn in it."""

    seconds: float = TURN_SECONDS
    _depth = 0
    _ticks = 0
    _armed = False
    _watched: Execution | None = None

    def __enter__(self) -> None:
        self._depth += 1
        if self._depth == 1 and threading.current_thread() is threading.main_thread():
            handler = signal.getsignal(signal.SIGALRM)
            if handler is signal.SIG_DFL:
                signal.signal(signal.SIGALRM, _on_alarm)
            elif handler is not _on_alarm:
                return  # The application has its own use for the signal.
            self._armed = True
            signal.setitimer(signal.ITIMER_REAL, self.seconds / _TICKS, self.seconds / _TICKS)

    def __exit__(self, *exception: object) -> None:
        self._watched = None
        self._depth -= 1
        if self._armed and not self._depth:
            self._armed = False
            signal.setitimer(signal.ITIMER_REAL, 0)

    def watch(self, execution: Execution | None) -> None:
        self._watched, self._ticks = execution, 0

    def tick(self, may_raise: bool = True) -> None:
        self._ticks += 1
        if self._watched is not None and self._ticks > _TICKS and may_raise:
            # First, so that the turn is thrown away even if the code swallows the exception.
            self._watched.fail(
                LimitError(
                    f"Workflow code ran for over {self.seconds:g} s without waiting. "
                    "Move the slow part into an activity."
                )
            )
            raise Overrun


WATCHDOG = _Watchdog()


def _on_alarm(number: int, frame: FrameType | None) -> None:
    # The collector's callback would swallow the exception, and leave the turn half restored.
    WATCHDOG.tick(may_raise=frame is None or not is_collector_callback(frame))
