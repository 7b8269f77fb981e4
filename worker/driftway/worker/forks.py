"""Giving a process that an activity forks the signal handling of a new program.

It would inherit the worker's handlers, and so ignore the SIGTERM with which `multiprocessing` ends
it. It would also inherit the event loop's wake-up socket, and so pass that signal to the worker.
"""

import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

_DEFAULTS: dict[int, Any] = {
    signal.SIGTERM: signal.SIG_DFL,
    signal.SIGINT: signal.default_int_handler,
}

_workers: set[object] = set()


class _Forking(threading.local):
    mask: set[int | signal.Signals] | None = None
    """While this thread forks, the signals that it had blocked before."""


_forking = _Forking()


@contextmanager
def default_signals_in_forks() -> Iterator[None]:
    """For any fork meanwhile, since a pool replaces its processes from a thread of its own."""
    _workers.add(worker := object())
    try:
        yield
    finally:
        _workers.discard(worker)


def _before() -> None:
    if _workers:
        # Or else a signal that is sent straight after the fork would find the old handlers.
        _forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, _DEFAULTS)


def _unblock() -> None:
    mask, _forking.mask = _forking.mask, None
    if mask is not None:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _in_child() -> None:
    if _forking.mask is not None:
        _workers.clear()
        signal.set_wakeup_fd(-1)
        for number, default in _DEFAULTS.items():
            if callable(signal.getsignal(number)):
                signal.signal(number, default)
        _unblock()


os.register_at_fork(before=_before, after_in_parent=_unblock, after_in_child=_in_child)
