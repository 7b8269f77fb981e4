"""The set-up and tear-down that every `dw` process has around its main function."""

import gc
import os
import sys
from collections.abc import Callable
from typing import NoReturn

_INTERRUPTED = 130
# With Python's default of 700, the collector keeps rescanning a worker's cache or a long history.
_YOUNG_OBJECTS = 50_000


def _fill_closed_streams() -> None:
    """Open /dev/null for any standard stream that the launcher closed.

    uvloop aborts if one of its own files gets descriptor 0, 1 or 2.
    """
    for name, mode in (("stdin", "r"), ("stdout", "w"), ("stderr", "w")):
        if getattr(sys, name) is None:
            setattr(sys, name, os.fdopen(os.open(os.devnull, os.O_RDWR), mode))


def run_main(program: Callable[[], int]) -> NoReturn:
    """Run `program` as this process's main function, and exit with the status it returns."""
    _fill_closed_streams()
    gc.set_threshold(_YOUNG_OBJECTS)
    try:
        sys.exit(program())
    except KeyboardInterrupt:
        sys.exit(_INTERRUPTED)
    finally:
        if gc.get_freeze_count():
            gc.unfreeze()  # A worker's app may have files that only the final collection closes.
        else:
            gc.freeze()  # Skip the final collection, which takes a tenth of a short command's time.
