"""The entry point."""

import gc
import os
import sys
from collections.abc import Callable
from typing import NoReturn

_INTERRUPTED = 130
# At Python's default of 700, the collector keeps walking a worker's cache, or a long history.
_YOUNG_OBJECTS = 50_000


def _fill_closed_streams() -> None:
    """Some launchers close them. uvloop aborts if one of its own files gets such a number."""
    for name, mode in (("stdin", "r"), ("stdout", "w"), ("stderr", "w")):
        if getattr(sys, name) is None:
            setattr(sys, name, os.fdopen(os.open(os.devnull, os.O_RDWR), mode))


def start(program: Callable[[], int]) -> NoReturn:
    _fill_closed_streams()
    gc.set_threshold(_YOUNG_OBJECTS)
    try:
        sys.exit(program())
    except KeyboardInterrupt:
        sys.exit(_INTERRUPTED)
    finally:
        if gc.get_freeze_count():
            gc.unfreeze()  # A worker's app may have files that only the last collection closes.
        else:
            gc.freeze()  # That collection would take a tenth of a short command's time.


def _dispatch() -> int:
    # Here, so that Ctrl-C is quiet during the imports too.
    from driftway.cli import dispatch, seeding

    seeding.enable()
    return dispatch.run(sys.argv[1:] or ["--help"])


def main() -> NoReturn:
    start(_dispatch)
