"""Interrupting workflow code that runs too long without waiting.

This needs a signal. A watchdog thread would never run while, say, a runaway regular expression
holds the GIL.
"""

import signal
import sys
import threading
from collections.abc import Iterable, Iterator
from types import FrameType

from driftway.model.errors import LimitError
from driftway.model.events import Turn
from driftway.model.limits import TURN_SECONDS
from driftway.replay import Execution, is_collector_callback

_TICKS = 10
"""The limit is counted in timer ticks, so that time spent suspended does not count toward it."""


class Overrun(BaseException):
    """Raised inside workflow code at the limit. `except Exception` does not catch it."""


def _is_debugging() -> bool:
    """Whether a debugger is attached, and so may hold the code at a breakpoint for any time."""
    if sys.version_info >= (3, 12) and sys.monitoring.get_tool(sys.monitoring.DEBUGGER_ID):
        return True
    # pdb, ipdb and pudb are built on bdb, and the debuggers of VS Code and PyCharm on pydevd.
    bdb, tracer = sys.modules.get("bdb"), getattr(sys.gettrace(), "__self__", None)
    return "pydevd" in sys.modules or (bdb is not None and isinstance(tracer, bdb.Bdb))


class _Watchdog(threading.local):
    """Use `with WATCHDOG:` around a batch of turns, and call `watch` before each one."""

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

    def each(self, turns: Iterable[Turn], execution: Execution) -> Iterator[Turn]:
        """Yield the turns for `replay_all`, and give each its own time limit."""
        for turn in turns:
            self.watch(execution)
            yield turn

    def tick(self, may_raise: bool = True) -> None:
        self._ticks = 0 if _is_debugging() else self._ticks + 1
        if self._watched is not None and self._ticks > _TICKS and may_raise:
            # Fail first, so that the turn is discarded even if the code swallows the exception.
            self._watched.fail(
                LimitError(
                    f"Workflow code ran for over {self.seconds:g} s without waiting. "
                    "Move the slow part into an activity."
                )
            )
            raise Overrun


WATCHDOG = _Watchdog()


def _on_alarm(number: int, frame: FrameType | None) -> None:
    # Do not raise inside the garbage collector's callback. It would swallow the exception, and
    # leave the turn's state half restored.
    WATCHDOG.tick(may_raise=frame is None or not is_collector_callback(frame))
