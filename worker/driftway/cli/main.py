"""The entry point."""

import gc
import sys
from typing import NoReturn

_INTERRUPTED = 130
# At Python's default of 700, the collector keeps walking a worker's cache, or a long history.
_YOUNG_OBJECTS = 50_000


def main() -> NoReturn:
    gc.set_threshold(_YOUNG_OBJECTS)
    try:
        # Here, so that Ctrl-C is quiet during the imports too.
        from driftway.cli import dispatch

        sys.exit(dispatch.run(sys.argv[1:] or ["--help"]))
    except KeyboardInterrupt:
        sys.exit(_INTERRUPTED)
